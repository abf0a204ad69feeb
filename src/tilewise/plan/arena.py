"""A plan's temporaries in one block of memory, where those that are done with make room."""

from tilewise.ir.graph import Image
from tilewise.ir.int_math import ceiling
from tilewise.plan.steps import HostLoop, KernelLaunch, LaunchSource, Plan, launches

_ALIGNMENT = 256


def lay_out(plan: Plan) -> tuple[dict[Image, int], int]:
    """Where each temporary that is used starts, and the block's size, in bytes."""
    lives: dict[Image, list[int]] = {}
    partners: dict[LaunchSource, set[LaunchSource]] = {}
    for time, step in enumerate(plan.steps):  # a loop keeps all of its own throughout
        used = [source for inner, _ in launches([step]) for source in inner.sources]
        for a, b in _swaps_in(step):  # from here on, either name may mean either room
            together = partners.get(a, {a}) | partners.get(b, {b})
            partners.update(dict.fromkeys(together, together))
            used += a, b
        for each in (*used, *(other for source in used for other in partners.get(source, ()))):
            if isinstance(each, Image) and each in plan.temporaries:
                lives.setdefault(each, []).append(time)
    rooms: dict[Image, range] = {}
    for image, (first, *_) in lives.items():
        # An odd number of units, so that like arrays do not fall in the same sets of a cache.
        size = (ceiling(plan.temporaries[image] * image.dtype.size, _ALIGNMENT) | 1) * _ALIGNMENT
        taken = [room for other, room in rooms.items() if lives[other][-1] >= first]
        start = 0
        for room in sorted(taken, key=lambda each: each.start):
            if start + size > room.start:
                start = max(start, room.stop)
        rooms[image] = range(start, start + size)
    starts = {image: room.start for image, room in rooms.items()}
    return starts, max((room.stop for room in rooms.values()), default=0)


def _swaps_in(step: KernelLaunch | HostLoop) -> list[tuple[Image, Image]]:
    if not isinstance(step, HostLoop):
        return []
    return [*step.swaps, *(pair for inner in step.steps for pair in _swaps_in(inner))]
