"""The Swift class of a package, which owns an export's pipelines, temporaries, tables and state."""

import re
from collections.abc import Iterable, Iterator

from tilewise.dtypes import U64
from tilewise.tools.export import families
from tilewise.tools.export.result import Buffer, Condition, Export, Launch
from tilewise.tools.export.swift import pixel_buffers
from tilewise.tools.export.swift.encoding import Encoding, method_of, swapped
from tilewise.tools.export.swift.syntax import (
    array,
    block,
    call,
    camel_case,
    documentation,
    type_of,
)

_ENCODES = "Checks the arguments, and encodes the work."
_RUNS = (
    "Checks the arguments, and does the work. A loop ends when the GPU says so, so this commits "
    "its own command buffers and waits for them. Commit what makes the inputs first."
)


def _format_parts(buffer: Buffer) -> tuple[str, int, str]:
    """A texture's channels, as letters; the bits of each; and their kind."""
    channels, bits, kind = re.split(r"(\d+)", str(buffer.format))
    return channels, int(bits), kind


def _pixel_format(buffer: Buffer) -> str:
    channels, bits, kind = _format_parts(buffer)
    return f".{channels}{bits}{kind.capitalize()}"


def _type(buffer: Buffer) -> str:
    return "MTLTexture" if buffer.format else "MTLBuffer"


def _layout(buffer: Buffer) -> list[str]:
    """The arguments that tell `Support.swift` an array's name and size."""
    given = [f'"{buffer.name}"', f"shape: {array(buffer.shape)}"]
    if buffer.format:
        return given
    rows = [f"rows: ({buffer.row_length}, {buffer.row_stride})"] * bool(buffer.row_stride)
    return [*given, f"itemBytes: {buffer.dtype.itemsize}", *rows]


def _state_property(buffer: Buffer) -> str:
    if buffer.replaces:
        return f"{buffer.replaces}Spare"
    return f"{buffer.name}State" if buffer.name == "reset" else buffer.name


def table_file(class_name: str, table: Buffer) -> str:
    return f"{class_name}-{table.name}.bin"


class FilterClass:
    def __init__(self, exported: Export, name: str) -> None:
        self.exported, self.name = exported, name
        self.tables = [each for each in exported.buffers if each.contents is not None]
        self.states = [each for each in exported.buffers if each.is_state]
        self.temporaries = [each for each in exported.buffers if each.role == "temporary"]
        owned = {*self.tables, *self.states, *self.temporaries}
        self.given = [each for each in exported.buffers if each not in owned]
        self.launches = {each.entry: each for each in exported.kernels}
        self.measured: dict[str, str] = {}
        """The sizes that the caller's textures have, and where to find each."""
        for texture in (each for each in self.given if each.format):
            for size, side in zip(
                texture.shape[::-1], ("width", "height", "arrayLength"), strict=False
            ):
                if str(size) in exported.parameters:
                    self.measured.setdefault(str(size), f"{texture.name}.{side}")
        self.numbers = {n: self._number_type(n) for n in exported.chosen if n not in self.measured}

    def _number_type(self, name: str) -> str:
        dtype = self.exported.uniforms.get(name)
        return "Int" if not dtype or (dtype.kind in "iu" and dtype is not U64) else type_of(dtype)

    def source(self) -> str:
        members = [
            self._properties(),
            self._initializer(),
            self._reset(),
            [*self._documentation(), *block(self._heading(), self._encode())],
            *pixel_buffers.overloads(self.exported, self.given, self.numbers),
        ]
        body = "\n\n".join(filter(None, map("\n".join, members))).splitlines()
        lines = [
            f"// {self.name}, exported by tilewise.",
            "",
            "import CoreVideo",
            "import Metal",
            "",
            *documentation(
                f"Runs Shaders/{self.name}.metal. An instance reuses its memory, so encode with it "
                "on one thread at a time, and for one command queue."
            ),
            *block(f"public final class {self.name}", body),
        ]
        return "\n".join(lines) + "\n"

    def _properties(self) -> Iterator[str]:
        yield "public let device: MTLDevice"
        if any(each.is_decision for each in self.exported.conditions):
            yield "/// Whether to refuse sizes at which the Python function takes other branches."
            yield "public var checksBranches = true"
        for each in (each for each in self.states if not each.replaces):
            yield from documentation(
                f"State: {self._summary(each)}. If it is nil, `encode` starts it at zero."
            )
            yield f"public var {_state_property(each)}: {_type(each)}?"
        yield ""
        kind = "Draw" if self.exported.draws else "MTLComputePipelineState"
        yield from (f"private let {camel_case(entry)}: {kind}" for entry in self.launches)
        yield from (f"private let {each.name}Values: MTLBuffer" for each in self.tables)
        spares = (each for each in self.states if each.replaces)
        yield from (f"private var {_state_property(each)}: {_type(each)}?" for each in spares)
        yield from ["private var stateSizes: [Int]?"] * bool(self.states)
        yield "var heldBuffers: [String: MTLBuffer] = [:]"
        yield "var heldTextures: [String: (texture: MTLTexture, shape: [Int])] = [:]"
        yield "var textureCache: CVMetalTextureCache?"

    def _initializer(self) -> Iterator[str]:
        family = str(self.exported.family)
        body = [
            f'try Self.checkFamily(device, .{family}, "{families.described(family)}")',
            f'let library = try library ?? Self.makeLibrary(device, "{self.name}.metal")',
            "self.device = device",
        ]
        for entry, launch in self.launches.items():
            made = f"{camel_case(entry)} = try "
            if launch.groups:
                threads = f"threads: {launch.threads}"
                body += call(f"{made}Self.makeKernel", "library", f'"{entry}"', threads)
                continue
            formats = array(_pixel_format(self.exported.buffer(n)) for n in launch.attachments)
            shaders = f'vertex: "{launch.vertex}"', f'fragment: "{entry}"'
            body += call(f"{made}Draw", "library", *shaders, f"formats: {formats}")
        for each in self.tables:
            file = table_file(self.name, each)
            body += call(f"{each.name}Values = try Self.makeTable", "device", f'"{file}"')
        yield "/// Compiles the shaders and makes the pipelines, which takes a while."
        yield "/// - Parameter library: The shaders, if already built, with `-fno-fast-math`."
        yield from block("public init(device: MTLDevice, library: MTLLibrary? = nil) throws", body)

    def _reset(self) -> Iterator[str]:
        body = [f"{_state_property(each)} = nil" for each in self.states]
        body += ["stateSizes = nil"] * bool(self.states)
        yield "/// Frees the memory that it holds." + " The state starts again." * bool(self.states)
        yield from block("public func reset()", [*body, "heldBuffers = [:]", "heldTextures = [:]"])

    def _summary(self, buffer: Buffer) -> str:
        if not buffer.format:
            return f"{buffer.dtype} {''.join(f'[{size}]' for size in buffer.shape)}"
        size = " x ".join(f"({n})" if " " in n else n for n in map(str, buffer.shape[::-1]))
        least = _pixel_format(buffer)
        if buffer in self.given and buffer.channels < 3:
            least = least.replace("rgba", "rg"[: buffer.channels])
        return f"{size}, `{least}`"

    def _documentation(self) -> Iterator[str]:
        yield from documentation(_RUNS if self.exported.waits else _ENCODES)
        described = {
            each.name: f"{each.role.capitalize()}: {self._summary(each)}"
            + (" or a format like it." if each.format else ".")
            for each in self.given
        }
        described |= {
            n: f"It was {self.exported.parameters[n]} in the example." for n in self.numbers
        }
        yield from ["/// - Parameters:"] * bool(described)
        yield from documentation(*(f"  - {name}: {text}" for name, text in described.items()))

    def _heading(self) -> list[str]:
        types = {each.name: _type(each) for each in self.given} | self.numbers
        return method_of(self.exported).heading(types)

    def _encode(self) -> list[str]:
        """All that can throw comes before the first command."""
        exported = self.exported
        encoding = Encoding(exported, self._pipeline, "try openedEncoder({})".format)
        paragraphs: list[Iterable[str]] = [
            [*(f"let {name} = {side}" for name, side in self.measured.items()), *self._checks()],
            [*self._own_arrays(), *self._prepare_pipelines()],
            [*encoding.opening(), *self._zero(), *encoding.statements(), *self._keep_state()],
        ]
        return "\n\n".join(filter(None, map("\n".join, paragraphs))).splitlines()

    def _checks(self) -> Iterator[str]:
        yield from ["try checkCommandBuffer(commandBuffer)"] * (not self.exported.waits)
        for name, (low, high) in self.exported.ranges.items():
            is_int = name in self.measured or self.numbers.get(name) == "Int"
            # Metal keeps a texture's sides from 1 to 2^14.
            if is_int and not (name in self.measured and low <= 1 and high >= 1 << 14):
                yield f'try checkRange({name}, "{name}", {low}...{min(high, (1 << 63) - 1)})'
        for condition in self.exported.conditions:
            yield from self._check_condition(condition)
        for each in self.given:
            yield from self._check_array(each)
        yield from self._check_apart(self.given)

    def _check_condition(self, condition: Condition) -> list[str]:
        left, right = (
            f"({n})" if "?" in n else n for n in map(str, (condition.left, condition.right))
        )
        holds = f"{left} {condition.relation} {right}"
        holds = holds if condition.outcome else f"!({holds})"
        names = (each.attr.name for n in (condition.left, condition.right) for each in n.parameters)
        values = ", ".join(rf"{name} = \({name})" for name in dict.fromkeys(names))
        reason = f"it is for sizes at which {condition}, not for {values}"
        if condition.is_decision:
            holds = f"!checksBranches || {holds}"
            reason += "; export it again, or set checksBranches to false"
        return call("try checkThat", holds, f'"{reason}"')

    def _usage(self, texture: Buffer) -> str:
        writing = ".renderTarget" if self.exported.draws else ".shaderWrite"
        if texture in self.given and texture.role in ("input", "output"):
            return f"usage: {'.shaderRead' if texture.role == 'input' else writing}"
        return f"usage: [.shaderRead, {writing}]"

    def _check_array(self, buffer: Buffer) -> Iterator[str]:
        name = buffer.name
        if not buffer.format:
            words = ["inWords: true"] * buffer.is_zeroed
            yield from call("try checkBuffer", name, *_layout(buffer), *words)
            return
        _, bits, kind = _format_parts(buffer)
        texels = "texels: .float" if kind == "float" else f"texels: .{kind}{bits}"
        needs = texels, f"channels: {buffer.channels}", self._usage(buffer)
        yield from call("try checkTexture", name, *_layout(buffer), *needs)
        if buffer.is_state:  # a coarser one would lose a little at each run
            reason = f'"{name} must be {_pixel_format(buffer)}"'
            yield from call(
                "try checkThat", f"{name}.pixelFormat == {_pixel_format(buffer)}", reason
            )
        if buffer.role == "input and output":
            yield f'try checkReadWrite({name}, "{name}")'
        if buffer.is_filtered:
            yield f'try checkFiltering({name}, "{name}")'

    def _check_apart(self, arrays: list[Buffer]) -> list[str]:
        read = [each.name for each in arrays if each.role == "input"]
        return pixel_buffers.check_apart(read, [e.name for e in arrays if e.role != "input"])

    def _declared(self, buffer: Buffer) -> str:
        return f"{'var' if buffer.name in swapped(self.exported) else 'let'} {buffer.name}"

    def _own_arrays(self) -> Iterator[str]:
        yield from (f"let {each.name} = {each.name}Values" for each in self.tables)
        for each in self.temporaries:
            made = f"{self._declared(each)} = try temporary{_type(each).removeprefix('MTL')}"
            texels = [f"format: {_pixel_format(each)}", self._usage(each)] if each.format else []
            yield from call(made, *_layout(each), *texels, *["isShared: true"] * each.is_read_back)
        if not self.states:
            return
        extents = (n for each in self.states for n in (*each.shape, each.row_stride) if n)
        sizes = (each.attr.name for n in extents for each in n.parameters)
        yield f"let newSizes: [Int] = {array(dict.fromkeys(sizes))}"
        reason = '"the state is for images of another size; call reset() first"'
        yield from call("try checkThat", "(stateSizes ?? newSizes) == newSizes", reason)
        for each in self.states:
            found = f"{self._declared(each)} = try self.{_state_property(each)} ?? "
            if each.format:
                channels, bits, _ = _format_parts(each)
                texels = [
                    f"format: {_pixel_format(each)}",
                    f"texelBytes: {len(channels) * bits // 8}",
                ]
                yield from call(f"{found}zeroedTexture", *_layout(each), *texels, self._usage(each))
            else:
                yield from call(f"{found}newBuffer", *_layout(each))
            yield from self._check_array(each)
        yield from self._check_apart([*self.given, *self.states])

    def _pipeline(self, launch: Launch) -> str:
        return camel_case(launch.entry) + "Pipeline" * (not launch.groups)

    def _prepare_pipelines(self) -> Iterator[str]:
        for entry, launch in self.launches.items():
            if launch.threadgroup_lengths:
                lengths = array(launch.threadgroup_sizes)
                yield from call("try checkThreadgroupMemory", self._pipeline(launch), lengths)
            if not launch.groups:
                formats = array(f"{each}.pixelFormat" for each in launch.attachments)
                found = f"let {self._pipeline(launch)} = try {camel_case(entry)}.pipeline"
                yield from call(found, f"for: {formats}")

    def _zero(self) -> Iterator[str]:
        for each in (each for each in self.exported.buffers if each.is_zeroed):
            yield from call("try encodeZeros", each.name, *_layout(each), "to: commandBuffer")

    def _keep_state(self) -> Iterator[str]:
        traded = {each.name: each.replaces for each in self.states if each.replaces}
        traded |= {old: new for new, old in traded.items()}
        for each in self.states:
            yield f"self.{_state_property(each)} = {traded.get(each.name, each.name)}"
        yield from ["stateSizes = newSizes"] * bool(self.states)
