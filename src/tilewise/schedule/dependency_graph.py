"""The dependencies between the expressions, images and operations of a graph."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from tilewise.ir.expr import Expr
from tilewise.ir.graph import Image, Operation
from tilewise.ir.operations import Iteration
from tilewise.ir.traverse import in_post_order, walk

GraphPart = Expr | Image | Operation


def _image_read_by(expr: Expr) -> Image | None:
    """The image that `expr` reads, directly or as a table that a launch computes."""
    image: Image | None = expr.attr.image if expr.op in ("read", "read_at", "table") else None
    return image


def operands_of(part: GraphPart) -> Sequence[GraphPart]:
    if isinstance(part, Expr):
        image = _image_read_by(part)
        return (*part.args, image) if image else part.args
    if isinstance(part, Image):
        return (part.producer,) if part.producer else part.values
    return part.operands


def images_needed_by(image: Image) -> list[Image]:
    """The images that `image` is directly computed from."""
    if image.producer:
        return list(image.producer.operands)
    return list(dict.fromkeys(filter(None, map(_image_read_by, walk(image.values)))))


def results_read_by(images: Iterable[GraphPart]) -> list[Image]:
    """The operations' results that `images` read, directly or through other stages."""
    parts = in_post_order(images, lambda p: () if isinstance(p, Operation) else operands_of(p))
    return [each for each in parts if isinstance(each, Image) and each.producer]


def outside_loops(parts: Sequence[GraphPart]) -> list[GraphPart]:
    """`parts` without the operations inside the step of any iteration among them."""
    inner = {each for part in parts if isinstance(part, Iteration) for each in part.inner}
    return [each for each in parts if each not in inner]


class DependencyGraph:
    """Everything that some images and operations are computed from, and each node's users."""

    def __init__(self, roots: Sequence[GraphPart] = ()) -> None:
        self._users: dict[GraphPart, list[GraphPart]] = defaultdict(list)
        self._bits: dict[Image, int] = {}
        """A bit for each result of an operation."""
        self._results: dict[GraphPart, int] = {}
        """The bits of all the results that each node depends on."""
        for part in in_post_order(roots, operands_of):
            results = 0
            for operand in operands_of(part):
                self._users[operand].append(part)
                results |= self._results[operand]
            if isinstance(part, Image) and part.producer:
                results |= self._bits.setdefault(part, 1 << len(self._bits))
            self._results[part] = results

    def __contains__(self, part: GraphPart) -> bool:
        return part in self._results

    def is_used(self, part: GraphPart) -> bool:
        return bool(self._users.get(part))

    def waits_for(self, image: Image, results: Iterable[Image]) -> bool:
        return any(self._results[image] & self._bits.get(each, 0) for each in results)

    def after(
        self, parts: Sequence[GraphPart], skip: Container[GraphPart] = ()
    ) -> Iterator[GraphPart]:
        """The users of `parts`, breadth first, as far as the next operations."""
        found, seen = list(parts), set(parts)
        for part in found:
            for user in self._users.get(part, ()):
                if user not in seen and user not in skip:
                    seen.add(user)
                    found += [user] * (not isinstance(user, Operation))
                    yield user
