"""The overloads of `encode` that take `CVPixelBuffer`s in place of textures."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from tilewise.tools.export.result import Buffer, Export
from tilewise.tools.export.swift.encoding import method_of
from tilewise.tools.export.swift.syntax import block, call, documentation, indented


def check_apart(read: Sequence[str], written: Sequence[str]) -> list[str]:
    """The check that no array is passed twice and written."""

    def table(names: Iterable[str]) -> str:
        return "[" + (", ".join(f'"{each}": {each}' for each in names) or ":") + "]"

    if not written or len(read) + len(written) < 2:
        return []
    return call("try checkApart", f"read: {table(read)}", f"written: {table(written)}")


def _is_picture(buffer: Buffer) -> bool:
    return len(buffer.shape) == 2 and str(buffer.format).endswith(("unorm", "float"))


def _is_nv12(exported: Export, luma: Buffer, chroma: Buffer) -> bool:
    """Whether two textures were exported as the planes of one frame."""
    full, half = ([size(**exported.parameters) for size in e.shape] for e in (luma, chroma))
    return (
        (luma.channels, chroma.channels, luma.role) == (1, 2, chroma.role)
        and luma.dtype == chroma.dtype == np.uint8
        and half == [(each + 1) // 2 for each in full]
    )


def _planes(exported: Export, pictures: Sequence[Buffer]) -> dict[str, tuple[str, int]]:
    """For each picture, the argument that holds it, and its plane there."""
    planes = {each.name: (each.name, 0) for each in pictures}
    for a, b in itertools.pairwise(pictures):
        for luma, chroma in ((a, b), (b, a)):
            is_free = all(planes[each.name][0] == each.name for each in (a, b))
            if is_free and _is_nv12(exported, luma, chroma):
                taken = {*exported.parameters, *(each.name for each in exported.buffers)}
                is_first = "frame" not in {*taken, *(label for label, _ in planes.values())}
                label = "frame" if is_first and luma.role == "input" else f"{luma.name}Frame"
                planes |= {luma.name: (label, 0), chroma.name: (label, 1)}
    return planes


def overloads(
    exported: Export, given: Sequence[Buffer], numbers: Mapping[str, str]
) -> Iterator[list[str]]:
    """One for the inputs, as from a camera to a view; and one for all, as on to a video writer."""
    pictures = [*filter(_is_picture, given)]
    inputs = [each for each in pictures if each.role == "input"]
    for chosen in filter(None, dict.fromkeys((tuple(inputs), tuple(pictures)))):
        yield _overload(exported, given, numbers, _planes(exported, chosen))


def _overload(
    exported: Export,
    given: Sequence[Buffer],
    numbers: Mapping[str, str],
    planes: Mapping[str, tuple[str, int]],
) -> list[str]:
    writing = ".renderTarget" if exported.draws else ".shaderWrite"
    usages = {"output": writing, "input and output": f"[.shaderRead, {writing}]"}
    types: dict[str, str] = {}
    roles: dict[str, str] = {}
    checks: list[str] = []
    method = method_of(exported)
    passed = [f"{method.label}: {method.argument}"]
    for each in given:
        if each.name not in planes:
            types[each.name] = "MTLTexture" if each.format else "MTLBuffer"
            passed.append(f"{each.name}: {each.name}")
            continue
        label, plane = planes[each.name]
        types[label], roles[label] = "CVPixelBuffer", each.role
        if each.channels == 1 and each.role != "output" and label == each.name:
            checks.append(f'try checkNotColour({label}, "{label}")')
        options = f"plane: {plane}, " * (label != each.name)
        options += f"usage: {usages[each.role]}, " if each.role in usages else ""
        passed.append(f"{each.name}: makeTexture(from: {label}, {options}for: commandBuffer)")
    read = [label for label, role in roles.items() if role == "input"]
    checks += check_apart(read, [label for label in roles if label not in read])
    passed += (f"{name}: {name}" for name in numbers)
    if exported.waits:  # a command buffer of no work keeps the textures until the rest is done
        checks.append("let commandBuffer = try openedEncoder(commandQueue.makeCommandBuffer())")
        checks.append("defer { commandBuffer.commit() }")
    heading = method.heading(types | dict(numbers))
    frames = dict.fromkeys(label for name, (label, _) in planes.items() if label != name)
    way = "from" if len(read) == len(roles) else "into"
    text = f"The same, {way} pixel buffers, which it keeps until the command buffer completes."
    text = f"The same, {way} pixel buffers." if exported.waits else text
    text += "".join(
        f" `{each}` is NV12, in whichever range the function is for." for each in frames
    )
    arguments = indented((",\n".join(passed) + ")").splitlines())
    return [
        *documentation(text),
        *block(heading, [*checks, f"try self.{method.name}(", *arguments]),
    ]
