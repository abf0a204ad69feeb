"""The Swift statements that encode an export's launches, with its loops and swaps."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewise.ir.symbolic_int import range_of
from tilewise.targets.abi import PARAMETERS_BINDING
from tilewise.tools.export.result import Export, Launch, Loop, Size, Until
from tilewise.tools.export.swift.syntax import block, call, declaration, indented, type_of

_PARAMETERS = f"&params, length: MemoryLayout<Parameters>.stride, index: {PARAMETERS_BINDING}"
_COMPUTE = "makeComputeCommandEncoder()"
_WAIT = (
    "encoder.endEncoding()",
    "commandBuffer.commit()",
    "commandBuffer.waitUntilCompleted()",
    "if let error = commandBuffer.error { throw error }",
)


class Method(NamedTuple):
    """The class's method that does the work, and its first parameter."""

    name: str
    label: str
    argument: str
    kind: str

    def heading(self, types: Mapping[str, str]) -> list[str]:
        listed = (f"{name}: {kind}" for name, kind in types.items())
        first = f"{self.label} {self.argument}: {self.kind}"
        return declaration(f"public func {self.name}", [first, *listed], "throws")


def method_of(exported: Export) -> Method:
    if exported.waits:
        return Method("run", "on", "commandQueue", "MTLCommandQueue")
    return Method("encode", "to", "commandBuffer", "MTLCommandBuffer")


def swapped(exported: Export) -> list[str]:
    """The arrays that trade names in a loop."""
    return [*dict.fromkeys(name for each in exported.loops for pair in each.swaps for name in pair)]


def _value_of(until: Until) -> str:
    return f"{until.flag}.contents().load(as: Int32.self)"


def _least(size: Size) -> int:
    return range_of(size.formula)[0]


@dataclass(frozen=True)
class Encoding:
    """Its statements expect a variable for each array and parameter."""

    exported: Export
    pipeline_of: Callable[[Launch], str]
    unwrap: Callable[[str], str] | None = None
    """Given an optional encoder, the encoder. If None, `encoder` is open, and so must stay."""

    def opening(self) -> list[str]:
        """An export that waits is given `commandQueue`, and makes its own command buffers."""
        return [f"var {self._new_command_buffer()}"] if self.exported.waits else []

    def _new_command_buffer(self) -> str:
        assert self.unwrap
        return f"commandBuffer = {self.unwrap('commandQueue.makeCommandBuffer()')}"

    def statements(self) -> list[str]:
        launches = self._all(self.exported.launches)
        if not self._shares_encoder:
            return [*self._parameters(), *launches]
        shared = [*self._set_parameters(), *launches]
        return [*self._parameters(), *self._in_pass(_COMPUTE, shared)]

    @property
    def _shares_encoder(self) -> bool:
        return not (self.unwrap and self.exported.draws)

    def _in_pass(self, maker: str, body: list[str]) -> list[str]:
        if not self.unwrap:
            return body
        if self.exported.waits:
            return [f"var {self._new_encoder(maker)}", *body, *_WAIT]
        return [f"let {self._new_encoder(maker)}", *body, "encoder.endEncoding()"]

    def _new_encoder(self, maker: str) -> str:
        assert self.unwrap
        return f"encoder = {self.unwrap(f'commandBuffer.{maker}')}"

    def _test(self, until: Until, counter: str) -> Iterator[str]:
        yield ""
        if until.every > 1:
            yield f"if ({counter} + 1) % {until.every} != 0 {{ continue }}"
        yield from self._wait()
        yield f"if {_value_of(until)} != 0 {{ break }}"

    def _wait(self) -> list[str]:
        again = self._new_command_buffer(), self._new_encoder(_COMPUTE)
        return [*_WAIT, *again, *self._set_parameters()]

    def _parameters(self) -> Iterator[str]:
        types = {name: type_of(dtype) for name, dtype in self.exported.uniforms.items()}
        if not types:
            return
        yield from block("struct Parameters", (f"var {n}: {kind}" for n, kind in types.items()))
        values = {n: f"{kind}({n})" if "Int" in kind else n for n, kind in types.items()}
        values |= {each.counter: "0" for each in self.exported.loops if each.counter in values}
        yield from call("var params = Parameters", *(f"{n}: {v}" for n, v in values.items()))

    def _set_parameters(self) -> list[str]:
        stage = "Fragment" * self.exported.draws
        return [f"encoder.set{stage}Bytes({_PARAMETERS})"] * bool(self.exported.uniforms)

    def _all(self, launches: Sequence[Launch | Loop]) -> Iterator[str]:
        for number, each in enumerate(launches):
            yield from [""] * bool(number)
            if isinstance(each, Loop):
                yield from self._loop(each)
            else:
                yield from self._dispatch(each) if each.groups else self._draw(each)

    def _loop(self, loop: Loop) -> list[str]:
        is_read = loop.counter in self.exported.uniforms
        body = [f"params.{loop.counter} = Int32({loop.counter})"] * is_read
        body += self._set_parameters() * (is_read and self._shares_encoder)
        body += self._all(loop.launches)
        body += (f"swap(&{a}, &{b})" for a, b in loop.swaps)
        body += self._test(loop.until, loop.counter) if loop.until else ()
        is_used = is_read or any(re.search(rf"\b{loop.counter}\b", each) for each in body)
        count = str(loop.count) if _least(loop.count) >= 0 else f"max({loop.count}, 0)"
        count = f"({count})" if "?" in count else count
        lines = block(f"for {loop.counter if is_used else '_'} in 0..<{count}", body)
        if loop.until and loop.until.at_first:
            return [*self._wait(), *block(f"if {_value_of(loop.until)} == 0", lines)]
        return lines

    def _bind(self, launch: Launch, stage: str) -> Iterator[str]:
        kind = "Render" if stage else "Compute"
        yield f"encoder.set{kind}PipelineState({self.pipeline_of(launch)})"
        for name, number in launch.bindings:
            if self.exported.buffer(name).format:
                yield f"encoder.set{stage}Texture({name}, index: {number})"
            else:
                yield f"encoder.set{stage}Buffer({name}, offset: 0, index: {number})"

    def _dispatch(self, launch: Launch) -> list[str]:
        lines = [*self._bind(launch, "")]
        for number, size in enumerate(launch.threadgroup_sizes):
            lines += call("encoder.setThreadgroupMemoryLength", str(size), f"index: {number}")
        size_of = "MTLSize(width: {}, height: {}, depth: {})".format
        shape = f"threadsPerThreadgroup: {size_of(*launch.threadgroup)})"
        lines += [
            "encoder.dispatchThreadgroups(",
            *indented([f"{size_of(*launch.groups)},", shape]),
        ]
        # Metal refuses a dispatch of no threadgroups.
        tests = [f"({each}) > 0" for each in launch.groups if _least(each) < 1]
        return block(f"if {', '.join(tests)}", lines) if tests else lines

    def _draw(self, launch: Launch) -> list[str]:
        lines = [*self._bind(launch, "Fragment")]
        lines.append("encoder.drawPrimitives(type: .triangle, vertexStart: 0, vertexCount: 3)")
        if self._shares_encoder:
            return lines
        targets = ["let renderPass = MTLRenderPassDescriptor()"]
        for number, name in enumerate(launch.attachments):
            settings = f"texture = {name}", "loadAction = .dontCare", "storeAction = .store"
            targets += (f"renderPass.colorAttachments[{number}].{each}" for each in settings)
        maker = "makeRenderCommandEncoder(descriptor: renderPass)"
        lines = [*targets, *self._in_pass(maker, [*self._set_parameters(), *lines])]
        return block("do", lines) if self.exported.kernels[1:] else lines
