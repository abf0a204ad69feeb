"""`Export.save` and `tilewise export --package`: the files, and the JSON that a host runs from."""

import json
import operator
import os
import re

import numpy as np
import pytest

import tilewise as tw
from tests.support import msl
from tests.support.samples import fails, succeeds, tilewise

FLOATS, RGB = np.zeros((40, 48), np.float32), np.zeros((40, 48, 3), np.uint8)
CURVE = np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
OPERATORS = {
    "+": operator.add, "-": lambda a, b=None: -a if b is None else a - b, "*": operator.mul,
    "/": lambda a, b: int(a / b), "%": lambda a, b: a - int(a / b) * b, ">>": operator.rshift,
    "<<": operator.lshift, "&": operator.and_, "<": operator.lt, "<=": operator.le,
    "==": operator.eq, "!=": operator.ne, ">=": operator.ge, "!": operator.not_,
    "?:": lambda test, a, b: a if test else b, "min": min, "max": max, "abs": abs,
}  # fmt: skip


@tw.fuse
def curved(img, gain, lift):
    return tw.gaussian(tw.lookup(CURVE, img[::2] + img[1::2]) * gain + lift, 2.0)


@tw.kernel
def shifted(img, out, halo):
    first, second = tw.threadgroup(32 + halo), tw.threadgroup(35 + halo)
    first[tw.thread_index() + halo] = second[tw.thread_index()] = img[tw.position()]
    tw.barrier()
    out[tw.position()] = first[31 - tw.thread_index() + halo] + second[0]


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}


def value_of(formula, values):
    if isinstance(formula, list):
        return OPERATORS[formula[0]](*(value_of(each, values) for each in formula[1:]))
    return values[formula] if isinstance(formula, str) else formula


def played(steps, values, names):
    """Each launch of a description, with its parameters and the arrays behind the names."""
    for step in steps:
        if "entry" in step:
            yield step, values, dict(names)
            continue
        for turn in range(value_of(step["count"], values)):
            yield from played(step["launches"], {**values, step["counter"]: turn}, names)
            for a, b in step["swaps"]:
                names[a], names[b] = names[b], names[a]


def packed(described, values):
    data = bytearray(described["parameter_bytes"])
    for each in (each for each in described["parameters"] if "offset" in each):
        field = np.array(values[each["name"]], each["dtype"]).tobytes()
        data[each["offset"] : each["offset"] + len(field)] = field
    return bytes(data)


CURVED = (
    (curved, FLOATS.astype("u2"), 0.5, 3),
    {"height": 22, "width": 301, "gain": 1.5, "lift": -7},
)
CARVED = (tw.carve, RGB, 40), {"height": 300, "width": 75, "result_width": 72}
SHIFTED = (shifted[1, 32], FLOATS[0], FLOATS[1], 2), {"halo": 9}


@pytest.mark.parametrize(
    ("language", "call", "changed"),
    [
        *((each, *CURVED) for each in ("wgsl", "cuda", "hlsl", "glsl")),
        *((each, *SHIFTED) for each in ("wgsl", "cuda")),
        ("wgsl", *CARVED),
    ],
)
def test_the_json_describes_the_plan(tmp_path, language, call, changed):
    exported = tw.export(*call, target=language, name="it")
    exported.save(tmp_path)
    files, described = contents(tmp_path), json.loads((tmp_path / "it.json").read_text())
    assert files[described["source"]].decode() == str(exported)
    values = {each["name"]: each["example"] for each in described["parameters"]} | changed
    assert all(value_of(each["holds"], values) for each in described["conditions"])
    for entry, buffer in zip(described["buffers"], exported.buffers, strict=True):
        assert [value_of(n, values) for n in entry["shape"]] == [n(**values) for n in buffer.shape]
        assert (entry["role"], entry["dtype"]) == (buffer.role, buffer.dtype)
        assert entry.get("format") == buffer.format
        if buffer.contents is not None:
            table = np.frombuffer(files[entry["contents"]], entry["dtype"])
            assert table.size == np.prod(entry["shape"]) and np.array_equal(table[:5000], CURVE)
    steps = played(described["launches"], values, {e.name: e.name for e in exported.buffers})
    for (step, now, names), (launch, planned) in zip(
        steps, exported.in_order(**changed), strict=True
    ):
        assert step["entry"] == launch.entry
        assert [value_of(n, now) for n in step.get("groups", ())] == [
            n(**now) for n in launch.groups
        ]
        assert not launch.groups or tuple(step["threadgroup"]) == launch.threadgroup
        if language == "cuda":
            scope = {**names, **now}
            spelt = [eval(each.replace("/", "//"), scope.copy()) for each in launch.arguments]
            assert [value_of(each, scope) for each in step["arguments"]] == spelt
            shared = sum(size(**now) for size in launch.threadgroup_sizes)
            assert value_of(step["shared_bytes"], now) == shared
            continue
        assert [(names[e["buffer"]], e["binding"]) for e in step["bindings"]] == launch.bindings
        assert [names[each] for each in step.get("attachments", ())] == [*launch.attachments]
        lengths = [value_of(each, now) for each in step.get("threadgroup_lengths", ())]
        assert lengths == [size(**now) for size, _ in launch.threadgroup_lengths]
        assert packed(described, now) == exported.pack(**planned)
        if language == "glsl":
            shader = files[step["source"]].decode()
            assert shader == exported.shaders[launch.entry]
            assert files[step["vertex_source"]].decode() == exported.shaders["vertex"]
            assert all(f"sampler2D {each['variable']};" in shader for each in step["bindings"])


def test_the_json_is_strict_and_holds_the_conditions(tmp_path):
    tw.export(curved, FLOATS.astype("u2"), np.inf, 3, target="wgsl").save(tmp_path)
    described = json.loads((tmp_path / "curved.json").read_text(), parse_constant=pytest.fail)
    parameters = {each["name"]: each for each in described["parameters"]}
    assert parameters["gain"]["example"] == "inf" and parameters["lift"]["range"] == [-32768, 32767]
    assert not all(value_of(each["holds"], {"height": 7}) for each in described["conditions"])


def blur(sigma=2.0, **options):
    return tw.export(tw.gaussian, FLOATS, sigma, target="metal", **options)


def test_a_package_holds_the_shaders_and_one_class(tmp_path):
    exported = blur(name="soft_blur")
    exported.save(os.fspath(tmp_path / "new" / "folder"))
    files = contents(tmp_path / "new" / "folder")
    names = "SoftBlur.swift", "SoftBlur+Support.swift", "Shaders/SoftBlur.metal"
    assert files.keys() == {"Package.swift", *(f"Sources/SoftBlur/{each}" for each in names)}
    shaders = files["Sources/SoftBlur/Shaders/SoftBlur.metal"].decode()
    assert str(exported).startswith(shaders) and "func encode" not in shaders
    msl.check(shaders)
    assert re.findall(rb"public final class (\w+)", b"".join(files.values())) == [b"SoftBlur"]


@pytest.mark.parametrize("name", ["metal", "error", "draw", "Combine", "int"])
def test_a_class_hides_no_type_or_module(tmp_path, name):
    tw.export(tw.sobel, FLOATS, target="metal", name=name).save(tmp_path)
    assert os.listdir(tmp_path / "Sources") == [f"{name.title()}Filter"]


def test_saving_loses_no_file(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    blur().save(tmp_path)
    blur().save(tmp_path)  # the same files are no conflict
    (tmp_path / "Package.swift").unlink()
    (tmp_path / "Sources/Gaussian/Gaussian.swift").write_text("// edited by hand")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"Gaussian\.swift: .*overwrite=True") as caught:
        blur().save(tmp_path)
    assert isinstance(caught.value, tw.Error) and contents(tmp_path) == before
    blur(3.0).save(tmp_path, overwrite=True)
    blur(3.0).save(tmp_path / "fresh")
    fresh = contents(tmp_path / "fresh")
    assert contents(tmp_path).items() >= {"notes.txt": b"mine", **fresh}.items()


def test_a_save_that_fails_replaces_nothing(tmp_path):
    (tmp_path / "Package.swift").write_text("// mine")
    (tmp_path / "Sources/Gaussian/Shaders/Gaussian.metal").mkdir(parents=True)
    with pytest.raises(tw.Error, match=r"Gaussian\.metal: it is a folder"):
        blur().save(tmp_path, overwrite=True)
    with pytest.raises(tw.Error, match=r"Package\.swift"):
        blur().save(tmp_path / "Package.swift")
    with pytest.raises(tw.ArgumentTypeError, match="path"):
        blur().save(None)
    assert contents(tmp_path) == {"Package.swift": b"// mine"}


def test_the_command_saves_a_package(tmp_path):
    words = ["export", "gaussian", "--array", "40x48", "--package", tmp_path / "got"]
    words += ["--name", "soft", "--family", "apple7", "--row-strides"]
    succeeds(*words, "--set", "sigma=2.0")
    before = contents(tmp_path)
    status, _, errors = tilewise(*words, "--set", "sigma=3.0")
    assert status == 1 and "it exists; --overwrite" in errors and contents(tmp_path) == before
    succeeds(*words, "--set", "sigma=3.0", "--overwrite")
    blur(3.0, name="soft", family="apple7", row_strides=True).save(tmp_path / "wanted")
    assert contents(tmp_path / "got") == contents(tmp_path / "wanted")
    assert "not both" in fails(*words, tmp_path / "soft.metal")
    assert "write --row-strides" in fails("export", "sobel", "--set", "row_strides=true")


@pytest.mark.parametrize("language", ["glsl", "hlsl"])
def test_the_command_takes_the_target_from_the_extension(tmp_path, language):
    path = tmp_path / f"edges.{language}"
    succeeds("export", "sobel", path, "--array", "40x48", "--textures", "--sampler")
    wanted = tw.export(tw.sobel, FLOATS, target=language, textures=True, sampler=True)
    assert path.read_text() == str(wanted)


def test_a_source_file_s_name_is_not_taken_for_a_folder(tmp_path):
    with pytest.raises(tw.ArgumentError, match="saved to a folder"):
        tw.export(tw.sobel, FLOATS, target="metal").save(tmp_path / "sobel.metal")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("command", [["export"], ["explain", "--device", "cpu"]])
def test_the_command_gives_arrays_to_the_arguments_that_are_not_set(tmp_path, command):
    (tmp_path / "trail.py").write_text(
        "import tilewise as tw\n"
        "@tw.stencil\n"
        "def trail(img, decay, glow: tw.State, *, floor):\n"
        "    glow[0] = max(img[0, 0], glow[0] * decay)\n"
        "    return glow[0] + floor[0, 0]\n"
    )
    arrays = "--array", "8x9:uint8", "--array", "1x8x9", "--array", "8x9"
    status, output, errors = tilewise(
        *command, f"{tmp_path}/trail.py:trail", *arrays, "--set", "decay=0.5"
    )
    assert (status, errors) == (0, "")
    assert re.search("glow +input and output, float32|glow: 1 values", output)
