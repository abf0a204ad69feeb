"""An export's opening comment agrees with its source, and `name=` and `family=` shape both."""

import functools
import math
import re

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts, msl

RGB = np.zeros((40, 48, 3), np.uint8)
FLOATS, BYTES = np.zeros((40, 48), np.float32), np.zeros((40, 48), np.uint8)


@tw.stencil
def mixed(img, weights: tw.Table, gain):
    y, x = tw.position()
    return img[0, 1] * gain, weights[img[0, 0] % 4] + img.sample(y * 0.5, x * 0.5)


@tw.fuse
def tile_or(flags):
    return tw.tile_reduce(flags, (32, 32), "or")


@tw.kernel
def summed(values, out):
    out[tw.position()] = tw.simd_sum(values[tw.position()])


@tw.kernel
def neighbour(values, out):
    out[tw.position()] = tw.simd_shuffle(values[tw.position()], tw.simd_lane() ^ 1)


@tw.kernel
def mirrored(values, out):
    row, marks = tw.threadgroup(32, np.uint8), tw.threadgroup(3, np.float32)
    row[tw.thread_index()] = values[tw.position()]
    if tw.thread_index() < 3:
        marks[tw.thread_index()] = 0.5
    tw.barrier()
    out[tw.position()] = row[31 - tw.thread_index()] + marks[1]


BUFFERS = [(each, {}) for each in ("metal", "cuda", "wgsl", "hlsl")]
TEXTURES = [(each, {"textures": True}) for each in ("metal", "wgsl", "hlsl")]
DRAWS = [(each, {"stage": "fragment"}) for each in ("metal", "wgsl", "hlsl", "glsl")]
SAMPLED = {"mode": "nearest", "sampler": True}
CALLS = {
    "gaussian": ((tw.gaussian, RGB, 2.0), {}, BUFFERS + TEXTURES + DRAWS),
    "staged": ((tw.sobel, BYTES), {"schedule": "staged", "name": "edges"}, BUFFERS),
    "mixed": ((mixed, BYTES, FLOATS[0, :4], 2.0), SAMPLED, TEXTURES + DRAWS),
    "tile or": ((tile_or, BYTES), {}, BUFFERS + DRAWS[:3]),
    "carve": ((tw.carve, RGB, 40), {}, [TEXTURES[0], BUFFERS[2]]),
    "explicit": ((mirrored[1, 32], BYTES[0], FLOATS[0]), {}, BUFFERS),
}  # fmt: skip
FORMS = [
    pytest.param(call, {"target": target, **options, **form}, id=f"{name}-{target}-{[*form]}")
    for name, (call, options, forms) in CALLS.items()
    for target, form in forms
]
_ITEM_BYTES = {"char": 1, "bool": 1, "short": 2, "half": 2, "long": 8, "double": 8}


def parts_of(exported):
    """The header, with its long lines joined, and the code."""
    header, code = re.fullmatch(r"(?s)(?:#v.*?\n)?(.*?)\n\n(.*)", exported.source).groups()
    header = re.sub(r",\n// +", ", ", header)
    return re.sub(r"(?m)^// ?", "", header), code.split("/* The host's side")[0]


def stated_of(header, launch):
    """The header's lines about a launch."""
    pattern = rf"(?m)^( +)(?:\w+ and )?{launch.entry}\b.*(?:\n\1 .*)*"
    return re.search(pattern, header)[0]


def code_of(exported, code, number):
    """A kernel's own declarations, its heading and its body."""
    entry = exported.kernels[number].entry
    if exported.target == "glsl":
        passes = re.split(r"#(?:el)?if PASS == \d+", code)
        return passes[number + 1] if passes[1:] else code
    functions = re.findall(r"(?ms).*?^}$", code)
    own = next(each for each in functions if re.search(rf"\b{entry}\(", each))
    if exported.target == "metal":
        return own
    if exported.target == "wgsl" and exported.kernels[1:]:
        declarations = re.search(rf"(?s)// For {entry}\n.*?\n\n", code)[0]
        return declarations + own[re.search("@compute|@fragment", own).start() :]
    return own if exported.kernels[1:] else code


def is_called(variable, name):
    """Whether `variable` is the source's name for an array, with any prefix and pass's number."""
    return re.fullmatch(rf"(edges_)?{name}(_?\d+)?", variable)


def declared_bindings(target, own):
    if target == "metal":
        return {n: name for name, n in re.findall(r"(\w+) \[\[(?:buffer|texture)\((\d+)", own)}
    if target == "wgsl":
        return dict(re.findall(r"@binding\(([1-9]\d*)\) var\S*(?: \w+>)? (\w+):", own))
    found = re.findall(r"(\w+) :\s+(?:register\()?([tus]\d+|SV_Target\d)", own)
    return {n: re.sub("^sampler(.*)", r"\1Sampler", name) for name, n in found}


def declared_bytes(target, code, own):
    constants = {}
    for line in re.findall(r"(?m)^(?:constant int|constexpr int|const) ([A-Z].*);", code):
        for name, value in re.findall(r"(\w+) = ((?:[^,(]|\(.*?\))+)", line):
            constants[name] = eval(value.replace("/", "//"), {"u32": int}, constants)
    total = 0
    for line in re.findall(r"(?m)^.*(?:\bthreadgroup |var<workgroup>).*;$", own):
        if target == "wgsl":
            lanes, item = re.search(r"(?:vec(\d)<)?\b[iuf](32)", line).groups()
            item, extents = int(item) // 8, re.findall(r", ([^,<>]+)>", line)
        else:
            kind, lanes = re.search(r"threadgroup (?:atomic_)?u?([a-z]+)(\d?)", line).groups()
            item, extents = _ITEM_BYTES.get(kind, 4), re.findall(r"\[(.*?)\]", line)
        count = math.prod(eval(each.replace("/", "//"), {}, constants) for each in extents)
        size = count * item * {"3": 4}.get(lanes, int(lanes or 1))
        total += size + -size % 16
    return total


@pytest.mark.parametrize(("call", "options"), FORMS)
def test_the_header_agrees_with_the_source(call, options):
    exported = tw.export(*call, **options)
    target, (header, code) = exported.target, parts_of(exported)
    if target != "glsl":
        entries = r"\b\w+_(?:kernel|fragment|vertex)\b"
        assert {*re.findall(entries, header)} == {*re.findall(rf"({entries})\(", code)}
    for number, launch in enumerate(exported.kernels):
        stated, own = stated_of(header, launch), code_of(exported, code, number)
        if target == "cuda":
            threads, given = re.search(r"(?s)\), (\d+)>>>\(\s*(.*)\);", stated).groups()
            bounds, taken = re.search(r"(?s)__launch_bounds__\((\d+).*?\(\n(.*?)\) {", own).groups()
            assert (threads, given.split(", ")) == (bounds, re.findall(r"(\w+)(?:,|$)", taken))
        elif target == "glsl":
            assert re.search("samplers: (.*)", stated)[1].split(", ") == re.findall(
                r"sampler2D (\w+);", own
            )
            drawn = re.findall(r"(\w+) at GL_COLOR_ATTACHMENT(\d)", stated)
            assert [e[::-1] for e in drawn] == re.findall(r"location = (\d)\) out \w+ (\w+)", own)
        else:
            check_bindings(exported, launch, stated, code, own)
        if target in ("metal", "wgsl") and launch.groups:
            *shape, size = re.search(
                r"(\d+) x (\d+) x (\d+) .*group(?:, with (\d+))?", stated
            ).groups()
            assert int(size or 0) == declared_bytes(target, code, own)
            if target == "metal":
                assert f"threads_per_threadgroup({math.prod(map(int, shape))})" in own
            else:
                sizes = re.search(r"@workgroup_size\((.*?)\)", own)[1].split(", ")
                assert [*sizes, "1", "1"][:3] == shape


def check_bindings(exported, launch, stated, code, own):
    listed = re.search("bindings: (.*)", stated)[1].replace("'s sampler", "Sampler")
    bound = dict(each.split() for each in listed.split(", "))
    declared = declared_bindings(exported.target, own)
    if exported.target != "metal":  # all the kernels share one declaration of the parameters
        assert bool(bound.pop("0", None) or bound.pop("b0", None)) == (
            "params" in own or "cbuffer" in code
        )
    assert bound.keys() == declared.keys()
    assert all(is_called(declared[number], name) for number, name in bound.items()), declared
    if launch.attachments and exported.target != "hlsl":
        drawn = re.search("to: (.*)", stated)[1].split(", ")
        colours = re.findall(r"(\w+) \[\[color\(\d|@location\(\d\) (\w+):", code)
        assert drawn == [*launch.attachments] and (
            not drawn[1:] or drawn == [*map("".join, colours)]
        )


def test_an_attachment_keeps_its_number():
    exported = tw.export(tile_or, BYTES, target="metal", stage="fragment")
    (launch,) = exported.launches
    assert [number for _, number in launch.bindings] == [1, 3]
    assert "[[buffer(3)]]" in exported.source and ", 3 result" in exported.source


def test_the_header_allows_an_axis_as_long_as_the_examples():
    short, long = (tw.export(tw.scan, np.zeros(n, "f4"), target="wgsl") for n in (9, 1 << 21))
    assert "2^20 along an axis and" in str(short) and short.ranges["width"] == (1, 1 << 20)
    assert "2^20 along an axis but width" in str(long) and long.ranges["width"][1] > 1 << 21


def test_named_exports_share_a_program(rng):
    export = functools.partial(tw.export, tw.gaussian, FLOATS, target="metal")
    soft, softer = export(1.0, name="soft"), export(2.0, name="SofterStill")
    assert [e.kernels[0].entry for e in (soft, softer)] == ["soft_kernel", "softerstill_kernel"]
    assert "func encodeSoft(" in soft.swift
    msl.check(f"{soft}\n{softer}")
    img = rng.random((9, 31), np.float32)
    got = hosts.run_metal(softer, {"img": img}, height=9, width=31)["result"]
    np.testing.assert_allclose(got, tw.gaussian(img, 2.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *(({"name": each}, "begin with a letter") for each in ("", "2x", "a b", "é", "a__b", "a_")),
        ({"name": "a" * 41}, "up to 40"),
        ({"name": "../up"}, "ASCII letters"),
        ({"name": 3}, "by position"),
        ({"sampler": "linear"}, "True or False"),
        ({"family": "apple3"}, '"apple8" or "apple9"'),
        ({"family": 7}, "family must be"),
        ({"family": "apple7", "target": "cuda"}, 'for the target "metal"'),
    ],
)
def test_bad_options(options, reason):
    with pytest.raises(tw.Error, match=reason):
        tw.export(tw.sobel, FLOATS, **{"target": "metal", **options})


def family_of_code(exported):
    used = {*re.findall(r"\bsimd_(\w+)\(", parts_of(exported)[1])}
    return "apple7" if used - {"shuffle"} else "apple6" if used else "apple4"


@pytest.mark.parametrize(
    ("family", "least"),
    [(None, 4), ("apple4", 4), ("apple5", 4), ("apple6", 6), ("apple7", 7), ("apple9", 7)],
)
def test_a_tile_or_keeps_to_its_family(rng, family, least):
    exported = tw.export(tile_or, BYTES.astype("u4"), target="metal", family=family)
    assert exported.family == family_of_code(exported) == f"apple{least}"
    assert f"It needs an {exported.family.capitalize()} GPU" in exported.source
    flags = (1 << rng.integers(0, 32, (64, 96))).astype("u4") * (rng.random((64, 96)) < 0.01)
    got = hosts.run_metal(exported, {"flags": flags}, height=64, width=96)["result"]
    assert np.array_equal(got, np.bitwise_or.reduce(flags.reshape(2, 32, 3, 32), (1, 3)))


@pytest.mark.parametrize(
    ("kernel", "family", "least"),
    [
        (summed, None, "apple7"),
        (summed, "apple6", "apple4"),
        (neighbour, None, "apple6"),
        (neighbour, "apple6", "apple6"),
        (neighbour, "apple5", "apple4"),
    ],
)
def test_a_kernels_simd_operations_are_emulated_before_their_family(kernel, family, least):
    values = np.arange(32, dtype=np.float32)
    exported = tw.export(kernel[1, 32], values, values.copy(), target="metal", family=family)
    assert exported.family == family_of_code(exported) == least
    got = hosts.run_metal(exported, {"values": values})["out"]
    assert np.array_equal(got, np.full(32, 496) if kernel is summed else np.arange(32) ^ 1)


def test_the_header_gives_the_values_that_are_compiled_in():
    exported = tw.export(tw.gaussian, FLOATS, (1, 2.5), mode="constant", cval=7, target="wgsl")
    (line,) = re.findall("Compiled in: .*", parts_of(exported)[0])
    assert all(each in line for each in ("sigma = (1, 2.5)", "mode = 'constant'", "cval = 7"))
    assert (
        "gain"
        not in re.findall(
            "Compiled in: .*",
            str(tw.export(mixed, BYTES, FLOATS[0], 2.0, mode="wrap", target="wgsl")),
        )[0]
    )


def test_the_header_says_which_components_hold_the_image():
    for example, components in ((BYTES, ["r"] * 2), (RGB, ["rgb"] * 2), (FLOATS, [])):
        exported = tw.export(tw.erode, example, 3, target="metal", textures=True)
        assert re.findall(r"with values in \.(\w+)", str(exported)) == components


def test_a_glsl_header_describes_a_sampler_in_opengl_s_words():
    header, _ = parts_of(tw.export(mixed, BYTES, FLOATS[0], 2.0, target="glsl", **SAMPLED))
    assert "GL_TEXTURE_MAG_FILTER GL_LINEAR" in header
    assert "GL_TEXTURE_WRAP_S GL_CLAMP_TO_EDGE" in header
