"""Exports on textures and on whole pixels are run, at other sizes than the example's."""

import dataclasses
import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.support import hosts
from tests.support.reference import assert_close, random_image

RUN = {"wgsl": hosts.run_wgsl, "metal": hosts.run_metal}
LANGUAGES = pytest.mark.parametrize("language", RUN)
TEXTURES, FRAGMENT = {"textures": True}, {"stage": "fragment"}


def run(exported, arrays, **numbers):
    """The outputs, without the components that a texel has to spare."""
    for buffer in (each for each in exported.buffers if each.name in arrays):
        pairs = zip(map(str, buffer.shape), arrays[buffer.name].shape, strict=False)
        numbers |= {size: extent for size, extent in pairs if size in exported.parameters}
    found = RUN[exported.target](exported, arrays, **numbers)
    return [
        found[each.name][..., slice(each.channels) if each.channels > 1 else 0]
        if each.format
        else found[each.name]
        for each in exported.buffers
        if "output" in each.role
    ]


def exported_for(function, img, *args, target="wgsl", **options):
    example = np.zeros((8, 8, *img.shape[2:]), img.dtype)
    return tw.export(function, example, *args, target=target, **options)


def formats(exported):
    return [each.format for each in exported.buffers]


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


@tw.stencil
def difference(img, gain):
    return img[0, 1] * gain - img[-1, 0]


@LANGUAGES
def test_a_normalised_store_rounds_ties_to_even_clamps_and_drops_nan(language):
    img = np.array([[0.5, 1.5, 2.5, 254.5, 255.5, -0.6, 1e30, np.inf, -np.inf, np.nan]], "f4")
    copy = tw.stencil(lambda img: img[0, 0], dtype="u1")
    exported = exported_for(copy, img, target=language, **TEXTURES)
    assert "saturate" not in str(exported)
    assert run(exported, {"img": img})[0].tolist() == [[0, 2, 2, 254, 255, 0, 255, 255, 0, 0]]


@pytest.mark.parametrize("form", [TEXTURES, FRAGMENT])
def test_wgsl_rounds_halves_itself(rng, form):
    img = (random_image(rng, (9, 33, 4)) * 10.0 ** rng.integers(-9, 3, (9, 33, 4))).astype("f2")
    exported = exported_for(difference, img, 1024.0, dtype="f2", **form)
    assert_same(run(exported, {"img": img})[0], difference(img, 1024.0, dtype="f2"))


@pytest.mark.parametrize(
    ("language", "dtype", "channels", "declared"),
    [
        ("metal", "u1", 4, "const device uchar4* img"),
        ("metal", "f4", 3, "const device packed_float3* img"),
        ("wgsl", "f4", 4, "img: array<vec4<f32>>"),
        ("wgsl", "f4", 3, "img: array<f32>"),
        ("wgsl", "u1", 4, "result: array<u32>"),
        ("wgsl", "i1", 4, "result: array<u32>"),
        ("wgsl", "i2", 2, "result: array<u32>"),
        ("wgsl", "f2", 4, "result: array<vec2<u32>>"),
        ("wgsl", "u1", 2, "result: array<atomic<u32>>"),
    ],
)
def test_interleaved_channels_move_as_pixels(dawn, rng, language, dtype, channels, declared):
    img = random_image(rng, (11, 37, channels), dtype)
    exported = exported_for(difference, img, 2.0, target=language, dtype=dtype)
    assert declared in str(exported)
    assert language == "metal" or dawn.complaint(exported) is None
    assert_same(run(exported, {"img": img})[0], difference(img, 2.0, dtype=dtype))


@LANGUAGES
def test_a_resampling_kernel_keeps_a_tile_of_pixels(rng, language):
    example = np.zeros((512, 512, 3), "u1")
    exported = tw.export(tw.pyr_down, example, target=language)
    assert exported.launches[0].threadgroup[1] > 1 < exported.launches[0].threadgroup_bytes
    for shape in ((1, 1, 3), (37, 70, 3)):
        img = random_image(rng, shape, "u1")
        assert_same(run(exported, {"img": img})[0], tw.pyr_down(img))


def test_a_large_median_takes_its_channels_in_one_kernel():
    assert len(exported_for(tw.median, np.zeros((8, 8, 3), "u1"), 15).kernels) == 1


def test_pixels_of_another_sample(rng):
    def moved(img):
        return img[::-1, 1:] + img[0, :-1]

    exported = tw.export(tw.fuse(moved), np.zeros((2, 8, 8, 2), "f4"), target="wgsl")
    img = random_image(rng, (3, 5, 7, 2))
    assert_same(run(exported, {"img": img})[0], moved(img))


@tw.sweep
def least_cost(above, energy):
    return energy[0, 0] + min(above[-1], above[0], above[1])


@tw.stencil
def looked_up(img, table: tw.Table):
    return table[img[0, 0] % 5]


OPERATIONS = {
    "a scan along rows": (lambda img: tw.scan(img * 1.0, "sum", 1), (3,)),
    "a scan down columns": (lambda img: tw.scan(img * 1.0, "sum", 0), ()),
    "a scan across channels": (lambda img: tw.scan(img * 1.0, "sum", 2), (3,)),
    "an integral": (lambda img: tw.integral(img, dtype="u4"), ()),
    "a sweep": (lambda img: least_cost(img * 1.0), ()),
    "a sweep sideways": (lambda img: least_cost(img * 1.0, axis=1), (2,)),
    "a mean": (lambda img: img - img.mean((0, 1)), (3,)),
    "a product": (lambda img: (img * 1.0) @ (img * 1.0).T, ()),
    "a large median": (lambda img: tw.median(img, 15), (2,)),
    "a table": (lambda img: looked_up(img, np.cumsum(img[0] * 1.0)), ()),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_take_textures(dawn, rng, name):
    body, channels = OPERATIONS[name]
    function, img = tw.fuse(body), random_image(rng, (21, 70, *channels), "u1")
    exported = exported_for(function, img, **TEXTURES)
    assert all(each.format for each in exported.buffers if each.role != "temporary")
    assert dawn.complaint(exported) is None
    assert_close(run(exported, {"img": img})[0], function(img))


@tw.stencil
def spread(img):
    return tw.maximum(img[0, -1], img[1, 0]) // 2 + img[0, 0] // 2


@LANGUAGES
def test_a_fragment_export_takes_several_draws_and_loops_of_them(dawn, rng, language):
    function = tw.fuse(lambda img: tw.gaussian(tw.iterate(spread, 3, img), 1.0))
    img = random_image(rng, (19, 37, 3), "u1")
    exported = exported_for(function, img, target=language, **FRAGMENT)
    assert all(formats(exported))
    assert all(each.attachments and not each.groups for each in exported.kernels)
    assert language == "metal" or dawn.complaint(exported) is None
    assert_close(run(exported, {"img": img})[0], function(img))


def test_a_gaussian_is_two_draws():
    exported = exported_for(tw.gaussian, np.zeros((8, 8), "f4"), 2.0, **FRAGMENT)
    first, second = exported.launches
    assert first.attachments == second.arguments[:1]
    assert second.attachments == (exported.buffers[1].name,)


def test_a_chain_of_resamplings_is_not_inlined_into_one_draw(rng):
    eighth = tw.fuse(lambda img: tw.pyr_down(tw.pyr_down(tw.pyr_down(img))))
    exported = tw.export(eighth, np.zeros((512, 512), "u1"), target="wgsl", **FRAGMENT)
    assert len(exported.launches) > 1
    img = random_image(rng, (37, 70), "u1")
    assert_same(run(exported, {"img": img})[0], eighth(img))


def test_one_draw_for_each_size(rng):
    levels = tw.fuse(lambda img: (img + 1, img[::2]))
    img = random_image(rng, (9, 21))
    results = run(exported_for(levels, img, **FRAGMENT), {"img": img})
    for result, expected in zip(results, levels(img), strict=True):
        assert_same(result, expected)


@tw.kernel
def brighten(img, out, marks, counts):
    y, x = tw.position()
    for channel in range(img.shape[2]):
        out[y, x, channel] = img[y, x + 1, channel] // 2 + 100
    marks[y, x, 0] = 1
    tw.atomic_add(counts, (y % 2, 0), 1)


@LANGUAGES
def test_an_explicit_kernel_has_textures_where_it_can(dawn, rng, language):
    example = np.zeros((8, 8, 3), "u1")
    examples = example, example.copy(), example.copy(), np.zeros((2, 2), "i4")
    exported = tw.export(brighten[(1, 1), (8, 8)], *examples, target=language, **TEXTURES)
    assert formats(exported) == ["rgba8unorm", "rgba8unorm", None, None]
    assert "marks stays a buffer" in str(exported)
    assert language == "metal" or dawn.complaint(exported) is None
    img = random_image(rng, (13, 21, 3), "u1")
    arrays = {"img": img, "out": img * 0, "marks": img * 0, "counts": examples[-1]}
    out, marks, counts = run(exported, arrays, groups_x=3, groups_y=2)
    assert_same(out, np.pad(img[:, 1:], ((0, 0), (0, 1), (0, 0))) // 2 + 100)
    assert (marks == [1, 0, 0]).all()
    assert counts.tolist() == [[192, 0], [192, 0]]


@tw.kernel
def accumulate(img, total):
    tile = tw.load_tile(img, halo=1, mode="wrap")
    y, x = tw.thread_position()
    total[tw.position()] += tile[y, x + 1]


def test_what_a_kernel_both_reads_and_writes_stays_a_buffer(rng):
    img, total = random_image(rng, (2, 13, 21))
    exported = tw.export(accumulate[(2, 3), (8, 8)], img, total, target="wgsl", **TEXTURES)
    assert formats(exported) == ["r32float", None]
    assert_same(run(exported, {"img": img, "total": total})[0], total + np.roll(img, 1, 0))


@LANGUAGES
def test_mog2_keeps_its_model_between_frames(rng, language):
    subtractor, scene = tw.MOG2(), random_image(rng, (9, 21, 3), "u1")
    exported = exported_for(subtractor.apply, scene, target=language, **TEXTURES)
    assert formats(exported) == ["rgba8unorm", None, None, "rgba8unorm"]
    assert [each.name for each in exported.buffers if each.is_state] == ["model", "live"]
    state = {}
    for number in range(1, 6):
        frame = np.where(rng.random((9, 21, 1)) < 0.2, 255 - scene, scene)
        arrays = {"frame": frame, **state}
        state["model"], state["live"], mask = run(exported, arrays, rate=0.5 / number, restart=0)
        assert_same(mask, subtractor.apply(frame))


@pytest.mark.parametrize("form", [TEXTURES, FRAGMENT])
def test_a_fluid_is_all_textures_and_its_results_replace_its_fields(dawn, form):
    options = {"viscosity": 0.1, "iterations": 5}
    exported = tw.export(tw.Fluid((8, 8), **options).step, 1.0, target="wgsl", **form)
    assert all(formats(exported))
    assert [each.replaces for each in exported.buffers if each.is_state] == [
        None, None, "velocity", "dye"
    ]  # fmt: skip
    assert dawn.complaint(exported) is None
    fluid = tw.Fluid((21, 37), **options)
    fluid.splat((10, 12), 6, velocity=(1, 3), dye=(1, 0.5, 0))
    velocity, dye = run(exported, {"velocity": fluid.velocity, "dye": fluid.dye})
    fluid.step(1.0)
    np.testing.assert_allclose(velocity, fluid.velocity, atol=1e-5)
    np.testing.assert_allclose(dye, fluid.dye, atol=1e-5)


def test_what_a_method_keeps_must_suit_its_results():
    @tw.method(keeps=("img",))
    def step(img):
        yield functools.partial(difference, img, 0.5)

    with pytest.raises(tw.ArgumentError, match="shape and type of the result"):
        tw.export(step, np.zeros((8, 8), "u1"), target="wgsl")
    with pytest.raises(tw.ArgumentTypeError, match="tuple of parameters' names"):
        tw.method(keeps="img")


@tw.stencil
def zoom(img, method: tw.Const):
    y, x = tw.position()
    return img.sample(y * 1.4 - 6.35, x * 1.6 - 9.15, method=method)


@pytest.mark.parametrize(
    ("language", "dtype", "method", "mode"),
    [
        ("metal", "u1", "linear", "nearest"),
        ("metal", "f2", "linear", ("wrap", "reflect")),
        ("wgsl", "u1", "linear", ("reflect", "wrap")),
        ("wgsl", "f2", "linear", "nearest"),
        ("wgsl", "u1", "nearest", "wrap"),
    ],
)
def test_a_sampler_is_right_to_its_precision(dawn, rng, language, dtype, method, mode):
    img = random_image(rng, (19, 37, 3), "u1").astype(dtype)
    options = {"mode": mode, "dtype": "f4"}
    exported = exported_for(zoom, img, method, target=language, sampler=True, **TEXTURES, **options)
    assert exported.buffers[0].sampler["magFilter"] == method
    assert "img.read" not in str(exported) and "textureLoad" not in str(exported)
    assert language == "metal" or dawn.complaint(exported) is None
    error = 2 * (method == "linear")
    np.testing.assert_allclose(
        run(exported, {"img": img})[0], zoom(img, method, **options), atol=error
    )


@pytest.mark.parametrize(("dtype", "mode"), [("f4", "nearest"), ("u1", "mirror")])
def test_what_no_sampler_can_do_is_computed(rng, dtype, mode):
    img = random_image(rng, (9, 21), dtype)
    exported = exported_for(zoom, img, "linear", sampler=True, mode=mode, **TEXTURES)
    assert "No sampler is used" in str(exported)
    np.testing.assert_allclose(
        run(exported, {"img": img})[0], zoom(img, "linear", mode=mode), atol=2e-3
    )


@pytest.mark.parametrize(
    ("function", "channels", "dtype"),
    [
        (tw.fuse(lambda img: tw.gaussian(img, 1.0)), (4,), "u1"),
        (tw.fuse(lambda img: difference(img[1:, ::2], 2.0)), (3,), "f4"),
        (tw.fuse(lambda img: tw.scan(img * 1.0, "sum", 1)), (), "u1"),
    ],
)
def test_rows_may_lie_apart(rng, function, channels, dtype):
    img = random_image(rng, (11, 37, *channels), dtype)
    exported = exported_for(function, img, row_strides=True)
    for strides in ({}, {"img_row_stride": 160, "result_row_stride": 172}):
        assert_close(run(exported, {"img": img}, **strides)[0], function(img))


@pytest.mark.parametrize("stride", [36, 42])
def test_a_row_stride_holds_a_row_of_whole_pixels(stride):
    exported = exported_for(tw.sobel, np.zeros((8, 8, 4), "u1"), row_strides=True)
    with pytest.raises(tw.ArgumentError, match="img_row_stride"):
        exported.pack(width=10, img_row_stride=stride)


def test_an_explicit_kernel_takes_row_strides(rng):
    img, total = random_image(rng, (2, 13, 21))
    exported = tw.export(accumulate[(2, 3), (8, 8)], img, total, target="wgsl", row_strides=True)
    (result,) = run(exported, {"img": img, "total": total}, total_row_stride=32)
    assert_same(result, total + np.roll(img, 1, 0))


@pytest.mark.parametrize(
    ("language", "form"), [("metal", TEXTURES), ("wgsl", TEXTURES), ("wgsl", {"row_strides": True})]
)
def test_the_planes_of_nv12_go_in_as_they_are(rng, language, form):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "nv12.py"))
    convert = example["nv12_to_batch"]
    planes = np.zeros((1, 16, 16), "u1"), np.zeros((1, 8, 8, 2), "u1")
    exported = tw.export(convert, *planes, (12, 14), 8, target=language, **form)
    planar = {"luma": "r8unorm", "chroma": "rg8unorm"} if "textures" in form else {}
    buffers = (
        dataclasses.replace(e, format=planar.get(e.name, e.format)) for e in exported.buffers
    )
    exported = dataclasses.replace(exported, buffers=tuple(buffers))
    for frames, height, width in ((1, 18, 34), (2, 6, 4), (1, 45, 27)):
        luma = random_image(rng, (frames, height, width), "u1")
        chroma = random_image(rng, (frames, (height + 1) // 2, (width + 1) // 2, 2), "u1")
        strides = {f"{name}_row_stride": 64 for name in ("luma", "chroma") if "row_strides" in form}
        (result,) = run(exported, {"luma": luma, "chroma": chroma}, **strides)
        result = np.moveaxis(result, 3, 1) if "textures" in form else result
        np.testing.assert_allclose(result, convert(luma, chroma, (12, 14), 8), atol=4e-3)


def test_a_draw_with_state_is_refused_for_that():
    with pytest.raises(tw.ArgumentError, match="reads and writes its state"):
        tw.export(tw.MOG2().apply, np.zeros((8, 8, 3), "u1"), target="wgsl", **FRAGMENT)


@LANGUAGES
@pytest.mark.parametrize("form", [{}, TEXTURES])
@pytest.mark.parametrize("mode", ["reflect", "mirror", "wrap", "nearest", "constant"])
@pytest.mark.parametrize(("dtype", "channels"), [("u1", (4,)), ("f4", ()), ("i2", (3,))])
def test_a_run_slides_a_window_down_its_column(rng, language, form, mode, dtype, channels):
    options = {"mode": mode, "cval": 7}
    for shape in ((3, 90), (21, 5)):
        img = random_image(rng, (*shape, *channels), dtype)
        exported = exported_for(tw.gaussian, img, 2.0, target=language, **form, **options)
        assert "window[" in str(exported)
        assert len(exported.launches) == 1
        expected = ndimage.gaussian_filter(img.astype("f8"), 2.0, axes=(0, 1), **options)
        slack = 1e-5 if dtype == "f4" else 0.52
        np.testing.assert_allclose(run(exported, {"img": img})[0], expected, atol=slack)


@pytest.mark.parametrize("form", [{}, TEXTURES])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2"])
def test_a_median_sorts_unsigned_pixels_in_16_bits(rng, form, dtype):
    img = random_image(rng, (11, 37, 4), dtype)
    exported = exported_for(tw.median, img, 3, target="metal", **form)
    assert ("const ushort4 low" in str(exported)) == (dtype != "i2")
    assert_same(run(exported, {"img": img})[0], ndimage.median_filter(img, (3, 3, 1)))


def test_the_first_image_has_the_plain_sizes():
    tinted = tw.stencil(lambda luma, chroma: luma[0, 0] + chroma.sample(*tw.position()))
    planes = np.zeros((8, 12), "u1"), np.zeros((4, 6, 2), "u1")
    sizes = {"width": 12, "height": 8, "chroma_width": 6, "chroma_height": 4}
    assert tw.export(tinted, *planes, target="metal").parameters == sizes
