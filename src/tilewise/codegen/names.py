"""Identifiers for generated source: the user's names where they are safe, and each one once."""

import contextlib
import re
import unicodedata
from collections.abc import Collection, Iterator

CPP_KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t
    char32_t char8_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit
    export extern false float for friend goto if inline int linux long main mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed size_t sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unix unsigned using virtual void volatile wchar_t while xor xor_eq
    errno stderr stdin stdout""".split()
)
_ENTRY_ENDINGS = "_kernel", "_vertex", "_fragment"


def identifier(name: str) -> str:
    """`name` in ASCII, without the capitals and underscores that macros and compilers reserve."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    plain = re.sub(r"[\W_]+", "_", plain).strip("_").lower()[:60]
    return plain if plain[:1].isalpha() else f"value{plain}"


def entry_name(kernel_name: str) -> str:
    return f"{identifier(kernel_name)}_kernel"


def comment(text: str) -> str:
    """Printable ASCII that stays on its line, and cannot join the next one to it."""
    return re.sub(r"[^ -~]|\\|\?\?", "?", text)


class Names:
    def __init__(self, reserved: Collection[str]) -> None:
        self._taken = set(reserved)
        self._counts: dict[str, int] = {}
        self._assigned: dict[object, str] = {}

    def copy(self) -> "Names":
        copied = Names(self._taken)
        copied._counts, copied._assigned = dict(self._counts), dict(self._assigned)
        return copied

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Frees the names that are assigned within, on leaving."""
        before, counts = len(self._assigned), dict(self._counts)
        yield
        while len(self._assigned) > before:
            self._taken.remove(self._assigned.popitem()[1])
        self._counts = counts

    def of(self, thing: object, wanted: str) -> str:
        if thing not in self._assigned:
            name = stem = identifier(wanted)
            while name in self._taken or name.endswith(_ENTRY_ENDINGS):
                count = self._counts[stem] = self._counts.get(stem, 0) + 1
                name = f"{stem}_{count}" if stem[-1].isdigit() else f"{stem}{count}"
            self._taken.add(name)
            self._assigned[thing] = name
        return self._assigned[thing]
