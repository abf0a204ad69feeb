"""Interleaving and deinterleaving vectors, by two-operand shuffles as far as possible."""

from collections.abc import Iterable, Sequence

from tilewise.dtypes import I32, DType
from tilewise.ir import build, kernel
from tilewise.ir.expr import Expr, node
from tilewise.ir.int_math import power_above
from tilewise.ir.kernel import Buffer

_MOST_SHUFFLED = 9
"""The most vectors in one shuffle. Past this, channels are padded to a power of two."""


def ramp(lanes: int, dtype: DType = I32, step: int = 1) -> Expr:
    return node(
        "vector", dtype, tuple(build.const(n * step, dtype) for n in range(lanes)), lanes=lanes
    )


def shuffle(vectors: Sequence[Expr], picks: Iterable[int]) -> Expr:
    lanes = tuple(picks)
    return node("shuffle", vectors[0].dtype, tuple(vectors), lanes, len(lanes))


def _is_awkward(channels: int) -> bool:
    """Whether halving `channels` ends at an odd number that is too large for one shuffle."""
    return channels // (channels & -channels) > _MOST_SHUFFLED


def _repacked(vectors: Sequence[Expr], old: int, new: int) -> list[Expr]:
    """Repacks pixels of `old` elements as pixels of `new`, which are cut short or padded."""
    lanes = vectors[0].lanes
    sources = [
        at // new * old + min(at % new, old - 1) for at in range(len(vectors) * lanes // old * new)
    ]
    repacked = []
    for start in range(0, len(sources), lanes):
        run = sources[start : start + lanes]
        used = sorted({at // lanes for at in run})
        picks = (used.index(at // lanes) * lanes + at % lanes for at in run)
        repacked.append(shuffle([vectors[each] for each in used], picks))
    return repacked


def interleave(vectors: Sequence[Expr]) -> list[Expr]:
    """Vectors that hold the first lane of each of `vectors`, then the second, and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    if count == 1:
        return list(vectors)
    if _is_awkward(count):
        padded = power_above(count)
        return _repacked(interleave([*vectors, *vectors[: padded - count]]), padded, count)
    if count % 2 or count == 2:
        order = [which * lanes + lane for lane in range(lanes) for which in range(count)]
        return [shuffle(vectors, order[at : at + lanes]) for at in range(0, len(order), lanes)]
    pairs = zip(interleave(vectors[::2]), interleave(vectors[1::2]), strict=True)
    return [each for pair in pairs for each in interleave(pair)]


def deinterleave(vectors: Sequence[Expr], ways: int) -> list[list[Expr]]:
    """Splits `vectors`, laid end to end, into `ways` streams of every `ways`th element."""
    count, lanes = len(vectors), vectors[0].lanes
    if ways == 1:
        return [list(vectors)]
    if _is_awkward(ways) and count % ways == 0:
        padded = power_above(ways)
        return deinterleave(_repacked(vectors, ways, padded), padded)[:ways]
    factor = 2 if ways % 2 == 0 and count % 2 == 0 else ways
    # Vectors stay whole while there are enough of them; after that they get shorter.
    together = factor if count % factor == 0 else count
    groups = [vectors[at : at + together] for at in range(0, count, together)]
    parts = [
        deinterleave(
            [shuffle(g, range(start, together * lanes, factor)) for g in groups], ways // factor
        )
        for start in range(factor)
    ]
    return [parts[start % factor][start // factor] for start in range(ways)]


def load_spaced(buffer: Buffer, start: Expr, spacing: int, lanes: int) -> Expr:
    """A strided load from `start` on, or back, that touches nothing past its last element."""
    if spacing == 1:
        return kernel.load(buffer, start, lanes)
    span = abs(spacing) * (lanes - 1) + 1
    lowest = min(spacing * (lanes - 1), 0)
    offsets = [min(each, span - lanes) for each in range(0, span, lanes)]
    runs = [kernel.load(buffer, build.add(start, lowest + each), lanes) for each in offsets]
    elements = (lane * spacing - lowest for lane in range(lanes))
    return shuffle(runs, (at // lanes * lanes + at - offsets[at // lanes] for at in elements))
