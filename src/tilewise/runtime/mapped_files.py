"""Finding host arrays that share memory though their addresses differ: two mappings of one file.

Shared memory is such a file too. Most arrays are ruled out by their allocator, at no cost.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from tilewise.runtime.array import Array
from tilewise.runtime.cpu.memory import Lease, address_of
from tilewise.runtime.device import Memory
from tilewise.runtime.dlpack import Described

_HAS_PROC = sys.platform == "linux" and os.path.exists("/proc/self/maps")  # Wine shows its host's
_PRESENT, _OF_A_FILE = 1 << 63, 1 << 61  # in an entry of /proc/self/pagemap
_HOLDER = {memoryview: "obj", Memory: "owner", Described: "owner"}
"""By the type of a view, the attribute with what it views."""


class _Mapping(NamedTuple):
    file: Hashable
    """None where the memory is the process's own."""
    origin: int
    """The address that the file's first byte would have."""
    addresses: range


_mappings: weakref.WeakKeyDictionary[mmap.mmap, _Mapping] = weakref.WeakKeyDictionary()
_private: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""For each owner, the last address in its memory that was found to be private."""


def _owner_of(thing: Any) -> Any:
    """What an array's memory belongs to, or None if an allocator gave it to this process alone."""
    while True:
        if isinstance(thing, np.ndarray):
            if (base := thing.base) is None:
                return None
            if isinstance(thing, np.memmap) and not isinstance(base, np.ndarray):
                return thing
            thing = base
        elif type(thing) is Array:
            thing = thing.memory.owner
        elif hasattr(thing, "untyped_storage"):  # PyTorch resizes only what it has allocated
            storage = thing.untyped_storage()
            return None if storage.resizable() else storage
        elif type(thing) in _HOLDER:
            thing = getattr(thing, _HOLDER[type(thing)])
        else:
            return None if isinstance(thing, Lease | bytes | bytearray) else thing


def distance(written: Any, start: int, other: Any, other_start: int, cautious: bool) -> int | None:
    """By how many bytes `written` follows `other` in a file that both map; None if there is none.

    They are not empty, and start at those addresses. Where the system cannot tell, a `cautious`
    answer is 0.
    """
    owner = _owner_of(written)
    if owner is None or _is_private(start, owner) or (other_owner := _owner_of(other)) is None:
        return None
    one, two = _mapping_at(start, owner), _mapping_at(other_start, other_owner)
    if one is None or two is None:
        return 0 if cautious and owner is not other_owner else None
    if one.file is None or one.file != two.file:
        return None
    return (start - one.origin) - (other_start - two.origin)


def _mapping_at(address: int, owner: Any) -> _Mapping | None:
    if not _HAS_PROC:
        return _named_by(owner)
    mapped = owner.base if isinstance(owner, np.memmap) else owner
    if not isinstance(mapped, mmap.mmap):
        return _listed_at(address)
    found = _mappings.get(mapped)
    if not (found and address in found.addresses) and (found := _listed_at(address)):
        _mappings[mapped] = found
    return found


def _listed_at(address: int) -> _Mapping | None:
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, _, offset, device, inode = line.split(maxsplit=5)[:5]
            start, stop = (int(each, 16) for each in span.split(b"-"))
            if start <= address < stop:
                file = None if device == b"00:00" else (device, inode)
                return _Mapping(file, start - int(offset, 16), range(start, stop))
    return None


def _named_by(owner: Any) -> _Mapping | None:
    if isinstance(owner, np.memmap) and owner.filename:
        # On Windows, `stat` may not number a file that is in use, and some drives number none.
        with contextlib.suppress(OSError), open(owner.filename, "rb", buffering=0) as file:
            status, start = os.fstat(file.fileno()), address_of(owner)
            if status.st_ino:
                addresses = range(start, start + owner.nbytes)
                return _Mapping((status.st_dev, status.st_ino), start - owner.offset, addresses)
    return None


def _is_private(address: int, owner: Any) -> bool:
    """Whether no write there can show elsewhere. It is hundreds of times quicker than `maps`."""
    can_be_noted = bool(type(owner).__weakrefoffset__ and type(owner).__hash__)
    if can_be_noted and _private.get(owner) == address:
        return True
    if not _HAS_PROC or (pages := _page_table(os.getpid())) is None:
        return False
    ctypes.string_at(address, 1)  # a page that was never touched has no entry
    entry = int.from_bytes(os.pread(pages, 8, address // mmap.PAGESIZE * 8), sys.byteorder)
    is_private = entry & (_PRESENT | _OF_A_FILE) == _PRESENT
    if is_private and can_be_noted:
        _private[owner] = address
    return is_private


@functools.cache
def _page_table(process: int) -> int | None:
    """Opens the page map, once for each process, since a child inherits the descriptor."""
    with contextlib.suppress(OSError):
        return os.open("/proc/self/pagemap", os.O_RDONLY)
    return None
