"""The comment that opens exported source, and says how to run it."""

import textwrap
from collections.abc import Iterator, Sequence

from tilewise.codegen.names import comment
from tilewise.ir.kernel import statements
from tilewise.ir.loop_limits import limit_of
from tilewise.targets.wgsl import BASELINE
from tilewise.tools.export.printers import vertex_entry
from tilewise.tools.export.program import Program, each_step
from tilewise.tools.export.result import Buffer, Export, Launch, Loop


def _describe(buffer: Buffer) -> str:
    shape = "".join(f"[{size}]" for size in buffer.shape)
    held = f"{buffer.format} texture" if buffer.format else str(buffer.dtype)
    filled = ", filled from this export's `contents`" * (buffer.contents is not None)
    filled += ", rounded up to 4 bytes and zeroed before each draw" * buffer.is_zeroed
    return f"{buffer.role}, {held} {shape}{filled}"


def _launch(exported: Export, launch: Launch | Loop) -> Iterator[str]:
    if isinstance(launch, Loop):
        yield f"{launch.count} times, with {launch.counter} = 0, 1, ...:"
        yield from (f"  {line}" for each in launch.launches for line in _launch(exported, each))
        yield from (f"  swap the buffers {a} and {b}" for a, b in launch.swaps)
        return
    grid = ", ".join(map(str, launch.groups))
    if exported.target == "cuda":
        shared = " + ".join(map(str, launch.threadgroup_sizes))
        yield f"{launch.entry}<<<dim3({grid}), {launch.threads}{', ' * bool(shared)}{shared}>>>("
        yield f"    {', '.join(launch.arguments)});"
        return
    group = "threadgroup" if exported.target == "metal" else "workgroup"
    buffers = {each.name: each for each in exported.buffers}
    bound = list(launch.arguments)
    if launch.groups:
        yield f"{launch.entry}: {launch.threads} x 1 x 1 threads in a {group}"
        yield f"  {group}s: {grid}"
    else:
        drawn = [name for name in bound if buffers[name].role == "output" and buffers[name].format]
        bound = [name for name in bound if name not in drawn]
        yield f"{vertex_entry(launch.entry)} and {launch.entry}: draw 3 vertices"
        yield f"  to: {', '.join(drawn)}"
    parameters = ["0 params"] * bool(exported.packing)
    yield "  bindings: " + ", ".join(
        (*parameters, *(f"{n} {each}" for n, each in enumerate(bound, 1)))
    )
    if launch.threadgroup_bytes:
        yield f"  {group} memory: {launch.threadgroup_bytes} bytes"
    for number, (size, kind) in enumerate(launch.threadgroup_lengths):
        place = "threadgroup({})" if exported.target == "metal" else "override @id({})"
        yield f"  {place.format(number)}: {size} values of {kind}"


def loop_limits(program: Program) -> list[str]:
    inside = statements([each for step in each_step(program.steps) for each in step.kernel.body])
    limits = sorted({limit for each in inside if (limit := limit_of(each))})
    return [f"A loop here must take fewer than {limit:,} iterations." for limit in limits]


def summary(exported: Export, notes: Sequence[str]) -> str:
    """The source with that comment, and at its end, the Swift function."""
    width = max(len(each.name) for each in exported.buffers)
    lines = [
        f"{exported.name}, exported by tilewise.",
        *notes,
        "",
        "Arrays, in C order, of at most 2^20 along an axis and 2^30 values:",
    ]
    lines += [f"  {each.name:{width}}  {_describe(each)}" for each in exported.buffers]
    if exported.target == "wgsl" and any(
        b.dtype.itemsize < 4 and not b.format for b in exported.buffers
    ):
        lines.append("  Round each buffer's size up to a multiple of 4 bytes.")
    most = max(len(launch.arguments) for launch in exported.kernels)
    if exported.target == "wgsl" and most > BASELINE.bindings:
        lines.append(f"  Ask the device for maxStorageBuffersPerShaderStage: {most}.")
    if any(each.format for each in exported.buffers):
        lines.append("  Up to 4 channels share a texel; any other axis counts slices.")
    examples = ", ".join(f"{name} = {value}" for name, value in exported.parameters.items())
    lines += ["", f"Parameters, as in the example: {examples}"] * bool(examples)
    lines += [
        "",
        "Launch in this order (/ rounds down):"
        if exported.kernels[1:]
        else "Launch (/ rounds down):",
    ]
    lines += [f"  {line}" for launch in exported.launches for line in _launch(exported, launch)]
    lines = [
        part
        for line in lines
        for part in textwrap.wrap(line, 96, subsequent_indent=" " * 8) or [""]
    ]
    heading = "".join(f"// {comment(line)}".rstrip() + "\n" for line in lines)
    host = f"\n/* The host's side, in Swift:\n\n{exported.swift}*/\n" if exported.swift else ""
    return f"{heading}\n{exported.source}{host}"
