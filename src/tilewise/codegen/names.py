"""Identifiers for generated source: the user's names where they are safe, and each one once."""

import contextlib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from tilewise.ir.expr import Expr
from tilewise.ir.kernel import Constant, Grid, Kernel
from tilewise.ir.statements import expressions
from tilewise.ir.traverse import in_post_order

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
    plain = re.sub(r"^((web)?gl)_", r"\1", plain)  # GLSL keeps these prefixes
    return plain if plain[:1].isalpha() else f"value{plain}"


def entry_name(kernel_name: str) -> str:
    return f"{identifier(kernel_name)}_kernel"


def comment(text: str) -> str:
    """Printable ASCII that stays on its line, and cannot join the next one to it."""
    return re.sub(r"[^ -~]|\\|\?\?", "?", text)


def _constants_in(kernel: Kernel) -> list[Expr]:
    """The named constants, with the numbers before the formulas that use them."""
    extents = (n for each in kernel.scratch if isinstance(each, Grid) for n in each.shape)
    parts = in_post_order(
        [*expressions(kernel.body), *extents],
        lambda each: [each.attr.value] if isinstance(each.attr, Constant) else each.args,
    )
    found = [each for each in parts if isinstance(each.attr, Constant)]
    numbers = (each for each in found if each.attr.value.op == "const")
    return [*dict.fromkeys([*sorted(numbers, key=lambda e: "TILE" not in e.attr.name), *found])]


def name_constants(kernels: Sequence[Kernel]) -> dict[Expr, str]:
    """What each constant is called. Two of one name are told apart by their kernels' names."""
    owners: dict[Expr, str] = {}
    words = [identifier(each.name).upper().split("_") for each in kernels]
    shared = sum(
        1 for _ in itertools.takewhile(lambda e: len({*e}) == 1, zip(*words, strict=False))
    )
    for kernel, own in zip(kernels, words, strict=True):
        for each in _constants_in(kernel):
            owners.setdefault(each, identifier("_".join(own[shared:] or own)).upper())
    counts = Counter(each.attr.name for each in owners)
    names: dict[Expr, str] = {}
    for each, owner in owners.items():
        name = each.attr.name if counts[each.attr.name] == 1 else f"{owner}_{each.attr.name}"
        names[each] = f"{name}_{len(names)}" if name in names.values() else name
    return names


def with_prefix(text: str, prefix: str, names: Iterable[str]) -> str:
    """`text` with each of `names` prefixed in its own style, wherever it is not a member's."""
    prefix = identifier(prefix)

    def prefixed(found: re.Match[str]) -> str:
        if found[0].isupper():
            return f"{prefix.upper()}_{found[0]}"
        if found[0][0].isupper():
            return prefix.title().replace("_", "") + found[0]
        return f"{prefix}_{found[0]}"

    words = "|".join(names)
    return re.sub(rf"(?<![.\w])(?:{words})\b", prefixed, text) if words else text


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

    def given(self, is_wanted: Callable[[object], bool]) -> list[str]:
        return [name for thing, name in self._assigned.items() if is_wanted(thing)]

    def of(self, thing: object, wanted: str) -> str:
        if thing not in self._assigned:
            name = stem = identifier(wanted)
            while name in self._taken or name.endswith(_ENTRY_ENDINGS):
                count = self._counts[stem] = self._counts.get(stem, 0) + 1
                name = f"{stem}_{count}" if stem[-1].isdigit() else f"{stem}{count}"
            self._taken.add(name)
            self._assigned[thing] = name
        return self._assigned[thing]
