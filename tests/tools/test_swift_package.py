"""The Swift of Metal exports, built and run against a stand-in that records its commands."""

import functools
import itertools
import math
import re
import runpy
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.support import hosts
from tests.support.swift import Toolchain

ROOT = Path(__file__).parents[2]
EXAMPLES, MANUAL = ROOT / "examples", (ROOT / "docs/swift.md").read_text("utf-8")
GREY, RGBA = np.zeros((40, 48), np.uint8), np.zeros((40, 48, 4), np.uint8)
FLOATS, CHROMA = GREY.astype(np.float32), np.zeros((20, 24, 2), np.uint8)
CURVE = np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
TEXTURES, FRAGMENT = {"textures": True}, {"stage": "fragment"}
SIZE = {"width": 75, "height": 34}
STRIDES = {"img_row_stride": 320, "result_row_stride": 304}


@functools.cache
def camera():
    return runpy.run_path(str(EXAMPLES / "live_camera.py"))


@tw.stencil
def shade(img, gain, lift):
    return img[0, 1] * gain + lift


@tw.fuse
def pairs(img):
    paired = img[::2] + img[1::2]
    return paired * 2 if tw.decide(img.shape[1] < 100) else paired


@tw.stencil
def running(img, reset: tw.State):
    reset[0] = total = reset[0] + img[0, 0]
    return total


@tw.stencil
def awkward(opened, made, library, where, to, swap, var):
    return opened[0, 0] * made + library + where + to + swap + var


@tw.stencil
def zoom(img):
    y, x = tw.position()
    return img.sample(y * 0.5, x * 0.5)


@tw.fuse
def settled(img):
    return tw.iterate(lambda x: tw.dilate(x, 3), None, img, until="unchanged")


@tw.fuse
def cooled(img, least):
    return tw.iterate(lambda x: x / 2 + tw.iteration(), 99, img, until=lambda x: x.max() < least)


@tw.kernel
def shifted(img, out, halo):
    row = tw.threadgroup(32 + halo)
    row[tw.thread_index() + halo] = img[tw.position()]
    tw.barrier()
    out[tw.position()] = tw.simd_sum(row[tw.thread_index() + halo])


CASES = {  # the class: the function, its arguments, the options, and what to run it with but SIZE
    "Shade": (shade, (RGBA, 1.5, 3), {**TEXTURES, "dtype": "u1"}, {"gain": 0.3, "lift": -9}),
    "Drawn": (shade, (GREY, 1.5, 3), {**FRAGMENT, "dtype": "u1"}, {}),
    "Padded": (shade, (RGBA, 1.5, 3), {"row_strides": True}, STRIDES),
    "Slices": (tw.sobel, (np.zeros((3, 9, 9), "f4"),), {**TEXTURES, "layout": "NHW"}, {"batch": 5}),
    "Draws": (tw.gaussian, (RGBA, 2.0), FRAGMENT, {}),
    "Resized": (tw.resize, (RGBA, (9, 11)), TEXTURES, {"result_height": 50, "result_width": 21}),
    "Pairs": (pairs, (FLOATS,), {}, {}),
    "Curve": (tw.fuse(lambda img: tw.lookup(CURVE, img)), (GREY.astype("u2"),), {}, {}),
    "Tiles": (tw.fuse(lambda img: tw.tile_reduce(img, (8, 8), "or")), (GREY > 0,), FRAGMENT, {}),
    "Running": (running, (FLOATS, tw.state(FLOATS, 1)), {}, {}),
    "Background": (tw.MOG2().apply, (RGBA[..., :3],), TEXTURES, {"restart": 0}),
    "Ink": (tw.Fluid((32, 32), viscosity=0.1).step, (1.0,), TEXTURES, {}),
    "Carving": (tw.carve, (RGBA, 40), TEXTURES, {"height": 300, "result_width": 72}),
    "Settled": (settled, (GREY,), TEXTURES, {}),
    "Cooled": (cooled, (FLOATS, 0.5), {}, {}),
    "Awkward": (awkward, (FLOATS, *np.arange(6.0).tolist()), {}, {}),
    "Zoom": (zoom, (FLOATS.astype("f2"),), {**TEXTURES, "sampler": True, "mode": "nearest"}, {}),
    "Shifted": (shifted[2, 32], (FLOATS[0], FLOATS[1], 2), {}, {"halo": 7, "groups_x": 1}),
}  # fmt: skip


@functools.cache
def exported(name):
    function, arguments, options, _ = CASES[name]
    return tw.export(function, *arguments, target="metal", name=name, **options)


def values_of(name):
    size = {} if name == "Shifted" else SIZE
    return {**exported(name).parameters, **size, **CASES[name][3]}


def shape_of(buffer, values):
    return [size(**values) for size in buffer.shape]


def bytes_in(buffer, values):
    count = math.prod(shape_of(buffer, values))
    if buffer.row_stride:
        length = buffer.row_length(**values)
        count = (count // length - 1) * buffer.row_stride(**values) + length
    return count * buffer.dtype.itemsize


def metal_format(buffer):
    return re.sub(r"\d[a-z]", lambda found: found[0].upper(), buffer.format)


def made(buffer, values):
    """Swift that makes an array of the least size that will do."""
    if buffer.format:
        return f'Texture("{buffer.name}", {shape_of(buffer, values)}, .{metal_format(buffer)})'
    length = bytes_in(buffer, values)
    return f'Buffer("{buffer.name}", {length + -length % 4 * buffer.is_zeroed})'


def arguments_for(source, name, changed=(), **replaced):
    """The arguments that the first function in `source` asks for, but for its first."""
    values = {**values_of(name), **dict(changed)}
    given = {each.name: made(each, values) for each in exported(name).buffers}
    given = {**values, **given, **replaced}
    parameters = re.search(r"func (?:encode|run)\w*\(\n.*\n([^)]*)\)", source)[1]
    return ", ".join(f"{each}: {given[each]}" for each in re.findall(r"(\w+):", parameters))


def texture(label, shape="[34, 75]", pixels="rgba8Unorm", usage=""):
    return f'Texture("{label}", {shape}, .{pixels}{usage and ", "}{usage})'


def frame(label, kind, more=""):
    return f'CVPixelBuffer("{label}", [34, 75], kCVPixelFormatType_{kind}{more})'


NV12 = "420YpCbCr8BiPlanarFullRange"
REFUSALS = [  # the class, its parameters, its arrays, and what it says
    ("Shade", {}, {"result": texture("", "[34, 74]")}, "result is 74 x 34, and must be 75 x 34"),
    ("Shade", {}, {"img": texture("", "[1, 34, 75]")}, "img must be a 2D texture"),
    ("Shade", {}, {"img": texture("", pixels="bgra8Unorm_srgb")}, "must be 8-bit unorm"),
    ("Shade", {}, {"img": texture("", pixels="rg8Unorm")}, "with 4 or more channels"),
    ("Shade", {}, {"img": texture("", usage=".shaderWrite")}, "usage must include .shaderRead"),
    ("Shade", {}, {"result": "drawable"}, "set the view's framebufferOnly to false"),
    ("Shade", {}, {"img": "same", "result": "same"}, "written, and so cannot also be img"),
    ("Shade", {"lift": 1 << 15}, {}, "lift is 32768, and must be from -32768 to 32767"),
    ("Drawn", {}, {"result": texture("", usage=".shaderWrite")}, "must include .renderTarget"),
    ("Drawn", {}, {"img": frame("", "32BGRA")}, "img has one channel"),
    ("Shade", {}, {"img": frame("", "24RGB")}, "must be 32BGRA, NV12"),
    ("Shade", {}, {"img": frame("", "32BGRA", ", suitsMetal: false")}, "MetalCompatibilityKey"),
    ("Shade", {}, {"img": "pixels", "result": "pixels"}, "cannot also be img"),
    ("Slices", {}, {"result": texture("", "[4, 34, 75]", "r32Float")}, "must be 75 x 34 x 5"),
    ("Slices", {}, {"img": texture("", "[5, 34, 75]", "r32Uint")}, "must be float or unorm"),
    ("Pairs", {}, {"img": 'Buffer("", 10199)'}, "img has 10199 bytes, and needs 10200"),
    ("Pairs", {"height": 33}, {}, "== height / 2, not for height = 33"),
    ("Pairs", {"width": 100}, {}, "set checksBranches to false"),
    ("Pairs", {"width": 0}, {}, "width is 0, and must be from 1 to 1048576"),
    ("Pairs", {"width": 1 << 21}, {}, "must be from 1 to 1048576"),
    ("Curve", {"width": 1 << 20, "height": 1 << 11}, {}, "over 2^30 values"),
    ("Padded", {}, {"img": 'Buffer("", 10859)'}, "img has 10859 bytes, and needs 10860"),
    ("Padded", {"img_row_stride": 296}, {}, "img_row_stride = 296"),
    ("Tiles", {}, {"result": 'Buffer("", 50)'}, "has 50 bytes, and needs 52"),
    ("Carving", {"result_width": 76}, {}, "result_width = 76"),
    ("Ink", {"width": 20000}, {}, "too large for a texture"),
    ("Zoom", {}, {"img": texture("", pixels="r32Float")}, "cannot filter img's 32-bit floats"),
    ("Shifted", {"halo": 9000}, {}, "threadgroup memory, and this GPU has 32768"),
]  # fmt: skip

MAIN = """
import CoreVideo
import MetalKit

func scene(_ name: String, _ body: (CommandBuffer) throws -> Void) {
    record("scene", ["name": name])
    let commands = CommandBuffer()
    do { try body(commands) } catch { record("error", ["text": error.localizedDescription]) }
    commands.commit()
    commands.waitUntilCompleted()
}

let same = Texture("", [34, 75], .rgba8Unorm)
let pixels = CVPixelBuffer("", [34, 75], kCVPixelFormatType_32BGRA)
let drawable = Texture("drawable", [34, 75], .bgra8Unorm, .renderTarget)
drawable.isFramebufferOnly = true
"""
NEXT = 'record("next")'
MANUALS_VARIABLES = f"""
let device = Device(), commandBuffer = commands, drawable = Drawable({texture("result")})
let commandQueue = Device()
let texture = {texture("img")}, luma = {texture("img", pixels="r8Unorm")}
let pixelBuffer = {frame("img", "32BGRA")}
"""


def in_manual(language):
    return "".join(re.findall(rf"(?s)```{language}\n(.*?)```", MANUAL))


def scenes_for(classes):
    """The Swift statements of each scene."""

    def new(name, gpu=""):
        return f"let it = try {name}(device: Device({gpu}))"

    def encode(name, changed=(), to="commands", **replaced):
        arguments = arguments_for(classes[name], name, changed, **replaced)
        method = "run(on: Device()" if exported(name).waits else f"encode(to: {to}"
        return f"try it.{method}, {arguments})"

    for name in CASES:
        yield name, [new(name), NEXT, encode(name), NEXT, encode(name)]
        yield f"{name} function", [*function_call(name)]
    for number, (name, changed, replaced, _) in enumerate(REFUSALS):
        yield f"refusal {number}", [new(name), encode(name, changed, **replaced)]
    for name in ("Running", "Background", "Ink"):
        steps = encode(name), NEXT, "it.reset()", encode(name, {"width": 9}), NEXT, encode(name)
        yield f"{name} reset", [new(name), *steps]
    given = f"it.dye = {texture('mine', pixels='rgba32Float')}"
    yield "given state", [new("Ink"), given, encode("Ink"), NEXT, encode("Ink")]
    yield "coarse state", [new("Ink"), f"it.dye = {texture('')}", encode("Ink")]
    sizes = ({"width": each} for each in (75, 9, 400))
    yield "sizes", [new("Draws"), *(s for each in sizes for s in (NEXT, encode("Draws", each)))]
    drawn = encode("Drawn", result="drawable")
    yield "drawable", [new("Drawn"), NEXT, drawn, NEXT, drawn]
    unchecked = "it.checksBranches = false"
    yield "other branch", [new("Pairs"), unchecked, encode("Pairs", {"width": 100})]
    both = encode("Shade", img=frame("in", "32BGRA"), result=frame("out", "32BGRA"))
    yield "BGRA", [new("Shade"), both, both]
    yield "waits", [new("Settled"), encode("Settled", img=frame("in", "OneComponent8"))]
    for kind in ("OneComponent8", NV12):
        yield kind, [new("Drawn"), encode("Drawn", img=frame("in", kind))]
    unretained = encode("Shade", to="CommandBuffer(retainedReferences: false)")
    yield "unretained", [new("Shade"), unretained]
    for name, gpu in DEVICES:
        yield f"{name} on {gpu}", [new(name, gpu).replace("let it", "_")]
    yield "manual", [MANUALS_VARIABLES, re.sub("import .*", "", in_manual("swift"))]


DEVICES = {
    ("Carving", ".apple4"): None,
    ("Carving", ".mac2"): None,
    ("Carving", ".apple3"): "it needs an Apple4 GPU (A11) or later",
    ("Shifted", ".apple6"): "Apple7 GPU (A14, M1) or later, and this is a stand-in; export it with",
    ("Shifted", ".mac2"): "Apple7",
    ("Shade", "threads: 64"): "threads in a group, and this GPU runs 64",
}


def function_call(name):
    """A call of `Export.swift`, as a host that follows the manual makes it."""
    export, values = exported(name), values_of(name)
    drawn = [[export.buffer(n) for n in each.attachments] for each in export.kernels]
    formats = (", ".join(f".{metal_format(each)}" for each in targets) for targets in drawn)
    pipelines = (
        f'Pipeline("{k.entry}", [{f}])' for k, f in zip(export.kernels, formats, strict=True)
    )
    arguments = arguments_for(export.swift, name, pipelines=f"[{', '.join(pipelines)}]")
    if export.waits:
        yield f"try run{name}(Device(), {arguments})"
        return
    first = "commands" if drawn[0] and drawn[1:] else "encoder"
    if not drawn[0]:
        yield "let encoder = commands.makeComputeCommandEncoder()!"
    elif first == "encoder":
        yield "let pass = MTLRenderPassDescriptor()"
        for number, each in enumerate(drawn[0]):
            yield f"pass.colorAttachments[{number}].texture = {made(each, values)}"
            yield f"pass.colorAttachments[{number}].storeAction = .store"
        yield "let encoder = commands.makeRenderCommandEncoder(descriptor: pass)!"
    yield f"encode{name}({first}, {arguments})"
    yield from ["encoder.endEncoding()"] * (first == "encoder")


@pytest.fixture(scope="module")
def swift(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("swift"))


@pytest.fixture(scope="module")
def scenes(swift):
    """What each scene records. All the exports are in one module, as they may be in an app."""
    folder, classes = swift.folder, {}
    for name in CASES:
        exported(name).save(folder / name)
        sources = folder / name / "Sources" / name
        (sources / f"encode{name}.swift").write_text(exported(name).swift)
        classes[name] = (sources / f"{name}.swift").read_text()
    (folder / "manual.py").write_text(in_manual("python"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(folder / "manual.py"))
    for shaders in folder.glob("*/Sources/*/Shaders"):
        shutil.copytree(shaders, folder / "Shaders", dirs_exist_ok=True)
    main = (
        f'scene("{name}") {{ commands in\n' + "\n".join(statements) + "\n}\n"
        for name, statements in scenes_for(classes)
    )
    (folder / "main.swift").write_text(MAIN + "".join(main))
    recorded = {}
    for each in swift.events_of_files(["main.swift", *folder.glob("*/Sources/*/*.swift")]):
        if each["event"] == "scene":
            events = recorded[each["name"]] = []
        else:
            events.append(each)
    return recorded


def only(kind, events):
    return [each for each in events if each["event"] == kind]


def steps_of(events):
    runs = itertools.groupby(events, lambda each: each["event"] == "next")
    return [[*run] for is_mark, run in runs if not is_mark]


def assert_follows(export, events, values):
    """Checks the recorded launches against the plan's. Returns the array behind each name."""
    assert not only("error", events)
    arrays = {}

    def assert_is(found, name):
        buffer = export.buffer(name)
        assert arrays.setdefault(name, found) == found
        if buffer.format:
            assert found["shape"] == shape_of(buffer, values)
        else:
            assert found["length"] >= bytes_in(buffer, values)

    chosen = {name: values[name] for name in export.chosen}
    readings = iter(only("read", events))

    def read(flag):
        reading = next(readings)
        assert reading["label"] == flag
        return reading["value"]

    planned = [*export.in_order(read, **chosen)]
    assert not [*readings]
    for recorded, (launch, now) in zip(only("launch", events), planned, strict=True):
        bound = recorded["bound"]
        assert recorded["entry"] == launch.entry
        for number, name in enumerate(launch.arguments, 1):
            if name not in launch.attachments:
                kind = "texture" if export.buffer(name).format else "buffer"
                assert_is(bound[f"{kind} {number}"], name)
        if launch.groups:
            assert recorded["groups"] == [size(**now) for size in launch.groups]
            assert tuple(recorded["threadgroup"]) == launch.threadgroup
        else:
            assert recorded["vertices"] == [0, 3]
            for found, name in zip(recorded["attachments"], launch.attachments, strict=True):
                assert_is(found, name)
        for number, size in enumerate(launch.threadgroup_sizes):
            assert bound[f"threadgroup {number}"] == size(**now)
        if export.packing:
            assert_parameters(export, launch, bytes.fromhex(bound["buffer 0"]), now)
    assert len({each["id"] for each in arrays.values()}) == len(arrays)
    return arrays


def assert_parameters(export, launch, recorded, now):
    """The bytes are `pack`'s, but for padding and for the counters of loops that have ended."""
    expected = export.pack(**now)
    assert len(expected) - 8 < len(recorded) <= len(expected)
    found = struct.unpack(export.packing, recorded.ljust(len(expected), b"\0"))
    running = {each.counter for each in export.loops if f"'{launch.entry}'" in repr(each)}
    wanted = struct.unpack(export.packing, expected)
    for name, got, value in zip(export.uniforms, found, wanted, strict=True):
        assert got == value or name not in {*export.chosen, *running}, name


@pytest.mark.parametrize("name", CASES)
def test_the_class_encodes_the_plan(scenes, name):
    export, (start, first, second) = exported(name), steps_of(scenes[name])
    assert only("library", start) == [{"event": "library", "is_safe": True}]
    assert [each["entry"] for each in only("pipeline", start)] == [k.entry for k in export.kernels]
    arrays, again = (assert_follows(export, each, values_of(name)) for each in (first, second))
    assert not only("pipeline", first + second) and not only("allocate", second)
    for each in (each for each in export.buffers if each.name in arrays):
        found = arrays[each.name]
        assert found["label"] == each.name or each.contents is not None
        assert found.get("format") == (each.format and metal_format(each))
        if each.replaces:
            assert (again[each.replaces], again[each.name]) == (found, arrays[each.replaces])
        elif each.role == "temporary" or (each.is_state and each.role != "input"):
            assert again[each.name] == found


@pytest.mark.parametrize("name", CASES)
def test_the_function_encodes_the_plan(scenes, name):
    arrays = assert_follows(exported(name), scenes[f"{name} function"], values_of(name))
    assert all(found["label"] == name for name, found in arrays.items())
    assert str(exported(name)).endswith(f"{exported(name).swift}*/\n")


def test_a_class_that_waits_takes_pixel_buffers(scenes):
    assert only("read", scenes["waits"]) and not only("error", scenes["waits"])


def test_the_cases_have_every_feature():
    exports = [*map(exported, CASES)]
    assert exported("Draws").kernels[1:] and exported("Shifted").kernels[0].threadgroup_lengths
    assert {loop.until.every > 1 for e in exports for loop in e.loops if loop.until} == {
        True,
        False,
    }
    assert any(loop.swaps for each in exports for loop in each.loops)
    assert any(loop.counter in each.uniforms for each in exports for loop in each.loops)
    buffers = [each for export in exports for each in export.buffers]
    for fact in ("is_state", "replaces", "is_zeroed", "row_stride", "sampler"):
        assert any(getattr(each, fact) for each in buffers)


@pytest.mark.parametrize("number", range(len(REFUSALS)), ids=[each[3] for each in REFUSALS])
def test_a_bad_argument_is_refused_before_anything_is_encoded(scenes, number):
    (name, *_, reason), events = REFUSALS[number], scenes[f"refusal {number}"]
    (error,) = only("error", events)
    assert error["text"].startswith(f"{name}: ") and reason in error["text"]
    assert not only("encoder", events)


@pytest.mark.parametrize(("name", "gpu"), DEVICES)
def test_the_gpu_is_checked(scenes, name, gpu):
    errors, reason = only("error", scenes[f"{name} on {gpu}"]), DEVICES[name, gpu]
    assert reason in errors[0]["text"] if reason else not errors


def test_a_command_buffer_must_retain_what_it_uses(scenes):
    assert "retain" in only("error", scenes["unretained"])[0]["text"]


def test_other_branches_can_be_allowed(scenes):
    assert_follows(exported("Pairs"), scenes["other branch"], {**SIZE, "width": 100})


@pytest.mark.parametrize("name", ["Running", "Background", "Ink"])
def test_state_starts_at_zero_and_keeps_its_size_until_a_reset(scenes, name):
    export, (first, second, third) = exported(name), steps_of(scenes[f"{name} reset"])
    for events, width in ((first, 75), (second, 9)):
        arrays = assert_follows(export, events, {**values_of(name), "width": width})
        for each in (each for each in export.buffers if each.is_state):
            found = arrays[each.name]
            assert {"event": "allocate", "id": found["id"]} in events
            if each.format:
                channels, bits = re.match(r"(\D+)(\d+)", each.format).groups()
                row = width * len(channels) * int(bits) // 8
                filled = [e for e in only("replace", events) if e["id"] == found["id"]]
                assert [e["slice"] for e in filled] == [*range(math.prod(found["shape"][:-2]))]
                assert all(e["is_zero"] and e["row"] == row for e in filled)
    assert "call reset()" in only("error", third)[0]["text"] and not only("encoder", third)


def test_state_can_be_given(scenes):
    steps = steps_of(scenes["given state"])
    first, second = (assert_follows(exported("Ink"), each, values_of("Ink")) for each in steps)
    assert first["dye"]["label"] == "mine" != second["dye"]["label"]
    assert "dye must be .rgba32Float" in only("error", scenes["coarse state"])[0]["text"]


def test_temporaries_follow_the_size(scenes):
    for events, width in zip(steps_of(scenes["sizes"])[1:], (75, 9, 400), strict=True):
        assert_follows(exported("Draws"), events, {**SIZE, "width": width})


def test_a_draw_makes_one_pipeline_for_each_format(scenes):
    _, first, second = steps_of(scenes["drawable"])
    assert (len(only("pipeline", first)), len(only("pipeline", second))) == (1, 0)
    assert assert_follows(exported("Drawn"), second, values_of("Drawn"))["result"]["usage"] == 4


def test_a_long_table_is_loaded(scenes):
    (table,) = only("table", scenes["Curve"])
    assert bytes.fromhex(table["bytes"]) == CURVE.tobytes()
    bound = only("launch", scenes["Curve"])[0]["bound"].values()
    assert any(each["id"] == table["id"] for each in bound if isinstance(each, dict))


def test_a_draws_tiles_are_zeroed_each_time(scenes):
    for events in steps_of(scenes["Tiles"])[1:]:
        fill, _ = (each for each in events if each["event"] in ("fill", "launch"))
        assert fill == {"event": "fill", "label": "result", "bytes": 52, "value": 0}


def test_pixel_buffers_are_kept_until_the_work_completes(scenes):
    kinds = [each["event"] for each in scenes["BGRA"]]
    assert kinds[-5:] == ["completed", *["release"] * 4] and kinds.count("cache") == 1
    bound = only("launch", scenes["BGRA"])[0]["bound"]
    facts = [[bound[f"texture {n}"][key] for key in ("label", "format", "usage")] for n in (1, 2)]
    assert facts == [["in", "bgra8Unorm", 1], ["out", "bgra8Unorm", 2]]


@pytest.mark.parametrize(("kind", "label"), [("OneComponent8", "in"), (NV12, "in 0")])
def test_a_grey_image_is_one_channel_or_the_luma(scenes, kind, label):
    img = assert_follows(exported("Drawn"), scenes[kind], values_of("Drawn"))["img"]
    assert (img["label"], img["format"]) == (label, "r8Unorm")


def test_the_manuals_code_runs(scenes):
    entries = [each["entry"] for each in only("launch", scenes["manual"])]
    assert not only("error", scenes["manual"])
    assert [*dict.fromkeys(each.split("_")[0] for each in entries)] == ["bloom", "trail", "flooded"]


APP = """// swift-tools-version: 6.0
import PackageDescription

let package = Package(
    name: "App", dependencies: [.package(path: "../Glow")],
    targets: [.executableTarget(name: "App", dependencies: ["Glow"])])
"""
APP_MAIN = f"""
import AVFoundation
import Metal

let camera = try LiveCamera(device: Device(.apple4))
for frame in [{frame("camera", NV12)}, {frame("camera", "OneComponent8")}] {{
    camera.captureOutput(
        AVCaptureOutput(), didOutput: CMSampleBuffer(frame), from: AVCaptureConnection())
}}
func print(_ error: Error) {{ record("error", ["text": "\\(error)"]) }}
"""


def sizes_of(export, **shapes):
    pairs = (zip(export.buffer(name).shape, shape, strict=True) for name, shape in shapes.items())
    return {str(size): extent for each in pairs for size, extent in each}


def test_the_example_builds_as_a_package_and_draws_the_cameras_frames(swift):
    export, sources = camera()["exported"](), swift.folder / "app/App/Sources/App"
    export.save(swift.folder / "app/Glow")
    sources.mkdir(parents=True)
    shutil.copy(EXAMPLES / "LiveCamera.swift", sources)
    (sources / "main.swift").write_text(APP_MAIN)
    (sources.parents[1] / "Package.swift").write_text(APP)
    events = swift.events_of_package("app/App", "App")
    values = {**export.parameters, **sizes_of(export, luma=(34, 75), chroma=(17, 38))}
    arrays = assert_follows(export, [each for each in events if each["event"] != "error"], values)
    found = [(arrays[n]["label"], arrays[n]["format"]) for n in ("luma", "chroma", "result")]
    assert found == [("camera 0", "r8Unorm"), ("camera 1", "rg8Unorm"), ("drawable", "bgra8Unorm")]
    assert len(only("present", events)) == 1
    assert "come from NV12" in only("error", events)[0]["text"]


def test_the_examples_shaders_glow():
    rng = np.random.default_rng(0)
    luma, chroma = (rng.integers(0, 256, each, np.uint8) for each in ((21, 35), (11, 18, 2)))
    export, inputs = camera()["exported"](), {"luma": luma, "chroma": chroma}
    sizes = sizes_of(export, luma=luma.shape, chroma=chroma.shape[:2])
    got = hosts.run_metal(export, inputs, level=150.0, **sizes)["result"]
    grey = luma + ndimage.gaussian_filter(2 * np.maximum(luma - 150.0, 0), 3, mode="nearest")
    colour = chroma.repeat(2, 0).repeat(2, 1)[:21, :35] - 128.0
    rgb = grey[..., None] + colour @ [[0, -0.187324, 1.8556], [1.5748, -0.468124, 0]]
    np.testing.assert_allclose(got[..., :3], rgb.clip(0, 255), atol=0.51)
