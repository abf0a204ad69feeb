"""Which of the user's lines run during a trace, and which objects are handed to libraries."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tilewise import errors
from tilewise.language.python.user_code import is_users, package_of

CodeLine = tuple[str, int]
"""A file's name, and a line of it."""

_OURS = os.path.join(os.path.dirname(errors.__file__), "")


def is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


class Coverage:
    def __init__(self) -> None:
        self.lines: dict[CodeLine, CodeLine] = {}
        """For each line that ran, the line to show: itself, or the user's call of its package."""
        self.handed: dict[int, Any] = {}
        """By id, the first arguments of libraries' functions, which may read any attribute."""
        self.passed: dict[int, Any] = {}
        """By id, the arguments of other installed packages' functions, whose code is analysed."""
        self._shown: CodeLine | None = None

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_filename.startswith(_OURS):
            return None
        if is_users(module):
            if is_installed(code.co_filename):
                self.passed.update((id(each), each) for each in frame.f_locals.values())
            return self._on_line
        finds_parameter = code.co_name == "__getattr__" and package_of(module) == "torch"
        if code.co_argcount and package_of(module) != "tilewise" and not finds_parameter:
            first = frame.f_locals.get(code.co_varnames[0])
            self.handed[id(first)] = first
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        location = frame.f_code.co_filename, frame.f_lineno
        if not is_installed(location[0]):
            self._shown = location
        self.lines.setdefault(location, self._shown or location)
        return self._on_line


@contextlib.contextmanager
def recording() -> Iterator[Coverage]:
    coverage, debugger = Coverage(), sys.gettrace()
    sys.settrace(coverage.on_call)
    try:
        yield coverage
    finally:
        sys.settrace(debugger)
