"""Exported sweeps, backtracking and carving, run at other sizes than their examples'."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from skimage import data

import tilewise as tw
from tests.ops.test_sweep import cost, cost_of, smoothed, squares
from tests.support import hosts
from tilewise.runtime.cuda import nvrtc

HOSTS = {"metal": hosts.run_metal, "wgsl": hosts.run_wgsl}


def results_of(exported, inputs, **sizes):
    height, width = next(iter(inputs.values())).shape[:2]
    arrays = HOSTS[exported.target](exported, inputs, height=height, width=width, **sizes)
    return [arrays[each.name] for each in exported.buffers if each.role == "output"]


@tw.sweep(mode="mirror")
def far_and_near(above, img):
    return max(above[-64], above[64], above[0]) + img[-1, 2]


@tw.fuse
def path_down_columns(img, steps):
    return tw.backtrack(steps, smoothed(img, 0.5))


@pytest.mark.parametrize("language", HOSTS)
def test_bands_strips_and_their_ends(rng, language):
    exported = tw.export(cost, np.zeros((9, 9), "f4"), target=language)
    for shape in (1, 1), (33, 65), (257, 300):
        energy = rng.integers(0, 256, shape).astype("f4")
        (got,) = results_of(exported, {"energy": energy}, first=3.0, outside=900.0)
        assert_array_equal(got, cost_of(energy, 3, 900))


@pytest.mark.parametrize(
    ("function", "dtype", "channels", "options"),
    [
        (cost, "u1", [3], {"axis": 1, "reverse": True}),
        (squares, "?", [], {}),
        (far_and_near, "f4", [], {"outside": -1.0}),
        (smoothed, "f4", [4], {"keep": 0.5}),
    ],
)
def test_channels_axes_outputs_and_reaches(rng, function, dtype, channels, options):
    img = rng.integers(0, 9, (40 if function is far_and_near else 101, 150, *channels)).astype(
        dtype
    )
    exported = tw.export(function, img[:20, :30].copy(), target="wgsl", **options)
    expected = function(img, **options)
    got = results_of(exported, {exported.buffers[0].name: img})
    assert_array_equal(got, expected if isinstance(expected, tuple) else [expected])


def test_a_path_from_the_last_row_of_independent_columns(rng):
    img, steps = rng.integers(0, 3, (70, 600)).astype("f4"), rng.integers(-2, 3, (70, 600), "i1")
    img[:, :5] = np.nan
    exported = tw.export(path_down_columns, img[:9, :9].copy(), steps[:9, :9].copy(), target="wgsl")
    (got,) = results_of(exported, {"img": img, "steps": steps})
    assert_array_equal(got, path_down_columns(img, steps))


@pytest.mark.parametrize(
    ("language", "channels", "axis"), [("metal", 4, 0), ("wgsl", 1, 1), ("wgsl", 3, 0)]
)
def test_a_sweep_takes_textures_directly(rng, language, channels, axis):
    img = rng.integers(0, 256, (140, 101, channels), np.uint8)
    img = img[..., 0] if channels == 1 else img
    exported = tw.export(cost, img[:20, :30].copy(), axis=axis, target=language, textures=True)
    assert len(exported.kernels) == 1
    (got,) = results_of(exported, {"energy": img})
    assert_array_equal(got[..., :channels], np.atleast_3d(cost(img, axis=axis)))


def test_the_rows_stay_a_loop_with_one_light_barrier():
    source = str(tw.export(cost, np.zeros((9, 9), "f4"), target="metal"))
    assert source.count("threadgroup_barrier") == 1 and "mem_device" not in source
    assert source.count("energy[y") == 2
    source = str(tw.export(cost, np.zeros((9, 9, 3), "u1"), target="cuda"))
    assert nvrtc.compile_cubin(source, "sm_80").startswith(b"\x7fELF")


def test_a_thread_to_a_column_is_a_schedule_without_races(rng):
    mask = rng.random((90, 300)) < 0.9
    schedule = tw.Schedule("sweep: a thread to a column, batches of 15, bands of 85")
    report = tw.check(squares, mask, schedule=schedule)
    assert report.ok and not report.bank_conflicts
    assert_array_equal(report.result, squares(mask))


PHOTO = data.astronaut()[100:140, 200:250].copy()


@pytest.mark.parametrize(
    ("example", "others"),
    [
        ({"width": 8}, [{"width": 47}, {"width": 50}]),
        ({"width": 8, "height": 8, "energy": "forward"}, [{"width": 48, "height": 37}]),
        ({"height": 10}, [{"height": 44}]),
    ],
)
def test_one_export_carves_to_any_size(example, others):
    exported = tw.export(tw.carve, PHOTO[:9, :9].copy(), target="wgsl", **example)
    for sizes in others:
        wanted = {f"result_{name}": size for name, size in sizes.items()}
        (got,) = results_of(exported, {"img": PHOTO}, **wanted)
        assert_array_equal(got, tw.carve(PHOTO, **example | sizes))


@pytest.mark.parametrize(("language", "axis"), [("metal", "width"), ("wgsl", "height")])
def test_carving_takes_textures_directly(language, axis):
    img = np.dstack([PHOTO, PHOTO[::-1, :, 0]])
    exported = tw.export(
        tw.carve, img[:20, :30].copy(), target=language, textures=True, **{axis: 8}
    )
    assert len(exported.kernels) == 7
    (got,) = results_of(exported, {"img": img}, **{f"result_{axis}": 37})
    assert_array_equal(got, tw.carve(img, **{axis: 37}))


def test_a_mask_of_one_row_stands_for_every_row():
    keep = np.arange(50)[None] % 7 < 3
    expected = tw.carve(PHOTO, 45, keep=keep.repeat(40, 0))
    assert_array_equal(tw.carve(PHOTO, 45, keep=keep), expected)
    exported = tw.export(tw.carve, PHOTO[:9, :9].copy(), 8, keep=keep[:, :9], target="wgsl")
    assert_array_equal(
        *results_of(exported, {"img": PHOTO, "keep": keep}, result_width=45), expected
    )


@pytest.mark.parametrize(
    ("width", "sizes", "words"),
    [
        (8, {"width": 20, "result_width": 21}, "result_width <= width"),
        (8, {"width": 70_000, "result_width": 21}, "width <= 65536"),
        (10, {"width": 20, "result_width": 19}, "result_width > width"),
        (10, {"width": 20, "result_width": 31}, "result_width <= width \\+ max"),
    ],
)
def test_sizes_that_need_other_passes_are_refused(width, sizes, words):
    exported = tw.export(tw.carve, PHOTO[:9, :9].copy(), width, target="metal")
    for check in exported.pack, exported.in_order:
        with pytest.raises(tw.ArgumentError, match=words):
            check(**sizes)
