"""Random numbers. A function runs once, while compiling, and not for each pixel or each call."""

import sys
from collections.abc import Callable
from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.context import current

_MAKERS = ("random", "Random"), ("numpy.random", "RandomState"), ("numpy.random", "default_rng")
_MODULES = ("random", "numpy.random.mtrand", "numpy.random._generator")


def is_generator(thing: Any) -> bool:
    kind = type(thing)
    return any(each.__module__ in _MODULES for each in kind.__mro__) or kind.__name__ == "Generator"


def makes_generators(function: Any) -> bool:
    return any(function is getattr(sys.modules.get(module), name, sys) for module, name in _MAKERS)


def twin_of(function: Any) -> Callable[..., Any] | None:
    """Only a generator that the function has just seeded gives what it would in Python."""
    if makes_generators(function):

        def make(*args: Any, **options: Any) -> Any:
            generator = function(*args, **options)
            if any(each is not None for each in (*args, *options.values())):
                current().made[generator] = current().restores
            return generator

        return make
    generator = getattr(function, "__self__", None)
    if type(generator).__module__ not in _MODULES:
        return None

    def draw(*args: Any, **options: Any) -> Any:
        trace = current()
        if trace.rolling or trace.made.get(generator) != trace.restores:
            raise LanguageError(
                "a random number would be drawn once, while compiling, for all pixels and calls; "
                "make an array of noise and pass it as an argument, or hash tw.position()"
            )
        return function(*args, **options)

    return draw
