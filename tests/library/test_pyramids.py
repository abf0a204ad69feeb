"""`pyr_down` and `pyr_up`, against OpenCV and SciPy."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tilewise.tools import resampling_reference as reference

TAPS = np.array([1, 4, 6, 4, 1]) / 16
PADS = {"reflect": "symmetric", "nearest": "edge", "wrap": "wrap"}


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
def test_they_are_opencvs(device, rng, dtype):
    cv2 = pytest.importorskip("cv2")
    slack = 0.02 if dtype == "f4" else 0
    for height, width in (2, 2), (1, 3), (8, 11), (21, 70):
        img = rng.integers(0, 65536, (height, width, 3)).astype(dtype)
        down, up = tw.pyr_down(img, device=device), tw.pyr_up(img, device=device)
        assert down.dtype == up.dtype == dtype
        np.testing.assert_allclose(down, cv2.pyrDown(img), 0, slack)
        np.testing.assert_allclose(up, cv2.pyrUp(img), 0, slack)


def test_the_sizes_round_twice_the_size(rng):
    cv2 = pytest.importorskip("cv2")
    img = rng.integers(0, 256, (5, 6), np.uint8)
    for shape in itertools.product((9, 10, 11), (11, 12, 13)):
        assert np.array_equal(tw.pyr_up(img, shape), cv2.pyrUp(img, dstsize=shape[::-1]))


@pytest.mark.parametrize("shape", [(8, 12), (10, 14), (6, 5)])
def test_another_size_is_refused(shape):
    with pytest.raises(
        tw.ArgumentError, match=r"within 1 of twice the size, and [56] pixels cannot become \d"
    ):
        tw.pyr_up(np.ones((5, 6), np.float32), shape)


@pytest.mark.parametrize(
    ("dtype", "mode", "cval"),
    [
        *(("u1", mode, 0) for mode in PADS),
        *(("u1", "constant", cval) for cval in (77, 7.3)),
        *((dtype, "constant", cval) for dtype in ("i4", "i8") for cval in (-77, 7.3)),
        ("f4", "constant", 7.3),
    ],
)
def test_borders(rng, dtype, mode, cval):
    img = rng.integers(0, 256, (7, 10)).astype(dtype)
    fill = {"constant_values": cval} if mode == "constant" else {}
    padded = np.pad(img * 1.0, 2, PADS.get(mode, mode), **fill)
    spread = np.kron(padded, [[4, 0], [0, 0]])
    down, up = (ndimage.correlate(each, np.outer(TAPS, TAPS)) for each in (padded, spread))
    slack = 1e-4 if dtype == "f4" else 0.501
    assert abs(tw.pyr_down(img, mode=mode, cval=cval) - down[2:-2:2, 2:-2:2]).max() <= slack
    assert abs(tw.pyr_up(img, mode=mode, cval=cval) - up[4:-4, 4:-4]).max() <= slack


@pytest.mark.parametrize("dtype", ["i1", "i4", "u4", "i8", "u8"])
def test_integers_are_exact(rng, dtype):
    limits = np.iinfo(dtype)
    signal = rng.integers(limits.min, limits.max, 21, dtype, endpoint=True)
    signal[:5], signal[-5:] = limits.max, limits.min
    spread = np.stack([signal, signal * 0], 1).ravel()
    down, up = (
        np.convolve(np.pad(each, 2, "reflect").astype(object), [1, 4, 6, 4, 1], "valid")
        for each in (signal, spread)
    )
    assert tw.pyr_down(signal).dtype == dtype
    assert tw.pyr_down(signal).tolist() == ((down[::2] + 8) // 16).tolist()
    assert tw.pyr_up(signal).tolist() == ((up + 4) // 8).tolist()


@pytest.mark.parametrize("level", [np.float32(0.3), np.float32(-3.4e38), np.float16(0.3), True])
def test_flat_stays_flat(level):
    img = np.full((5, 8), level)
    for result in tw.pyr_down(img), tw.pyr_up(img):
        assert result.dtype == img.dtype
        assert (result == level).all()


def test_volumes_and_batches(device, rng):
    img = rng.integers(0, 65536, (5, 6, 7), np.uint16)
    for ours, exact in (tw.pyr_down, reference.pyr_down), (tw.pyr_up, reference.pyr_up):
        assert np.array_equal(ours(img, layout="DHW", device=device), exact(img, rank=3))
        assert np.array_equal(ours(img, layout="NHW", device=device), [*map(exact, img)])


def test_stages_mirror_and_keep_their_fraction(device, rng):
    detail = tw.fuse(lambda img: img * 1.0 - tw.pyr_up(tw.pyr_down(img), img.shape))
    for height, width in (9, 12), (14, 7):
        img = rng.integers(0, 256, (height, width), np.uint8)
        exact = img - reference.pyr_up(reference.pyr_down(img * 1.0))[:height, :width]
        np.testing.assert_allclose(detail(img, device=device), exact, atol=1e-4)


@pytest.mark.parametrize("function", [tw.pyr_down, tw.pyr_up])
def test_a_border_for_each_axis(rng, function):
    column, row = rng.integers(0, 200, 7), rng.integers(0, 200, 6)
    expected = np.outer(function(column * 1.0, mode="wrap"), function(row * 1.0))
    result = function(np.outer(column, row).astype(np.uint16), mode=("wrap", "mirror"))
    assert np.array_equal(result, np.floor(expected + 0.5))
