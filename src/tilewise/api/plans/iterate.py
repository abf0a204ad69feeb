"""`tw.iterate` as a loop of launches, between two arrays that trade places after each turn."""

from collections.abc import Iterator

from tilewise.api.plans.planner import Planner
from tilewise.ir.iteration import Iteration
from tilewise.ir.stages import Image
from tilewise.schedule.needs import behind


def plan(planner: Planner, operation: Iteration) -> None:
    count = operation.turns(planner.shapes)
    if count == 0:
        planner.store_all(operation.initial, [*map(planner.place, operation.results)])
        return
    for image in (*_earlier_results(operation), *operation.fixed):
        planner.array(image)
    current = [_room_for(planner, each, "current") for each in operation.state]
    spare = [_room_for(planner, each, "next") for each in operation.state]
    planner.store_all(operation.initial, current)
    swaps = tuple(zip(current, spare, strict=True))
    with planner.repeating(count, operation.turn, swaps) as (body, _):
        for image, home in zip(
            (*operation.state, *operation.updates), (*current, *spare), strict=True
        ):
            body.keep_in(image, home)
        body.complete(operation.updates)
    for result, home in zip(operation.results, current, strict=True):
        planner.keep_in(result, home)


def _room_for(planner: Planner, state: Image, which: str) -> Image:
    grid = planner.shapes.grid(state)
    return planner.temporary(f"{which}_{state.name}", state.dtype, state.channels, grid)


def _earlier_results(operation: Iteration) -> Iterator[Image]:
    """What the step reads of operations outside it, which must not run again at every turn."""
    inside = (image for each in operation.inner for image in each.operands)
    for image in behind((*operation.updates, *inside), past_makers=False):
        if image.maker and image.maker not in operation.inner:
            yield image
