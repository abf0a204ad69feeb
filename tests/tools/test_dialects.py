"""GLSL and HLSL exports are run, from their descriptions alone, and compared with the CPU."""

import numpy as np
import pytest

import tilewise as tw
from tests.language import test_language, test_random_programs
from tests.support import direct3d, opengl
from tests.support.kernel_examples import EXAMPLES
from tests.support.reference import MODES, assert_close, random_image
from tests.tools.test_export import edges, sized

RUN = {"glsl": opengl.run, "hlsl": direct3d.run}


@pytest.fixture(params=RUN)
def language(request):
    return request.param


def pixels(result, like):
    """A buffer's or a texture's contents, in the shape of `like`."""
    return result.reshape(*like.shape[:2], -1)[..., : like[0, 0].size].reshape(like.shape)


def computed(language, function, img, *args, example=None, form=None, **options):
    """What the export of a function of `img` gives, and what the CPU does."""
    example = img if example is None else example
    exported = tw.export(function, example, *args, target=language, **form or {}, **options)
    sizes = {name: n for name, n in sized(img).items() if name in exported.parameters}
    results = RUN[language](exported, {exported.buffers[0].name: img}, **sizes)
    exact = function(img, *args, **options)
    result = pixels(results["result"], exact)
    return (result != 0 if exact.dtype == bool else result), exact


@pytest.mark.parametrize("body", test_language.BODIES)
def test_the_whole_language(language, rng, body):
    img, stencil = random_image(rng, (9, 40), "u1"), tw.stencil(body)
    is_wide = language == "glsl" and stencil(img).dtype.itemsize == 8
    try:
        assert_close(*computed(language, stencil, img, **{"dtype": "f4"} if is_wide else {}))
    except tw.DeviceError as error:
        assert "float64" in str(error)
        assert "double" in str(tw.export(stencil, img, target="cuda"))


@pytest.mark.parametrize("seed", test_random_programs.SEEDS[::3])
def test_random_functions(language, seed):
    body, source = test_random_programs.program(seed)
    stencil = tw.stencil(lambda values, level: body(lambda dx: values[dx], level, lambda _: None))
    values, options = test_random_programs.VALUES, {"mode": MODES[seed % 5], "dtype": "i4"}
    exported = tw.export(stencil, values, 3, target=language, **options)
    result = RUN[language](exported, {"values": values})["result"]
    np.testing.assert_array_equal(result.ravel(), stencil(values, 3, **options), source)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_kernels_in_hlsl(rng, name):
    launch, args, written, expected = EXAMPLES[name](rng)
    exported = tw.export(launch, *args, target="hlsl")
    arrays = (each for each in args if isinstance(each, np.ndarray))
    inputs = {buffer.name: array for buffer, array in zip(exported.buffers, arrays, strict=True)}
    assert_close(direct3d.run(exported, inputs)[exported.buffers[written].name], expected)


@pytest.mark.parametrize(
    ("language", "stage"), [("glsl", "fragment"), ("hlsl", "fragment"), ("hlsl", "compute")]
)
@pytest.mark.parametrize(
    ("dtype", "channels", "mode"),
    [*zip(["f4", "u1", "f2", "i2", "u4"], [(), (3,), (4,), (2,), ()], MODES, strict=True)],
)
def test_types_and_borders_in_textures(rng, language, stage, dtype, channels, mode):
    img = random_image(rng, (19, 37, *channels), "u1").astype(dtype)
    form, example = {"stage": stage, "textures": True}, np.zeros((8, 8, *channels), dtype)
    result, _ = computed(
        language, edges, img, 0.7, example=example, form=form, dtype=dtype, mode=mode
    )
    assert_close(result, edges(img, 0.7, dtype="f8", mode=mode))
