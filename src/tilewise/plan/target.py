"""What a plan is made for: a device's limits, and the form of an export."""

from dataclasses import dataclass

from tilewise.dtypes import I32
from tilewise.errors import ArgumentError
from tilewise.ir.graph import Image
from tilewise.plan.textures import TEXEL_CHANNELS, are_steps, texel_axes
from tilewise.schedule.geometry import AccessPattern, Geometry, Variant, variant_of
from tilewise.schedule.groups import Group
from tilewise.targets.limits import GpuLimits, Limits

_WAY_OUT = 'use stage="compute", and any target but "glsl"'
_IN_PIXELS = "", "", "", "channel"


@dataclass(frozen=True)
class Target:
    limits: Limits
    is_export: bool = False
    """Whether the plan must serve images of every size, so that its extents are `Formula`s."""
    textures: bool = False
    """Whether the call's pictures are textures, and so are the temporaries that can be."""
    fragment: bool = False
    """Whether each launch is a draw, whose pixels cannot wait for each other."""
    whole_pixels: bool = False
    """Whether a kernel moves a pixel at a time, so that rows need no alignment."""
    buffered: frozenset[Image | str] = frozenset()
    """The textures that are copied through a buffer, and the names of temporaries that are one."""

    @property
    def is_gpu_call(self) -> bool:
        """Whether the plan is for a call on a GPU, whose launches and register blocks are known."""
        return isinstance(self.limits, GpuLimits) and not self.is_export

    def variant(self, group: Group, geometry: Geometry, may_align: bool = True) -> Variant:
        """Returns what a kernel may assume of its arrays. An export's indices have 32 bits."""
        variant = variant_of(group, geometry, may_align and isinstance(self.limits, GpuLimits))
        if not self.is_export:
            return variant
        arrays = zip((*group.inputs, *group.destinations), variant.patterns, strict=True)
        patterns = (self._by_coordinates(group, geometry, i, each) or each for i, each in arrays)
        return variant._replace(index_type=I32, patterns=tuple(patterns))

    def _by_coordinates(
        self, group: Group, geometry: Geometry, array: Image, usual: AccessPattern
    ) -> AccessPattern | None:
        """The pattern of a texture, or of a buffer whose interleaved channels move together."""
        strides, count = geometry.strides[array].by_name(), array.planes
        pattern = AccessPattern(None, False, usual.period, has_start=usual.has_start)
        if are_steps(strides.values()):
            return pattern._replace(coordinates=texel_axes([*strides.items()]))
        is_pixels = (
            self.whole_pixels
            and 1 < count <= TEXEL_CHANNELS
            and (array in (*group.inputs, *group.stored) or not self.fragment)
            and strides.pop("channel") == 1
            and all(each % count == 0 for each in strides.values())
        )
        return pattern._replace(coordinates=_IN_PIXELS, pixel=count) if is_pixels else None

    def portable_variant(self, group: Group, geometry: Geometry) -> Variant:
        """Like `variant`, but an exported kernel does not assume that its rows are aligned."""
        return self.variant(group, geometry, may_align=not self.is_export)

    def plain_variant(self, group: Group, geometry: Geometry) -> Variant:
        """The variant of an exported kernel that moves one element at a time."""
        variant = self.variant(group, geometry)
        patterns = (
            each._replace(aligned=False, spacing=0, is_transposed=False)
            for each in variant.patterns
        )
        return variant._replace(patterns=tuple(patterns))


def not_a_fragment(name: str, why: str) -> ArgumentError:
    return ArgumentError(f"{name} {why}, which a fragment shader cannot; {_WAY_OUT}")


def not_a_tile_or(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} has a reduction or scatter that a fragment shader cannot do. It can only take the "
        f'"or" of each tile, in at most 32 bits, and return that unchanged; {_WAY_OUT}'
    )
