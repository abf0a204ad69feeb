"""Computing only a region of a stage: its stencils run on a window of their inputs.

The window's edges are taken for the image's. That spoils a margin as wide as the stencils reach,
so the window is that much larger than the region.
"""

import dataclasses
import math
from collections.abc import Mapping

from tilewise.dtypes import BOOL
from tilewise.ir import bounds, build
from tilewise.ir.expr import Expr, node
from tilewise.ir.graph import AXES, CHANNEL, Access, Border, Domain, Image
from tilewise.ir.traverse import in_post_order, redirected, rewrite, walk
from tilewise.plan.inlining import Inliner, own_positions
from tilewise.plan.reads import Producer

_LARGEST_SHARE = 0.75
"""A window of more than this share of the image saves too little to be worth unaligned rows."""


def region_of(
    planner: Producer, inliner: Inliner, stage: Image, needed: Mapping[int, range]
) -> tuple[Image, dict[int, Expr]] | None:
    """A smaller stage that equals `stage` where it is `needed`, and its origin on each axis."""
    shapes = planner.shapes
    shape = shapes(stage)

    def reads_of(image: Image) -> list[Expr]:
        return [each for each in walk(image.values) if each.op == "read"]

    def producers(image: Image) -> list[Image]:
        images = (each.attr.image for each in reads_of(image))
        unstored = (each for each in images if planner.materialized.get(each).values)
        return [each for each in unstored if shapes(each)[:CHANNEL] == shape[:CHANNEL]]

    stages, window = in_post_order([stage], producers), {}
    for axis, span in needed.items():
        reach: dict[Image, int] = {}
        for image in stages:
            steps = (
                bounds.magnitude(e.args[axis].bounds) + reach.get(e.attr.image, 0)
                for e in reads_of(image)
            )
            reach[image] = max(steps, default=0)
        start, stop = span.start - reach[stage], span.stop + reach[stage]
        borders = (read.attr.border for image in stages for read in reads_of(image))
        wraps = any(each and each.along(axis) == "wrap" for each in borders)
        cut = range(max(start, 0), min(stop, shape[axis]))
        if len(cut) < shape[axis] and not (wraps and len(cut) < stop - start):
            window[axis] = cut
    if math.prod(len(cut) / shape[axis] for axis, cut in window.items()) > _LARGEST_SHARE:
        return None
    own = own_positions(shape, planner.graph.rank)
    origins = {
        axis: planner.add_size("origin", cut.start, own[axis].dtype, own[axis].bounds)
        for axis, cut in window.items()
    }
    copies: dict[Image, Image] = {}

    def in_window(image: Image, values: tuple[Expr, ...]) -> Image:
        extents = {axis: build.const(len(cut), own[axis].dtype) for axis, cut in window.items()}
        domain = Domain(frozenset([image]), extents, own[AXES[-1]].bounds[1])
        like = frozenset([Image(image.name, BOOL, 1, domain=domain)])
        return Image(image.name, image.dtype, image.channels, values, like, image.dropped)

    def cut_from(image: Image) -> Image:
        at = tuple(
            build.add(own[axis], origins.get(axis, 0))
            if shapes(image)[axis] != 1
            else build.const(0)
            for axis in AXES
        )
        dtype = image.values[0].dtype if image.values else image.dtype.arithmetic
        accesses = (Access(image, c, Border("nearest"), "inside") for c in range(image.planes))
        return dataclasses.replace(
            in_window(image, tuple(node("read_at", dtype, at, each) for each in accesses)),
            dtype=dtype,
        )

    def rule(expr: Expr) -> Expr:
        if expr.op == "position" and expr.attr.number in origins:
            return build.add(expr, build.cast(origins[expr.attr.number], expr.dtype))
        if expr.op == "read_at" and expr.attr.indexing == "grid":
            return node(
                expr.op, expr.dtype, expr.args, dataclasses.replace(expr.attr, indexing="own")
            )
        if expr.op != "read":
            return expr
        if expr.attr.image not in copies:
            copies[expr.attr.image] = cut_from(expr.attr.image)
        return redirected(expr, copies[expr.attr.image])

    for image in stages:
        copies[image] = in_window(image, rewrite(inliner.values_of(image), rule))
    return copies[stage], origins
