"""Reading `.cube` colour tables, as Adobe and DaVinci Resolve write them."""

import array
import re
from collections.abc import Iterable

import numpy as np

import tilewise as tw
from tilewise.files import FileError, PathLike, as_path, errors_about

_LONGEST = {"LUT_1D_SIZE": 65536, "LUT_3D_SIZE": 256}
_COUNTS = {
    **dict.fromkeys(_LONGEST, 1),
    **dict.fromkeys(("LUT_1D_INPUT_RANGE", "LUT_3D_INPUT_RANGE"), 2),
    **dict.fromkeys(("DOMAIN_MIN", "DOMAIN_MAX"), 3),
}
_TITLE = re.compile(r'\s*title\s*(?:"(.*)"|([^#]*))', re.IGNORECASE)
_LARGEST = float(np.finfo(np.float32).max)


def read_cube(path: PathLike) -> tw.Cube:
    """The transform in a `.cube` file: 1-D curves, a 3-D table, or the one before the other."""
    path = as_path(path)
    with (
        errors_about(path, "it cannot be opened"),
        open(path, encoding="utf-8-sig", errors="replace") as lines,
    ):
        return _Reader(lines).cube()


class _Reader:
    def __init__(self, lines: Iterable[str]) -> None:
        self.title = ""
        self.settings: dict[str, list[float]] = {}
        self.lines_of: dict[str, int] = {}
        self.entries = array.array("f")
        self.number = 0
        for self.number, line in enumerate(lines, 1):
            words = line.partition("#")[0].split()
            if not words:
                continue
            if words[0].upper() in _COUNTS:
                self._read_setting(words[0].upper(), words[1:])
            elif words[0][0] in "Tt" and (title := _TITLE.match(line)):
                self.title = title[1] or (title[2] or "").strip()
            else:
                self.entries.extend(self._numbers(words, 3, "a row"))

    def _error(self, problem: str, number: int = 0) -> FileError:
        return FileError(f"line {number or self.number}: {problem}")

    def _numbers(self, words: list[str], count: int, what: str) -> list[float]:
        try:
            numbers = list(map(float, words))
        except ValueError:
            numbers = []
        if len(numbers) == count and all(abs(each) <= _LARGEST for each in numbers):
            return numbers
        text = " ".join(words)[:60]
        if "\0" in text:
            raise self._error("this is not UTF-8 text; if it is UTF-16, save it as UTF-8")
        if what == "a row" and re.fullmatch(r"[A-Za-z]+_\w+", words[0]):
            raise self._error(
                f"{words[0]} is not supported; these are: TITLE, {', '.join(_COUNTS)}"
            )
        hint = "; use decimal points, and spaces between numbers" * ("," in text or ";" in text)
        raise self._error(f"{what} takes {count} finite number(s), not {text!r}{hint}")

    def _read_setting(self, keyword: str, words: list[str]) -> None:
        numbers = self._numbers(words, _COUNTS[keyword], keyword)
        if self.settings.setdefault(keyword, numbers) != numbers:
            raise self._error(f"{keyword} differs from that on line {self.lines_of[keyword]}")
        self.lines_of.setdefault(keyword, self.number)
        if keyword in _LONGEST and numbers[0] not in range(2, _LONGEST[keyword] + 1):
            raise self._error(f"{keyword} is a whole number from 2 to {_LONGEST[keyword]:,}")

    def _domain(self, kind: str, is_first: bool) -> list[list[float]]:
        """The least and greatest input of a table. Adobe's keywords apply only to the first."""
        keywords = [f"LUT_{kind}_INPUT_RANGE", *(("DOMAIN_MIN", "DOMAIN_MAX") if is_first else ())]
        low, high = ([each] * 3 for each in self.settings.get(keywords[0], (0.0, 1.0)))
        if is_first:
            low, high = self.settings.get("DOMAIN_MIN", low), self.settings.get("DOMAIN_MAX", high)
        if any(a >= b for a, b in zip(low, high, strict=True)):
            number = max(self.lines_of.get(each, 0) for each in keywords)
            raise self._error(f"the least input, {low}, is not below the greatest, {high}", number)
        return [low, high]

    def cube(self) -> tw.Cube:
        length, size = (int(self.settings.get(each, [0])[0]) for each in _LONGEST)
        if not length and not size:
            raise FileError("it has no LUT_3D_SIZE or LUT_1D_SIZE line, so it is not a .cube table")
        rows = np.frombuffer(self.entries, np.float32).reshape(-1, 3)
        if len(rows) != length + size**3:
            number = max(self.lines_of.get(each, 0) for each in _LONGEST)
            raise self._error(
                f"the size calls for {length + size**3:,} rows, but there are {len(rows):,}", number
            )
        parts = {
            "table": rows[length:].reshape(size, size, size, 3) if size else None,
            "curves": rows[:length] if length else None,
            "table_domain": self._domain("3D", is_first=not length),
            "curves_domain": self._domain("1D", is_first=True),
        }
        return tw.Cube(title=self.title, **parts)  # type: ignore[arg-type]
