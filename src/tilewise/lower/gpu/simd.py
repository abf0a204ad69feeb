"""SIMD-group operations through threadgroup memory, where the device's own will not do.

The whole threadgroup then counts as one SIMD group. Whatever every lane of a SIMD group reaches,
every thread of the threadgroup does, and so a barrier may stand there.
"""

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, Op, node
from tilewise.ir.kernel import Assign, Barrier, Buffer, If, Let, Statement, Store, statements
from tilewise.ir.limits import GpuLimits
from tilewise.ir.statements import Block, blocks, replaced
from tilewise.ir.traverse import rewrite
from tilewise.lower.builder import Builder

_COMBINE: dict[str, Op] = {"sum": "add", "prefix_sum": "add"}


def for_device(body: Block, threads: int, limits: GpuLimits) -> tuple[Block, tuple[Buffer, ...]]:
    """`body` as the device can run it, and the threadgroup buffers that this adds."""
    values = [each.value for each in statements(body) if isinstance(each, Let)]
    # Hardware exchanges 32 bits at a time, and some reads garbage from lanes that have no thread.
    narrow = all(each.dtype.size == 4 for each in values if each.op == "simd")
    if limits.has_simd_operations and narrow and threads % limits.simd_width == 0:
        return body, ()
    rewriting = _Rewriting(threads)
    return rewriting.block(body), tuple(rewriting.buffers.values())


class _Rewriting:
    def __init__(self, threads: int) -> None:
        self.threads, self.levels = threads, (threads - 1).bit_length()
        self.thread = node("builtin", I32, attr=("thread", 0))
        self.builtins = {
            "simd_lane": self.thread,
            "simd_group": build.const(0),
            "simd_width": build.const(1 << self.levels),
        }
        self.constants: dict[Expr, Expr] = {}
        self.buffers: dict[DType, Buffer] = {}

    def block(self, body: Block) -> Block:
        return [new for old in body for new in self.statement(old)]

    def statement(self, statement: Statement) -> Block:
        # Folding tests such as `thread < simd_width` lets a compiler see that barriers are uniform.
        fields = kernel.operands(statement)
        folded = rewrite(list(fields.values()), self._builtin, self.constants)
        statement = replaced(statement, **dict(zip(fields, folded, strict=True)))
        match statement:
            case Let(variable, value) if value.op == "simd":
                return self._exchange(variable, value.attr, *value.args)
            case Let(variable, value, False) if value.op == "const":
                self.constants[variable] = value
            case If(condition, body, otherwise) if condition.op == "const":
                return self.block(body if condition.attr else otherwise)
        return [replaced(statement, **{k: self.block(v) for k, v in blocks(statement).items()})]

    def _builtin(self, expr: Expr) -> Expr:
        return self.builtins.get(expr.attr[0], expr) if expr.op == "builtin" else expr

    def _exchange(
        self, result: Expr, operation: str, value: Expr, lane: Expr | None = None
    ) -> Block:
        dtype, thread, builder = value.dtype, self.thread, Builder()
        lanes = self.buffers.setdefault(dtype, Buffer("lanes", dtype, "threadgroup", self.threads))
        builder.comment(f"A SIMD-group {operation.replace('_', ' ')}, through threadgroup memory.")
        builder.add(Store(lanes, thread, value))
        builder.add(Barrier())
        if lane is not None:
            found = kernel.load(lanes, build.minimum(lane, self.threads - 1))
        else:
            self._scan(builder, lanes, _COMBINE.get(operation, operation))  # type: ignore[arg-type]
            found = kernel.load(lanes, build.const(self.threads - 1))
        if operation == "prefix_sum":
            before = kernel.load(lanes, build.maximum(build.sub(thread, 1), 0))
            found = build.select(build.lt(0, thread), before, 0)
        builder.add(Let(result, found))
        builder.add(Barrier())
        return builder.body

    def _scan(self, builder: Builder, lanes: Buffer, op: Op) -> None:
        """Leaves in each cell the combination of itself and those before it."""
        thread = self.thread
        running = builder.mutable("running", kernel.load(lanes, thread))
        with builder.loop("level", 0, self.levels) as level:
            partner = builder.let("partner", build.sub(thread, build.shl(1, level)))
            with builder.when(build.le(0, partner)):
                builder.add(
                    Assign(running, build.operation(op, kernel.load(lanes, partner), running))
                )
            builder.add(Barrier())
            builder.add(Store(lanes, thread, running))
            builder.add(Barrier())
