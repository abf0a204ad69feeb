"""What each axis of a call's arrays means, and from that, where their pixels lie."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewise.errors import ArgumentError
from tilewise.ir.stages import Image
from tilewise.runtime.frameworks import View
from tilewise.schedule.geometry import Geometry, Strides

_BY_RANK = {1: "W", 2: "HW", 3: "HWC", 4: "NHWC"}
_SUGGESTIONS = {
    3: "HWC, CHW, NHW or DHW",
    4: "NHWC, NCHW, DHWC or NDHW",
    5: "NDHWC, NCDHW or NNHWC",
}
_SPATIAL = "DHW"
_MOST_IMPLIED_CHANNELS = 4
_MOST_UNROLLED_CHANNELS = 8
_ROW_ALIGNMENT = 16


def check_layout(layout: object) -> None:
    if not (
        isinstance(layout, str)
        and set(layout) <= set("NDHWC")
        and all(layout.count(letter) <= 1 for letter in "DHWC")
        and set(layout) & set(_SPATIAL)
    ):
        raise ArgumentError(
            f"layout={layout!r} is not usable: give a capital letter for each axis, from N (batch, "
            'which may repeat), C (channels) and at least one of D, H and W, as in "NCHW"'
        )


def implied_layout(shapes: Iterable[tuple[int, ...]]) -> tuple[str, ArgumentError | None]:
    """The layout by rank, and what to raise unless something else confirms it."""
    shape = max(shapes, key=len)
    layout = _BY_RANK.get(len(shape)) or "N" * (len(shape) - 3) + "HWC"
    if len(shape) <= 2 or (len(shape) <= 4 and shape[-1] <= _MOST_IMPLIED_CHANNELS):
        return layout, None
    choices = _SUGGESTIONS.get(len(shape), layout)
    return layout, ArgumentError(
        f"an array of shape {shape} could mean several things; say which with layout=, "
        f"such as {choices} (N is a batch, C channels, and D, H and W are filtered)"
    )


def _letters_for(name: str, shape: tuple[int, ...], layout: str) -> str:
    """An image may lack the channels, or the channels and the batch."""
    flat = layout.replace("C", "")
    for letters in (layout, flat, flat.replace("N", "")):
        if len(letters) == len(shape):
            return letters
    raise ArgumentError(f"{name} has shape {shape}, which does not fit the layout {layout}")


def _along(values: Sequence[int], letters: str, wanted: str) -> tuple[int, ...]:
    return tuple(each for each, letter in zip(values, letters, strict=True) if letter in wanted)


@dataclass(frozen=True)
class Arrangement:
    """The axes that a call's images share."""

    layout: str
    batch: tuple[int, ...]
    spatial: tuple[int, ...]
    channels: dict[str, int | None]

    @classmethod
    def of(cls, views: Mapping[str, View], layout: str) -> "Arrangement":
        letters = {name: _letters_for(name, view.shape, layout) for name, view in views.items()}
        first = max(views, key=lambda name: len(letters[name]))
        spatial = _along(views[first].shape, letters[first], _SPATIAL)
        batch = _along(views[first].shape, letters[first], "N")
        if len(batch) < layout.count("N"):
            raise ArgumentError(
                f"{first} has shape {views[first].shape}, which does not fit the layout {layout}"
            )
        channels = {}
        for name, view in views.items():
            own = _along(view.shape, letters[name], "N") or batch
            matching = all(1 in (a, b) or a == b for a, b in zip(own, batch, strict=True))
            if _along(view.shape, letters[name], _SPATIAL) != spatial or not matching:
                raise ArgumentError(
                    f"images in one call share their size, but with layout {layout}, {first} has "
                    f"shape {views[first].shape} and {name} has {view.shape}; if one of them is "
                    "weights or a lookup table, annotate its parameter as tw.Table"
                )
            batch = tuple(b if a == 1 else a for a, b in zip(own, batch, strict=True))
            channels[name] = next(iter(_along(view.shape, letters[name], "C")), None)
        return cls(layout, batch, spatial, channels)

    @property
    def most_channels(self) -> int:
        return max((each for each in self.channels.values() if each is not None), default=1)

    def letters_of_result(self, channels: int | None) -> str:
        if channels is None:
            return self.layout.replace("C", "")
        return self.layout if "C" in self.layout else self.layout + "C"

    def shape_of_result(self, channels: int | None) -> tuple[int, ...]:
        sizes = {"N": iter(self.batch), "C": iter([channels or 0])}
        spatial = iter(self.spatial)
        return tuple(
            next(sizes.get(letter, spatial)) for letter in self.letters_of_result(channels)
        )

    def _raw_strides(self, view: View, letters: str | None = None) -> Strides:
        letters = letters or _letters_for("out", view.shape, self.layout)
        # An axis of length 1 broadcasts, whatever stride it happens to have.
        steps = [
            stride * (extent != 1) for extent, stride in zip(view.shape, view.strides, strict=True)
        ]
        depth, row, column = (0, 0, *_along(steps, letters, _SPATIAL))[-3:]
        batch = _along(steps, letters, "N") or (0,) * len(self.batch)
        channel = sum(_along(steps, letters, "C"))
        return Strides(batch, depth, row, column, channel, view.skew // view.dtype.size)

    def _flattens(self, strides: Iterable[Strides]) -> bool:
        count = self.most_channels
        return all(s.channel == 1 and (s.column == count or self.spatial[-1] == 1) for s in strides)

    def suits_alike(self, views: Iterable[View]) -> bool:
        """Whether treating channels alike, as wider rows or as a batch, reads memory well."""
        if len(set(self.channels.values()) - {None}) > 1:
            return False
        strides = [self._raw_strides(view) for view in views]
        interleaved = any(0 < abs(each.channel) < abs(each.column) for each in strides)
        few = self.most_channels <= _MOST_UNROLLED_CHANNELS
        return not (interleaved and few) or self._flattens(strides)

    def geometry(
        self, views: Mapping[Image, View], results: Iterable[Image], alike: bool
    ) -> Geometry:
        letters = {each: self.letters_of_result(each.channels) for each in results}
        strides = {
            image: self._raw_strides(view, letters.get(image)) for image, view in views.items()
        }
        batch, interleave = self.batch, 1
        if alike and self.most_channels > 1:
            if self._flattens(strides.values()):
                interleave = self.most_channels
                strides = {image: each._replace(column=1) for image, each in strides.items()}
            else:
                batch += (self.most_channels,)
                strides = {
                    i: each._replace(batch=(*each.batch, each.channel))
                    for i, each in strides.items()
                }
        for image, each in strides.items():
            each = each._replace(channel=0) if image.planes == 1 else each
            if self.spatial[-1] == 1:
                each = each._replace(column=image.planes if each.channel == 1 else 1)
            strides[image] = each
        batch, strides = _merge_batch_axes(batch, strides)
        depth, height, width = (1, 1, *self.spatial)[-3:]
        return Geometry(batch, depth, height, width, interleave, strides)


def _merge_batch_axes(
    batch: tuple[int, ...], strides: Mapping[Image, Strides]
) -> tuple[tuple[int, ...], dict[Image, Strides]]:
    """As few axes as will do, and at least one, so that most calls share a kernel."""
    axes: list[tuple[int, list[int]]] = []
    for axis, extent in enumerate(batch):
        steps = [each.batch[axis] for each in strides.values()]
        if axes and axes[-1][1] == [step * extent for step in steps]:
            axes[-1] = axes[-1][0] * extent, steps
        elif extent != 1:
            axes.append((extent, steps))
    axes = axes or [(1, [0] * len(strides))]
    return tuple(extent for extent, _ in axes), {
        image: each._replace(batch=tuple(steps[place] for _, steps in axes))
        for place, (image, each) in enumerate(strides.items())
    }


def temporary_strides(image: Image, geometry: Geometry) -> tuple[Strides, int]:
    """Planes of aligned rows for a stored stage, and the elements that they take."""
    row = -(-geometry.row_length // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    plane = row * geometry.height
    item = plane * image.planes * geometry.depth
    batch = tuple(
        item * math.prod(geometry.batch[axis + 1 :]) for axis in range(len(geometry.batch))
    )
    strides = Strides(batch, plane * image.planes, row, 1, plane if image.planes > 1 else 0)
    return strides, item * math.prod(geometry.batch)
