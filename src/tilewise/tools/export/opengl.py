"""An export for OpenGL ES 3.0: its tables as textures, its passes' sources, and what it needs."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewise.codegen.glsl import VERSION, WrappedTable
from tilewise.codegen.shader import Texture, attachments
from tilewise.dtypes import F32, as_dtype
from tilewise.errors import ArgumentError
from tilewise.ir import build
from tilewise.ir.kernel import Kernel
from tilewise.targets.limits import OPENGL_ES
from tilewise.tools.export import polish
from tilewise.tools.export.result import Buffer, Export, Launch, Size
from tilewise.tools.export.textures import parts_of

_LONGEST_SIDE = 2048
"""What every device allows a texture."""
_KINDS = {"unorm": "", "float": "F", "sint": "I", "uint": "UI"}
_SETTINGS = {
    "magFilter": "MAG_FILTER", "minFilter": "MIN_FILTER", "addressModeU": "WRAP_S",
    "addressModeV": "WRAP_T", "linear": "LINEAR", "nearest": "NEAREST",
    "clamp-to-edge": "CLAMP_TO_EDGE", "repeat": "REPEAT", "mirror-repeat": "MIRRORED_REPEAT",
}  # fmt: skip


def format_name(webgpu: str) -> str:
    channels, bits, kind = parts_of(webgpu)
    return f"GL_{channels.upper()}{bits}{_KINDS[kind]}"


def sampler_setting(name: str, value: str) -> str:
    return f"GL_TEXTURE_{_SETTINGS[name]} GL_{_SETTINGS[value]}"


def _wrapped(table: Buffer, example: Mapping[str, Any]) -> tuple[Buffer, int]:
    """`table` as a texture, and the length of its full rows."""
    count = functools.reduce(build.mul, (each.formula for each in table.shape), build.const(1))
    length = _LONGEST_SIDE
    while length**2 < Size(count)(**example):
        length *= 2
    shape = (
        Size(build.quot(build.add(count, length - 1), length)),
        Size(build.minimum(count, length)),
    )
    dtype = as_dtype(table.dtype)
    kind = "float" if dtype is F32 else "sint" if dtype.kind == "i" and dtype.size < 8 else "uint"
    texel = "rg32uint" if dtype.size == 8 else f"r{dtype.bits}{kind}"
    return dataclasses.replace(table, shape=shape, format=texel, table_shape=table.shape), length


def with_tables_as_textures(
    kernels: Sequence[Kernel], buffers: Sequence[Buffer], example: Mapping[str, Any]
) -> tuple[list[Kernel], list[Buffer]]:
    for kernel in kernels:
        for each in kernel.arrays:
            if each.writable and each not in attachments(kernel):
                raise ArgumentError(
                    f"{kernel.name} writes {each.name} elsewhere than at the pixel that it draws, "
                    'which OpenGL ES 3.0 cannot do; use any target but "glsl"'
                )
    tables = {each.name: _wrapped(each, example) for each in buffers if not each.format}

    def rebound(kernel: Kernel) -> Kernel:
        wrapped = {
            each: WrappedTable(**vars(each), row_length=tables[each.name][1])
            for each in kernel.arrays
            if not isinstance(each, Texture)
        }
        return polish.substitute(kernel, {}, wrapped) if wrapped else kernel

    return [*map(rebound, kernels)], [b if b.format else tables[b.name][0] for b in buffers]


def notes(exported: Export) -> Iterator[str]:
    yield 'For the vertex shader, add "#define VERTEX" after the first line.'
    if exported.kernels[1:]:
        yield 'For each fragment shader, add "#define PASS 1", "#define PASS 2" and so on there.'
    unless = ", unless it has a sampler below" * any(each.sampler for each in exported.buffers)
    yield f"Set each texture's filters to GL_NEAREST{unless}. Disable GL_BLEND and GL_DITHER."
    yield "Draw with no attributes, and with the viewport on the whole target."
    if exported.uniforms:
        yield "Bind a uniform buffer to the block Parameters."
    formats = {each.name: each.format or "" for each in exported.buffers}
    drawn = [each.attachments for each in exported.kernels]
    read = [len(each.arguments) - len(each.attachments) for each in exported.kernels]
    if any(formats[name].endswith("float") for each in drawn for name in each):
        yield "It draws to float textures, which needs the extension EXT_color_buffer_float."
    if max(read) > OPENGL_ES.bindings:
        yield f"It needs GL_MAX_TEXTURE_IMAGE_UNITS of {max(read)}."
    if (most := max(map(len, drawn))) > OPENGL_ES.destinations:
        yield f"It needs GL_MAX_DRAW_BUFFERS of {most}."
    if any(each.table_shape is not None for each in exported.buffers):
        yield f"No texture's side may pass GL_MAX_TEXTURE_SIZE, which is at least {_LONGEST_SIDE}."


def describe(exported: Export, launch: Launch) -> Iterator[str]:
    yield f"{launch.entry}, which is PASS {exported.kernels.index(launch) + 1}: draw 3 vertices"
    if read := [each.name for each in launch.slots if each.kind == "texture unit"]:
        yield f"  samplers: {', '.join(read)}"
    drawn = (each for each in launch.slots if each.kind == "render target")
    yield "  to: " + ", ".join(f"{e.name} at GL_COLOR_ATTACHMENT{e.number}" for e in drawn)


def with_shaders(exported: Export) -> Export:
    def defining(macro: str) -> str:
        return f"{VERSION}#define {macro}\n{exported.source.removeprefix(VERSION)}"

    passes = {each.entry: defining(f"PASS {n}") for n, each in enumerate(exported.kernels, 1)}
    return dataclasses.replace(exported, shaders={"vertex": defining("VERTEX"), **passes})
