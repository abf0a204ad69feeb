"""Sweeps, backtracking, and the changes of shape that carving needs."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage, signal

import tilewise as tw
from tests.support import hosts


@tw.sweep
def cost(above, energy):
    return energy[0, 0] + min(above[-1], above[0], above[1])


@tw.sweep
def smoothed(above, img, keep):
    return above[0] * keep + img[(0,) * img.ndim]


@tw.sweep(first=(0, 0), outside=(0, 0))
def squares(above, mask):
    """The side of the largest square of ones that ends here, and the run of ones above."""
    run = above[0][1] + 1 if mask[0, 0] else 0
    side = min(above[-1][0] + 1, run, above[2][1] + 5) if mask[0, 0] else 0
    return side, run, tw.cast(side > 2, bool)


def shifted(row, offset, outside):
    padded = np.pad(row, [(64, 64)] + [(0, 0)] * (row.ndim - 1), constant_values=outside)
    return padded[64 + offset :][: len(row)]


def cost_of(energy, first=0.0, outside=math.inf, offsets=(-1, 0, 1)):
    rows = [np.zeros(energy.shape[1:], "f4") + np.float32(first)]
    for row in energy.astype("f4"):
        rows.append(row + np.min([shifted(rows[-1], each, outside) for each in offsets], axis=0))
    return np.array(rows[1:])


@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (1, 9), (33, 65), (260, 530), (3, 9000)])
def test_the_cheapest_path_to_each_pixel(device, rng, shape):
    energy = rng.integers(0, 256, shape, np.uint8)
    assert_array_equal(cost(energy, device=device), cost_of(energy), strict=True)


def test_bands_and_tiles_on_several_threads(rng, monkeypatch):
    monkeypatch.setattr("tilewise.ops.sweep.plan.thread_count", lambda: 4)
    energy = rng.integers(0, 256, (1100, 1200), np.uint8)
    assert_array_equal(cost(energy), cost_of(energy))
    assert_array_equal(cost(energy, axis=1, reverse=True), cost_of(energy.T[::-1])[::-1].T)


def test_what_lies_before_and_beside(device, rng):
    energy, row = rng.integers(0, 256, (9, 70), np.uint8), rng.random(70, "f4")
    assert_array_equal(cost(energy, first=3.0, outside=1.0, device=device), cost_of(energy, 3, 1))
    assert_array_equal(cost(energy, first=row, device=device), cost_of(energy, row))
    assert_array_equal(cost(energy, first=energy), cost_of(energy, energy[0]))


def test_channels_batches_and_the_other_axis(device, rng):
    energy = rng.integers(0, 256, (2, 40, 180, 3), np.uint8)
    assert_array_equal(cost(energy, device=device), [cost_of(each) for each in energy])
    backwards = [cost_of(each[:, ::-1].swapaxes(0, 1)).swapaxes(0, 1)[:, ::-1] for each in energy]
    assert_array_equal(cost(energy, axis=2, reverse=True, device=device), backwards)


def test_several_outputs_carried_and_not(device, rng):
    mask = rng.random((140, 600)) < 0.9
    sides, runs = np.zeros((2, 141, 600), int)
    for y, row in enumerate(mask):
        runs[y + 1] = (runs[y] + 1) * row
        limits = shifted(sides[y], -1, 0) + 1, runs[y + 1], shifted(runs[y], 2, 0) + 5
        sides[y + 1] = np.min(limits, axis=0) * row
    side, run, is_large = squares(mask, device=device)
    assert (side.dtype, run.dtype, is_large.dtype) == (np.int32, np.int32, bool)
    assert_array_equal((side, run, is_large), (sides[1:], runs[1:], sides[1:] > 2))


@pytest.mark.parametrize(
    ("shape", "layout", "axis"),
    [((50, 70), "HW", 0), ((50, 70), "HW", 1), ((50, 70), "NW", 1), ((99,), "W", 0)],
)
def test_a_recursive_filter(device, rng, shape, layout, axis):
    img = rng.random(shape, "f4")
    expected = signal.lfilter([1], [1, -0.5], img, axis)
    got = smoothed(img, 0.5, axis=axis, layout=layout, device=device)
    np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_volumes(rng, axis):
    img = rng.integers(0, 9, (5, 6, 40)).astype("f4")
    assert_array_equal(smoothed(img, 1.0, axis=axis, layout="DHW"), img.cumsum(axis))


def test_inside_a_fused_function(device, rng):
    @tw.fuse
    def bright_paths(img):
        return cost(tw.dilate(img, 3) + abs(tw.laplace(img))) > 900

    img = rng.integers(0, 256, (30, 80), np.uint8)
    energy = ndimage.grey_dilation(img, 3) + abs(ndimage.laplace(img.astype(int)))
    assert_array_equal(bright_paths(img, device=device), cost_of(energy) > 900)


@pytest.mark.parametrize("mode", ["wrap", "constant"])
def test_neighbours_positions_and_gathers(rng, mode):
    @tw.sweep(first=0, outside=0)
    def chase(above, img, table: tw.Table):
        y, x = tw.position()
        lean = tw.clip(img[1, -2] % 5 - 2, -2, 2)
        return (table[above[lean] % 7] + img.at(y, above[0]) + img[-1, 1] + x) % 40

    img, table = rng.integers(0, 256, (6, 50), np.uint8), rng.integers(0, 9, 7, np.int16)
    padded, rows = np.pad(img, 2, mode).astype(int), [np.zeros(50, int)]
    for y in range(6):
        lean, x = padded[y + 3, :50] % 5 - 2, np.arange(50)
        found = table[np.pad(rows[-1], 2)[x + 2 + lean] % 7] + padded[y + 2, rows[-1] + 2]
        rows.append((found + padded[y + 1, 3:53] + x) % 40)
    assert_array_equal(chase(img, table, mode=mode), rows[1:])
    assert_array_equal(tw.check(chase, img, table, mode=mode).result, rows[1:])


def test_channels_that_mix(rng):
    @tw.sweep
    def rotating(above, img):
        r, g, b = above[0]
        return [g, b, r] + img[0, 0]

    img, rows = rng.integers(0, 9, (5, 40, 3), np.uint8), [np.zeros((40, 3))]
    for row in img:
        rows.append(np.roll(rows[-1], -1, axis=1) + row)
    assert_array_equal(rotating(img), rows[1:])


def test_integer_sums_take_the_bits_that_they_need():
    total = tw.sweep(lambda above, img: above[0] + img[0, 0], first=0)
    assert total(np.ones((3, 3), np.uint8)).dtype == np.int32
    assert total(np.full((40_000, 2), 65535, np.uint16))[-1, 0] == 40_000 * 65535
    assert total(np.full((3, 1), 2**31 - 1, np.int32), dtype=np.int64)[-1, 0] == 3 * (2**31 - 1)
    # Only what is stored saturates.
    wave = np.array([[200], [200], [-200], [-200]], np.int16)
    assert total(wave, dtype=np.uint8).ravel().tolist() == [200, 255, 200, 0]


def test_out_empty_arrays_and_pickling(rng):
    energy = rng.random((20, 50), "f4")
    expected = cost_of(energy)
    assert_array_equal(pickle.loads(pickle.dumps(cost))(energy), expected)
    assert_array_equal(cost(energy, out=np.empty((50, 20), "f4").T), expected)
    assert_array_equal(cost(energy, out=energy), expected)
    assert cost(energy[:0]).shape == (0, 50)
    assert cost(energy[:, :0]).shape == (20, 0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: tw.sweep(lambda img: img), "takes the row before"),
        (lambda x: tw.sweep(lambda above, axis: 0), "another name"),
        (lambda x: tw.sweep(lambda above, img: above + 1)(x), "above"),
        (lambda x: tw.sweep(lambda above, img: above[0, 1])(x), "one integer"),
        (lambda x: tw.sweep(lambda above, img: above[65])(x), "64 pixels"),
        (lambda x: tw.sweep(lambda above, img: tw.laplace(above[0]))(x), "without a decorator"),
        (lambda x: cost(x, first=np.zeros(5)), "has 5 values, but a row has 4"),
        (lambda x: cost(x, first=(0, 0)), "at least 2"),
        (lambda x: cost(x, first="0"), "takes numbers"),
        (lambda x: cost(x, outside=(0, 0)), "one for each"),
        (lambda x: cost(x, axis=2), "no axis 2"),
        (lambda x: cost(x, axis=0, layout="NW"), "not spatial"),
        (lambda x: tw.backtrack(x, x), "integers"),
        (lambda x: tw.backtrack(x.astype(int)), "then costs"),
        (lambda x: tw.crop(x, 3), "a tuple"),
        (lambda x: tw.crop(x, (-1, 2)), "cannot be negative"),
        (lambda x: tw.transpose(x[0]), "two spatial axes"),
        (lambda x: tw.fuse(lambda x: tw.decide(x > 0))(x), "not pixels"),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(tw.Error, match=words):
        call(np.zeros((3, 4), "f4"))


def path_of(step, *costs):
    columns = [np.lexsort([each[-1] for each in reversed(costs)])[0]]
    for row in step[:0:-1]:
        columns.append(np.clip(columns[-1] + int(row[columns[-1]]), 0, len(row) - 1))
    return np.array(columns[::-1])[:, None]


@pytest.mark.parametrize("shape", [(1, 1), (100, 300), (9000, 3)])
def test_backtracking(device, rng, shape):
    step = rng.integers(-2, 3, shape, np.int32)
    step[0], step[len(step) // 2] = 2**31 - 1, -(2**31)
    first, second = rng.integers(0, 2, shape).astype("f4"), rng.integers(0, 9, shape, np.uint8)
    first[:, 0] = np.nan
    expected = path_of(step, first, second)
    assert_array_equal(tw.backtrack(step, first, second, device=device), expected)
    turned = [each[::-1].T for each in (step, first, second)]
    assert_array_equal(tw.backtrack(*turned, axis=1, reverse=True), expected[::-1].T)


def test_changes_of_shape(device, rng):
    @tw.fuse
    def reshaped(img):
        height, width = img.shape
        turned = tw.transpose(tw.crop(img + 1, (height - 3, 500)))
        return tw.erode(tw.extend(turned, (None, width + height // 2)), 3)

    img = rng.integers(0, 256, (41, 70, 3), np.uint8)
    expected = np.pad(img[:-3].swapaxes(0, 1) + np.int32(1), [(0, 0), (0, 52), (0, 0)])
    assert_array_equal(reshaped(img, device=device), ndimage.grey_erosion(expected, (3, 3, 1)))


def test_a_decision_on_sizes_is_traced_once_for_each_outcome(capsys):
    @tw.fuse
    def upright(img):
        print("traced")
        return tw.transpose(img) if tw.decide(img.shape[1] > img.shape[0]) else img

    for shape in (2, 5), (5, 2), (3, 7), (4, 4):
        assert upright(np.zeros(shape, "f4")).shape == tuple(sorted(shape, reverse=True))
    assert capsys.readouterr().out.count("traced") == 2
    assert "at which height < width." in str(tw.export(upright, np.eye(2, 5), target="cuda"))


def test_the_gpu_code_is_free_of_faults(rng):
    mask = rng.random((135, 521)) < 0.9
    report = tw.check(squares, mask)
    assert report.ok and not report.bank_conflicts
    assert_array_equal(report.result, squares(mask))


def test_an_export_serves_other_sizes(rng):
    exported = tw.export(cost, np.zeros((9, 9), "u1"), target="metal")
    energy = rng.integers(0, 256, (140, 301), np.uint8)
    got = hosts.run_metal(exported, {"energy": energy}, width=301, height=140)
    assert_array_equal(got["result"], cost_of(energy))
