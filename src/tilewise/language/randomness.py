"""Random numbers, as a hash of the seed, the place in the code and the pixel.

The hash is Threefry-4x32 with 13 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel Random
Numbers: As Easy as 1, 2, 3" (2011). It takes only 32-bit sums, rotations and exclusive ors. The
pixel is its counter, and the seed and the place are its key.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tilewise.dtypes import I32, U32
from tilewise.errors import ArgumentError, ArgumentTypeError, LanguageError
from tilewise.ir import build
from tilewise.ir.expr import Expr
from tilewise.ir.passes.expansions import low_word
from tilewise.language.core import arithmetic
from tilewise.language.core.arithmetic import Scalar
from tilewise.language.core.axes import pixel_position
from tilewise.language.core.context import ACTIVE, current
from tilewise.language.core.domains import sample_number
from tilewise.language.core.values import Value, as_number, broadcast, deps_of
from tilewise.language.python import places

_ROUNDS = 13
_ROTATIONS = (10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)
_KEY_PARITY = 0x1BD11BDA
_NODES_IN_A_ROUND = 11


def random(seed: Any) -> Any:
    """In a stencil, a number that is uniform in [0, 1), with the same bits on every device.

    It is fixed by `seed`, the place in the code, and the pixel's position and sample. Each call,
    each use of a helper and each iteration of a loop is another place. `seed` is an integer of up
    to 64 bits, and may vary at run time.

    >>> import numpy as np, tilewise as tw
    >>> @tw.stencil
    ... def dither(img, seed):
    ...     return img[0, 0] > tw.random(seed)
    >>> print(dither(np.full((500, 500), 0.3), 1).mean().round(2))
    0.3
    """
    return _draw("random", seed, lambda words: _fraction(words[0], 24))


def normal(seed: Any) -> Any:
    """In a stencil, a number from the standard normal distribution, fixed as `tw.random`'s is.

    Its last bits may differ between devices, as those of `log` and `cos` do.

    >>> import tilewise as tw
    >>> grain = tw.stencil(lambda seed: 5 * tw.normal(seed))
    >>> print(grain(1, shape=(500, 500)).std().round(1))
    5.0
    """
    return _draw("normal", seed, _box_muller)


def _box_muller(words: Sequence[Expr]) -> Expr:
    above_zero = build.add(_fraction(words[0], 31), 2.0**-32)
    # A device's logarithm may have either sign near 1.
    square = build.mul(build.absolute(build.call("log", above_zero)), 2.0)
    angle = build.mul(build.sub(_fraction(words[1], 24), 0.5), math.tau)
    return build.mul(build.call("sqrt", square), build.call("cos", angle))


def _fraction(word: Expr, bits: int) -> Expr:
    """The top bits of `word`, after a binary point."""
    whole = build.cast(build.shr(word, 32 - bits), I32)
    return build.mul(build.cast(whole, current().working), 2.0**-bits)


def _draw(name: str, seed: Any, distribution: Callable[[Sequence[Expr]], Expr]) -> Any:
    trace = ACTIVE.get()
    if trace is None or not (trace.stencil_depth and trace.in_stencil):
        raise LanguageError(
            f"tw.{name} gives a number for each pixel, and so has a meaning only inside a "
            f"@tw.stencil; for a whole image, call tw.stencil(lambda seed: tw.{name}(seed)) with "
            "shape="
        )
    place, pixel = places.here(), (*reversed(pixel_position()), sample_number())
    counter, stream = _counter(*pixel), _stream(place)

    def draw(one_seed: Any) -> Value:
        _check_seed(name, one_seed)
        trace.count_nodes(_ROUNDS * _NODES_IN_A_ROUND)
        words = threefry(counter, (*_words(one_seed), *stream))
        return Value(Scalar(distribution(words)), deps_of([one_seed, *pixel, *place.iterations]))

    return broadcast(draw, seed)


def _check_seed(name: str, seed: Any) -> None:
    number = None if seed is None or isinstance(seed, str) else as_number(seed)
    if number is None or arithmetic.is_fractional(arithmetic.as_stored(number)):
        raise ArgumentTypeError(f"tw.{name} takes an integer as its seed, not {seed!r}")
    if isinstance(number, int) and not -(2**63) <= number < 2**64:
        raise ArgumentError(f"tw.{name} takes a seed of up to 64 bits, not {number}")


def _words(integer: Any) -> tuple[Expr, Expr]:
    """The low and the high word of an integer modulo 2**64, whatever its type."""
    scalar = arithmetic.as_scalar(arithmetic.as_stored(as_number(integer)))
    bits = scalar.low_bits or scalar.expr
    if U32.holds(bits.bounds):
        return low_word(bits), build.const(0, U32)
    return low_word(bits), build.cast(build.shr(bits, min(bits.dtype.bits - 1, 32)), U32)


def _counter(*pixel: Any) -> list[Expr]:
    """The words for a position, x first, and a sample. Few axes can be longer than a word."""
    *position, sample = map(_words, pixel)
    words = [low for low, _ in position] + [build.const(0, U32)] * (3 - len(position))
    for axis, (_, high) in enumerate(position):
        words[axis - 1] = build.bit_xor(words[axis - 1], build.shl(high, 24))
    return [*words, sample[0]]


def _stream(place: places.Place) -> list[Expr]:
    """Two words for a place: a digest of its name, plus an odd multiple of each iteration."""
    digest = hashlib.shake_128(place.name.encode()).digest(8 * (1 + len(place.iterations)))
    first, *factors = struct.iter_unpack("<2I", digest)
    words = [build.const(each, U32) for each in first]
    for iteration, pair in zip(place.iterations, factors, strict=True):
        terms = (build.mul(_words(iteration)[0], factor | 1) for factor in pair)
        words = list(map(build.add, words, terms))
    return words


def threefry(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four random words, from four of counter and four of key."""
    keys = [*key, functools.reduce(build.bit_xor, key, build.const(_KEY_PARITY, U32))]

    def keyed(words: Sequence[Expr], count: int) -> list[Expr]:
        subkey = [keys[(count + index) % len(keys)] for index in range(4)]
        return list(map(build.add, words, (*subkey[:3], build.add(subkey[3], count))))

    def mixed(left: Expr, right: Expr, bits: int) -> tuple[Expr, Expr]:
        total = build.add(left, right)
        rotated = build.bit_or(build.shl(right, bits), build.shr(right, 32 - bits))
        return total, build.bit_xor(rotated, total)

    a, b, c, d = keyed(counter, 0)
    for index in range(_ROUNDS):
        first, second = _ROTATIONS[index % len(_ROTATIONS)]
        if index % 2:
            (a, d), (c, b) = mixed(a, d, first), mixed(c, b, second)
        else:
            (a, b), (c, d) = mixed(a, b, first), mixed(c, d, second)
        if index % 4 == 3:
            a, b, c, d = keyed((a, b, c, d), index // 4 + 1)
    return [a, b, c, d]
