"""Which images wait for which, in a graph with operations."""

from collections.abc import Iterable

from tilewise.ir.stages import Image, Table
from tilewise.ir.traverse import walk
from tilewise.schedule.halos import reads_in


def tables_in(image: Image) -> list[Table]:
    """Those that it reads and that a launch computes."""
    return [each.attr for each in walk(image.values) if each.op == "table" and each.attr.image]


def needs_of(image: Image) -> list[Image]:
    """The images that it is computed from."""
    if image.maker:
        return list(image.maker.operands)
    tables = (table.image for table in tables_in(image) if table.image)
    return list(dict.fromkeys((*(read.attr.image for read in reads_in([image])), *tables)))


def behind(images: Iterable[Image], past_makers: bool = True) -> dict[Image, list[Image]]:
    """`images` and all that they are computed from, each with what it needs itself."""
    found: dict[Image, list[Image]] = {}
    pending = list(images)[::-1]
    while pending:
        image = pending.pop()
        if image not in found:
            found[image] = needs_of(image) if past_makers or not image.maker else []
            pending += reversed(found[image])
    return found
