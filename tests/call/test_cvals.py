"""A new `cval` needs no trace, plan or kernel, and gives the bits that a compiled-in one does."""

import math

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tilewise.call import specialize

OF_EVERY_KIND = [3, np.uint8(200), 300, 2**24 + 1, 2**63, -20, -0.0, 0.1, 1e300, math.nan]


def noise(dtype, shape=(20, 45)):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


@tw.stencil
def corners(img):
    return img[-1, -1] * 3 - img[1, 1]


@tw.stencil
def turned(img):
    y, x = tw.position()
    return img.at(x, y) + img.sample(y - 0.5, x)


FUNCTIONS = {
    "gaussian": lambda img: tw.gaussian(img, 1.0),
    "median": lambda img: tw.median(img, 3),
    "box": lambda img: tw.box(img, 3),
    "stencil": lambda img: corners(img),
    "sobel": lambda img: tw.sobel(img, 0),
    "chain": lambda img: corners(tw.gaussian(corners(img), 0.5)),
    "stages of an integer type": lambda img: tw.box(tw.gaussian(img, 0.5), 3) & 0x55,
    "gathers": lambda img: turned(img),
    "tile maps": lambda img: tw.median(img, 15),
    "iteration": lambda img: tw.iterate(corners, 3, img),
    "other sizes": lambda img: turned(img, shape=(7, 50)),
}
CHEAP = ["gaussian", "median", "box", "stencil"]


@pytest.fixture
def plans(monkeypatch):
    """The specializations planned so far. A call that is not planned is not traced either."""
    made, plan = [], specialize.Specialization.plan
    monkeypatch.setattr(
        specialize.Specialization,
        "plan",
        lambda spec, *args: made.append(spec) or plan(spec, *args),
    )
    return made


def assert_as_compiled_in(body, img, cvals, **options):
    shared = tw.fuse(body)
    for cval in cvals:
        result = shared(img, mode="constant", cval=cval, **options)
        expected = tw.fuse(body)(img, mode="constant", cval=cval, **options)
        assert result.dtype == expected.dtype, cval
        np.testing.assert_array_equal(result, expected, f"cval={cval}")


@pytest.mark.parametrize("name", CHEAP)
@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize(
    "cvals", [range(1, 50), range(300, 350), np.linspace(0.1, 0.9, 50)], ids=len
)
def test_a_loop_of_values_is_planned_twice(plans, name, dtype, cvals):
    function, img = tw.fuse(FUNCTIONS[name]), noise(dtype)
    for cval in cvals:
        function(img, mode="constant", cval=cval)
    assert len(plans) == 2


@pytest.mark.parametrize(("name", "dtype"), [("box", "u1"), ("stencil", "u1"), ("stencil", "f4")])
def test_values_of_every_kind(name, dtype):
    assert_as_compiled_in(FUNCTIONS[name], noise(dtype), OF_EVERY_KIND)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f8"])
def test_every_type(dtype):
    assert_as_compiled_in(FUNCTIONS["median"], noise(dtype), [0, 1, -3, 0.1])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_way_to_read_a_border(device, plans, name):
    assert_as_compiled_in(FUNCTIONS[name], noise("u1"), [3, 100, 250], device=device)
    assert len(plans) == 2 + 3


def test_a_border_for_each_axis_and_new_sigmas(device):
    img, modes = noise("f4"), ("constant", "wrap")
    for sigma, cval in [(1.0, 1.5), (1.05, 2.5), (0.95, -3.0), (2.0, 4.5), (1.0, 5.5)]:
        result = tw.gaussian(img, sigma, mode=modes, cval=cval, device=device)
        expected = ndimage.gaussian_filter(img, sigma, mode=modes, cval=cval)
        np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda cval: cval,
        lambda cval: cval * 3,
        lambda cval: 0.1 + cval,
        lambda cval: 5 if cval > 2 else 6,
        lambda cval: 5 if isinstance(cval, float) else 6,
        lambda cval: math.floor(cval) + np.sqrt(cval),
        lambda cval: len(f"{cval}"),
        lambda cval: max(cval, 2),
    ],
)
def test_a_function_that_reads_its_cval_sees_a_number(use):
    stencil, img = tw.stencil(lambda img: img[0, 0] + use(tw.border()[1])), noise("f4")
    for cval in (1, 2, 3, 1.5, 2.25, 1.75):
        result = stencil(img, mode="constant", cval=cval)
        np.testing.assert_array_equal(result, img + np.float32(use(cval)))


def test_a_wider_range_never_changes_a_result():
    """The square of 300 is an int32, but not that of every number of its size."""

    @tw.stencil
    def squared(img):
        return img[0, 1] ** 2 * 1000 + tw.bounds(img[0, 1])[1]

    assert_as_compiled_in(lambda img: squared(img), noise("u1"), [300, 301, 4000, 302])


def test_a_stage_keeps_its_own_cval():
    body = tw.fuse(lambda img: corners(corners(img, cval=9)))
    assert_as_compiled_in(lambda img: body(img), noise("f4"), [1.0, 2.0, 3.0])


def test_an_export_has_its_cval_as_a_constant():
    img = noise("f4")
    for cval in (1.5, 2.5, 3.5):
        corners(img, mode="constant", cval=cval)
    source = str(tw.export(corners, img, mode="constant", cval=4.5, target="cuda"))
    assert "4.5" in source
    assert "cval" not in source.partition("__global__")[2]
