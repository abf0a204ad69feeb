"""A lock-free union-find. Each node holds the distance back to its parent, and a root holds 0.

Parents only ever move further back, by an atomic maximum, so a set's root is its first node.
"""

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Atomic, Break, Buffer
from tilewise.lower.builder import Builder


def distance_from(builder: Builder, forest: Buffer, node: Expr, name: str = "distance") -> Expr:
    distance = build.variable(name, I32)
    builder.add(Atomic("load", forest, node, build.const(0), distance))
    return distance


def _climb(builder: Builder, forest: Buffer, node: Expr) -> None:
    """Moves the variable `node` to its root, and halves the path on the way."""
    with builder.forever():
        first = distance_from(builder, forest, node, "to_parent")
        with builder.when(build.eq(first, 0)):
            builder.add(Break())
        second = distance_from(builder, forest, build.sub(node, first), "onwards")
        both = builder.let("to_grandparent", build.add(first, second))
        with builder.when(build.ne(second, 0)):
            builder.add(Atomic("max", forest, node, both))
        builder.add(Assign(node, build.sub(node, both)))
        with builder.when(build.eq(second, 0)):
            builder.add(Break())


def join(builder: Builder, forest: Buffer, node: Expr, distance: Expr) -> None:
    """Joins the set of `node` to that of the node which lies `distance` before it."""
    one, other = builder.mutable("one", node), builder.mutable("other", build.sub(node, distance))
    before = build.variable("before", I32)
    with builder.forever():
        _climb(builder, forest, one)
        _climb(builder, forest, other)
        with builder.when(build.eq(one, other)):
            builder.add(Break())
        first = builder.let("first", build.minimum(one, other))
        last = builder.let("last", build.maximum(one, other))
        builder.add(Atomic("max", forest, last, build.sub(last, first), before))
        with builder.when(build.eq(before, 0)):
            builder.add(Break())
        # Another thread gave `last` a parent first, and one of the two links is now lost.
        builder.add(Assign(one, first))
        builder.add(Assign(other, build.sub(last, before)))


def flatten(builder: Builder, forest: Buffer, node: Expr, distance: Expr) -> None:
    """Makes its root the parent of `node`, whose parent was last seen `distance` before it."""
    with builder.when(build.ne(distance, 0)):
        root = builder.mutable("root", build.sub(node, distance))
        _climb(builder, forest, root)
        with builder.when(build.ne(build.sub(node, root), distance)):
            builder.add(Atomic("max", forest, node, build.sub(node, root)))
