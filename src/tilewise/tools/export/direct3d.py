"""What an export needs of Direct3D 11, in its words."""

import re
from collections.abc import Iterator

from tilewise.targets.abi import length_macro
from tilewise.targets.limits import DIRECT3D
from tilewise.tools.export.result import Export, Launch

_REGISTERS = {"SRV": "t", "UAV": "u", "render target": "SV_Target"}


def format_name(webgpu: str) -> str:
    channels, bits, kind = re.split(r"(\d+)", webgpu.upper())
    return "".join(each + bits for each in channels) + f"_{kind}"


def describe(exported: Export, launch: Launch) -> Iterator[str]:
    if launch.groups:
        yield f"{launch.entry}: Dispatch({', '.join(map(str, launch.groups))})"
    else:
        yield f"{launch.vertex} and {launch.entry}: Draw(3, 0)"
    bound = zip(launch.slots, launch.arguments, strict=True)
    listed = (f"{_REGISTERS[slot.kind]}{slot.number} {name}" for slot, name in bound)
    yield "  bindings: " + ", ".join((*["b0 Parameters"] * bool(exported.uniforms), *listed))
    for number, (size, _) in enumerate(launch.threadgroup_lengths):
        yield f"  define {length_macro(number)} as {size}, or it takes a share of all that is left"


def notes(exported: Export) -> Iterator[str]:
    if exported.kernels[0].groups:
        yield "Compile each entry as cs_5_0. A dispatch has at most 65,535 groups along an axis."
    else:
        yield "Compile the entries as vs_5_0 and ps_5_0. Draw with no input layout or blending."
    sizes = {each.dtype.itemsize for each in exported.buffers if not each.format}
    if sizes:
        yield "Buffers are structured, each with the stride of the type that it is declared with."
    if min(sizes, default=4) < 4:
        yield "Narrower values are packed: round such a buffer's size up to a multiple of 4 bytes."
    slots = (each for launch in exported.kernels for each in launch.slots)
    if any(each.kind == "UAV" and each.number >= DIRECT3D.destinations for each in slots):
        yield f"It has more than {DIRECT3D.destinations} UAVs, and so needs feature level 11_1."
