"""GLSL and HLSL exports are run, from their descriptions alone, and compared with the CPU."""

import re

import numpy as np
import pytest

import tilewise as tw
from tests.language import test_language, test_random_programs
from tests.support import direct3d, opengl
from tests.support.kernel_examples import EXAMPLES
from tests.support.reference import MODES, assert_close, random_image
from tests.tools.test_export import COLOUR, GREY, edges, rotate_and_count, sized
from tilewise.tools.selftest import LIBRARY_ARGUMENTS, image_parameter


def run_glsl(exported, inputs, **changed):
    for launch in exported.kernels:
        direct3d.glslang(exported.shaders[launch.entry], "frag")
    return opengl.run(exported, inputs, **changed)


RUN = {"glsl": run_glsl, "hlsl": direct3d.run}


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


@pytest.mark.parametrize("seed", test_random_programs.SEEDS[::4])
def test_random_functions(seed):
    language = "glsl" if seed % 8 else "hlsl"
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


@pytest.mark.parametrize(
    ("language", "name"),
    [*(("glsl", e) for e in LIBRARY_ARGUMENTS), *(("hlsl", e) for e in [*LIBRARY_ARGUMENTS][::4])],
)
def test_every_library_function(language, rng, name):
    function, options = getattr(tw, name), LIBRARY_ARGUMENTS[name]
    image, img = image_parameter(function), random_image(rng, (37, 45, 3), "u1")
    exported = tw.export(function, target=language, **{image: COLOUR}, **options)
    inputs = {image: img, "matrix1": options.get("matrix"), **options}  # a reserved word
    exact = function(**{image: img}, **options)
    result = pixels(RUN[language](exported, inputs, **sized(img))["result"], exact)
    np.testing.assert_allclose(
        result, exact, atol=1 if exact.dtype == "u1" else 2e-5 * abs(exact).max()
    )


def test_what_the_languages_lack_is_exact(language, rng):
    @tw.stencil
    def lacking(high, low, narrow, wide):
        value, count = np.int64(high[0, 0]) << 32 | low[0, 0], low[0, 1] & 63
        divisor = (high[0, 1] >> (count & 31)) | 1
        mixed = (value >> count) ^ (value // divisor) ^ (value * 3 + wide) ^ (value << count)
        small = high[0, 0] // divisor ^ high[0, 0] % divisor ^ np.int8(high[0, 0]) ^ narrow
        floats = np.float32(value >> count) % np.float32(divisor)
        ones = np.bitwise_count(value) + np.bitwise_count(high[0, 1]) * 100
        return np.int32(mixed ^ (mixed >> 32)), np.int32(small), floats, np.int32(ones)

    high, low = (rng.integers(0, 1 << 32, (8, 40), "u4").view(each) for each in ("i4", "u4"))
    numbers = {"narrow": np.int16(-5), "wide": np.int64(-(3 << 40) - 7)}
    exported = tw.export(lacking, high, low, np.int16(1), np.int64(-1 << 42), target=language)
    results = RUN[language](exported, {"high": high, "low": low}, **numbers)
    outputs = (each.name for each in exported.buffers if each.role == "output")
    for name, exact in zip(outputs, lacking(high, low, **numbers), strict=True):
        np.testing.assert_array_equal(pixels(results[name], exact), exact, name)


def test_nan_and_infinity_are_kept(language):
    @tw.stencil
    def odd(img):
        return -1.0 if np.isnan(img[0, 1]) else min(img[0, 0], img[0, 2]) + (img[0, 0] != img[0, 0])

    img = np.array([[1, 2, np.nan, 4, np.inf, 5, np.inf, -np.inf, 0, 3]] * 2, "f4")
    np.testing.assert_array_equal(*computed(language, odd, img))


@tw.stencil
def look_up(index, table: tw.Table):
    return table[index[0, 0]]


def test_a_table_of_a_million_entries_in_glsl(rng):
    exported = tw.export(look_up, GREY.astype("i4"), np.zeros(1_000_000, "f4"), target="glsl")
    assert "GL_R32F texture" in str(exported)
    for length in (1_000_000, 20_001):
        table, index = random_image(rng, (length,)), rng.integers(0, length, (30, 50), "i4")
        index[0, :4] = 0, 2047, 2048, length - 1
        inputs = {"index": index, "table": table}
        result = run_glsl(exported, inputs, table_extent0=length, **sized(index))["result"]
        np.testing.assert_array_equal(result[..., 0], table[index])


def test_a_larger_table_has_longer_rows():
    exported = tw.export(look_up, GREY.astype("i4"), np.zeros(1 << 24, "u1"), target="glsl")
    (table,) = (each for each in exported.buffers if each.table_shape)
    assert [size(**exported.parameters) for size in table.shape] == [4096, 4096]


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "i8", bool])
def test_tables_of_any_type(language, rng, dtype):
    made = rng.random(700, "f4")

    @tw.stencil(dtype="f4")
    def both(img, table: tw.Table):
        return np.float32(table[img[0, 0] % 50, img[0, 0] // 50]) + made[img[0, 1] % 700]

    img = rng.integers(0, 3000, (9, 20), "u2")
    table = rng.integers(-2, 3, (50, 60)).astype(dtype)
    exported = tw.export(both, img, table, target=language)
    result = RUN[language](exported, {"img": img, "table": table})["result"]
    assert_close(pixels(result, img), both(img, table))


def test_users_names_break_nothing(language, rng):
    def body(sample, gl_img, step, linear, main):
        texture, mad, vec2, float2 = sample[0, 1] * step, gl_img[0, 0] + linear, main / 3, step / 7
        return texture * texture + mad * mad + vec2 * vec2 + float2 * float2

    body.__name__ = body.__qualname__ = "#if 0 \\\n速度"
    img = random_image(rng, (9, 20))
    args = (img, img, 2.0, 3.0, 4.0)
    exported = tw.export(tw.stencil(body), *args, target=language)
    result = RUN[language](exported, {each.name: img for each in exported.buffers[:2]})["result"]
    assert_close(pixels(result, img), tw.stencil(body)(*args))
    assert "linear" in tw.export(tw.stencil(body), *args, target="metal").parameters


def test_threadgroup_memory_sized_at_launch_in_hlsl(rng):
    example, launch = np.zeros((8, 8), "u1"), rotate_and_count[(1, 1), (8, 8)]
    exported = tw.export(launch, example, example.copy(), np.zeros(1, "i4"), 1, target="hlsl")
    img = random_image(rng, (16, 24), "u1")
    sizes = {f"{array}_{axis}": n for array in ("img", "out") for axis, n in sized(img).items()}
    arrays = {"img": img, "counts": np.zeros(1, "i4")}
    results = direct3d.run(exported, arrays, groups_x=3, groups_y=2, pad=5, **sizes)
    turned = img.reshape(2, 8, 3, 8).transpose(0, 3, 2, 1).reshape(16, 24)
    np.testing.assert_array_equal(results[exported.buffers[1].name], turned)
    assert results["counts"][0] == (img > 128).sum()


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (tw.fuse(lambda img: tw.scan(img, "sum", 1, dtype="u4")), (5, 3000), "u1"),
        (tw.fuse(lambda img: tw.tile_reduce(img, (8, 8), "or")), (37, 45), "u2"),
        (tw.fuse(lambda img: img @ tw.transpose(img)), (70, 33), "f4"),
        (tw.fuse(lambda img: tw.carve(img, width=20)), (17, 24, 3), "u1"),
        (tw.fuse(lambda img: tw.median(img, 17)), (20, 40), "u2"),
    ],
)
def test_operations_in_hlsl(rng, function, shape, dtype):
    img = random_image(rng, shape, dtype)
    exported = tw.export(function, img, target="hlsl", name="own")
    assert_close(direct3d.run(exported, {"img": img})["result"], function(img))
    header = re.sub(r",\n// +", ", ", str(exported))
    for launch in exported.kernels:
        listed = re.search(rf"(?s){launch.entry}: .*?bindings: ([^\n]*)", header)[1]
        for slot, name in zip(launch.slots, launch.arguments, strict=True):
            register = re.search(rf" {slot.name} : register\((\w+)\)", header)[1]
            assert f"{register} {name}" in listed.split(", ")


def test_a_gaussian_is_two_passes_in_glsl(rng):
    exported, img = (
        tw.export(tw.gaussian, COLOUR, 2.0, target="glsl"),
        random_image(rng, (9, 70, 3), "u1"),
    )
    assert [len(each.attachments) for each in exported.kernels] == [1, 1]
    assert "EXT_color_buffer_float" in str(exported)
    assert "EXT_" not in str(tw.export(tw.median, COLOUR, 3, target="glsl"))
    direct3d.glslang(exported.shaders["vertex"], "vert")
    direct3d.glslang(str(exported), "frag")
    result = run_glsl(exported, {"img": img}, **sized(img))["result"]
    assert_close(result[..., :3], tw.gaussian(img, 2.0, dtype="f8"))


@pytest.mark.parametrize(
    ("language", "form"), [("glsl", {}), ("hlsl", {}), ("hlsl", {"textures": True})]
)
def test_a_fluid(language, form):
    options = {"viscosity": 0.1, "iterations": 5}
    exported = tw.export(tw.Fluid((8, 8), **options).step, 1.0, target=language, **form)
    fluid = tw.Fluid((21, 37), **options)
    fluid.splat((10, 12), 6, velocity=(1, 3), dye=(1, 0.5, 0))
    fields = {"velocity": fluid.velocity, "dye": fluid.dye}
    results = RUN[language](exported, fields, **sized(fluid.dye))
    fluid.step(1.0)
    for each in (each for each in exported.buffers if each.replaces):
        exact = getattr(fluid, each.replaces)
        np.testing.assert_allclose(pixels(results[each.name], exact), exact, atol=1e-5)


def test_state_in_hlsl(rng):
    subtractor, scene, arrays = tw.MOG2(), random_image(rng, (9, 21, 3), "u1"), {}
    exported = tw.export(subtractor.apply, scene, target="hlsl", textures=True)
    for number in range(1, 5):
        frame = np.where(rng.random((9, 21, 1)) < 0.2, 255 - scene, scene)
        arrays = direct3d.run(exported, {**arrays, "frame": frame}, rate=0.5 / number, restart=0)
        np.testing.assert_array_equal(arrays.pop("result")[..., 0], subtractor.apply(frame))


def test_a_sampler_is_right_to_its_precision(language, rng):
    @tw.stencil(mode="wrap", dtype="f4")
    def zoom(img):
        y, x = tw.position()
        return img.sample(y * 0.7 - 2, x * 1.3)

    img = random_image(rng, (19, 37, 3), "u1")
    exported = tw.export(zoom, img, target=language, textures=True, sampler=True)
    assert exported.buffers[0].sampler["magFilter"] == "linear"
    result = RUN[language](exported, {"img": img})["result"]
    np.testing.assert_allclose(result[..., :3], zoom(img), atol=2)


@pytest.mark.parametrize(
    ("function", "args", "options", "message"),
    [
        (tw.sobel, [GREY], {"stage": "compute"}, "no compute shaders"),
        (tw.sobel, [GREY.astype("f8")], {}, "no texture"),
        (tw.tile_reduce, [GREY.astype("u4"), (8, 8), "or"], {}, 'but "glsl"'),
        (tw.scan, [GREY, "sum", 1], {}, 'but "glsl"'),
        (tw.matmul, [GREY, GREY.T], {}, 'but "glsl"'),
        (rotate_and_count[1, 1], [GREY], {}, 'but "glsl"'),
    ],
)
def test_what_a_pixel_shader_cannot_do_is_refused(function, args, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.export(function, *args, target="glsl", **options)
