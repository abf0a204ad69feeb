"""Running a call whose images differ in size, on the regions that one chunk of a result needs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewise.call.chunked.footprints import Footprint, Footprints, Form
from tilewise.call.chunked.frames import Frame, Frames, Index, is_gather, position_on
from tilewise.call.chunked.halo_check import halos_of, out_of_halo, out_of_halo_flags
from tilewise.call.chunked.intervals import Knowns
from tilewise.call.chunked.reach import UnknownReach
from tilewise.call.chunked.reframe import Reframing
from tilewise.call.chunked.runner import SIZES, pickle_trace, unpickled_function
from tilewise.call.chunked.spans import Span
from tilewise.call.specialize import Specialization
from tilewise.ir.graph import AXES, Image
from tilewise.ir.traverse import walk_stages

Box = Mapping[int, range]
"""A chunk of a result, on each axis that can be cut."""


class Part(NamedTuple):
    """What a chunk needs of an array."""

    image: Image
    spans: tuple[Span, ...]
    """For each axis, in the array's order."""
    is_needed: bool
    """If not, any values will do."""


@dataclass(frozen=True)
class RegionTask:
    """Computes one chunk from its parts. Workers are sent this."""

    packed: bytes
    layout: str
    numbers: Mapping[str, Any]
    cores: tuple[tuple[slice, ...], ...]
    """Where the chunk lies in what is computed of each output."""
    promised_halo: Any
    """The user's `halo=`, if the graph's last output flags out-of-halo reads."""

    def __call__(
        self, parts: Sequence[Any], others: Mapping[str, Any], **keywords: Any
    ) -> list[Any]:
        function = unpickled_function(self.packed, self.layout)
        arrays = {_name_of_part(index): part for index, part in enumerate(parts)}
        keywords["schedule"] = _portable(keywords.get("schedule"))
        wholes = function(**arrays, **others, **self.numbers, **keywords)
        results = [whole[(*core, ...)] for whole, core in zip(wholes, self.cores, strict=True)]
        if self.promised_halo is not None and results.pop().any():
            raise out_of_halo(function.traced.graph.name, self.promised_halo)
        return results


def _name_of_part(index: int) -> str:
    return f"#part{index}"


def _name_of_number(index: int) -> str:
    return f"#number{index}"


def _portable(schedule: Any) -> str | None:
    """A tuned schedule is for the kernels of the whole image, and a chunk has others."""
    return schedule if isinstance(schedule, str) else None


class RegionRunner:
    """Makes the task for any chunk of some outputs that have one shape."""

    def __init__(
        self,
        spec: Specialization,
        outputs: Sequence[Image],
        others: Mapping[str, Any],
        axes_of: Callable[[Image], tuple[int, ...]],
        is_cut: Callable[[Image, int], bool],
        halo: Any,
    ) -> None:
        """`others` are the numbers and tables, by name.

        Of each array, `axes_of` gives the axes, and `is_cut` whether one cannot be had whole.
        """
        self._spec, self._axes_of, self._promised_halo = spec, axes_of, None
        graph, self.shapes = spec.traced.graph, spec.shapes()
        values = {each: others[n] for each, n in spec.traced.sources.items() if n in others}
        self.frames = Frames(outputs, Knowns(self.shapes, values, graph.tables), {})
        halos = halos_of(halo, AXES[-graph.rank :])
        causes = {
            cause
            for (frame, axis), some in self.frames.unbounded().items()
            if any(is_cut(each, axis) for each in frame.arrays)
            for cause in some
        }
        if causes:
            self._hold_to(halos, causes, outputs)
            self._promised_halo = halo
        self.footprint_of = Footprints(self.frames).of
        self._arrays = [(frame, image) for frame in self.frames for image in frame.arrays]
        self._forms: dict[Form, tuple[bytes, Reframing]] = {}

    def _hold_to(
        self, halos: Mapping[int, int], causes: set[tuple[Image, Index]], outputs: Sequence[Image]
    ) -> None:
        """Takes the user's word for the reads by pixel, and adds an output that checks it."""
        graph, frames = self._spec.traced.graph, self.frames
        lookups = [each for each in frames.expressions if each.op == "table" and is_gather(each)]
        behind_tables = walk_stages(each.attr.image for each in lookups)
        unchecked = {*behind_tables, *(index for each in lookups for index in each.args)}
        for image, index in sorted(causes, key=lambda cause: cause[0].name):
            can_promise = index.axis in AXES and index.position not in unchecked
            if not (can_promise and index.axis in halos):
                raise UnknownReach.of(graph.name, image.name, can_promise)
        promises = {(index.position, index.axis): halos[index.axis] for _, index in causes}
        longest = max(max(frame.shape) for frame in frames)
        flags = out_of_halo_flags(
            dataclasses.replace(graph, outputs=tuple(outputs), any_shapes=True),
            {axis: position_on(axis, longest) for axis in halos},
            halos,
            lambda read, axis: read.op == "read_at" and (read.args[axis], axis) in promises,
        )
        assert flags is not None
        self.frames = Frames([*outputs, flags], frames.knowns, promises)

    def parts(self, footprint: Footprint) -> list[Part]:
        return [self._part(frame, image, footprint) for frame, image in self._arrays]

    def _part(self, frame: Frame, image: Image, footprint: Footprint) -> Part:
        shape = self.shapes(image)
        region = footprint.regions.get(frame, dict.fromkeys(frame.axes, Span(range(1))))
        spans = tuple(
            region[axis] if axis in region and shape[axis] > 1 else Span(range(shape[axis]))
            for axis in self._axes_of(image)
        )
        return Part(image, spans, frame in footprint.regions and 0 not in shape)

    def task(self, chunk: Box, footprint: Footprint) -> RegionTask:
        if footprint.form not in self._forms:
            reframing = Reframing(self._spec.traced.graph, self.frames, footprint.form)
            self._forms[footprint.form] = self._packed(reframing), reframing
        packed, reframing = self._forms[footprint.form]
        numbers: dict[str, Any] = {
            _name_of_number(index): each.value(footprint.regions)
            for index, each in enumerate(reframing.passed.values())
        }
        numbers[SIZES] = tuple(each.value(footprint.regions) for each in reframing.planned.values())
        region = footprint.regions[self.frames.result]
        cores = tuple(
            tuple(
                region[axis].place_of(chunk[axis]) if axis in region else slice(None)
                for axis in self.shapes.axes_of(output)
            )
            for output in self.frames.result.roots
        )
        return RegionTask(packed, self.shapes.layout, numbers, cores, self._promised_halo)

    def _packed(self, reframing: Reframing) -> bytes:
        traced = self._spec.traced
        sources = {each: n for each, n in traced.sources.items() if not isinstance(each, Image)}
        sources |= {each: _name_of_number(n) for n, each in enumerate(reframing.passed)}
        parts = {reframing.copies[each]: _name_of_part(n) for n, each in enumerate(self._arrays)}
        traced = dataclasses.replace(
            traced,
            graph=reframing.graph,
            sources=parts | sources,
            several=True,
            decisions={},
            sizes={each: (SIZES, at) for at, each in enumerate(reframing.planned)},
        )
        axes = {_name_of_part(n): self._axes_of(each) for n, (_, each) in enumerate(self._arrays)}
        arrangement = dataclasses.replace(
            self._spec.arrangement, shape=self.shapes.call, axes=axes, shapes={}, misfit=None
        )
        return pickle_trace(traced, reframing.sizes, arrangement)


def grouped_by_shape(spec: Specialization) -> list[list[Image]]:
    """The outputs that can share their chunks."""
    shapes, groups = spec.shapes(), dict[Any, list[Image]]()
    for output in spec.traced.graph.outputs:
        groups.setdefault(shapes.grid(output), []).append(output)
    return [*groups.values()]
