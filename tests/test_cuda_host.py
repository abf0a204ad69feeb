"""The host's side of CUDA, against a stand-in for the driver: arguments, streams and lifetimes."""

import cuda_stand_in
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_arrays import Foreign

import tilewise as tw
from tilewise.api.streaming import Ferry
from tilewise.runtime import cuda, cuda_memory

IMAGE = np.random.default_rng(0).integers(0, 99, (20, 36), np.int32)


@pytest.fixture(scope="module")
def _installed():
    with cuda_stand_in.installed() as driver:
        yield driver


@pytest.fixture
def driver(_installed):
    yield _installed
    faults, _installed.faults[:] = [*_installed.faults], []
    assert not faults


@pytest.fixture
def cupy(driver):
    with driver.cupy.cuda.Stream():
        yield driver.cupy


@tw.stencil
def doubled(img):
    return img[0, 0] * 2


@tw.stencil
def counted(total: tw.State, img, gains: tw.Table):
    total[0] += gains[img[0, 0]]
    return total[0]


@tw.sweep
def downwards(above, img):
    return above[0] + img[0, 0]


@tw.fuse
def rounds(img):
    return tw.iterate(lambda x: x - tw.reduce(x, "min"), 3, downwards(img, first=0))


def test_loops_of_launches_and_their_temporaries_in_grids_past_the_limit(driver, monkeypatch):
    monkeypatch.setattr(cuda, "_MOST_GROUPS", (1, 1, 2))
    monkeypatch.setattr(driver, "most_groups", (1, 1, 2))
    batch = np.stack([IMAGE, IMAGE[::-1], IMAGE * 3])
    sums = batch.cumsum(axis=1)
    assert_array_equal(rounds(batch, layout="NHW", device="cuda:1"), sums - sums.min())


def test_a_scan_that_looks_back_can_be_replayed(cupy):
    values = np.resize(IMAGE, 70_001)
    there = cupy.asarray(values)
    with cupy.cuda.get_current_stream(0).capture() as launches:
        result = tw.scan(there, dtype=np.int32)
    assert len(launches) == 2
    for launch in launches * 2:
        launch()
    assert_array_equal(result.get(), values.cumsum())


def test_state_and_a_host_table_on_a_stream_and_in_a_graph(cupy):
    img, gains = cupy.asarray(IMAGE), np.arange(300, dtype=np.int32)
    total = tw.state(img, 1, np.int32)
    for turn in (1, 2):
        assert_array_equal(counted(total, img, gains).get(), IMAGE * turn)
    with cupy.cuda.get_current_stream(0).capture() as launches:
        result = counted(total, img, gains)
    gains[:] = 0
    for launch in launches * 2:
        launch()
    assert_array_equal(result.get(), IMAGE * 4)


def test_lent_memory_is_held_until_our_kernels_have_read_it(cupy):
    assert_array_equal(doubled(tw.asarray(cupy.asarray(IMAGE))), IMAGE * 2)


def test_memory_that_dlpack_shared_is_not_reused_under_its_reader(driver, cupy):
    stream, result = cupy.cuda.get_current_stream(0), doubled(tw.asarray(IMAGE, "cuda"))
    capsule = result.__dlpack__(stream=stream.ptr)
    driver.use(result.memory.address, stream.queue, writes=False)
    del result, capsule
    assert_array_equal(doubled(Foreign(tw.asarray(IMAGE, "cuda"))), IMAGE * 2)


def test_shared_memory_that_is_dropped_in_a_capture_is_freed_after_it(driver, cupy):
    result = doubled(tw.asarray(IMAGE, "cuda"))
    capsule, before = result.__dlpack__(), driver.free_bytes
    with cupy.cuda.get_current_stream(0).capture():
        del result, capsule
    assert driver.free_bytes == before
    tw.asarray(np.zeros(67, np.int8), "cuda")
    assert driver.free_bytes > before


def test_a_constant_may_be_on_the_gpu(cupy):
    @tw.fuse
    def scaled(img, gains: tw.Const):
        return img * int(gains.sum())

    for gains in (np.ones(2), np.ones(2) * 2):
        result = scaled(cupy.asarray(IMAGE), cupy.asarray(gains))
        assert_array_equal(result.get(), IMAGE * gains.sum())


def test_threadgroup_arrays_of_several_types_fill_the_memory(driver):
    @tw.kernel
    def three(out, many, few):
        fixed = tw.threadgroup(5000, np.float32)
        small, wide = tw.threadgroup(many, np.uint8), tw.threadgroup(few, np.float64)
        own = tw.thread_position()
        fixed[own], small[many - 1 - own], wide[own] = own, 10, 100
        tw.barrier()
        out[own] = fixed[3 - own] + small[many - 4 + own] + wide[3 - own]

    out = np.zeros(4, np.float32)
    three[1, 4](out, 29_000, 4, device="cuda")
    assert out.tolist() == [113, 112, 111, 110]


def test_no_room_means_strips_or_a_clear_error(driver, monkeypatch):
    monkeypatch.setattr(driver, "free_bytes", 20_000)
    tall = np.tile(IMAGE, (8, 1))
    assert_array_equal(doubled(tall, device="cuda"), tall * 2)
    with pytest.raises(tw.OutOfMemoryError):
        tw.asarray([0], "cuda").device.allocate(1 << 64)


def test_frames_travel_through_pinned_memory(driver):
    ferry = Ferry("cuda")
    for gain in (1, 2, 3):
        assert_array_equal(ferry.fetch(doubled(ferry.send(IMAGE * gain))), IMAGE * gain * 2)
    assert len(driver.pinned) == 1


def test_dropped_blocks_are_reused_and_few_are_kept(driver, monkeypatch):
    monkeypatch.setattr(cuda_memory, "_SPARE_BYTES", 10_000)
    device = tw.asarray([0], "cuda").device
    for size in range(1024, 8192, 512):
        assert len({device.allocate(size).address for _ in range(3)}) == 1
        assert sum(device.pool.spare) <= 10_000
