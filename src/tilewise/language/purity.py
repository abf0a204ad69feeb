"""Which functions of libraries give what their arguments alone decide.

The standard library is mostly about the world outside, so only the parts named here are trusted.
Numerical libraries and other compiled code are trusted but for what loads or tells the time.
"""

import functools
import re
import sys
from types import ModuleType
from typing import Any

from tilewise.errors import LanguageError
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
_OUTWARD = re.compile(
    r""".*\.(input|open|load|load(txt|mat|_npz)|genfromtxt|from_?(file|regex)|(open_)?memmap
        | read(_\w+)?|(im|mm)read\w*|VideoCapture|now|utcnow|today|getTickCount|getcontext
        | get_default_\w+|is_\w+_enabled|SystemRandom)
    """,
    re.VERBOSE,
)
_DRAWING = re.compile(
    r"""scipy\..*\.rvs | (cupy|mlx\.core)\.random\..*
    | torch.*\.(rand\w*|normal_?|uniform_|bernoulli_?|multinomial|poisson)
    """,
    re.VERBOSE,
)
SEEDS = ("seed", "manual_seed", "random_state", "generator", "key")
"""The functions and keywords by which those libraries are told where to start."""


def name_of(function: Any) -> str:
    """With its module: `time.time`, or `datetime.datetime.now`."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, ModuleType):
        module = owner.__name__
    else:
        kind = owner if isinstance(owner, type) else type(owner)
        kinds = (each for each in kind.__mro__ if function.__name__ in vars(each))
        module = getattr(function, "__module__", None) or next(kinds, type(function)).__module__
    return f"{str(module).lstrip('_')}.{getattr(function, '__qualname__', function.__name__)}"


def reads_the_world(function: Any) -> bool:
    """Of a function or class. Never true of the user's own, whose code speaks for itself."""
    return _is_opaque(function) and _is_outward(name_of(function))


def draws(function: Any) -> bool:
    """Whether it gives random numbers from a library's own generator, unless seeded."""
    return _is_opaque(function) and bool(_DRAWING.fullmatch(name_of(function)))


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
def _is_outward(name: str) -> bool:
    if _ALSO_TRUSTED.fullmatch(name):
        return False
    package = name.partition(".")[0]
    is_standard = not sys.stdlib_module_names.isdisjoint((package, "_" + package))
    return (is_standard and package not in _SELF_CONTAINED) or bool(_OUTWARD.fullmatch(name))


def refusal(thing: Any) -> LanguageError:
    """For a function that reads the world, or an object whose state cannot be seen."""
    is_named = callable(thing) and hasattr(thing, "__name__")
    subject = f"what {name_of(thing)} gives" if is_named else f"this {type(thing).__name__}"
    return LanguageError(
        f"{subject} would be read once, while compiling, and later calls could not tell whether "
        "it has changed; get the value outside the function, and pass it as an argument"
    )
