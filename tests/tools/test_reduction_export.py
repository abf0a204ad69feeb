"""Exported reductions, run at other sizes than the example's."""

import re

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts, msl
from tests.support.reduction_examples import (
    assert_same,
    busy_tiles,
    edges,
    numpy_tiles,
    sparse_image,
)

RUN = {"wgsl": hosts.run_wgsl, "metal": hosts.run_metal}
FORMS = {
    "memory": (hosts.run_wgsl, {"target": "wgsl"}),
    "simd": (hosts.run_metal, {"target": "metal", "family": "apple7"}),
}
"""A target whose threads share through threadgroup memory, and one with SIMD-group operations."""
SIZES = ((70, 131), (1, 33))


def spots(rng, shape):
    return (rng.random(shape) < 0.001).astype("f4") * 900


@pytest.mark.parametrize("language", RUN)
def test_stencils_and_their_tiles_are_one_kernel(rng, language):
    exported = tw.export(busy_tiles, np.zeros((8, 8), "f4"), 20.0, target=language)
    assert len(exported.launches) == 1
    for height, width in SIZES:
        img = spots(rng, (height, width))
        arrays = RUN[language](exported, {"img": img}, height=height, width=width)
        pixels, tiles = (arrays[each.name] for each in exported.buffers if each.role == "output")
        assert_same(pixels, busy_tiles(img, 20.0)[0])
        assert_same(tiles, numpy_tiles(pixels, (32, 32), "or"))


@tw.fuse
def statistics(img):
    return img - img.mean((0, 1)), img.sum(1), tw.tile_reduce(img, (100, 3), "mean")


@pytest.mark.parametrize("language", RUN)
def test_sizes_follow_from_the_image_s(rng, language):
    exported = tw.export(statistics, np.zeros((8, 8, 3), "u1"), target=language)
    for height, width in (*SIZES, (210, 90)):
        img = sparse_image(rng, (height, width, 3), "u1")
        arrays = RUN[language](exported, {"img": img}, height=height, width=width)
        outputs = (arrays[each.name] for each in exported.buffers if each.role == "output")
        for result, expected in zip(outputs, statistics(img), strict=True):
            assert_same(result, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tile", "channels"), [((5, 15), ()), ((48, 64), ()), ((32, 32), (3,))])
def test_a_tile_s_floats_are_added_in_a_gpu_s_order(rng, form, tile, channels):
    img, (host, options) = rng.standard_normal((50, 131, *channels), "f4"), FORMS[form]
    exported = tw.export(tw.tile_reduce, img[:8, :8], tile, "sum", **options)
    result = host(exported, {"img": img}, height=50, width=131)["result"]
    np.testing.assert_array_equal(result, tw.tile_reduce(img, tile, "sum", device="simulator"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axis", [0, 1])
def test_an_axis_of_floats_is_added_in_a_gpu_s_order(rng, form, axis):
    x, (host, options) = rng.standard_normal((301, 451), "f4"), FORMS[form]
    result = host(tw.export(tw.reduce, x, "sum", axis, **options), {"x": x})
    np.testing.assert_array_equal(result["result"], tw.reduce(x, "sum", axis, device="simulator"))


def last_nonzero(a, b):
    return tw.where(b != 0, b, a)


@pytest.mark.parametrize("form", FORMS)
def test_an_operation_that_does_not_commute_keeps_its_order(rng, form):
    @tw.fuse
    def lasts(img):
        tiles = tw.tile_reduce(img, (3, 40), last_nonzero, identity=0)
        return tiles, tw.reduce(img, last_nonzero, 1, identity=0)

    img, (host, options) = sparse_image(rng, (7, 701), "i4"), FORMS[form]
    exported = tw.export(lasts, img[:4, :8], **options)
    arrays = host(exported, {"img": img}, height=7, width=701)
    outputs = (arrays[each.name] for each in exported.buffers if each.role == "output")
    for result, expected in zip(outputs, lasts(img), strict=True):
        assert_same(result, expected)


@pytest.mark.parametrize("form", FORMS)
def test_a_nan_makes_only_its_own_tile_s_maximum_nan(rng, form):
    img, (host, options) = rng.random((40, 70), "f4"), FORMS[form]
    img[35, 50] = np.nan
    exported = tw.export(tw.tile_reduce, img, 32, "max", **options)
    result = host(exported, {"img": img})["result"]
    assert_same(result, numpy_tiles(img, (32, 32), "max"))


def test_an_exported_sum_spreads_over_a_large_image():
    exported = tw.export(tw.reduce, np.zeros((8, 8), "f4"), "sum", target="cuda")
    assert exported.launches[0].groups[0](width=3840, height=2160) > 100


def test_the_image_may_be_a_texture(dawn, rng):
    exported = tw.export(
        tw.tile_reduce, np.zeros((8, 8, 3), "u1"), (8, 5), "sum", target="wgsl", textures=True
    )
    assert [each.format for each in exported.buffers] == ["rgba8unorm", None]
    assert not dawn.complaint(exported)
    img = sparse_image(rng, (21, 47, 3), "u1")
    result = hosts.run_wgsl(exported, {"img": img}, height=21, width=47)["result"]
    assert_same(result, numpy_tiles(img, (8, 5), "sum"))


@pytest.mark.parametrize("family", ["apple4", "apple7"])
def test_the_mean_of_a_texture(rng, family):
    img = rng.integers(0, 256, (70, 131, 4), "u1")
    options = {"target": "metal", "family": family, "textures": True}
    exported = tw.export(tw.reduce, img[:8, :8], "mean", (0, 1), **options)
    assert [each.format for each in exported.buffers] == ["rgba8unorm", None, None]
    result = hosts.run_metal(exported, {"x": img}, height=70, width=131)["result"]
    np.testing.assert_allclose(result, img.mean((0, 1)), rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "means"),
    [("apple4", "atomic_fetch_or_explicit"), ("apple6", "simd_shuffle"), ("apple7", "simd_or")],
)
def test_a_tile_or_uses_what_the_family_has(rng, family, means):
    flags = sparse_image(rng, (70, 131), "u4")
    options = {"target": "metal", "family": family, "textures": True}
    exported = tw.export(tw.tile_reduce, flags[:8, :8], 32, "or", **options)
    assert set(re.findall(r"\b(simd_\w+|atomic_fetch\w+)\(", str(exported))) == {means}
    result = hosts.run_metal(exported, {"img": flags}, height=70, width=131)["result"]
    assert_same(result, numpy_tiles(flags, (32, 32), "or"))


@tw.fuse
def flagged(img, level):
    strength = edges(img)
    return tw.tile_reduce(strength > level, (16, 24), "or"), strength


def test_a_fragment_shader_ors_each_tile_as_it_draws(dawn, rng):
    example = np.zeros((8, 8), "f4")
    exported = tw.export(flagged, example, 20.0, target="wgsl", stage="fragment")
    assert not dawn.complaint(exported)
    for height, width in SIZES:
        img = spots(rng, (height, width))
        arrays = hosts.run_wgsl(exported, {"img": img}, height=height, width=width)
        tiles, strength = flagged(img, 20.0)
        assert_same(arrays[exported.buffers[1].name], tiles)
        assert_same(arrays["strength"][..., 0], strength)
    msl.check(str(tw.export(flagged, example, 20.0, target="metal", stage="fragment")))


@pytest.mark.parametrize(("dtype", "channels"), [("u1", (3,)), ("i2", ()), ("u4", ())])
def test_a_fragment_shader_ors_integers(rng, dtype, channels):
    example = np.zeros((8, 8, *channels), dtype)
    exported = tw.export(tw.tile_reduce, example, (3, 5), "or", target="wgsl", stage="fragment")
    img = sparse_image(rng, (21, 47, *channels), dtype)
    result = hosts.run_wgsl(exported, {"img": img}, height=21, width=47)["result"]
    assert_same(result, numpy_tiles(img, (3, 5), "or"))


@pytest.mark.parametrize(
    "function",
    [lambda x: tw.tile_reduce(x, 8, "sum"), lambda x: tw.tile_reduce(x, 8, "or") + 1],
)
def test_a_fragment_shader_can_do_no_more_than_or(function):
    with pytest.raises(tw.ArgumentError, match='only take the "or"'):
        tw.export(tw.fuse(function), np.zeros((8, 8), "u1"), target="wgsl", stage="fragment")
