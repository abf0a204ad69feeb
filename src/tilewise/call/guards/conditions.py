"""The conditions under which a trace holds, compiled into one function."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple


class Condition(NamedTuple):
    text: str
    """A Python expression, with a `{}` for each of the `operands`."""
    operands: tuple[Any, ...]


class Guard:
    """Every warm call runs `holds`, so it is straight-line code with a term for each condition."""

    def __init__(self, conditions: Sequence[Condition] = ()) -> None:
        scope: dict[str, Any] = {"same_number": _same_number, "identical": _identical}
        terms = []
        for text, operands in conditions:
            names = [f"v{len(scope) + place}" for place in range(len(operands))]
            scope.update(zip(names, operands, strict=True))
            terms.append(f"({text.format(*names)})")
        exec(_compiled(" and ".join(terms) or "True"), scope)
        self.holds: Callable[[], bool] = scope.pop("holds")
        self.is_needed = bool(conditions)


@functools.lru_cache(maxsize=256)
def _compiled(test: str) -> CodeType:
    # What has been deleted since raises, each kind of thing in its own way.
    source = f"def holds():\n try: return {test}\n except Exception: return False"
    return compile(source, "<guard>", "exec")


def still(value: Any, text: str, *operands: Any) -> Condition:
    """That the expression `text` gives `value` itself, or the same number."""
    if type(value) in (int, float):
        return Condition(
            f"(now := {text}) is {{}} or same_number(now, {{}})", (*operands, value, value)
        )
    return Condition(f"{text} is {{}}", (*operands, value))


def lacks(names: Iterable[str], text: str, *operands: Any) -> list[Condition]:
    """That the mapping which `text` gives has none of these keys."""
    names = frozenset(names)
    if len(names) > 3:
        return [Condition(f"{text}.keys().isdisjoint({{}})", (*operands, names))]
    return [Condition(f"{{}} not in {text}", (name, *operands)) for name in names]


def has_items(items: list[Any], text: str, *operands: Any) -> Condition:
    """That the collection which `text` gives holds these very objects, in this order."""
    return Condition(f"identical({text}, {{}})", (*operands, items))


def _identical(now: Any, before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _same_number(now: Any, before: Any) -> bool:
    return type(now) is type(before) and repr(now) == repr(before)
