"""Dask arrays, and host arrays too large for their device: each equals the call on the whole."""

import linecache
import os
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

import tilewise as tw
from tests.support.samples import noise
from tilewise.ir.graph import MODES
from tilewise.runtime.cpu import threads
from tilewise.runtime.cpu.device import CpuDevice
from tilewise.runtime.cpu.pool import THREAD_POOL

IMAGE = noise((37, 29))
CHUNKS = [(10, 8), (1, 29), ((2, 0, 30, 5), (28, 1)), (19, 15)]
SHIFT = 1


@tw.stencil
def lopsided(img):
    return img[-2, 1] - 3 * img[1, 0] + img[0, 3]


@tw.stencil
def placed(img):
    y, x = tw.position()
    height, width = img.shape
    return img[1, -1] + 100 * y + 7 * x + 1000 * height - width


@tw.fuse
def staged(img):
    return lopsided(placed(lopsided(img)))


@tw.fuse
def mixed(img):
    first = placed(lopsided(img, mode="wrap"), mode="mirror")
    return lopsided(lopsided(first, mode="constant", cval=5), mode="wrap")


@tw.stencil
def warp(img, flow):
    y, x = tw.position()
    return img[flow[0, 0] % 7 - 3, 0] + img.sample(y + 0.5, x - flow[0, 0] % 3)


@tw.stencil
def march(img):
    """Walks right to the first bright pixel."""
    steps = 0
    while steps < 50 and img[0, steps] < 128:
        steps += 1
    return steps


@tw.stencil
def shifted(img):
    return img[0, SHIFT]


def check(function, image, chunks, *args, **keywords):
    chunked = da.from_array(image, chunks)
    result = function(chunked, *args, **keywords)
    expected = function(image, *args, **keywords)
    assert isinstance(result, da.Array)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(result.compute(scheduler="sync"), expected, strict=True)
    return result


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", [lopsided, staged], ids=["stencil", "fused"])
def test_every_border_and_position(function, mode):
    for chunks in CHUNKS:
        result = check(function, IMAGE, chunks, mode=mode, cval=9)
    assert result.chunks == ((19, 18), (15, 14))


def test_stages_with_borders_of_their_own(device):
    check(mixed, noise((61, 47)), (20, 15), device=device)
    check(warp, IMAGE, (10, 8), IMAGE[::-1], halo=3, mode="wrap", device=device)
    for chunks in CHUNKS:
        check(mixed, IMAGE, chunks)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_filters_with_halos_wider_than_chunks_or_the_image(mode):
    check(tw.gaussian, IMAGE, (4, 5), 2.0, mode=mode)
    check(tw.gaussian, IMAGE[:5, :6], (2, 2), 2.0, mode=mode)
    check(tw.correlate, IMAGE, (9, 9), noise((4, 3)), mode=mode)
    check(tw.median, IMAGE, (9, 9), (3, 4), mode=mode)
    check(tw.erode, IMAGE, (9, 9), 11, mode=mode)


@pytest.mark.parametrize(
    ("layout", "shape", "chunks"),
    [("W", (50,), 7), ("HWC", (12, 13, 3), (5, 6, 2)), ("CHW", (3, 12, 13), (1, 5, 6)),
     ("NHWC", (3, 12, 13, 2), (2, 5, 13, 2)), ("DHW", (9, 10, 11), 4),
     ("HWN", (12, 13, 5), (6, 7, 2))],
)  # fmt: skip
def test_layouts(layout, shape, chunks):
    check(tw.gaussian, noise(shape), chunks, 0.6, layout=layout, mode="wrap")


def test_several_images_outputs_and_changing_channels():
    @tw.stencil
    def parts(colour, mask, gain):
        return colour[0, 1] * mask[1, 0] * gain, colour[0, 0][1], [mask[0, 0], mask[-1, 0]]

    colour, mask = noise((2, 12, 13, 3)), noise((12, 13))
    for first, second in (
        (da.from_array(colour, (1, 5, 6, 3)), mask),
        (da.from_array(colour, (2, 12, 4, 1)), da.from_array(mask, (3, 13))),
        (colour, da.from_array(mask, 5)),
    ):
        results = dask.compute(*parts(first, second, da.ones(()) * 2))
        for result, expected in zip(results, parts(colour, mask, 2.0), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    check(tw.stencil(lambda img: [img[0, 1], img[1, 0]]), IMAGE, 10)


def test_a_function_compiled_for_the_shape_sees_the_whole_one():
    @tw.stencil
    def fade(img):
        return img[0, 0] * int(np.linspace(0, 1, img.shape[0]).sum())

    check(fade, IMAGE, 10)


def test_long_sums_and_loops_travel():
    check(tw.correlate, noise((40, 40), "f4"), 20, noise((21, 21), "f4"))


def test_nothing_is_computed_until_asked_and_then_as_it_was_called(monkeypatch):
    read = []
    source = da.from_array(IMAGE, 10).map_blocks(lambda b: read.append(1) or b, meta=IMAGE[:0])
    expected, result = shifted(IMAGE), shifted(source)
    monkeypatch.setitem(globals(), "SHIFT", 4)
    other = shifted(source)
    assert not read
    np.testing.assert_array_equal(result[:10, :10].compute(), expected[:10, :10])
    assert len(read) == 2
    np.testing.assert_array_equal(dask.compute(result, other), [expected, shifted(IMAGE)])


@pytest.mark.parametrize("mode", MODES)
def test_reads_by_position_within_a_halo(mode):
    check(warp, IMAGE, (10, 8), IMAGE[::-1], halo=3, mode=mode)


def test_reads_by_position_need_a_true_halo():
    chunked = da.from_array(IMAGE, 10)
    with pytest.raises(tw.ArgumentError, match=r"computed position.*halo="):
        warp(chunked, IMAGE)
    for too_small in (
        warp(chunked, IMAGE, halo=(2, 3)),
        tw.fuse(lambda img: lopsided(warp(img, img)))(chunked, halo=1),
        march(chunked, halo=2),
    ):
        with pytest.raises(tw.ArgumentError, match="further from its pixel than halo="):
            too_small.compute()
    check(march, IMAGE, 10, halo=int(march(IMAGE).max()))
    check(march, IMAGE, (10, 29))  # it stays in its row
    check(warp, noise((4, 9, 9)), (1, 9, 9), noise((9, 9)), layout="NHW")


def test_a_far_read_in_a_branch_not_taken_does_not_count():
    @tw.stencil(halo=2)
    def near(img):
        step = img[0, 0] % 9
        return img[step, 0] if step <= 2 else 0

    check(near, IMAGE, 10)


def test_what_cannot_be_chunked_says_why():
    chunked = da.from_array(IMAGE, 10)
    with pytest.raises(tw.ArgumentError, match="to_zarr"):
        lopsided(chunked, out=np.empty(IMAGE.shape))
    with pytest.raises(tw.ArgumentError, match="compute_chunk_sizes"):
        lopsided(chunked[chunked[:, 0] > 9])
    with pytest.raises(tw.ArgumentError, match="halo takes"):
        warp(chunked, IMAGE, halo=-1)
    assert lopsided(chunked[:0]).compute().shape == (0, 29)


def test_a_task_keeps_to_its_own_thread(monkeypatch):
    started = []
    monkeypatch.setattr(THREAD_POOL, "start", lambda *launch: started.append(launch))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("TILEWISE_THREADS", raising=False)
    image = noise((2002, 1001))
    tw.gaussian(da.from_array(image, 1001), 2.0).compute()
    assert not started
    tw.gaussian(image, 2.0)
    assert started


NOTEBOOK_CELL = """
import tilewise as tw

def gentle(value):
    if value > 200:
        return 200
    return value

@tw.stencil
def above(img, taps: tw.Table):
    if img[0, 0] > taps[1] * img[0, 1]:
        return gentle(img[0, 0]) + tw.position()[0]
    return 0

@tw.fuse
def peaks(img):
    return above(img, [0, 1])
"""


def test_a_notebooks_function_on_two_worker_processes_from_zarr_to_zarr(tmp_path, device):
    name, notebook = "<cell 1>", {"__name__": "__main__"}
    linecache.cache[name] = len(NOTEBOOK_CELL), None, NOTEBOOK_CELL.splitlines(True), name
    exec(compile(NOTEBOOK_CELL, name, "exec"), notebook)
    peaks = notebook["peaks"]
    zarr.create_array(tmp_path / "in", data=IMAGE, chunks=(10, 8))
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
            worker_dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):  # fmt: skip
        blurred = tw.gaussian(da.from_zarr(tmp_path / "in"), 1.0, mode="wrap", device=device)
        peaks(blurred, device=device).to_zarr(tmp_path / "out")
        np.testing.assert_array_equal(client.submit(peaks, IMAGE).result(), peaks(IMAGE))
        assert len({os.getpid(), *client.run(os.getpid).values()}) == 3
        assert client.submit(threads.thread_count).result() == 1
    expected = peaks(tw.gaussian(IMAGE, 1.0, mode="wrap", device=device))
    np.testing.assert_array_equal(zarr.open(tmp_path / "out"), expected)


def test_an_empty_chunk_has_no_say_in_a_maximum():
    image = da.from_array(IMAGE, ((0, len(IMAGE), 0), -1))
    assert tw.reduce(image, "max").compute() == IMAGE.max()


class SmallDevice(CpuDevice):
    """A device with memory of its own, and little of it."""

    name = "small"

    def __init__(self, room):
        super().__init__()
        self.room, self.allocations = room, 0

    def allocate(self, size, stream=0):
        if size > self.room:
            raise tw.OutOfMemoryError(f"{self} has no room")
        memory = super().allocate(size, stream)
        self.room, self.allocations = self.room - size, self.allocations + 1
        weakref.finalize(memory.owner, lambda: setattr(self, "room", self.room + size))
        return memory


@pytest.mark.parametrize("function", [staged, mixed])
def test_an_image_too_large_for_the_device_goes_in_strips(function):
    image, small = noise((200, 90)), SmallDevice(30_000)
    np.testing.assert_array_equal(function(image, device=small), function(image), strict=True)
    assert small.allocations > 8


def test_strips_of_batches_wide_rows_and_in_place():
    small = SmallDevice(20_000)
    for shape in ((5, 60, 50, 3), (2, 20_000)):
        image = noise(shape)
        expected = tw.gaussian(image, 1.0, mode="wrap")
        out = np.empty_like(image)
        assert tw.gaussian(image, 1.0, mode="wrap", device=small, out=out) is out
        assert tw.gaussian(image, 1.0, mode="wrap", device=small, out=image) is image
        np.testing.assert_array_equal([out, image], [expected, expected])


def test_strips_need_a_halo_and_some_room():
    image = noise((200, 90))
    with pytest.raises(tw.OutOfMemoryError, match=r"no room.*halo="):
        warp(image, image, device=SmallDevice(30_000))
    result = warp(image, image, device=SmallDevice(30_000), halo=3)
    np.testing.assert_array_equal(result, warp(image, image))
    with pytest.raises(tw.OutOfMemoryError):
        staged(image, device=SmallDevice(50))


def test_strips_from_one_mapped_file_to_another(tmp_path):
    source, out = (np.memmap(tmp_path / n, "u1", "w+", shape=(200, 90, 3)) for n in "ab")
    source[:] = noise(source.shape)
    assert tw.gaussian(source, 1.0, device=SmallDevice(30_000), out=out) is out
    np.testing.assert_array_equal(out, tw.gaussian(source, 1.0))
