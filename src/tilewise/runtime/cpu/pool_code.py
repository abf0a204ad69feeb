"""The loop that the thread pool's workers run, and the poll that stops a kernel's long loops.

It is compiled, so that waking a thread needs no GIL.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from tilewise.runtime.cpu.pool_state import ERROR, JOB, LaunchState, PoolState, ThreadSlot

_WORD, _INT, _VOID, _POINTER = ir.IntType(64), ir.IntType(32), ir.VoidType(), ir.PointerType()
_SPINS = 60_000
"""How often a thread polls its doorbell before it sleeps: a call's launches follow closely."""
_ALL_TASKS = 1 << 62
_CALLER = _WORD(0)
_FOR_EVER = _WORD(-1)
_LONG = ir.IntType(8 * ctypes.sizeof(ctypes.c_ulong))


class _Function:
    """Builds a function from a structure and some words to an `int`. Its atomics are seq_cst."""

    def __init__(self, module: Any, name: str, words: int, structure: Any) -> None:
        function = ir.Function(module, ir.FunctionType(_INT, [_POINTER] + [_WORD] * words), name)
        function.attributes.add("nounwind")
        self.structure, (self.state, *self.words) = structure, function.args
        self.code = ir.IRBuilder(function.append_basic_block())

    def field(self, name: str, slot: Any = None) -> Any:
        """The address of a field of the structure, or of a thread's slot in it."""
        if slot is None:
            offset = _WORD(getattr(self.structure, name).offset)
        else:
            first = _WORD(PoolState.slots.offset + getattr(ThreadSlot, name).offset)
            offset = self.code.add(first, self.code.mul(slot, _WORD(ctypes.sizeof(ThreadSlot))))
        return self.code.gep(self.state, [offset], source_etype=ir.IntType(8))

    def load(self, name: str, slot: Any = None) -> Any:
        return self.code.load_atomic(self.field(name, slot), "seq_cst", 8, typ=_WORD)

    def update(self, operation: str, address: Any, value: Any) -> Any:
        """Updates a word atomically, and returns its old value."""
        return self.code.atomic_rmw(operation, address, value, "seq_cst")

    def when(self, left: Any, comparison: str, right: Any) -> Any:
        return self.code.if_then(self.code.icmp_signed(comparison, left, right))

    @contextlib.contextmanager
    def loop(self) -> Iterator[Any]:
        """Builds an endless loop. Yields its exit block."""
        start, end = self.code.append_basic_block(), self.code.append_basic_block()
        self.code.branch(start)
        self.code.position_at_end(start)
        yield end
        self.code.branch(start)
        self.code.position_at_end(end)

    def call(self, other: "_Function", *words: Any) -> Any:
        return self.code.call(other.code.function, [self.state, *words])

    def call_field(self, name: str, result: Any, addresses: list[Any], *others: Any) -> Any:
        arguments = [*(self.code.inttoptr(each, _POINTER) for each in addresses), *others]
        kind = ir.FunctionType(result, [each.type for each in arguments])
        return self.code.call(self.code.inttoptr(self.load(name), kind.as_pointer()), arguments)


def _ring(f: _Function) -> None:
    (slot,) = f.words
    with f.when(f.update("xchg", f.field("rung", slot), _WORD(1)), "==", _WORD(0)):
        f.call_field("release", _VOID, [f.load("doorbell", slot)])


def _ring_next(f: _Function, ring: _Function) -> None:
    """Each thread that wakes rings two more, so that none makes many system calls."""
    slot, open_slots = f.words
    for child in (1, 2):
        other = f.code.add(f.code.add(slot, slot), _WORD(child))
        with f.when(other, "<", open_slots):
            f.call(ring, other)


def _listen(f: _Function) -> None:
    """Waits for the doorbell. Returns 1 if it has not rung within so many microseconds."""
    (slot, timeout), spins = f.words, f.code.alloca(_WORD)
    f.code.store(_WORD(_SPINS), spins)
    with f.loop() as end:
        left = f.code.sub(f.code.load(spins), _WORD(1))
        f.code.store(left, spins)
        with f.when(f.load("rung", slot), "!=", _WORD(0)):
            f.code.branch(end)
        with f.when(left, "==", _WORD(0)):
            f.code.branch(end)
    has_rung = f.call_field("acquire", _INT, [f.load("doorbell", slot)], timeout, _INT(0))
    with f.when(has_rung, "==", _INT(0)):
        f.code.ret(_INT(1))
    f.update("xchg", f.field("rung", slot), _WORD(0))


def _serve(f: _Function, ring: _Function, ring_next: _Function, listen: _Function) -> None:
    (slot,) = f.words
    with f.loop():
        f.call(listen, slot, _FOR_EVER)
        # Counted before looking, so that `_close` either waits for us or has been seen.
        f.update("add", f.field("busy"), _WORD(1))
        open_slots = f.load("open_slots")
        with f.when(slot, "<", open_slots):
            f.call(ring_next, slot, open_slots)
            offset = f.code.mul(f.code.sub(slot, _WORD(1)), f.load("scratch_pitch"))
            scratch = f.code.add(f.load("scratch"), offset)
            addresses = [f.load("parameters"), scratch, f.load("counter")]
            f.call_field("kernel", _INT, addresses, _WORD(_ALL_TASKS))
        busy = f.update("sub", f.field("busy"), _WORD(1))
        with f.when(busy, "==", _WORD(1)), f.when(f.load("open_slots"), "==", _WORD(0)):
            f.call(ring, _CALLER)


def _open(f: _Function, ring_next: _Function) -> None:
    for name, value in zip((*JOB, "open_slots"), f.words, strict=True):
        f.update("xchg", f.field(name), value)
    f.call(ring_next, _CALLER, f.words[-1])


def _close(f: _Function, listen: _Function) -> None:
    """Hands out no more tasks, and waits until no worker is in the kernel. Gives 1 on timeout."""
    (timeout,) = f.words
    with f.when(f.update("xchg", f.field("open_slots"), _WORD(0)), "!=", _WORD(0)):
        f.update("xchg", f.code.inttoptr(f.load("counter"), _POINTER), _WORD(_ALL_TASKS))
    with f.loop() as end:
        with f.when(f.load("busy"), "==", _WORD(0)):
            f.code.branch(end)
        with f.when(f.call(listen, _CALLER, timeout), "!=", _INT(0)):
            f.code.ret(_INT(1))


def _should_stop(f: _Function) -> None:
    """On the main thread it runs Python's signal handlers, and keeps what they raise."""

    def stop() -> None:
        f.update("xchg", f.field("is_stopped"), _WORD(1))
        f.update("xchg", f.field("next_task"), _WORD(_ALL_TASKS))

    with f.when(f.words[0], "!=", _WORD(0)):
        f.update("xchg", f.field("has_overrun"), _WORD(1))
        stop()
    thread = f.code.zext(f.call_field("PyThread_get_thread_ident", _LONG, []), _WORD)
    with f.when(thread, "==", f.load("main_thread")), f.when(f.load("is_stopped"), "==", _WORD(0)):
        before = f.call_field("PyGILState_Ensure", _INT, [])
        with f.when(f.call_field("PyErr_CheckSignals", _INT, []), "!=", _INT(0)):
            f.call_field("PyErr_Fetch", _VOID, [], *map(f.field, ERROR))
            stop()
        f.call_field("PyGILState_Release", _VOID, [], before)
    f.code.ret(f.code.trunc(f.load("is_stopped"), _INT))


def module() -> Any:
    """Builds the LLVM module. The symbol for each function `_name` is `team_name`."""
    result = ir.Module()

    def define(body: Any, words: int, *callees: _Function, structure: Any = PoolState) -> _Function:
        function = _Function(result, f"team{body.__name__}", words, structure)
        body(function, *callees)
        if not function.code.block.is_terminated:
            function.code.ret(_INT(0))
        return function

    ring, listen = define(_ring, 1), define(_listen, 2)
    ring_next = define(_ring_next, 2, ring)
    define(_serve, 1, ring, ring_next, listen)
    define(_open, len(JOB) + 1, ring_next)
    define(_close, 1, listen)
    define(_should_stop, 1, structure=LaunchState)
    return result
