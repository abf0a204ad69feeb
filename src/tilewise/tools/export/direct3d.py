"""What an export needs of Direct3D 11, in its words."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from tilewise.codegen.rewrites.scalars import use_scalars
from tilewise.ir.kernel import Kernel
from tilewise.targets.abi import length_macro
from tilewise.targets.limits import DIRECT3D
from tilewise.tools.export.header_lines import listed
from tilewise.tools.export.result import Buffer, Export, Launch

_REGISTERS = {"SRV": "t", "UAV": "u", "render target": "SV_Target"}


def format_name(webgpu: str) -> str:
    channels, bits, kind = re.split(r"(\d+)", webgpu.upper())
    return "".join(each + bits for each in channels) + f"_{kind}"


def with_one_stride(
    kernels: Sequence[Kernel], buffers: Sequence[Buffer], swaps: Sequence[tuple[str, str]]
) -> tuple[list[Kernel], list[Buffer]]:
    """A structured buffer's stride is fixed when it is made, so all of its kernels must agree."""
    lanes: dict[str, set[int]] = {each.name: set() for each in buffers}
    for each in (array for kernel in kernels for array in kernel.arrays):
        lanes[each.name].add(each.lanes)
    pairs = [*swaps, *((each.name, each.replaces) for each in buffers if each.replaces)]
    for a, b in pairs * len(pairs):  # enough to reach along any chain of them
        lanes[a] = lanes[b] = lanes[a] | lanes[b]
    mixed = {name for name, counts in lanes.items() if len(counts) != 1}

    def with_stride(buffer: Buffer) -> Buffer:
        count = 1 if buffer.name in mixed else max(lanes[buffer.name])
        return dataclasses.replace(buffer, stride=count * max(buffer.dtype.itemsize, 4))

    flattened = [use_scalars(each, DIRECT3D, mixed) for each in kernels]
    return flattened, [each if each.format else with_stride(each) for each in buffers]


def describe(exported: Export, launch: Launch) -> Iterator[str]:
    if launch.groups:
        yield f"{launch.entry}: Dispatch({', '.join(map(str, launch.groups))})"
    else:
        yield f"{launch.vertex} and {launch.entry}: Draw(3, 0)"
    bound = zip(launch.slots, launch.arguments, strict=True)
    arrays = (f"{_REGISTERS[slot.kind]}{slot.number} {name}" for slot, name in bound)
    samplers = (f"s{number} {name}'s sampler" for number, name in enumerate(launch.samplers))
    parameters = ["b0 Parameters"] * bool(exported.uniforms)
    yield f"  bindings: {listed((*parameters, *arrays, *samplers))}"
    for number, (size, _) in enumerate(launch.threadgroup_lengths):
        yield f"  define {length_macro(number)} as {size}, or it takes a share of all that is left"


def notes(exported: Export) -> Iterator[str]:
    if exported.kernels[0].groups:
        yield "Compile each entry as cs_5_0. A dispatch has at most 65,535 groups along an axis."
    else:
        yield "Compile the entries as vs_5_0 and ps_5_0. Draw with no input layout or blending."
    if any(each.stride and each.dtype.itemsize < 4 for each in exported.buffers):
        yield "Narrow values are packed: round each buffer's size up to a multiple of its stride."
    if exported.kernels[1:]:
        yield "Each entry declares its own arrays, with the number of its pass after their names."
        yield "Unbind a launch's UAVs and targets before the next launch binds them as SRVs."
    slots = (each for launch in exported.kernels for each in launch.slots)
    if any(each.kind == "UAV" and each.number >= DIRECT3D.destinations for each in slots):
        yield f"It has more than {DIRECT3D.destinations} UAVs, and so needs feature level 11_1."
