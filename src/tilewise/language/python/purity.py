"""Which functions of libraries are pure: their arguments alone decide their results.

The standard library is mostly about the world outside, so only the parts named here are trusted.
Numerical libraries and other compiled code are trusted but for what loads or tells the time.

Random numbers are refused unless seeded, since a function runs once, while compiling, and not for
each pixel or each call.
"""

import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tilewise.errors import LanguageError
from tilewise.language.core.context import current
from tilewise.language.python.user_code import is_compiled, is_users

_SELF_CONTAINED = """
    abc argparse array ast base64 binascii bisect blake2 builtins calendar cmath codecs collections
    collections_abc colorsys configparser contextlib contextvars copy copyreg csv dataclasses
    datetime decimal difflib enum fnmatch fractions functools gc graphlib hashlib heapq inspect
    itertools json keyword logging math md5 numbers operator pdb pickle platform pprint random re
    reprlib sha1 sha2 sha256 sha3 sha512 sre statistics string struct textwrap traceback types
    typing unicodedata unittest warnings weakref zlib
""".split()
_ALSO_TRUSTED = re.compile(
    r"""os\.(getenv|fspath|_Environ.*) | (posix|nt)\.fspath | time\.sleep | importlib\.import_module
    | (posix|nt|generic)path\.(join|split|splitext|basename|dirname|normpath)
    | pathlib[\w.]*\.(Pure.*|\w*Path) | urllib\.parse\..*
    | sys\.(_getframe|exc_info|exit|getrecursionlimit|getrefcount|getsizeof|intern)
    | thread(ing)?\.(_?local|R?[Ll]ock|allocate_lock|get_ident).*
    | tilewise\.(?!media).* | io\.(StringIO|BytesIO).* | .*\.(write|writelines|flush)
    """,
    re.VERBOSE,
)
_IMPURE = re.compile(
    r""".*\.(input|open|load|load(txt|mat|_npz)|genfromtxt|from_?(file|regex)|(open_)?memmap
        | read(_\w+)?|(im|mm)read\w*|VideoCapture|now|utcnow|today|getTickCount|getcontext
        | get_default_\w+|is_\w+_enabled|SystemRandom)
    """,
    re.VERBOSE,
)
_RANDOM = re.compile(
    r"""scipy\..*\.rvs | (cupy|mlx\.core)\.random\..*
    | torch.*\.(rand\w*|normal_?|uniform_|bernoulli_?|multinomial|poisson)
    """,
    re.VERBOSE,
)
SEEDS = ("seed", "manual_seed", "random_state", "generator", "key")
"""The functions and keywords that seed those libraries' random numbers."""


def name_of(function: Any) -> str:
    """The function's qualified name, such as `time.time` or `datetime.datetime.now`."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, ModuleType):
        module = owner.__name__
    else:
        kind = owner if isinstance(owner, type) else type(owner)
        kinds = (each for each in kind.__mro__ if function.__name__ in vars(each))
        module = getattr(function, "__module__", None) or next(kinds, type(function)).__module__
    return f"{str(module).lstrip('_')}.{getattr(function, '__qualname__', function.__name__)}"


def is_impure(function: Any) -> bool:
    """Whether a library's function or class reads outside state. The user's code is traced."""
    return _is_opaque(function) and _has_impure_name(name_of(function))


def draws_random_numbers(function: Any) -> bool:
    """Whether `function` draws random numbers from a library's global generator, unless seeded."""
    return _is_opaque(function) and bool(_RANDOM.fullmatch(name_of(function)))


def _is_opaque(function: Any) -> bool:
    if not isinstance(getattr(function, "__name__", None), str):
        return False
    if isinstance(function, type):
        is_python = not is_compiled(function) or "__dict__" in vars(function)
        return not issubclass(function, BaseException) and not (
            is_python and is_users(function.__module__)
        )
    is_python = hasattr(function, "__globals__") or hasattr(function, "__wrapped__")
    return not ((is_python or not is_compiled(type(function))) and is_users(function.__module__))


@functools.lru_cache(maxsize=4096)
def _has_impure_name(name: str) -> bool:
    if _ALSO_TRUSTED.fullmatch(name):
        return False
    package = name.partition(".")[0]
    is_standard = not sys.stdlib_module_names.isdisjoint((package, "_" + package))
    return (is_standard and package not in _SELF_CONTAINED) or bool(_IMPURE.fullmatch(name))


def refusal(thing: Any) -> LanguageError:
    """The error for an impure function, or for an object whose state cannot be seen."""
    is_named = callable(thing) and hasattr(thing, "__name__")
    subject = f"what {name_of(thing)} gives" if is_named else f"this {type(thing).__name__}"
    return LanguageError(
        f"{subject} would be read once, while compiling, and later calls could not tell whether "
        "it has changed; get the value outside the function, and pass it as an argument"
    )


_GENERATOR_FACTORIES = (
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "default_rng"),
)
_RANDOM_MODULES = ("random", "numpy.random.mtrand", "numpy.random._generator")


def is_generator(thing: Any) -> bool:
    kind = type(thing)
    return (
        any(each.__module__ in _RANDOM_MODULES for each in kind.__mro__)
        or kind.__name__ == "Generator"
    )


def makes_generators(function: Any) -> bool:
    return any(
        function is getattr(sys.modules.get(module), name, sys)
        for module, name in _GENERATOR_FACTORIES
    )


def random_overload_of(function: Any) -> Callable[..., Any] | None:
    """Overloads random functions, to allow only a generator that the traced code has seeded."""
    if makes_generators(function):

        def make(*args: Any, **options: Any) -> Any:
            generator = function(*args, **options)
            if any(each is not None for each in (*args, *options.values())):
                current().memo[generator] = current().restores
            return generator

        return make
    generator = getattr(function, "__self__", None)
    if type(generator).__module__ not in _RANDOM_MODULES:
        return None

    def draw(*args: Any, **options: Any) -> Any:
        trace = current()
        if trace.loop_depth or trace.memo.get(generator) != trace.restores:
            raise LanguageError(
                "a random number would be drawn once, while compiling, for all pixels and calls; "
                "use tw.random(seed) or tw.normal(seed), or pass an array of noise as an argument"
            )
        return function(*args, **options)

    return draw
