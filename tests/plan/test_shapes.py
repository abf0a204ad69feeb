"""Long, thin and strided arrays, whose axes the planner joins, stacks and reorders."""

import math

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_array_equal

import tilewise as tw


@st.composite
def arrays(draw, shape, dtype):
    """Seen through a view that is reordered, and reversed, spaced or cropped along one axis."""
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    axis, step = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from([1, 1, -1, 2]))
    whole, spare = [*shape], draw(st.integers(0, 1))
    whole[axis] = shape[axis] * abs(step) + spare
    memory = np.random.default_rng(0).integers(0, 9, [whole[each] for each in order]).astype(dtype)
    view = memory.transpose(np.argsort(order)).swapaxes(0, axis)[spare:][::step]
    return view.swapaxes(0, axis)


@st.composite
def images(draw):
    layout = draw(st.sampled_from(["NW", "NWC", "NNW", "HW", "HWC", "NHW", "NCHW", "NHWC", "DHW"]))
    shape = [draw(st.sampled_from([1, 2, 3, 5, 8, 13, 40])) for _ in layout]
    shape[draw(st.sampled_from([n for n, letter in enumerate(layout) if letter != "C"]))] = 300
    hypothesis.assume(math.prod(shape) < 100_000)
    return draw(arrays(shape, draw(st.sampled_from(["u1", "i2", "f4"])))), layout


@tw.fuse
def blend(img, other):
    return img * 2 + other


@hypothesis.given(images(), st.data())
def test_pointwise_work(device, image, data):
    img, layout = image
    may_repeat = [1 if n in "NC" and data.draw(st.booleans()) else None for n in layout]
    other = data.draw(arrays(img.shape, img.dtype))[tuple(map(slice, may_repeat))]
    out = data.draw(arrays(img.shape, "f4"))
    blend(img, other, out=out, layout=layout, device=device)
    assert_array_equal(out, img * 2 + other)


@hypothesis.given(images(), st.sampled_from(["reflect", "wrap", "constant"]))
def test_a_filter(device, image, mode):
    img, layout = image
    axes = [n for n, letter in enumerate(layout) if letter in "DHW"]
    expected = scipy.ndimage.maximum_filter(img, 3, mode=mode, cval=4, axes=axes)
    assert_array_equal(tw.dilate(img, 3, mode=mode, cval=4, layout=layout, device=device), expected)


@hypothesis.given(images(), st.data())
def test_sums(device, image, data):
    img, layout = image
    axis, keywords = data.draw(st.integers(0, img.ndim - 1)), {"device": device, "dtype": "f4"}
    assert_array_equal(tw.reduce(img, "sum", axis, **keywords), img.sum(axis))
    assert_array_equal(tw.scan(img, "sum", axis, **keywords), img.cumsum(axis))
    expected = img
    for axis in (n for n, letter in enumerate(layout) if letter in "DHW"):
        expected = expected.cumsum(axis)
    assert_array_equal(tw.integral(img, layout=layout, **keywords), expected)


def test_signals_keep_their_own_positions(device, rng):
    @tw.stencil(layout="NW")
    def mirrored(signal):
        return signal.at(signal.shape[0] - 1 - tw.position()[0])

    signals = rng.integers(0, 99, (300, 7), "i4")
    assert_array_equal(mirrored(signals, device=device), signals[:, ::-1])
    numbered = tw.stencil(lambda signal: signal[1] + tw.position()[0], layout="NW", mode="wrap")
    assert_array_equal(numbered(signals, device=device), np.roll(signals, -1, 1) + np.arange(7))


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_a_transposed_array_on_its_device(device, rng, dtype):
    img = rng.integers(0, 9, (70, 150)).astype(dtype)
    there = tw.asarray(img, device)
    turned = tw.Array(there.device, there.memory, (150, 70), there.element, (1, 150))
    for schedule in (None, "direct", "staged"):
        result = tw.dilate(turned, (3, 5), schedule=schedule)
        assert_array_equal(result, scipy.ndimage.maximum_filter(img.T, (3, 5)))


@pytest.mark.parametrize("length", [2, 3, 7, 15])
def test_many_short_rows(device, rng, length):
    rows = rng.integers(0, 256, (41, 101, length), "u1")
    assert_array_equal(tw.reduce(rows, "max", 2, device=device), rows.max(2))
    assert_array_equal(tw.reduce(rows[:, 1:], "sum", 2, device=device), rows[:, 1:].sum(2))


@pytest.mark.parametrize("width", [1, 2, 4])
def test_a_scan_of_pixels_that_overlap_in_memory(device, rng, width):
    def down_the_rows(img):
        return np.cumsum(img[..., 0] + 2 * img[..., 1] + 3 * img[..., 2], axis=0)

    line = rng.integers(0, 99, 50 * width + 2, "i4")
    windows = np.lib.stride_tricks.sliding_window_view(line, 3).reshape(50, width, 3)
    assert_array_equal(tw.fuse(down_the_rows)(windows, device=device), down_the_rows(windows))
