"""What Metal and WGSL share: one struct of parameters, and functions made for what they lack."""

from collections.abc import Callable, Sequence

from tilewise.codegen.clike import Constants, Printer
from tilewise.codegen.rewrites.extremes import pass_nan_on
from tilewise.codegen.rewrites.rewriter import expressions
from tilewise.codegen.terms import Formula, Term
from tilewise.dtypes import F64
from tilewise.errors import DeviceError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Buffer, Kernel, Parameter
from tilewise.ir.passes import expansions
from tilewise.ir.statements import orders_device_memory
from tilewise.targets.limits import GpuLimits
from tilewise.targets.verify import check_limits


def constants_in(kernels: Sequence[Kernel]) -> list[Constants]:
    nodes = (expr for kernel in kernels for expr in expressions(kernel.body))
    return list(dict.fromkeys(each.attr for each in nodes if isinstance(each.attr, Constants)))


def is_array(parameter: Parameter) -> bool:
    return isinstance(parameter, Buffer) and parameter.space == "device"


def arrays_of(kernel: Kernel) -> list[Buffer]:
    return [each for each in kernel.parameters if isinstance(each, Buffer) and is_array(each)]


def sized_at_launch(kernel: Kernel) -> list[Buffer]:
    return [each for each in kernel.scratch if not each.length]


def from_expansion(expand: Callable[[Expr], Expr], model: Expr) -> Formula:
    return lambda *args: Term(expand(build.with_args(model, tuple(each.expr for each in args))))


def _funnel(low: Term, high: Term, bits: Term) -> Term:
    return (low >> bits) | ((high << 1) << (31 - bits))


class ShaderPrinter(Printer):
    """All of its kernels have the same numbers and small tables, and so share one struct."""

    def __init__(self, limits: GpuLimits, *kernels: Kernel) -> None:
        self.limits = limits
        for kernel in kernels:
            self._check(kernel)
        self.given = kernels
        """As they were before any rewrite."""
        super().__init__(*(self.prepare(pass_nan_on(k)) for k in kernels))
        orders = map(orders_device_memory, kernels)
        self._orders_device_memory = dict(zip(map(id, self.kernels), orders, strict=True))
        self.members = [each for each in self.kernel.parameters if not is_array(each)]
        self._in_struct: dict[Parameter, str] = {}
        for kernel in self.kernels:
            own = (each for each in kernel.parameters if not is_array(each))
            self._in_struct.update(zip(own, map(super().name, self.members), strict=True))

    def _check(self, kernel: Kernel) -> None:
        parts = (*kernel.parameters, *kernel.scratch, *expressions(kernel.body))
        if not self.limits.has_float64 and any(each.dtype is F64 for each in parts):
            raise DeviceError(
                f"{kernel.name} computes in float64, which this target does not have. That happens "
                "when an array is float64, as NumPy's are by default, or holds 64-bit integers; "
                "convert it with astype(np.float32) or astype(np.int32). An integer result that "
                "may pass 64 bits is a float64 too; give it a dtype="
            )

        check_limits(kernel, self.limits)

    @property
    def orders_device_memory(self) -> bool:
        return self._orders_device_memory[id(self.kernel)]

    def formula(self, expr: Expr) -> Formula | None:
        """How to compute `expr`, if the language cannot."""
        if expr.op == "saturate":
            return from_expansion(expansions.saturate, expr)
        return _funnel if expr.op == "funnel" else None

    def special(self, expr: Expr) -> str | None:
        formula = None if expr.attr == "native" or not expr.args else self.formula(expr)
        if formula is None:
            return None
        # Users' names have no capitals, so these cannot be hidden by them.
        types = dict.fromkeys(each.dtype for each in (expr.args[0], expr))
        name = expr.op + "To".join(each.name.capitalize() for each in types)
        return self.routine(name, formula, expr.args)

    def name(self, thing: Buffer | Expr) -> str:
        member = self._in_struct.get(thing)
        return f"params.{member}" if member else super().name(thing)

    def member_name(self, member: Parameter) -> str:
        return self._in_struct[member]

    def builtins_of(self, kernel: Kernel) -> list[str]:
        used = {each.attr[0] for each in expressions(kernel.body) if each.op == "builtin"}
        return [name for name in self.builtins if name in used]
