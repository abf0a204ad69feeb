"""Showing the user's own line in an error raised while tracing."""

import ast
import itertools
import linecache
import os
import re
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

from tilewise import errors
from tilewise.errors import Error, LanguageError, LimitError, error_like
from tilewise.ir.shapes import AxisTooLong
from tilewise.language.core import hooks
from tilewise.language.python.user_code import is_users

_WHERE = "__tilewise_line__"
_TRACER = "tilewise.language.tracing"
_LIBRARY = os.path.join(os.path.dirname(errors.__file__), "library", "")
"""The library's code is traced as a user's is, but its lines would tell a user nothing."""
_FROM_SHADERS = {
    "mix": "tw.lerp(a, b, t)",
    "clamp": "tw.clip(x, low, high)",
    "saturate": "tw.clip(x, 0, 1)",
    "fract": "x % 1",
    "step": "x >= edge",
    "smoothstep": "t * t * (3 - 2 * t), with t = tw.clip((x - low) / (high - low), 0, 1)",
    "length": "np.linalg.norm(v)",
    "normalize": "v / np.linalg.norm(v)",
    "texture": "img.sample(y, x), in pixels",
    **dict.fromkeys(("vec2", "vec3", "vec4"), "np.array([x, y, ...])"),
}


class SourceLine(NamedTuple):
    filename: str
    number: int
    start: int | None = None
    stop: int | None = None

    def __str__(self) -> str:
        heading = f'  File "{self.filename}", line {self.number}'
        encoded = linecache.getline(self.filename, self.number).rstrip().encode()
        if not encoded:
            return heading
        text = encoded.decode()
        indent = len(text) - len(text.lstrip())
        start, stop = (
            len(encoded[:end].decode(errors="ignore")) for end in (self.start or 0, self.stop)
        )
        start = max(start, indent)
        return f"{heading}\n    {text[indent:]}\n    {' ' * (start - indent)}{'^' * (stop - start)}"


def _runs_users_code(frame: FrameType, rewritten_file: str = "") -> bool:
    filename = frame.f_code.co_filename
    is_rewritten = filename == rewritten_file or "$returned" in frame.f_globals
    is_traced = is_rewritten or is_users(frame.f_globals.get("__name__"))
    return is_traced and not filename.startswith(_LIBRARY)


def line_being_traced() -> SourceLine | None:
    """The innermost of the user's code within the trace. The trace outlives its caller's line."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == _TRACER:
            break
        if _runs_users_code(frame):
            spans = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
            first, last, start, stop = next(spans)
            stop = stop if first == last else None
            return SourceLine(frame.f_code.co_filename, frame.f_lineno, start, stop)
    return None


def locate(
    error: Exception, filename: str = "", statement: ast.stmt | ast.expr | None = None
) -> Exception:
    """Records the innermost line of the user's code that `error` came through."""
    if hasattr(error, _WHERE):
        return error
    line = None
    summaries = traceback.extract_tb(error.__traceback__)
    for (frame, _), summary in zip(traceback.walk_tb(error.__traceback__), summaries, strict=False):
        if summary.lineno and _runs_users_code(frame, filename):
            stop = summary.end_colno if summary.end_lineno == summary.lineno else None
            line = SourceLine(summary.filename, summary.lineno, summary.colno, stop)
    if line is None and statement is not None and not filename.startswith(_LIBRARY):
        line = SourceLine(filename, statement.lineno, statement.col_offset, None)
    if line is not None:
        setattr(error, _WHERE, line)
    return error


def _misreads_shape(message: str, line: SourceLine) -> bool:
    is_short = message.startswith(("not enough values to unpack", "tuple index out of range"))
    return is_short and ".shape" in linecache.getline(line.filename, line.number)


def for_user(error: Exception) -> Exception:
    """`error` as a tilewise error that shows the line it came from."""
    line = getattr(locate(error), _WHERE, None)
    if isinstance(error, RecursionError):
        error = LimitError("calls or run-time branches nest too deeply; use a loop")
    kind: Any = type(error)
    if isinstance(error, Error):
        if isinstance(error, AxisTooLong) or not isinstance(error, LanguageError | LimitError):
            return error  # about an argument, not about the code
    elif kind.__module__ == "builtins" and not isinstance(error, UnicodeError | ExceptionGroup):
        kind = error_like(kind)
    elif kind.__module__.startswith("numpy"):
        kind = error_like(next(each for each in kind.__mro__ if each.__module__ == "builtins"))
    else:
        return error  # the user's own kind of exception
    message = str(error) or type(error).__name__
    if isinstance(error, NameError | AttributeError) and error.name in _FROM_SHADERS:
        message += f"; a shader's {error.name} is {_FROM_SHADERS[error.name]}"
    elif re.search(r"'(Value|Vector|SmallArray|Window)'", message):
        message += "; this is known only at run time, so use arithmetic, math and NumPy's functions"
    elif line and _misreads_shape(message, line):
        message += (
            "; an image's .shape is its spatial size, without channels or a batch, and "
            'np.size(img, axis) gives any length, as in np.size(img, "C")'
        )
    reported: Exception = kind(f"{message}\n{line}" if line else message)
    return reported


hooks.line_being_traced = line_being_traced
