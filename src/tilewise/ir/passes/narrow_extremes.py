"""Keeps a network of minima and maxima on small integers in 16 bits, which halves its registers."""

from tilewise.dtypes import I32, U16
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.kernel import Let, Statement, statements
from tilewise.ir.passes import Pass
from tilewise.ir.statements import Statements, map_statements, substituted

_FEWEST = 8
"""With fewer, the conversions would cost more lines than they are worth."""


@Pass.NARROW_EXTREMES()
def narrow_extremes(body: Statements) -> Statements:
    """`body` is in three-address form, with its channels packed."""
    small, network = set[Expr](), list[Let]()
    for each in statements(body):
        if not (isinstance(each, Let) and not each.mutable and _is_small_vector(each.variable)):
            continue
        if each.value.op in ("min", "max") and small.issuperset(each.value.args):
            network.append(each)
            small.add(each.variable)
        elif each.value.op == "cast":
            small.add(each.variable)
    if len(network) < _FEWEST:
        return body
    members = (member for each in network for member in (each.variable, *each.value.args))
    narrowed = {e: build.variable(e.attr.name, U16, e.lanes, e.bounds) for e in members}
    widened = {old: build.cast(new, I32) for old, new in narrowed.items()}

    def rewritten(statement: Statement) -> Statements:
        if not isinstance(statement, Let):
            return [substituted(statement, widened)]
        variable, value = narrowed.get(statement.variable, statement.variable), statement.value
        is_member = variable is not statement.variable
        if not (is_member or (value.op == "cast" and value.args[0] in narrowed)):
            return [substituted(statement, widened)]
        args = tuple(narrowed.get(each, each) for each in value.args)
        is_copy = value.op == "cast" and args[0].dtype is variable.dtype
        value = args[0] if is_copy else node(value.op, variable.dtype, args, value.attr)
        return [Let(variable, value, statement.mutable)]

    return map_statements(body, rewritten)


def _is_small_vector(variable: Expr) -> bool:
    return variable.lanes > 1 and variable.dtype is I32 and U16.holds(variable.bounds)
