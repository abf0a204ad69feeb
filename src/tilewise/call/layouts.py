"""What each axis of a call's arrays means."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewise.call.transfers import has_strides
from tilewise.errors import ArgumentError
from tilewise.ir.graph import AXES, BATCH, CHANNEL, COLUMN, Shape
from tilewise.ir.shapes import axes_of, changed
from tilewise.plan.placements import Placement
from tilewise.runtime.array import c_strides
from tilewise.runtime.interop.frameworks import View

_BY_RANK = {1: "W", 2: "HW", 3: "HWC", 4: "NHWC"}
_SUGGESTIONS = {
    3: "HWC, CHW, NHW or DHW",
    4: "NHWC, NCHW, DHWC or NDHW",
    5: "NDHWC, NCDHW or NNHWC",
}
_SPATIAL = "DHW"
_MOST_IMPLIED_CHANNELS = 4
_MOST_UNROLLED_CHANNELS = 8


def check_layout(layout: object) -> None:
    if not (
        isinstance(layout, str)
        and set(layout.removeprefix("...")) <= set("NDHWC")
        and all(layout.count(letter) <= 1 for letter in "DHWC")
        and (set(layout) & set(_SPATIAL) or layout == "...")
    ):
        raise ArgumentError(
            f"layout={layout!r} is not usable: give a capital letter for each axis, from N (batch, "
            'which may repeat), C (channels) and at least one of D, H and W, as in "NCHW"'
        )


def implied_layout(shapes: Iterable[tuple[int, ...]]) -> tuple[str, ArgumentError | None]:
    """Returns the layout that the rank implies, and an error to raise unless it is confirmed."""
    shape = max(shapes, key=len)
    layout = _BY_RANK.get(len(shape)) or "N" * (len(shape) - 3) + "HWC"
    if len(shape) <= 2 or (len(shape) <= 4 and shape[-1] <= _MOST_IMPLIED_CHANNELS):
        return layout, None
    choices = _SUGGESTIONS.get(len(shape), layout)
    return layout, ArgumentError(
        f"an array of shape {shape} could mean several things; say which with layout=, "
        f"such as {choices} (N is a batch, C channels, and D, H and W are filtered)"
    )


def spelled_out(layout: str, shapes: Iterable[tuple[int, ...]]) -> str:
    """Replaces a layout's `...` by as many batch axes as the arrays need.

    Alone, it stands for any layout. A few channels then suit a kernel better than very short rows.
    """
    if not layout.startswith("..."):
        return layout
    shapes = [*shapes]
    letters, rank = layout.removeprefix("..."), max(map(len, shapes))
    are_few = (len(each) == rank > 2 and 0 < each[-1] <= _MOST_IMPLIED_CHANNELS for each in shapes)
    letters = letters or ("HWC" if all(are_few) else "HW")
    fitted = letters.rjust(rank, "N")[-rank:]
    return fitted if set(fitted) & set(_SPATIAL) else letters


def _axes_for(rank: int, layout: str) -> tuple[int, ...] | None:
    """The axes of an image of this rank. It may lack the channels, or those and the batch."""
    flat = axes_of(layout, False)
    choices = axes_of(layout, "C" in layout), flat, tuple(a for a in flat if a < BATCH)
    return next((axes for axes in choices if len(axes) == rank), None)


@dataclass(frozen=True)
class Arrangement:
    """The axes that a call's images share."""

    layout: str
    shape: Shape
    """The call's shape, with the channels of the image that has most."""
    axes: dict[str, tuple[int, ...]]
    """The numbers of each image's axes."""
    shapes: dict[str, Shape]
    misfit: ArgumentError | None
    """The error to raise unless the function takes arrays that do not fit the layout."""
    differ: bool
    """Whether the images differ in size, by more than a batch of one."""

    @classmethod
    def of(cls, views: Mapping[str, View], layout: str, broadcasts: bool = False) -> "Arrangement":
        """With `broadcasts`, a 1-D array beside larger ones lies along their last axis."""
        everything = axes_of(layout, "C" in layout)
        ones = (1,) * (BATCH + layout.count("N"))
        first = max(views, key=lambda name: len(views[name].shape))
        misfits, axes, shapes = [], {}, {}
        for name in dict.fromkeys((first, *views)):
            extents = views[name].shape
            fitting = _axes_for(len(extents), layout)
            misfit = f"{name} has shape {extents}, which does not fit the layout {layout}"
            axes[name] = everything[-len(extents) :] if fitting is None else fitting
            if len(extents) > len(everything) or (
                name == first and len(ones) > BATCH > max(axes[name])
            ):
                raise ArgumentError(misfit)
            shapes[name] = changed(ones, dict(zip(axes[name], extents, strict=True)))
            is_row = broadcasts and len(extents) == 1 < len(views[first].shape)
            misfits += [misfit] * (fitting is None and not is_row)
        shape, differ = shapes[first], False
        for sizes in shapes.values():
            batches = list(zip(sizes[BATCH:], shape[BATCH:], strict=True))
            differ |= sizes[:CHANNEL] != shape[:CHANNEL] or any(
                1 != a != b != 1 for a, b in batches
            )
            shape = (*shape[:BATCH], *(b if a == 1 else a for a, b in batches))
        channels = [shapes[name][CHANNEL] for name in views if CHANNEL in axes[name]]
        shape = changed(shape, {CHANNEL: max(channels, default=1)})
        error = ArgumentError(misfits[0]) if misfits else None
        return cls(layout, shape, axes, {name: shapes[name] for name in views}, error, differ)

    def state_shape(self, name: str, view: View) -> tuple[int, ...]:
        """The shape of the values that a state holds for each pixel."""
        pixels = self.shape_of_result(None)
        if view.shape[-len(pixels) :] != pixels or 0 in view.shape[: -len(pixels)]:
            raise ArgumentError(
                f"the state {name} has shape {view.shape}, which does not end with this call's "
                f"{pixels} pixels; make it with tw.state(image, shape, layout={self.layout!r})"
            )
        return view.shape[: -len(pixels)]

    def in_planes(self, name: str, view: View) -> View:
        """Views a state with each pixel's values on one axis. Its planes may have gaps."""
        values, pixels = self.state_shape(name, view), self.shape_of_result(None)
        steps = (stride for extent, stride in zip(values, view.strides, strict=False) if extent > 1)
        *_, pitch = math.prod(pixels), *steps
        wanted = *(each * pitch for each in c_strides(values)), *c_strides(pixels)
        if 0 not in pixels and (pitch < math.prod(pixels) or not has_strides(view, wanted)):
            raise ArgumentError(f"the state {name} must be contiguous; make one with tw.state")
        shape, strides = (math.prod(values), *pixels), (pitch, *c_strides(pixels))
        return view._replace(shape=shape, strides=strides)

    def with_state(self, name: str, view: View) -> "Arrangement":
        """Adds a state. `view` has a pixel's values on its first axis, which count as channels."""
        axes = CHANNEL, *axes_of(self.layout, False)
        shapes = {**self.shapes, name: changed(self.shape, {CHANNEL: view.shape[0]})}
        return dataclasses.replace(self, axes={**self.axes, name: axes}, shapes=shapes)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[BATCH:]

    @property
    def spatial(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes_of(self.layout, False) if axis in AXES)

    def channels(self, name: str) -> int | None:
        return self.shapes[name][CHANNEL] if CHANNEL in self.axes[name] else None

    def dropped(self, name: str) -> frozenset[int]:
        return frozenset(axes_of(self.layout, False)) - set(self.axes[name])

    def shape_of_result(self, channels: int | None) -> tuple[int, ...]:
        shape = changed(self.shape, {CHANNEL: channels or 0})
        return tuple(shape[axis] for axis in axes_of(self.layout, channels is not None))

    def placement(self, view: View, axes: Sequence[int], spare_axes: int = 0) -> Placement:
        count = len(self.shape) + spare_axes
        shape = changed((1,) * count, dict(zip(axes, view.shape, strict=True)))
        strides = changed((0,) * count, dict(zip(axes, view.strides, strict=True)))
        return Placement.of(shape, strides, view.skew // view.dtype.size)

    def suits_alike(self, views: Mapping[str, View]) -> bool:
        """Whether treating channels alike, as wider rows or as a batch, reads memory well."""
        if len({self.channels(name) for name in self.axes} - {None}) > 1:
            return False
        placed = [self.placement(view, self.axes[name]) for name, view in views.items()]
        interleaved = any(0 < abs(p.strides[CHANNEL]) < abs(p.strides[COLUMN]) for p in placed)
        few = self.shape[CHANNEL] <= _MOST_UNROLLED_CHANNELS
        return not (interleaved and few) or all(p.flattens(self.shape) for p in placed)
