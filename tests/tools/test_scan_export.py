"""Exported scans and integral images, run at other sizes than the example's."""

import re

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts
from tests.support.reduction_examples import assert_same

FORMS = {
    "wgsl": (hosts.run_wgsl, {"target": "wgsl"}),
    "apple4": (hosts.run_metal, {"target": "metal", "family": "apple4"}),
    "apple7": (hosts.run_metal, {"target": "metal", "family": "apple7"}),
}


def run(form, function, example, *arguments, **keywords):
    """Exports `function`, and returns a function that runs it on an array of any size."""
    host, options = FORMS[form]
    exported = tw.export(function, example, *arguments, **keywords, **options)
    given = exported.buffers[0]

    def on(array):
        pairs = zip(map(str, given.shape), array.shape, strict=True)
        sizes = {name: extent for name, extent in pairs if name in exported.parameters}
        return host(exported, {given.name: array}, **sizes)["result"]

    return on


def lines_of_code(exported):
    text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", str(exported))
    return sum(bool(line.strip()) for line in text.splitlines())


@pytest.mark.parametrize("form", FORMS)
def test_a_prefix_sum_of_any_length(rng, form):
    summed = run(form, tw.scan, np.zeros(100, "i4"), dtype="i4")
    for length in (1, 3840, 3841, 11_111):
        x = rng.integers(-(2**31), 2**31, length, "i4")
        assert_same(summed(x), x.cumsum(dtype="i4"))


def test_a_piece_of_a_long_prefix_sum_has_several_tiles(rng):
    x = rng.integers(0, 256, 4_000_001, "u1")
    summed = run("wgsl", tw.scan, x[: 2**20 + 1], dtype="u4", exclusive=True)
    assert_same(summed(x), x.cumsum(dtype="u4") - x)


@pytest.mark.parametrize("form", ["wgsl", "apple7"])
@pytest.mark.parametrize(
    ("example", "axis", "sizes"),
    [
        ((8, 8), 1, (3, 2500)),
        ((8, 8), 0, (300, 37)),
        ((9000, 10), 1, (70, 29)),
        ((40_000, 2), 1, (300, 5)),
        ((40_000, 5), 0, (2500, 11)),
        ((3, 40_000), 1, (2, 8000)),
        ((8, 8, 3), 1, (2, 1400, 3)),
        ((2, 8, 8), 1, (3, 270, 13)),
    ],
)
def test_rows_and_columns(rng, form, example, axis, sizes):
    x = rng.integers(0, 1 << 20, sizes, "i4") + np.indices(sizes, "i4")[axis] * 1000
    highest = run(form, tw.scan, np.zeros(example, "i4"), "max", axis)
    assert_same(highest(x), np.maximum.accumulate(x, axis))


def then(first, second):
    return [first[0] * second[0], second[0] * first[1] + second[1]]


@pytest.mark.parametrize("form", FORMS)
def test_an_operation_that_does_not_commute_keeps_its_order(rng, form):
    maps = np.stack([rng.choice([-1, 1], 6000), rng.integers(-9, 9, 6000)], -1).astype("f4")
    options = {"identity": (1, 0), "exclusive": True}
    composed = run(form, tw.scan, maps[:9], then, 0, **options)
    np.testing.assert_array_equal(composed(maps), tw.scan(maps, then, 0, **options))


@pytest.mark.parametrize("form", ["wgsl", "apple7"])
@pytest.mark.parametrize(
    ("dtype", "batch", "channels"), [("i4", (), ()), ("u8", (), (3,)), ("f4", (2,), (4,))]
)
def test_an_integral_image(rng, form, dtype, batch, channels):
    layout = "N" * len(batch) + "HW" + "C" * len(channels)
    example = np.zeros((*batch, 8, 8, *channels), "f4" if dtype == "f4" else "u1")
    table = run(form, tw.integral, example, dtype=dtype, layout=layout)
    for size in ((1, 1), (19, 501)):
        img = rng.integers(0, 256, (*batch, *size, *channels)).astype(example.dtype)
        assert_same(table(img), img.cumsum(len(batch), dtype).cumsum(len(batch) + 1, dtype))


@pytest.mark.parametrize("form", ["wgsl", "apple7"])
def test_a_summed_area_table_goes_from_a_texture_to_a_texture(rng, form):
    host, options = FORMS[form]
    img = rng.integers(0, 256, (19, 201, 4), "u1")
    exported = tw.export(tw.integral, img[:8, :8], dtype="u4", textures=True, **options)
    assert [each.format for each in exported.buffers] == ["rgba8unorm", "rgba32uint", None, None]
    result = host(exported, {"img": img}, height=19, width=201)["result"]
    assert_same(result, img.cumsum(0, "u4").cumsum(1, "u4"))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_texture_is_scanned_in_one_launch_with_its_channels_in_a_texel(rng, axis):
    img = rng.integers(0, 256, (70, 131, 4), "u1")
    exported = tw.export(tw.scan, img[:8, :8], "xor", axis, textures=True, target="wgsl")
    assert len(exported.launches) == 1
    result = hosts.run_wgsl(exported, {"x": img}, height=70, width=131)["result"]
    assert_same(result, np.bitwise_xor.accumulate(img, axis))


def test_an_integral_of_large_pixels_fits_the_least_threadgroup_memory(rng):
    @tw.fuse
    def levels(img):
        return tw.integral([img >> shift for shift in range(8)])

    img = rng.integers(0, 256, (11, 37), "u1")
    assert_same(run("wgsl", levels, img[:8, :8])(img), levels(img))


def test_a_long_scan_of_bits_fits_the_least_threadgroup_memory(rng):
    x = (rng.random(9000) < 0.001) * (1 << rng.integers(0, 31, 9000, "i4"))
    assert_same(run("wgsl", tw.scan, x[:9], "or")(x), np.bitwise_or.accumulate(x))


def test_a_float_sum_is_accurate(rng):
    x = rng.random(100_001, np.float32)
    np.testing.assert_allclose(run("wgsl", tw.scan, x[:9])(x), x.cumsum(dtype="f8"), rtol=1e-6)


@pytest.mark.parametrize("language", ["metal", "wgsl", "cuda"])
def test_a_prefix_sum_keeps_its_loops(language):
    exported = tw.export(tw.scan, np.zeros(9, "u4"), dtype="u4", target=language)
    assert len(exported.launches) == 2
    assert lines_of_code(exported) < 150
