"""Exported source is run, at other sizes than the example's, and compared with the library."""

import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import tilewise as tw
from tests.language import test_language, test_random_programs
from tests.plan import test_fusion
from tests.support import hosts, msl
from tests.support.compiling import SAMPLES
from tests.support.kernel_examples import EXAMPLES
from tests.support.reference import MODES, assert_close, random_image
from tilewise import cli
from tilewise.runtime.cuda import nvrtc
from tilewise.schedule.schedules import Block, GpuSchedule
from tilewise.tools.selftest import LIBRARY_ARGUMENTS, image_parameter

RUN = {"wgsl": hosts.run_wgsl, "metal": hosts.run_metal}
GREY, COLOUR = np.zeros((480, 640), "f4"), np.zeros((480, 640, 3), "u1")


@pytest.fixture(params=RUN)
def language(request):
    return request.param


@tw.stencil
def edges(img, gain):
    gx = img[0, 1] - img[0, -1]
    gy = img[1, 0] - img[-1, 0]
    return tw.sqrt(gx * gx + gy * gy) * gain


@tw.stencil
def backwards(img):
    return img.at(*(-each for each in tw.position()))


def sized(img, layout="HWC"):
    names = {"N": "batch", "D": "depth", "H": "height", "W": "width"}
    return {names[a]: n for a, n in zip(layout, img.shape, strict=False) if a in names}


@pytest.mark.parametrize("name", LIBRARY_ARGUMENTS)
def test_every_library_function(language, rng, name):
    function, options = getattr(tw, name), LIBRARY_ARGUMENTS[name]
    image = image_parameter(function)
    exported = tw.export(function, target=language, **{image: COLOUR}, **options)
    for shape in ((37, 45, 3), (2, 1, 3)):
        img = random_image(rng, shape, "u1")
        inputs = {image: img, "matrix1": options.get("matrix"), **options}  # a reserved word
        result = RUN[language](exported, inputs, **sized(img))["result"]
        exact = function(**{image: img}, **options)
        assert result.dtype == exact.dtype
        np.testing.assert_allclose(
            result, exact, atol=1 if exact.dtype == "u1" else 2e-5 * abs(exact).max()
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("schedule", ["direct", "staged"])
def test_every_border_at_any_size(language, rng, mode, schedule):
    options = {"mode": mode, "cval": 0.5, "schedule": schedule}
    exported = tw.export(tw.gaussian, GREY, 1.5, target=language, **options)
    for shape in ((1, 1), (3, 70), (41, 4), (40, 64), (27, 99)):
        img = random_image(rng, shape)
        result = RUN[language](exported, {"img": img}, **sized(img))["result"]
        assert_close(result, tw.gaussian(img, 1.5, **options))


@pytest.mark.parametrize(
    ("layout", "example", "shape"),
    [("W", [9], [70]), ("NCHW", [1, 2, 8, 8], [3, 2, 9, 35]), ("DHWC", [4, 4, 4, 2], [5, 9, 7, 2])],
)
def test_layouts_and_temporaries(language, rng, layout, example, shape):
    twice = tw.fuse(lambda img: backwards(tw.gaussian(img, 1)))
    exported = tw.export(twice, np.zeros(example, "f2"), target=language, layout=layout)
    assert any(each.role == "temporary" for each in exported.buffers)
    img = random_image(rng, shape, "f2")
    result = RUN[language](exported, {"img": img}, **sized(img, layout))["result"]
    assert_close(result, twice(img, layout=layout))


@pytest.mark.parametrize("body", test_language.BODIES)
def test_the_whole_language(dawn, rng, body):
    img, stencil = random_image(rng, (9, 40), "u1"), tw.stencil(body)
    try:
        exported = tw.export(stencil, img, target="wgsl")
    except tw.DeviceError as error:
        assert "float64" in str(error)
        assert "double" in str(tw.export(stencil, img, target="cuda"))
        return
    assert dawn.complaint(exported) is None
    assert_close(hosts.run_wgsl(exported, {"img": img})["result"], stencil(img))


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "wide gaussian"])
def test_each_compiler_accepts_the_source(dawn, name):
    function, args, options = SAMPLES[name]
    cuda = str(tw.export(function, *args, target="cuda", **options))
    assert nvrtc.compile_cubin(cuda, "sm_80").startswith(b"\x7fELF")
    if "double" not in cuda:
        msl.check(str(tw.export(function, *args, target="metal", **options)))
        wgsl = tw.export(function, *args, target="wgsl", **options)
        assert dawn.complaint(wgsl) is None


@pytest.mark.parametrize("seed", test_random_programs.SEEDS[::3])
def test_random_functions_survive_being_made_readable(dawn, seed):
    body, source = test_random_programs.program(seed)
    stencil = tw.stencil(lambda values, level: body(lambda dx: values[dx], level, lambda _: None))
    values = test_random_programs.VALUES
    for stage in ("compute", "fragment"):
        options = {"mode": MODES[seed % 5], "dtype": "i4"}
        exported = tw.export(stencil, values, 3, target="wgsl", stage=stage, **options)
        assert dawn.complaint(exported) is None
        result = hosts.run_wgsl(exported, {"values": values})["result"]
        np.testing.assert_array_equal(result.ravel(), stencil(values, 3, **options), source)


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 2)
@hypothesis.given(test_fusion.pipelines(), test_fusion.sizes, st.booleans(), st.booleans())
def test_random_pipelines(stages, size, staged, textures):
    img, fused = random_image(np.random.default_rng(0), (*size, 3)), tw.fuse(test_fusion.pipeline)
    options = {"schedule": "staged" if staged else None, "textures": textures}
    exported = tw.export(fused, np.zeros((50, 50, 3), "f4"), stages, target="wgsl", **options)
    results = hosts.run_wgsl(exported, {"img": img}, **sized(img))
    for name, exact in zip(("result", "result1"), fused(img, stages), strict=True):
        assert_close(results[name][..., :3], exact)


def test_dawn_catches_a_divergent_barrier(dawn):
    exported = tw.export(tw.gaussian, GREY, 1, target="wgsl")
    planted = str(exported).replace(
        "workgroupBarrier();", "if (local_id.x > 0) { workgroupBarrier(); }"
    )
    assert "uniform control flow" in dawn.complaint(exported, planted)


def test_numbers_and_tables_stay_parameters(language, rng):
    @tw.stencil
    def grade(img, table: tw.Table, shift, gain):
        return table[img[0, 0] + shift] * gain + LONG[img[0, 1]], img[0, 0] > shift

    exported = tw.export(grade, np.zeros((4, 4), "u2"), np.zeros(20_000), 1, 1.0, target=language)
    img, table = random_image(rng, (9, 21), "u2"), random_image(rng, (50_000,))
    values = {"table_extent0": len(table), "shift": 300, "gain": 2.5, **sized(img)}
    results = RUN[language](exported, {"img": img, "table": table}, **values)
    graded, mask = grade(img, table, 300, 2.5)
    assert_close(results["result"], graded)
    np.testing.assert_array_equal(results["result1"], mask)


LONG = np.linspace(0, 1, 9000)


def test_a_size_that_python_uses_is_said_to_be_fixed(rng):
    mean = tw.stencil(lambda img: img[0, 0] / len([0] * img.shape[1]))
    img = random_image(rng, (4, 5))
    exported = tw.export(mean, img, target="metal")
    assert "fixed at 5 x 4" in str(exported)
    assert not exported.parameters
    assert_close(hosts.run_metal(exported, {"img": img})["result"], mean(img))


@pytest.mark.parametrize("stage", ["compute", "fragment"])
@pytest.mark.parametrize(
    ("dtype", "channels"), [("f4", ()), ("u1", (3,)), ("f2", (4,)), ("i2", (2,)), ("u4", ())]
)
def test_textures(dawn, rng, stage, dtype, channels):
    options = {"dtype": dtype, "mode": "mirror"}
    example = np.zeros((8, 8, *channels), dtype)
    forms = {
        t: tw.export(edges, example, 1.0, target=t, textures=True, stage=stage, **options)
        for t in RUN
    }
    msl.check(str(forms["metal"]))
    assert "texture2d<" in str(forms["metal"])
    assert dawn.complaint(forms["wgsl"]) is None
    img = random_image(rng, (19, 37, *channels), "u1").astype(dtype)
    result = hosts.run_wgsl(forms["wgsl"], {"img": img}, gain=0.7, **sized(img))["result"]
    exact = edges(img, 0.7, **{**options, "dtype": "f8"})
    assert_close(result[..., : channels[0]] if channels else result[..., 0], exact)


@pytest.mark.parametrize(
    ("layout", "shape", "in_texture"),
    [
        ("HWC", (30, 41, 5), (2, 0, 1)),
        ("NCHW", (2, 3, 30, 41), (0, 2, 3, 1)),
        ("DHW", (4, 9, 8), (0, 1, 2)),
    ],
)
def test_texture_arrays_staged(dawn, rng, layout, shape, in_texture):
    img, options = random_image(rng, shape, "f2"), {"layout": layout, "schedule": "staged"}
    forms = {t: tw.export(tw.gaussian, img, 2, target=t, textures=True, **options) for t in RUN}
    msl.check(str(forms["metal"]))
    assert "texture2d_array<" in str(forms["metal"])
    assert dawn.complaint(forms["wgsl"]) is None
    exact = tw.gaussian(img, 2, dtype="f4", **options).transpose(in_texture)
    result = hosts.run_wgsl(forms["wgsl"], {"img": img.transpose(in_texture)})["result"]
    assert_close(result[..., :3] if layout == "NCHW" else result[..., 0], exact)


def test_a_mask_is_black_and_white_in_a_texture(rng):
    edge = tw.stencil(lambda mask: mask[0, 1] & ~mask[1, 0])
    mask = random_image(rng, (9, 20), bool)
    exported = tw.export(edge, mask, target="wgsl", stage="fragment")
    result = hosts.run_wgsl(exported, {"mask": mask})["result"]
    np.testing.assert_array_equal(result[..., 0], edge(mask) * 255)


def test_a_fragment_shader_with_loops_gathers_and_two_targets(dawn, rng):
    both = tw.stencil(lambda img: (test_language.gathers(img), test_language.while_true(img) * 0.5))
    img = random_image(rng, (12, 30), "u1")
    exported = tw.export(both, img, target="wgsl", stage="fragment", mode="wrap")
    assert dawn.complaint(exported) is None
    results = hosts.run_wgsl(exported, {"img": img})
    for name, exact in zip(("result", "result1"), both(img, mode="wrap"), strict=True):
        np.testing.assert_array_equal(results[name][..., 0], exact)


@tw.kernel
def rotate_and_count(img, out, counts, pad):
    y, x = tw.thread_position()
    shared = tw.threadgroup((8 + pad, 8), img.dtype)
    shared[y + pad, x] = img[tw.position()]
    tw.barrier()
    out[tw.position()] = shared[x + pad, y]
    tw.atomic_add(counts, 0, np.int32(img[tw.position()] > 128))


def test_an_explicit_kernel(dawn, language, rng):
    example = np.zeros((8, 8), "u1")
    launch = rotate_and_count[(1, 1), (8, 8)]
    exported = tw.export(launch, example, example.copy(), np.zeros(1, "i4"), 1, target=language)
    assert language == "metal" or dawn.complaint(exported) is None
    img = random_image(rng, (16, 24), "u1")
    sizes = {f"{array}_{axis}": n for array in ("img", "out") for axis, n in sized(img).items()}
    arrays = {"img": img, "counts": np.zeros(1, "i4")}
    results = RUN[language](exported, arrays, groups_x=3, groups_y=2, pad=5, **sizes)
    np.testing.assert_array_equal(
        results["out"], img.reshape(2, 8, 3, 8).transpose(0, 3, 2, 1).reshape(16, 24)
    )
    assert results["counts"][0] == (img > 128).sum()


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_kernels(dawn, language, rng, name):
    launch, args, written, expected = EXAMPLES[name](rng)
    exported = tw.export(launch, *args, target=language)
    assert language == "metal" or dawn.complaint(exported) is None
    arrays = (each for each in args if isinstance(each, np.ndarray))
    inputs = {buffer.name: array for buffer, array in zip(exported.buffers, arrays, strict=True)}
    assert_close(RUN[language](exported, inputs)[exported.buffers[written].name], expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_launch_that_cuda_source_describes_fits_its_kernel(rng, name):
    launch, args, _, _ = EXAMPLES[name](rng)
    exported = tw.export(launch, *args, target="cuda")
    signature = re.search(r"_kernel\(\n(.*?)\) \{", str(exported), re.S)[1]
    assert len(signature.splitlines()) == len(exported.launches[0].arguments)
    assert nvrtc.compile_cubin(str(exported), "sm_80").startswith(b"\x7fELF")


@pytest.mark.parametrize("value", [1.5, np.inf])
def test_a_kernel_without_parameters(dawn, language, value):
    @tw.kernel
    def fill(out):
        out[tw.position()] = value

    exported = tw.export(fill[2, 4], np.zeros(8, "f4"), target=language)
    assert language == "metal" or dawn.complaint(exported) is None
    assert RUN[language](exported, {})["out"].tolist() == [value] * 8


def test_a_tuned_schedule_is_exported_as_it_is(language, rng):
    schedule = GpuSchedule(64, Block(8, 64), (Block(4, 4), Block(2, 4)))
    exported = tw.export(tw.gaussian, COLOUR, 1, target=language, schedule=schedule)
    assert exported.launches[0].threads == 64
    for shape in ((2, 3, 3), (40, 64, 3), (33, 101, 3)):
        img = random_image(rng, shape, "u1")
        result = RUN[language](exported, {"img": img}, **sized(img))["result"]
        assert_close(result, tw.gaussian(img, 1, dtype="f8"))


def test_it_reads_like_the_python():
    source = str(tw.export(edges, GREY, 2.0, target="metal"))
    assert re.search(r"const float gx = img\[.*x \+ 1.*\] - img\[.*x - 1.*\];", source)
    assert "struct Parameters {\n  int width;\n  int height;\n  float gain;\n};" in source
    assert "func encodeEdges(" in source
    staged = str(tw.export(tw.gaussian, GREY, 10, target="metal", schedule="staged"))
    assert re.search(r"for \(int \w+ = 0; \w+ < 81; ", staged)
    assert "threadgroup float" in staged
    assert len(staged.splitlines()) < 220
    assert max(map(len, staged.splitlines())) <= 100


def test_users_names_break_nothing(dawn, rng):
    def body(params, texture2d, func, zero, encoder, width, größe):
        loop, device, var = params[0, 1] * func, texture2d[0, 0] + zero, encoder - width
        return loop * loop + device * device + var * größe

    body.__name__ = body.__qualname__ = "*/ kernel \\\n速度"
    img = random_image(rng, (9, 20))
    args = (img, img, 2.0, 3.0, 4.0, 5.0, 6.0)
    for target, run in RUN.items():
        exported = tw.export(tw.stencil(body), *args, target=target)
        result = run(exported, {each.name: img for each in exported.buffers[:2]})["result"]
        assert_close(result, tw.stencil(body)(*args))
    assert nvrtc.compile_cubin(str(tw.export(tw.stencil(body), *args, target="cuda")), "sm_80")


@pytest.mark.parametrize(
    ("function", "args", "options", "message"),
    [
        (tw.sobel, [GREY], {"target": "spirv"}, '"metal", "cuda", "wgsl"'),
        (tw.sobel, [GREY], {"stage": "vertex"}, '"compute" or "fragment"'),
        (tw.sobel, [GREY], {"target": "cuda", "textures": True}, 'but "cuda"'),
        (tw.sobel, [GREY.astype("f8")], {}, "float64"),
        (tw.sobel, [GREY[:0]], {}, "empty"),
        (tw.sobel, [np.zeros((2, 4, 4, 3), "u1")], {"stage": "fragment"}, "one image"),
        (tw.scan, [GREY, "sum", 1], {"stage": "fragment"}, "shares work between pixels"),
        (tw.stencil(lambda a: a[0, 0]), [GREY.astype("i8")], {"textures": True}, "no texture"),
        (tw.sobel, [COLOUR[:, :1]], {"textures": True}, "more than one pixel wide"),
        (np.sin, [GREY], {}, "takes a stencil"),
        (rotate_and_count, [GREY], {}, r"kernel\[groups, threads\]"),
        (rotate_and_count[1, 1], [GREY], {"stage": "fragment"}, "has threadgroups"),
    ],
)
def test_what_cannot_be_exported_is_refused(function, args, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.export(function, *args, **{"target": "metal", **options})


def command(*words):
    with pytest.raises(SystemExit) as ended:
        cli.main([*map(str, words)])
    return ended.value.code


def test_the_command(tmp_path, capsys):
    array, out = "480x640x3:uint8", tmp_path / "edges.wgsl"
    assert command("export", f"{__file__}:edges", out, "--array", array, "--set", "gain=2.0") == 0
    assert out.read_text() == str(tw.export(edges, COLOUR, 2.0, target="wgsl"))
    assert command("export", "gaussian", "--set", "sigma=2", "--textures") == 0
    assert "texture2d<float, access::read> img" in capsys.readouterr().out
    arrays = [f"--array={each}" for each in ("8x8:uint8", "8x8:uint8", "1:int32")]
    assert (
        command("export", f"{__file__}:rotate_and_count", *arrays, "--set=pad=1", "--threads=8x8")
        == 0
    )
    assert "setThreadgroupMemoryLength" in capsys.readouterr().out
    assert command("export", "sobel", "--array", "wide") == 1
    assert "1080x1920x3:uint8" in capsys.readouterr().err


def test_a_misspelt_or_oversized_parameter_is_refused():
    exported = tw.export(tw.laplace, np.zeros((4, 4), np.float32), target="wgsl")
    with pytest.raises(tw.ArgumentError, match="no parameter widht"):
        exported.in_order(widht=9)
    with pytest.raises(tw.ArgumentError, match="width from 1 to 1,048,576"):
        exported.pack(width=2**40)
