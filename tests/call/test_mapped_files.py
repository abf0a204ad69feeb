"""Two mappings of one file share memory, though their addresses differ."""

import mmap
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import tilewise as tw
from tests.call.test_arrays import Foreign
from tests.support import reference
from tests.support.reference import assert_close
from tilewise.call import operands
from tilewise.call.chunked import strips
from tilewise.call.transfers import share_memory
from tilewise.runtime import mapped_files

IMAGE = np.random.default_rng(0).random((300, 64), np.float32)
BLURRED = reference.gaussian(IMAGE, 2)


@pytest.fixture
def path(tmp_path):
    IMAGE.tofile(tmp_path / "image")
    return tmp_path / "image"


def memmap(path, mode="r+", first_row=0):
    return np.memmap(path, np.float32, mode, offset=first_row * 256).reshape(-1, 64)


def buffer(path):
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32).reshape(-1, 64)


def tensor_of_a_memmap(path):
    return pytest.importorskip("torch").from_numpy(memmap(path))


def tensor_from_file(path):
    return pytest.importorskip("torch").from_file(str(path), True, IMAGE.size).reshape(-1, 64)


KINDS = {
    "memmap": memmap,
    "view of a memmap": lambda path: np.asarray(memmap(path)),
    "mmap": buffer,
    "tensor of a memmap": tensor_of_a_memmap,
    "tensor from a file": tensor_from_file,
    "tw.Array": lambda path: tw.asarray(memmap(path)),
    "DLPack": lambda path: Foreign(memmap(path)),
}


@pytest.fixture(params=[True, False], ids=["listed", "unlisted"])
def system(request, monkeypatch):
    """Linux lists a process's mappings, and other systems do not."""
    if not request.param:
        monkeypatch.setattr(mapped_files, "_HAS_PROC", False)


@pytest.mark.parametrize("kind", KINDS)
def test_out_may_map_the_inputs_file(kind, path, system, device):
    opened, other = KINDS[kind], path.with_name("other")
    other.write_bytes(bytes(IMAGE.nbytes))
    for target in (other, path):  # the second call is warm
        tw.gaussian(opened(path), 2, out=opened(target), device=device)
        assert_close(memmap(target), BLURRED)


@pytest.mark.parametrize("mode", ["r", "c"])
def test_the_file_may_be_mapped_at_another_offset_and_by_another_name(path, system, mode):
    link = path.with_name("link")
    link.hardlink_to(path)
    tw.gaussian(memmap(path, mode)[:200], 2, out=memmap(link, first_row=100))
    assert_close(memmap(path)[100:], reference.gaussian(IMAGE[:200], 2))


def test_shared_memory_may_be_attached_twice(system):
    made = SharedMemory(create=True, size=IMAGE.nbytes)
    try:
        attached = SharedMemory(made.name)
        img, out = (np.ndarray(IMAGE.shape, "f4", each.buf) for each in (made, attached))
        img[:] = IMAGE
        assert_close(tw.gaussian(img, 2, out=out), BLURRED)
    finally:
        made.unlink()


def test_other_files_and_other_parts_of_a_file_are_written_directly(path, system, monkeypatch):
    monkeypatch.delattr(operands.Operands, "detach_outputs")
    other = np.memmap(path.with_name("other"), np.float32, "w+", shape=IMAGE.shape)
    assert_close(tw.gaussian(memmap(path), 2, out=other), BLURRED)
    tw.gaussian(memmap(path)[:150], 2, out=memmap(path, first_row=150))
    assert_close(memmap(path)[150:], reference.gaussian(IMAGE[:150], 2))


def test_tensors_that_view_private_arrays_are_not_looked_up(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.delattr(mapped_files, "_listed_at")
    img, out = torch.from_numpy(IMAGE.copy()), torch.from_numpy(np.empty_like(IMAGE))
    assert not share_memory(out, img)


def test_strips_do_not_read_what_earlier_ones_wrote(path, monkeypatch):
    def no_room(*args):
        monkeypatch.undo()
        monkeypatch.setattr(strips, "_STRIP_BYTES", IMAGE.nbytes)
        raise tw.OutOfMemoryError("no room")

    monkeypatch.setattr(operands.Operands, "move_to", no_room)
    tw.gaussian(memmap(path), 2, out=memmap(path), device="simulator")
    assert_close(memmap(path), BLURRED)


def test_a_state_that_maps_an_inputs_file_is_refused(path, system):
    @tw.stencil
    def kept(img, last: tw.State):
        last[0] = img[-1, 0]

    with pytest.raises(tw.ArgumentError, match="shares memory"):
        kept(memmap(path), np.asarray(memmap(path))[None])
    np.testing.assert_array_equal(memmap(path), IMAGE)


def test_a_kernel_may_write_only_elements_that_it_has_not_mapped_twice(path, system):
    @tw.kernel
    def copied(source, target):
        target[tw.position()] = source[tw.position()]

    with pytest.raises(tw.ArgumentError, match="overlaps"):
        copied[1, 32](memmap(path)[0, 1:33], memmap(path)[0, :32], device="cpu")
    copied[1, 32](memmap(path)[0, 1::2], memmap(path)[0, ::2], device="cpu")
    np.testing.assert_array_equal(memmap(path)[0], IMAGE[0, 1::2].repeat(2))
