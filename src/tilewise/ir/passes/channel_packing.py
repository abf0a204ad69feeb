"""Superword-level parallelism: like operations on a pixel's channels become one on a vector.

A *pack* is a few variables that are computed alike. Packs grow backwards from each vector that is
put together, such as a texel to store, and then forwards from the vectors that are taken apart.
Each lane keeps its own operations, so no result changes.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewise.ir import bounds, build
from tilewise.ir.expr import MATHS, Expr, node
from tilewise.ir.kernel import Assign, Comment, Let, Statement, lane, operands, vector
from tilewise.ir.passes import Pass
from tilewise.ir.passes.three_address import UNNAMED, in_three_addresses
from tilewise.ir.statements import (
    Statements,
    Storage,
    all_substituted,
    blocks,
    expressions,
    is_fence,
    map_statements,
    replaced,
    storage_read,
    storage_written,
)
from tilewise.ir.traverse import walk

Lanes = tuple[Expr, ...]
_PACKABLE = MATHS | frozenset(
    """add sub mul neg abs div fma quot rem min max and or xor not shl shr popcount lt le eq ne
    isnan select cast saturate bitcast opaque""".split()
)


@Pass.PACK_CHANNELS()
def pack_channels(body: Statements) -> Statements:
    if not any(each.op in ("lane", "vector") for each in expressions(body)):
        return body
    flat, banned = in_three_addresses(body), set[Lanes]()
    while True:
        try:
            return in_three_addresses(_Packing(flat, banned).packed())
        except _Circle as circle:
            banned.add(circle.lanes)


class _Circle(Exception):
    """Raised where two packs each need a lane of the other."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes


class _Site(NamedTuple):
    """A statement, with the straight run of statements in which it can move."""

    statement: Statement
    run: int
    number: int
    needs: tuple[int, ...]
    """The numbers of the statements of that run that must come first."""
    ancestors: int
    """As bits, those and all that they need in turn."""


class _Packing:
    def __init__(self, body: Statements, banned: set[Lanes]) -> None:
        self.body, self.banned = body, banned
        self.sites: list[_Site] = []
        self.numbers: dict[int, int] = {}
        """The number of each statement, by its identity."""
        self.writers: dict[Expr, list[_Site]] = defaultdict(list)
        self.values: dict[Expr, Expr] = {}
        self._runs = itertools.count()
        self._survey(body)
        self.packs: dict[Lanes, Expr] = {}
        self.lane_of: dict[Expr, Expr] = {}
        self.merged: dict[int, tuple[Lanes, Sequence[_Site], Statement]] = {}
        self.rewritten: dict[int, Statement] = {}

    def _survey(self, body: Statements) -> None:
        run, written, read = next(self._runs), dict[Storage, int](), dict[Storage, list[int]]()
        for statement in body:
            for inner in blocks(statement).values():
                self._survey(inner)
            is_alone = is_fence(statement) or isinstance(statement, Comment)
            if is_alone:
                run, written, read = next(self._runs), {}, {}
            reads, writes = storage_read(statement), storage_written(statement)
            number = self.numbers[id(statement)] = len(self.sites)
            needs = {written[each] for each in reads | writes if each in written}
            needs |= {reader for each in writes for reader in read.pop(each, ())}
            ancestors = 0
            for each in needs:
                ancestors |= self.sites[each].ancestors | 1 << each
            self.sites.append(site := _Site(statement, run, number, (*sorted(needs),), ancestors))
            written |= dict.fromkeys(writes, number)
            for storage in reads - writes:
                read.setdefault(storage, []).append(number)
            if isinstance(statement, Let | Assign):
                self.writers[statement.variable].append(site)
            if isinstance(statement, Let) and not statement.mutable:
                self.values[statement.variable] = statement.value
            if is_alone:
                run, written, read = next(self._runs), {}, {}

    def packed(self) -> Statements:
        for site in reversed(self.sites):
            match site.statement:
                case Let(_, value) if value.op == "vector":
                    new = replaced(site.statement, value=self._constructed(value.args))
                    self.rewritten[site.number] = new
        self._grow_forwards()
        body = all_substituted(self._scheduled(self.body), self.lane_of)
        return map_statements(body, _with_swizzles)

    # Finding packs.

    def _constructed(self, lanes: Lanes) -> Expr:
        """A vector of `lanes`, of which the last may be a constant, as an alpha is."""
        count = len(lanes)
        for taken in range(count, 1, -1):
            if all(each.op == "const" for each in lanes[taken:]) and self._are_alike(lanes[:taken]):
                first = build.spread(self._vector(lanes[:taken]), taken)
                parts = first, *lanes[taken:]
                return node("vector", first.dtype, parts, lanes=count) if parts[1:] else first
        return vector(*lanes)

    def _are_alike(self, lanes: Lanes, may_look: bool = True) -> bool:
        """Whether `lanes` make a vector without being put together one by one."""
        if len({*lanes}) == 1 or lanes in self.packs or all(e.op == "const" for e in lanes):
            return True
        if self._source(lanes):
            return True
        if not self._can_merge(lanes):
            return False
        if lanes[0] not in self.values:
            return True
        first, *others = values = [self.values[each] for each in lanes]
        if first.op not in _PACKABLE and not (first.op == "var" or _is_helper(first)):
            return False
        if any(_kind(each) != _kind(first) for each in others):
            return False
        columns = zip(*(each.args for each in values), strict=True)
        return not may_look or sum(not self._are_alike(each, False) for each in columns) <= 1

    def _source(self, lanes: Lanes) -> Expr | None:
        """The vector of which all `lanes` are lanes, if there is one."""
        parts = [self._as_lane(each) for each in lanes]
        wholes = {each.args[0] if each.op == "lane" else None for each in parts}
        return wholes.pop() if len(wholes) == 1 else None

    def _as_lane(self, atom: Expr) -> Expr:
        value = self.values.get(atom, atom)
        is_copy = value.op == "lane" and value.args[0] in self.values
        return self.lane_of.get(atom, value if is_copy else atom)

    def _can_merge(self, lanes: Lanes) -> bool:
        if len({*lanes}) < len(lanes) or lanes in self.banned:
            return False
        if not all(each in self.writers and each not in self.lane_of for each in lanes):
            return False
        if len({(e.dtype, e.lanes, e in self.values, len(self.writers[e])) for e in lanes}) > 1:
            return False
        for sites in zip(*(self.writers[each] for each in lanes), strict=True):
            members = sum(1 << each.number for each in sites)
            if any(each.run != sites[0].run or each.ancestors & members for each in sites):
                return False
        return lanes[0].lanes == 1 and lanes[0].dtype.size < 8

    def _vector(self, lanes: Lanes) -> Expr:
        """`lanes` as a vector, or as one scalar if they are all the same."""
        pending: list[Lanes] = []
        found = self._reserved(lanes, pending)
        while pending:  # a long chain would pass Python's limit on recursion
            self._merge(pending.pop(), pending)
        return found

    def _reserved(self, lanes: Lanes, pending: list[Lanes]) -> Expr:
        if len({*lanes}) == 1:
            return lanes[0]
        if lanes in self.packs:
            return self.packs[lanes]
        if lanes[0].op == "const" or self._source(lanes) or not self._are_alike(lanes):
            return vector(*map(self._as_lane, lanes))
        reach = bounds.hull(*(each.bounds for each in lanes))
        pack = build.variable(_name_of(lanes), lanes[0].dtype, len(lanes), reach)
        self.packs[lanes] = pack
        self.lane_of |= {each: lane(pack, which) for which, each in enumerate(lanes)}
        pending.append(lanes)
        return pack

    def _merge(self, lanes: Lanes, pending: list[Lanes]) -> None:
        pack = self.packs[lanes]
        for sites in zip(*(self.writers[each] for each in lanes), strict=True):
            values = tuple(operands(each.statement)["value"] for each in sites)
            if lanes[0] in self.values and values[0].op != "var":
                columns = zip(*(each.args for each in values), strict=True)
                args = tuple(self._reserved(each, pending) for each in columns)
                value = build.with_args(values[0], args)
            else:
                value = self._reserved(values, pending)
            new = replaced(sites[0].statement, variable=pack, value=build.spread(value, len(lanes)))
            self.merged |= {each.number: (lanes, sites, new) for each in sites}

    def _grow_forwards(self) -> None:
        """Packs the variables that do the same to the first lanes of a vector."""
        alike: dict[object, dict[int, Expr]] = defaultdict(dict)
        for _ in range(len(self.values)):
            alike.clear()
            for variable, value in self.values.items():
                parts = [self._as_lane(each) for each in value.args]
                which = {each.attr for each in parts if each.op == "lane"}
                if len(which) == 1 and variable not in self.lane_of:
                    rest = (each.args if each.op == "lane" else each for each in parts)
                    alike[_kind(value), *rest].setdefault(which.pop(), variable)
            count = len(self.packs)
            for found in alike.values():
                lanes = tuple(found[each] for each in sorted(found))
                if len(lanes) > 1 and max(found) == len(lanes) - 1 and self._are_alike(lanes):
                    self._vector(lanes)
            if len(self.packs) == count:
                return

    # Ordering.

    def _scheduled(self, body: Statements) -> Statements:
        """`body` with each pack where its first lane was, and what it needs before it."""

        def leader(number: int) -> int:
            return (
                min(e.number for e in self.merged[number][1]) if number in self.merged else number
            )

        def needs(number: int) -> list[int]:
            sites = self.merged[number][1] if number in self.merged else [self.sites[number]]
            return [leader(each) for site in sites for each in site.needs]

        order = _in_order([leader(self.numbers[id(each)]) for each in body], needs)
        done: set[int] = set()
        for number in order:
            if late := [each for each in needs(number) if each not in done]:
                circle = (*late, number, *order[order.index(number) :])
                raise _Circle(next(self.merged[e][0] for e in circle if e in self.merged))
            done.add(number)
        return [self._statement(each) for each in order]

    def _statement(self, number: int) -> Statement:
        if number in self.merged:
            return self.merged[number][2]
        statement = self.rewritten.get(number, self.sites[number].statement)
        inner = {name: self._scheduled(each) for name, each in blocks(statement).items()}
        return replaced(statement, **inner) if inner else statement


def _in_order(roots: Sequence[int], needs: Callable[[int], list[int]]) -> list[int]:
    """A depth-first order, which ends even if the needs form a circle."""
    order, seen = [], set[int]()
    stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(roots))]
    while stack:
        number, rest = stack[-1]
        if (following := next((each for each in rest if each not in seen), None)) is not None:
            seen.add(following)
            stack.append((following, iter(needs(following))))
            continue
        stack.pop()
        order += [] if number is None else [number]
    return order


def _is_helper(value: Expr) -> bool:
    """Whether `value` is a call of a function that a printer defines."""
    return str(value.op) == "call"


def _kind(value: Expr) -> object:
    types = tuple(each.dtype for each in value.args)
    is_wide = any(each.size == 8 for each in types)
    return value if is_wide else (value.op, value.dtype, types, value.args and value.attr)


def _name_of(lanes: Lanes) -> str:
    names = [each.attr.name for each in lanes]
    if len({*names}) == 1:
        return str(names[0])
    return "".join(names) if max(map(len, names)) == 1 and UNNAMED not in names else UNNAMED


def _with_swizzles(statement: Statement) -> list[Statement]:
    """Writes a vector of another's lanes as that vector, or as a swizzle of it."""
    became: dict[Expr, Expr] = {}
    roots = operands(statement)
    indices = {e.args[0] for e in walk(roots.values()) if e.op == "load"} | {roots.get("index")}
    for expr in walk(roots.values()):
        new = (
            build.with_args(expr, tuple(became[each] for each in expr.args)) if expr.args else expr
        )
        wholes = {each.args[0] if each.op == "lane" else None for each in new.args}
        if (
            new.op == "vector"
            and expr not in indices
            and len(wholes) == 1
            and (whole := wholes.pop())
        ):
            which = tuple(each.attr for each in new.args)
            is_all = which == tuple(range(whole.lanes))
            new = whole if is_all else node("swizzle", new.dtype, (whole,), which, len(which))
        became[expr] = new
    return [replaced(statement, **{name: became[each] for name, each in roots.items()})]
