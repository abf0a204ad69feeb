"""The code that the CPU's helper threads live in, so that waking them needs no GIL."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from tilewise.runtime.team_board import JOB, Board, Seat

_WORD, _INT, _VOID, _POINTER = ir.IntType(64), ir.IntType(32), ir.VoidType(), ir.PointerType()
_WATCHES = 60_000
"""How often a thread looks at its bell before it sleeps: a call's launches follow closely."""
_ALL_TASKS = 1 << 62
_CALLER = _WORD(0)


class _Function:
    """One whose parameters are the board and some words. All its accesses are in one order."""

    def __init__(self, module: Any, name: str, words: int) -> None:
        function = ir.Function(module, ir.FunctionType(_VOID, [_POINTER] + [_WORD] * words), name)
        function.attributes.add("nounwind")
        self.board, *self.words = function.args
        self.code = ir.IRBuilder(function.append_basic_block())

    def field(self, name: str, seat: Any = None) -> Any:
        """The address of one of the board's, or of a seat's."""
        if seat is None:
            offset = _WORD(getattr(Board, name).offset)
        else:
            first = _WORD(Board.seats.offset + getattr(Seat, name).offset)
            offset = self.code.add(first, self.code.mul(seat, _WORD(ctypes.sizeof(Seat))))
        return self.code.gep(self.board, [offset], source_etype=ir.IntType(8))

    def load(self, name: str, seat: Any = None) -> Any:
        return self.code.load_atomic(self.field(name, seat), "seq_cst", 8, typ=_WORD)

    def update(self, operation: str, address: Any, value: Any) -> Any:
        """Gives what was there before."""
        return self.code.atomic_rmw(operation, address, value, "seq_cst")

    def when(self, left: Any, comparison: str, right: Any) -> Any:
        return self.code.if_then(self.code.icmp_signed(comparison, left, right))

    @contextlib.contextmanager
    def loop(self) -> Iterator[Any]:
        """Gives the block to branch to in order to leave it."""
        start, end = self.code.append_basic_block(), self.code.append_basic_block()
        self.code.branch(start)
        self.code.position_at_end(start)
        yield end
        self.code.branch(start)
        self.code.position_at_end(end)

    def call(self, other: "_Function", *words: Any) -> None:
        self.code.call(other.code.function, [self.board, *words])

    def call_field(self, name: str, result: Any, addresses: list[Any], *numbers: Any) -> None:
        given = [*(self.code.inttoptr(each, _POINTER) for each in addresses), *numbers]
        kind = ir.FunctionType(result, [each.type for each in given])
        self.code.call(self.code.inttoptr(self.load(name), kind.as_pointer()), given)


def _ring(f: _Function) -> None:
    (seat,) = f.words
    with f.when(f.update("xchg", f.field("rung", seat), _WORD(1)), "==", _WORD(0)):
        f.call_field("release", _VOID, [f.load("bell", seat)])


def _ring_next(f: _Function, ring: _Function) -> None:
    """Each thread that wakes rings two more, so that none makes many system calls."""
    seat, open_seats = f.words
    for place in (1, 2):
        other = f.code.add(f.code.add(seat, seat), _WORD(place))
        with f.when(other, "<", open_seats):
            f.call(ring, other)


def _listen(f: _Function) -> None:
    (seat,), patience = f.words, f.code.alloca(_WORD)
    f.code.store(_WORD(_WATCHES), patience)
    with f.loop() as end:
        left = f.code.sub(f.code.load(patience), _WORD(1))
        f.code.store(left, patience)
        with f.when(f.load("rung", seat), "!=", _WORD(0)):
            f.code.branch(end)
        with f.when(left, "==", _WORD(0)):
            f.code.branch(end)
    f.call_field("acquire", _INT, [f.load("bell", seat)], _INT(1))
    f.update("xchg", f.field("rung", seat), _WORD(0))


def _serve(f: _Function, ring: _Function, ring_next: _Function, listen: _Function) -> None:
    (seat,) = f.words
    with f.loop():
        f.call(listen, seat)
        # Counted before looking, so that `_close` either waits for us or has been seen.
        f.update("add", f.field("busy"), _WORD(1))
        open_seats = f.load("open_seats")
        with f.when(seat, "<", open_seats):
            f.call(ring_next, seat, open_seats)
            offset = f.code.mul(f.code.sub(seat, _WORD(1)), f.load("scratch_pitch"))
            scratch = f.code.add(f.load("scratch"), offset)
            addresses = [f.load("parameters"), scratch, f.load("counter")]
            f.call_field("kernel", _INT, addresses, _WORD(_ALL_TASKS))
        busy = f.update("sub", f.field("busy"), _WORD(1))
        with f.when(busy, "==", _WORD(1)), f.when(f.load("open_seats"), "==", _WORD(0)):
            f.call(ring, _CALLER)


def _open(f: _Function, ring_next: _Function) -> None:
    for name, value in zip((*JOB, "open_seats"), f.words, strict=True):
        f.update("xchg", f.field(name), value)
    f.call(ring_next, _CALLER, f.words[-1])


def _close(f: _Function, listen: _Function) -> None:
    """Hands out no more tasks, and returns once no helper is in the kernel."""
    with f.when(f.update("xchg", f.field("open_seats"), _WORD(0)), "!=", _WORD(0)):
        f.update("xchg", f.code.inttoptr(f.load("counter"), _POINTER), _WORD(_ALL_TASKS))
    with f.loop() as end:
        with f.when(f.load("busy"), "==", _WORD(0)):
            f.code.branch(end)
        f.call(listen, _CALLER)


def module() -> Any:
    made = ir.Module()

    def define(body: Any, words: int, *callees: _Function) -> _Function:
        function = _Function(made, f"team{body.__name__}", words)
        body(function, *callees)
        function.code.ret_void()
        return function

    ring, listen = define(_ring, 1), define(_listen, 1)
    ring_next = define(_ring_next, 2, ring)
    define(_serve, 1, ring, ring_next, listen)
    define(_open, len(JOB) + 1, ring_next)
    define(_close, 0, listen)
    return made
