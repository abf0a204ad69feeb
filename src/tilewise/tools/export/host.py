"""The comment at the head of an export, which tells its host how to run it."""

from collections.abc import Iterator, Sequence

from tilewise.targets.abi import PARAMETERS_BINDING
from tilewise.tools.export import families
from tilewise.tools.export.dialects import DIALECTS, Dialect
from tilewise.tools.export.header_lines import listed, wrapped
from tilewise.tools.export.result import LONGEST_AXIS, Buffer, Export, Launch, Loop
from tilewise.tools.export.textures import parts_of


def _describe_buffer(buffer: Buffer, dialect: Dialect) -> str:
    shape = "".join(f"[{size}]" for size in buffer.shape)
    held = f"{dialect.format_name(buffer.format)} texture" if buffer.format else str(buffer.dtype)
    if buffer.table_shape is not None:
        own = "".join(f"[{size}]" for size in buffer.table_shape)
        shape += f" that holds the table {buffer.dtype} {own}, row after row"
    facts = [buffer.role, f"{held} {shape}"]
    if buffer.format and buffer.channels < len(parts_of(buffer.format)[0]):
        facts.append(f"with values in .{'rgb'[: buffer.channels]}")
    facts += [f"structured with a stride of {buffer.stride}"] * bool(buffer.stride)
    facts += [f"with rows {buffer.row_stride} elements apart"] * bool(buffer.row_stride)
    facts += ["filled from this export's `contents`"] * (buffer.contents is not None)
    facts += ["rounded up to 4 bytes and zeroed before each run"] * buffer.is_zeroed
    facts += ["read by the host"] * buffer.is_read_back
    if buffer.replaces:
        facts.append(f"swapped with {buffer.replaces} after each run")
    elif buffer.is_state:
        facts.append("zero at first and kept between runs")
    if buffer.sampler and dialect is not DIALECTS["metal"]:  # whose samplers are in the source
        settings = (dialect.sampler_setting(*each) for each in buffer.sampler.items())
        facts.append(f"sampled with {listed(settings)}")
    return ", ".join(facts)


def _describe_arrays(exported: Export) -> Iterator[str]:
    sizes = {p.attr.name for each in exported.buffers for n in each.shape for p in n.parameters}
    long = [n for n, (_, most) in exported.ranges.items() if n in sizes and most > LONGEST_AXIS]
    but = f" but {', '.join(long)}," * bool(long)
    yield f"Arrays, in C order, of at most 2^20 along an axis{but} and 2^30 values:"
    width, dialect = max(len(each.name) for each in exported.buffers), DIALECTS[exported.target]
    for each in exported.buffers:
        yield f"  {each.name:{width}}  {_describe_buffer(each, dialect)}"
    is_packed = any(each.dtype.itemsize < 4 and not each.format for each in exported.buffers)
    if is_packed and exported.target == "wgsl":
        yield "  Round each buffer's size up to a multiple of 4 bytes."
    filtered = (each for each in exported.buffers if each.is_filtered)
    if any(str(each.format).endswith("32float") for each in filtered):
        if exported.target == "metal":
            yield "  To filter 32-bit floats, the GPU needs supports32BitFloatFiltering."
        elif exported.target == "wgsl":
            yield "  To filter 32-bit floats, ask the device for the feature float32-filterable."
    if any(each.format and len(each.shape) > 2 for each in exported.buffers):
        yield "  Up to 4 channels share a texel; any other axis counts slices."


def _describe_all(exported: Export, launches: Sequence[Launch | Loop]) -> list[str]:
    return [f"  {line}" for each in launches for line in _describe_launch(exported, each)]


def _describe_launch(exported: Export, launch: Launch | Loop) -> Iterator[str]:
    if isinstance(launch, Loop):
        times = "once" if str(launch.count) == "1" else f"{launch.count} times"
        times = f"at most {times}" if launch.until else times
        if launch.until and launch.until.at_first:
            yield f"wait for the GPU, and skip the next loop if {launch.until.flag}[0] is not 0"
        yield f"{times}, with {launch.counter} = 0{', 1, ...' * (times != 'once')}:"
        yield from _describe_all(exported, launch.launches)
        yield from (f"  swap {a} and {b}" for a, b in launch.swaps)
        if until := launch.until:
            when = f"after every {until.every} of these, " * (until.every > 1)
            yield f"  {when}wait for the GPU, and leave this loop if {until.flag}[0] is not 0"
        return
    grid = ", ".join(map(str, launch.groups))
    if exported.target == "cuda":
        shared = " + ".join(map(str, launch.threadgroup_sizes))
        yield f"{launch.entry}<<<dim3({grid}), {launch.threads}{', ' * bool(shared)}{shared}>>>("
        yield f"    {', '.join(launch.arguments)});"
        return
    if (dialect := DIALECTS[exported.target]).launch:
        yield from dialect.launch(exported, launch)
        return
    group = "threadgroup" if exported.target == "metal" else "workgroup"
    if launch.groups:
        shape = " x ".join(map(str, launch.threadgroup))
        memory = f", with {launch.threadgroup_bytes} bytes" * bool(launch.threadgroup_bytes)
        yield f"{launch.entry}: {shape} threads in a {group}{memory}"
        yield f"  {group}s: {grid}"
    else:
        yield f"{launch.vertex} and {launch.entry}: draw 3 vertices"
        yield f"  to: {', '.join(launch.attachments)}"
    bound = [f"{PARAMETERS_BINDING} params"] * (bool(exported.packing) and launch.reads_parameters)
    bound += (f"{number} {name}" for name, number in launch.bindings)
    if exported.target == "wgsl":
        bound += (f"{number} {name}'s sampler" for name, number in launch.sampler_bindings)
    yield from [f"  bindings: {listed(bound)}"] * bool(bound)
    for number, (size, kind) in enumerate(launch.threadgroup_lengths):
        attribute = "threadgroup({})" if exported.target == "metal" else "override @id({})"
        yield f"  {attribute.format(number)}: {size} values of {kind}"


def swift_comment(exported: Export) -> str:
    return f"\n/* The host's side, in Swift:\n\n{exported.swift}*/\n" if exported.swift else ""


def with_instructions(exported: Export, notes: Sequence[str]) -> str:
    """The source, between a comment that says how to run it and any Swift function."""
    lines = [f"{exported.name}, exported by tilewise."]
    if exported.target == "cuda":
        lines[0] += " For the same bits as a call, compile it with --fmad=false."
    if exported.family:
        lines[0] += f" It needs {families.described(exported.family)} or later."
    lines += [*notes, *DIALECTS[exported.target].notes(exported), "", *_describe_arrays(exported)]
    examples = listed(f"{name} = {exported.parameters[name]}" for name in exported.chosen)
    lines += ["", f"Parameters, as in the example: {examples}"] * bool(examples)
    order = " in this order" if exported.kernels[1:] else ""
    launches = _describe_all(exported, exported.launches)
    rounding = " (/ rounds down)" * any("/" in each for each in launches)
    lines += ["", f"Launch{order}{rounding}:", *launches]
    heading = "".join(f"// {part}".rstrip() + "\n" for line in lines for part in wrapped(line))
    return f"{heading}\n{exported.source}{swift_comment(exported)}"
