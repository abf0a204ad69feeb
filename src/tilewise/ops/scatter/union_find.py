"""A lock-free union-find. Each node holds its parent's number, and a root its own.

A parent only ever falls, by an atomic minimum, so a set's root is its first node.
"""

from tilewise.dtypes import I32
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Assign, Atomic, Break, Buffer
from tilewise.lower.builder import Builder


def _parent_of(builder: Builder, forest: Buffer, node: Expr, name: str = "parent") -> Expr:
    parent = build.variable(name, I32)
    builder.add(Atomic("load", forest, node, build.const(0), parent))
    return parent


def _climb(builder: Builder, forest: Buffer, node: Expr) -> None:
    """Moves the variable `node` to its root, and splits the path on the way."""
    parent = builder.mutable("parent", _parent_of(builder, forest, node, "first_parent"))
    with builder.forever():
        with builder.when(build.eq(parent, node)):
            builder.add(Break())
        grandparent = _parent_of(builder, forest, parent, "grandparent")
        with builder.when(build.ne(grandparent, parent)):
            builder.add(Atomic("min", forest, node, grandparent))
        builder.add(Assign(node, parent))
        builder.add(Assign(parent, grandparent))


def hook(builder: Builder, forest: Buffer, first_node: Expr, second_node: Expr) -> None:
    """Offers the earlier node to the later as a parent. The link is lost if there is a lower."""
    ends = first_node, second_node
    builder.add(Atomic("min", forest, build.maximum(*ends), build.minimum(*ends)))


def join(builder: Builder, forest: Buffer, first_node: Expr, second_node: Expr) -> None:
    one, other = builder.mutable("one", first_node), builder.mutable("other", second_node)
    before = build.variable("before", I32)
    with builder.forever():
        _climb(builder, forest, one)
        _climb(builder, forest, other)
        with builder.when(build.eq(one, other)):
            builder.add(Break())
        first = builder.let("first", build.minimum(one, other))
        last = builder.let("last", build.maximum(one, other))
        builder.add(Atomic("min", forest, last, first, before))
        with builder.when(build.eq(before, last)):
            builder.add(Break())
        # Another thread gave `last` a parent first, and one of the two links is now lost.
        builder.add(Assign(one, first))
        builder.add(Assign(other, before))


def flatten(builder: Builder, forest: Buffer, node: Expr) -> None:
    """Makes its root the parent of `node`, by pointer jumping, which shortens others' paths too."""
    parent = builder.mutable("parent", _parent_of(builder, forest, node, "first_parent"))
    with builder.when(build.ne(parent, node)), builder.forever():
        grandparent = _parent_of(builder, forest, parent, "grandparent")
        with builder.when(build.eq(grandparent, parent)):
            builder.add(Break())
        builder.add(Atomic("min", forest, node, grandparent))
        builder.add(Assign(parent, grandparent))
