"""What a plan is made for: a device's limits, and the form of an export."""

from dataclasses import dataclass

from tilewise.dtypes import I32
from tilewise.errors import ArgumentError
from tilewise.schedule.geometry import AccessPattern, Geometry, Variant, variant_of
from tilewise.schedule.groups import Group
from tilewise.targets.limits import GpuLimits, Limits


@dataclass(frozen=True)
class Target:
    limits: Limits
    is_export: bool = False
    """Whether the plan must serve images of every size, so that its extents are `Formula`s."""
    textures: bool = False
    """Whether the call's images are textures, which only stencil kernels can read."""
    fragment: bool = False
    """Whether the plan is one draw, whose pixels cannot wait for each other."""

    def variant(self, group: Group, geometry: Geometry, may_align: bool = True) -> Variant:
        """Returns what a kernel may assume of its arrays. An export's indices have 32 bits."""
        variant = variant_of(group, geometry, may_align and isinstance(self.limits, GpuLimits))
        return variant._replace(index_type=I32) if self.is_export else variant

    def portable_variant(self, group: Group, geometry: Geometry) -> Variant:
        """Like `variant`, but an exported kernel does not assume that its rows are aligned."""
        return self.variant(group, geometry, may_align=not self.is_export)

    def plain_variant(self, group: Group, geometry: Geometry) -> Variant:
        """The variant of an exported kernel that moves one element at a time."""
        variant = self.variant(group, geometry)
        patterns = (
            AccessPattern(
                None if self.textures else each.step, False, each.period, has_start=each.has_start
            )
            for each in variant.patterns
        )
        return variant._replace(patterns=tuple(patterns))


def not_a_fragment(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} shares stages between neighbouring pixels, which a fragment "
        'shader cannot; export each stencil by itself, or use stage="compute"'
    )


def not_a_tile_or(name: str) -> ArgumentError:
    return ArgumentError(
        f'a fragment shader can only take the "or" of each tile, for {name} to return as it is, '
        'in at most 32 bits; use stage="compute"'
    )
