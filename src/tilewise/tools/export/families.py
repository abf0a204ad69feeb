"""Apple's GPU families, which differ for an export only in their SIMD-group operations."""

import dataclasses
from collections.abc import Iterable

from tilewise.ir.kernel import Kernel
from tilewise.ir.statements import expressions
from tilewise.targets.limits import GpuLimits

FIRST_CHIPS = {
    "apple4": "A11", "apple5": "A12", "apple6": "A13", "apple7": "A14, M1", "apple8": "A15, M2",
    "apple9": "A17 Pro, M3",
}  # fmt: skip
OLDEST, WITH_SHUFFLES, WITH_REDUCTIONS = "apple4", "apple6", "apple7"


def within_family(limits: GpuLimits, family: str) -> GpuLimits:
    return dataclasses.replace(
        limits,
        has_simd_operations=family >= WITH_SHUFFLES,
        has_simd_reductions=family >= WITH_REDUCTIONS,
    )


def least_family(kernels: Iterable[Kernel]) -> str:
    parts = [each for kernel in kernels for each in expressions(kernel.body)]
    exchanges = {each.attr for each in parts if each.op == "simd"}
    if exchanges - {"shuffle"}:
        return WITH_REDUCTIONS
    knows_lanes = any(each.op == "builtin" and each.attr[0].startswith("simd") for each in parts)
    return WITH_SHUFFLES if exchanges or knows_lanes else OLDEST


def described(family: str) -> str:
    return f"an {family.capitalize()} GPU ({FIRST_CHIPS[family]})"
