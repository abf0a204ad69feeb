"""The formats of textures, and the conversions between a texel's components and pixels."""

import re
from collections.abc import Callable, Iterable

from tilewise.codegen.shader import Texture
from tilewise.codegen.terms import Term, apply
from tilewise.dtypes import BOOL, F16, F32, I32, U8, U32, DType
from tilewise.errors import ArgumentTypeError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.int_math import round_up
from tilewise.ir.kernel import Buffer
from tilewise.plan.textures import has_format
from tilewise.targets.limits import GpuLimits, WgslLimits

_WHITE = 255
_ADDRESS_MODES = {"nearest": "clamp-to-edge", "wrap": "repeat", "reflect": "mirror-repeat"}


def picture_format(name: str, dtype: DType, channels: int) -> str:
    """The format of an input or output. Every device can write it, and show it if it has 8 bits."""
    if not has_format(dtype):
        raise ArgumentTypeError(f"no texture holds {dtype}, as {name} does; ask for 32 bits")
    kind = "unorm" if dtype in (U8, BOOL) else _kind(dtype)
    return f"{'r' if channels == 1 and dtype.size == 4 else 'rgba'}{dtype.bits}{kind}"


def temporary_format(dtype: DType, channels: int, writes_any: bool) -> str:
    """The smallest format that holds the values as they are.

    Unless the target `writes_any`, it is one that WebGPU allows for a storage texture.
    """
    is_tight = channels < 3 and (writes_any or dtype.size == 4)
    return f"{'rg'[:channels] if is_tight else 'rgba'}{dtype.bits}{_kind(dtype)}"


def parts_of(format: str) -> tuple[str, int, str]:
    """A format's channels, the bits in each, and their kind."""
    channels, bits, kind = re.split(r"(\d+)", format)
    return channels, int(bits), kind


def attachment_bytes(formats: Iterable[str]) -> int:
    """The tile memory that one pixel of a draw takes, as WebGPU counts it for Apple GPUs."""
    total = 0
    for channels, bits, kind in map(parts_of, formats):
        is_widened = (channels, kind) == ("rgba", "unorm")
        total = round_up(total, bits // 8) + len(channels) * bits // 8 * (1 + is_widened)
    return total


def _kind(dtype: DType) -> str:
    return "float" if dtype.is_float else "sint" if dtype.kind == "i" else "uint"


def texture_for(
    buffer: Buffer, format: str, limits: GpuLimits, layered: bool = False, is_drawn: bool = False
) -> Texture:
    seen_as = {"sint": I32, "uint": U32}.get(format[-4:], F32)
    return Texture(
        buffer.name,
        F16 if format.endswith("16float") and limits.has_narrow_types else seen_as,
        "device",
        writable=buffer.writable,
        format=format,
        layered=layered,
        attachment=is_drawn,
        zeroes_nan=not isinstance(limits, WgslLimits),
    )


def is_normalised(texture: Texture) -> bool:
    return texture.format.endswith("unorm")


def sampler_for(texture: Texture, method: str, *modes: str) -> dict[str, str] | None:
    """WebGPU's description of a sampler, if every device can filter the format under the border."""
    can_filter = is_normalised(texture) or texture.format.endswith("16float")
    if not (can_filter and all(each in _ADDRESS_MODES for each in modes)):
        return None
    across, down = (_ADDRESS_MODES[each] for each in modes)
    return {"magFilter": method, "minFilter": method, "addressModeU": across, "addressModeV": down}


def from_component(texture: Texture, component: Expr, is_whole: bool = True) -> Expr:
    """The pixel's value, in the component's type. It `is_whole` unless it is interpolated."""
    if not is_normalised(texture):
        return component
    scaled = Term(component) * _WHITE
    return (apply("rint", scaled) if is_whole else scaled).expr


def to_component(
    texture: Texture, dtype: DType, value: Expr, definition: Callable[[Expr], Expr]
) -> Expr:
    """What to write for a pixel of `dtype`. `definition` sees through a variable.

    A normalised format clamps, so the kernel need not. But it may round a tie either way, and a
    float16 format may round towards zero, so the kernel does its own rounding.
    """
    source = _before_casts(value, definition)
    if is_normalised(texture) and dtype is U8:
        if source.op == "saturate" and (source.dtype, source.args[0].dtype) == (U8, F32):
            (value,) = source.args
            if not texture.zeroes_nan:
                value = build.select(build.lt(0, value), value, 0)
            value = build.call("rint", value)
        elif (unclamped := _before_clamp(source, definition)) is not source:
            value = unclamped
        return build.call("div", build.cast(value, F32), _WHITE)
    if dtype is F16 and source.op == "cast" and definition(source.args[0]).op == "cast":
        (rounded,) = definition(source.args[0]).args
        value = rounded if rounded.dtype is F16 else value
    return build.cast(value, texture.dtype)


def _before_casts(value: Expr, definition: Callable[[Expr], Expr]) -> Expr:
    """`value` without the conversions between integers that leave it as it is."""
    while (value := definition(value)).op == "cast":
        (inner,) = value.args
        if inner.dtype.is_float or value.dtype.is_float or not value.dtype.holds(inner.bounds):
            break
        value = inner
    return value


def _before_clamp(value: Expr, definition: Callable[[Expr], Expr]) -> Expr:
    for op, end in (("min", _WHITE), ("max", 0)):
        found = definition(value)
        if found.op == op and found.dtype is I32 and found.args[1] is build.const(end):
            value = found.args[0]
    return value
