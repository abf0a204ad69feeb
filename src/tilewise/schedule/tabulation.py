"""Replaces expensive functions of a small integer, such as an 8-bit pixel, with lookup tables."""

from collections import defaultdict
from collections.abc import Sequence

from tilewise.dtypes import BOOL, I32, U8, DType, narrowest
from tilewise.ir import build
from tilewise.ir.expr import Expr, node
from tilewise.ir.int_math import ceiling
from tilewise.ir.traverse import rewrite, walk
from tilewise.schedule.cost import weight_of
from tilewise.targets.limits import CpuLimits

ENTRIES = 256
ENTRY = build.variable("entry", I32, bounds=(0, ENTRIES - 1))
"""The variable in which the formula of a `tabulated` node is written."""

_GATHER = 32
"""What a gather costs, in operations on as many 32-bit lanes."""
_NO_FORMULA = ("read", "read_at", "position", "var", "loop", "result")


def permuted_size(dtype: DType, limits: CpuLimits) -> int:
    """The bytes in an entry, if such a table is looked up by permuting vectors; or else 0."""
    is_permuted = limits.narrowest_permuted and dtype.size <= 4
    return max(dtype.size, limits.narrowest_permuted) if is_permuted else 0


def tabulated(values: Sequence[Expr], limits: CpuLimits) -> tuple[Expr, ...]:
    """`values` with `tabulated` nodes. Entries use the same operations, so no bit changes."""
    values = rewrite(values, _with_short_indices)
    nodes = walk(values)
    keys = _keys(nodes)
    wanted = [
        *values,
        *(arg for each in nodes if keys.get(each, each) is each for arg in each.args),
    ]
    results: dict[Expr, list[Expr]] = defaultdict(list)
    for each in dict.fromkeys(wanted):
        if each in keys and _saving([each], keys, limits) > 0:
            results[keys[each]].append(each)
    chosen = {each for same in results.values() if _saving(same, keys, limits) > 0 for each in same}
    became: dict[Expr, Expr] = {}
    for each in (each for each in nodes if each in chosen):
        (key,) = rewrite([keys[each]], replacements=became)
        became[each] = _looked_up(each, keys[each], key)
    return rewrite(values, replacements=became)


def _count(key: Expr) -> int:
    return key.bounds[1] - key.bounds[0] + 1


def _with_short_indices(expr: Expr) -> Expr:
    """Makes a short table's index clamp explicit, which shows that the index has few values."""
    if expr.op != "table":
        return expr
    indices = (
        build.clamp(index, 0, extent.attr - 1)
        if extent.op == "const" and any(each.op == "read" for each in walk([index]))
        else index
        for index, extent in zip(expr.args, expr.attr.shape, strict=True)
    )
    return build.with_args(expr, tuple(indices))


def _keys(nodes: Sequence[Expr]) -> dict[Expr, Expr]:
    """For each node that is a function of one integer of few values, that integer."""
    keys: dict[Expr, Expr] = {}
    fixed: set[Expr] = set()
    from_pixels: set[Expr] = set()
    for expr in nodes:
        if expr.is_read or not from_pixels.isdisjoint(expr.args):
            from_pixels.add(expr)
        found = {keys.get(arg) for arg in expr.args if arg not in fixed}
        if expr.op in _NO_FORMULA or len(found) > 1 or None in found:
            if expr in from_pixels and expr.dtype.is_integer and _count(expr) <= ENTRIES:
                keys[expr] = expr
        elif found:
            keys[expr] = next(keys[arg] for arg in expr.args if arg in keys)
        else:
            fixed.add(expr)
    return keys


def _entry_type(value: Expr) -> DType:
    if value.dtype.is_float:
        return value.dtype
    return U8 if value.dtype is BOOL else narrowest(value.bounds)


def _saving(values: Sequence[Expr], keys: dict[Expr, Expr], limits: CpuLimits) -> float:
    """The operations saved by looking up `values`, which have one key, and not computing them."""
    key, saved = keys[values[0]], 0.0
    for each in (each for each in walk(values, {key}) if each in keys):
        size = _entry_type(each).size if each.dtype.is_integer else 4
        saved += _GATHER + 1 if each.op == "table" else weight_of(each) * min(size, 4) / 4
    for each in values:
        size = permuted_size(_entry_type(each), limits)
        pairs = ceiling(_count(key) * size, 2 * limits.vector_bytes)
        saved -= 2 + pairs * size / 2 if size else _GATHER
    return saved


def _looked_up(value: Expr, key: Expr, new_key: Expr) -> Expr:
    low, count, dtype = key.bounds[0], _count(key), _entry_type(value)
    each = build.add(build.cast(build.minimum(ENTRY, count - 1), key.dtype), low)
    (formula,) = rewrite([value], replacements={key: each})
    entry = build.cast(build.sub(new_key, low), U8)
    return build.cast(
        node("tabulated", dtype, (entry, build.cast(formula, dtype)), count), value.dtype
    )
