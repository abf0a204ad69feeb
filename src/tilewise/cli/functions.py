"""A user's own function and its arguments, as the command line names them."""

import ast
import runpy
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tilewise as tw
from tilewise.media.failures import naming

Reference = Annotated[
    str, typer.Argument(metavar="FILE.py:NAME", help="Or a library function, such as gaussian.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="An argument that is no image; repeatable."),
]
Arrays = Annotated[
    list[str] | None,
    typer.Option(
        "--array",
        metavar="FILE|SHAPE:TYPE",
        help="Each array argument in turn: an image file, or noise such as 1080x1920x3:uint8.  "
        "[default: 2160x3840:float32]",
    ),
]


def load_function(reference: str) -> Any:
    """What `FILE.py:NAME` names, or a library function's name.

    The file runs as a module would, and can import its neighbours.
    """
    if isinstance(getattr(tw, reference, None), tw.Function):
        return getattr(tw, reference)
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise tw.ArgumentError(f"expected FILE.py:NAME, such as filters.py:glow, not {reference!r}")
    path = Path(file).absolute()
    with naming(file):
        path.open("rb").close()
        # A file called wave.py must neither hide the standard module nor be taken for it.
        sys.path.append(str(path.parent))
        try:
            defined = runpy.run_path(str(path), run_name=path.name.replace(".", "_"))
        except (Exception, SystemExit) as error:  # a script's own exit would pass for success
            raise tw.ArgumentError(_describe(error, path)) from error
        if name not in defined:
            own = [each for each, value in defined.items() if isinstance(value, tw.Function)]
            raise tw.ArgumentError(
                f"it defines no {name}" + (f"; it has {', '.join(own)}" if own else "")
            )
        if not callable(defined[name]) and not isinstance(defined[name], tw.KernelFunction):
            raise tw.ArgumentTypeError(f"{name} is not a function")
    return defined[name]


def _describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return (f"line {lines[-1]}: " if lines else "") + f"{type(error).__name__}: {error}"


def parse_arrays(arrays: list[str] | None, is_read: bool = True) -> list[Any]:
    """From files, or from words such as `1080x1920x3:uint8`. Those not read take no memory."""
    return [_array(each, is_read) for each in arrays or ["2160x3840"]]


def _array(described: str, is_read: bool) -> Any:
    if Path(described).suffix:
        return tw.imread(described)
    shape, _, name = described.partition(":")
    try:
        dtype, extents = np.dtype(name or "float32"), tuple(map(int, shape.split("x")))
        if not is_read:
            return np.broadcast_to(np.zeros((), dtype), extents)
        noise = np.random.default_rng(0).integers(0, 256, extents, np.uint8)
        return (noise / np.float32(255) if dtype.kind == "f" else noise).astype(dtype)
    except (TypeError, ValueError, SyntaxError, MemoryError):
        raise tw.ArgumentError(
            f"--array takes a file, or a shape and type like 1080x1920x3:uint8, not {described!r}"
        ) from None


def parse_keywords(settings: Iterable[str] | None, **stated: Any) -> dict[str, Any]:
    """The options that were given, and what `--set` adds to them."""
    return {name: value for name, value in stated.items() if value} | parse_settings(settings)


def parse_settings(settings: Iterable[str] | None) -> dict[str, Any]:
    """Keyword arguments from `name=value` words. A value is a Python literal, or else text.

    >>> parse_settings(["level=20.5", "taps=[1, 2, 1]", "mode=wrap"])
    {'level': 20.5, 'taps': [1, 2, 1], 'mode': 'wrap'}
    """
    parsed = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not name.isidentifier():
            raise tw.ArgumentError(f"--set takes name=value, such as level=20, not {setting!r}")
        parsed[name] = _value(text)
    return parsed


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):  # as text, "false" would be true
        return text.lower() == "true"
    for parse in (ast.literal_eval, float):  # `float` also knows inf and nan
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text
