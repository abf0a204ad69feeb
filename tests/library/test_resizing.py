"""`resize`, against Pillow, OpenCV and PyTorch's conventions."""

import itertools
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import tilewise as tw
from tilewise.tools import resampling_reference as reference

PILLOW = {
    "nearest": Image.Resampling.NEAREST,
    "linear": Image.Resampling.BILINEAR,
    "cubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "area": Image.Resampling.BOX,
}
METHODS = [*PILLOW, "overlap"]
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


@pytest.mark.parametrize("method", PILLOW)
def test_it_is_pillows_resize_of_floats(device, rng, method):
    img = rng.random((37, 53), np.float32)
    for shape in (11, 21), (81, 61), (37, 53), (1, 1), (74, 5):
        expected = Image.fromarray(img).resize(shape[::-1], PILLOW[method])
        result = tw.resize(img, shape, method, device=device)
        np.testing.assert_allclose(result, expected, atol=2e-6)


def test_the_known_pitfalls(device):
    assert tw.resize(np.uint8([0, 1, 2]), (9,), "nearest", device=device).tolist() == [
        *(0, 0, 0, 1, 1, 1, 2, 2, 2)
    ]
    ramp, spike = np.float32([0, 1, 2, 3]), np.float32([0, 0, 0, 8, 0, 0, 0, 0])
    assert tw.resize(ramp, (2,), antialias=False, device=device).tolist() == [0.5, 2.5]
    np.testing.assert_allclose(tw.resize(spike, (2,), device=device), [10 / 7, 6 / 7], rtol=1e-6)
    assert tw.resize(ramp, (2,), "nearest", device=device).tolist() == [1, 3]


@pytest.mark.parametrize("method", METHODS)
def test_ones_stay_ones(device, method):
    assert (tw.resize(np.ones((110, 72), np.float32), (51, 40), method, device=device) == 1).all()


@pytest.mark.parametrize("method", METHODS[1:])
def test_flat_stays_flat_at_any_ratio(rng, method):
    is_kept = tw.fuse(lambda img, m, level: tw.resize(img, (m,), method) - level * 1.0)
    for n, m in [*rng.integers(1, [3000, 60], (16, 2)).tolist(), (7, 999), (300_000, 2)]:
        for level in np.float32(1), np.float32(0.3), np.uint16(65535), np.uint8(255):
            flat = np.full(n, level)
            assert (tw.resize(flat, (m,), method) == level).all(), (n, m, level)
        assert not is_kept(np.full(n, np.uint8(201)), m, 201).any(), (n, m)


def test_a_long_axis_is_as_exact_at_its_end(rng):
    signal = rng.random(3_000_000, np.float32)
    result = tw.resize(signal, (2_000_000,))
    np.testing.assert_allclose(result[-40:], reference.resize(signal[-90:], (60,))[-40:], atol=1e-6)
    np.testing.assert_allclose(tw.resize(signal, (1,), "area"), signal.mean(dtype=float), rtol=1e-6)


def test_overlap_is_opencvs_area(rng):
    cv2 = pytest.importorskip("cv2")
    img = rng.random((37, 53), np.float32)
    for shape in (25, 20), (5, 52), (50, 71):
        result = tw.resize(img, shape, "overlap")
        expected = cv2.resize(img, shape[::-1], interpolation=cv2.INTER_AREA)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        assert result.mean() == pytest.approx(img.mean(), 1e-5)


@pytest.mark.parametrize("method", ["linear", "cubic", "lanczos"])
def test_without_antialiasing(rng, method):
    img = rng.random((30, 41))
    expected = reference.resize(img, (7, 50), method, antialias=False)
    np.testing.assert_allclose(tw.resize(img, (7, 50), method, False), expected, atol=1e-13)


def test_area_averages_whatever_antialias_says(rng):
    img = rng.random((6, 8))
    means = img.reshape(2, 3, 2, 4).mean((1, 3))
    np.testing.assert_allclose(tw.resize(img, (2, 2), "area", antialias=False), means)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_round_and_saturate(rng, dtype):
    limits = np.iinfo(dtype)
    img = rng.choice(np.array([limits.min, limits.max, 7], dtype), (9, 12))
    exact = reference.resize(img.astype(float), (20, 7), "cubic")
    result = tw.resize(img, (20, 7), "cubic")
    assert result.dtype == dtype
    slack = 0.5 + limits.max * (1e-14 if limits.bits == 64 else 1e-6)
    assert abs(result - exact.clip(limits.min, limits.max)).max() <= slack
    for level in limits.min, limits.max - 1:
        assert (tw.resize(np.full((9, 12), level, dtype), (20, 7), "cubic") == level).all()


def test_wide_integers_keep_their_low_digits(device, rng):
    detail = rng.integers(0, 1000, (9, 12, 2))
    result = tw.resize(np.int32(detail + 2_000_000_000), (5, 30), device=device) - 2_000_000_000
    assert abs(result - reference.resize(detail, (5, 30))).max() <= 0.501


def test_bools_and_half_floats(rng):
    mask = rng.random((9, 12)) > 0.5
    result, exact = tw.resize(mask, (20, 7)), reference.resize(mask * 1.0, (20, 7))
    assert result.dtype == bool
    assert (result == (exact > 0.5))[abs(exact - 0.5) > 1e-6].all()
    assert np.array_equal(tw.resize(mask, (18, 12), "nearest"), mask.repeat(2, 0))
    halves = tw.resize(mask.astype(np.float16), (20, 7))
    assert halves.dtype == np.float16
    np.testing.assert_allclose(halves, exact, atol=3e-4)


@pytest.mark.parametrize("method", METHODS)
def test_what_has_no_weight_does_not_spread(method):
    img = np.float32([1, np.nan, 3, np.inf, 5, 6, 7])
    np.testing.assert_array_equal(tw.resize(img, (7,), method), img)


def test_infinity_survives_a_long_sum():
    assert tw.resize(np.float32([1] * 100 + [np.inf] + [1] * 100), (1,)) == np.inf


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "DHW", "DHWC", "NW"])
def test_layouts(device, rng, layout):
    img = rng.integers(0, 256, (4, 3, 10, 3)[: len(layout)], np.uint8)
    axes = [at for at, letter in enumerate(layout) if letter in "DHW"]
    shape, first = (7, 2, 5)[: len(axes)], range(len(axes))
    exact = np.moveaxis(reference.resize(np.moveaxis(img, axes, first), shape), first, axes)
    assert abs(tw.resize(img, shape, layout=layout, device=device) - exact).max() <= 0.501


def test_a_stage_keeps_its_fraction(device, rng):
    @tw.fuse
    def halved(img):
        height, width = img.shape
        return tw.resize(img, (height // 2, width // 2)) / 255

    for shape in (12, 18), (31, 9):
        img = rng.integers(0, 256, shape, np.uint8)
        exact = reference.resize(img, (shape[0] // 2, shape[1] // 2)) / 255
        np.testing.assert_allclose(halved(img, device=device), exact, atol=2e-6)


def test_an_empty_result():
    assert tw.resize(np.ones((4, 5), np.float32), (0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(4, 4, 3)], "each of the 2 spatial axes"),
        ([None], "each of the 2 spatial axes"),
        ([4], "each of the 2 spatial axes"),
        ([(4, -1)], "negative"),
        ([(4, 2.5)], "integers"),
        ([(4, 4), "bilinear"], "'linear'.*not 'bilinear'"),
        ([(4, 4), "linear", "no"], "True or False"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(tw.Error, match=message):
        tw.resize(np.ones((5, 6, 3), np.float32), *arguments)


def test_none_keeps_an_axis(rng):
    volume = rng.random((4, 5, 6))
    result = tw.resize(volume, (None, 9, None), layout="DHW")
    np.testing.assert_allclose(result, reference.resize(volume, (4, 9, 6)))
    assert np.array_equal(tw.resize(volume, (None, None, None), layout="DHW"), volume)


@pytest.mark.parametrize("method", ["nearest", "cubic"])
def test_a_long_dask_axis_is_right_and_reads_few_chunks(method):
    da = pytest.importorskip("dask.array")
    length, chunk, read = 3 * 2**25, 2**22, []

    def sawtooth(block_id):
        read.append(block_id)
        return (np.arange(chunk, dtype=np.int32) % 1024).astype(np.float32)

    chunks = ((chunk,) * (length // chunk),)
    signal = da.map_blocks(sawtooth, chunks=chunks, meta=np.empty(0, np.float32))
    end = tw.resize(signal, (2**26,), method)[-40:].compute(scheduler="synchronous")
    assert len(read) <= 2
    expected = tw.resize(np.arange(1024 - 90, 1024, dtype=np.float32), (60,), method)
    np.testing.assert_allclose(end, expected[-40:], rtol=1e-6)


def test_planning_a_long_axis_takes_less_memory_than_the_signal(rng):
    signal = np.tile(rng.random(100, np.float32), 210_000)
    tracemalloc.start()
    try:
        result = tw.resize(signal, (210_000,))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < signal.nbytes
    np.testing.assert_allclose(result[1:-1], reference.resize(signal[:300], (3,))[1], atol=1e-5)


def test_nearest_is_pillows_but_for_exact_ties():
    for n, m in itertools.product(range(1, 10), repeat=2):
        row, centres = np.arange(n, dtype=np.float32)[None], (2 * np.arange(m) + 1) * n
        result = tw.resize(row, (1, m), "nearest")[0]
        pillows = np.asarray(Image.fromarray(row).resize((m, 1), PILLOW["nearest"]))[0]
        is_tie = centres % (2 * m) == 0
        np.testing.assert_array_equal(result[~is_tie], pillows[~is_tie])
        np.testing.assert_array_equal(result[is_tie], centres[is_tie] // (2 * m))
