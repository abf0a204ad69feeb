"""Exported CUDA is run on a GPU, at other sizes than the example's."""

import numpy as np
import pytest

import tilewise as tw
from tests.language import test_language
from tests.support.cuda_host import run_cuda
from tests.support.kernel_examples import EXAMPLES
from tests.support.reference import MODES, assert_close, random_image
from tilewise.tools.selftest import LIBRARY_ARGUMENTS, image_parameter


def sizes(img):
    return {"height": img.shape[0], "width": img.shape[1]}


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 4), ("f2", 3), ("f4", 2)])
@pytest.mark.parametrize("name", LIBRARY_ARGUMENTS)
def test_every_library_function(cuda, rng, name, dtype, channels):
    function, options = getattr(tw, name), LIBRARY_ARGUMENTS[name]
    image = image_parameter(function)
    img = random_image(rng, (37, 245, channels), dtype)
    try:
        exact = function(**{image: img}, **options)
    except tw.Error:
        img = random_image(rng, (37, 245, 3), "u1")  # it takes only colours
        exact = function(**{image: img}, **options)
    exported = tw.export(function, target="cuda", **{image: img[:30, :30]}, **options)
    inputs = {image: img, "matrix1": options.get("matrix"), **options}
    result = run_cuda(exported, inputs, **sizes(img))["result"]
    np.testing.assert_allclose(
        result, exact, atol=1 if exact.dtype == "u1" else 1e-3 * abs(exact).max()
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("schedule", ["direct", "staged"])
def test_every_border_gives_the_bits_of_a_call(cuda, rng, mode, schedule):
    options = {"mode": mode, "cval": 0.5, "schedule": schedule}
    exported = tw.export(tw.gaussian, np.zeros((9, 9, 4), "f4"), 1.5, target="cuda", **options)
    for shape in ((1, 1), (3, 170), (41, 4), (27, 99)):
        img = random_image(rng, (*shape, 4))
        result = run_cuda(exported, {"img": img}, **sizes(img))["result"]
        np.testing.assert_array_equal(result, tw.gaussian(img, 1.5, **options))


@pytest.mark.parametrize("body", test_language.BODIES)
def test_the_whole_language(cuda, rng, body):
    img, stencil = random_image(rng, (9, 40), "u1"), tw.stencil(body)
    exported = tw.export(stencil, img, target="cuda")
    assert_close(run_cuda(exported, {"img": img})["result"], stencil(img))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_kernels(cuda, rng, name):
    launch, args, written, expected = EXAMPLES[name](rng)
    exported = tw.export(launch, *args, target="cuda")
    arrays = (each for each in args if isinstance(each, np.ndarray))
    inputs = {buffer.name: array for buffer, array in zip(exported.buffers, arrays, strict=True)}
    assert_close(run_cuda(exported, inputs)[exported.buffers[written].name], expected)
