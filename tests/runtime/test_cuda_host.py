"""The host's side of CUDA, against a stand-in for the driver: arguments, streams and lifetimes."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tests.call.test_arrays import Foreign
from tests.support import cuda_stand_in, installed
from tilewise.call.streaming import PinnedCopier
from tilewise.runtime.cuda import device as cuda
from tilewise.runtime.cuda import memory

IMAGE = np.random.default_rng(0).integers(0, 99, (20, 36), np.int32)


SYSTEMS = {"13": {}, "12-no-pools": {"release": 12, "capabilities": (86, 70), "has_pools": False}}


@pytest.fixture(scope="module", params=SYSTEMS)
def _installed(request):
    options = SYSTEMS[request.param]
    installed.nvrtc(options.get("release", 13))
    with cuda_stand_in.installed(**options) as driver:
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
    for times in (1, 2):
        assert_array_equal(counted(total, img, gains).get(), IMAGE * times)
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


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("non_blocking", [True, False])
def test_what_is_dropped_in_a_capture_is_freed_by_the_first_call_after_it(driver, non_blocking):
    cupy = driver.cupy
    with cupy.cuda.Stream(non_blocking) as stream:
        img = cupy.asarray(IMAGE)
        gc.collect()
        doubled(img)
        before = {*driver.blocks}, {*driver.pinned}
        held = [
            doubled(tw.asarray(IMAGE, "cuda")).__dlpack__(),
            tw.asarray(cupy.asarray(IMAGE)),
            PinnedCopier("cuda").fetch(tw.asarray(IMAGE, "cuda")),
        ]
        with stream.capture() as launches:
            calls = driver.calls
            on_another_thread(held.clear)
            assert driver.calls == calls
            result = doubled(img)
        launches[0]()
        assert_array_equal(doubled(result).get(), IMAGE * 4)
    spare = tw.asarray(img).device.pool.spare.values()
    assert {*driver.blocks} - {*spare, result.data.ptr} <= before[0]
    assert {*driver.pinned} == before[1]


def test_a_call_on_host_arrays_leaves_only_spare_blocks_behind(driver):
    gc.collect()
    pool = tw.asarray([0], "cuda").device.pool
    before = {*driver.blocks}
    assert_array_equal(doubled(IMAGE, device="cuda"), IMAGE * 2)
    assert {*driver.blocks} - before <= {*pool.spare.values()}


@pytest.mark.parametrize("non_blocking", [True, False])
def test_our_arrays_can_be_lent_to_a_capture(driver, non_blocking):
    ours = doubled(tw.asarray(IMAGE, "cuda"))
    with driver.cupy.cuda.Stream(non_blocking) as stream, stream.capture():
        ours.__dlpack__(stream=stream.ptr)
    if non_blocking:  # a blocking stream waits for the default one by itself
        driver.use(ours.memory.address, stream.queue, writes=False)


def test_what_a_graph_cannot_hold_is_refused_and_leaves_it_whole(driver):
    add, ours = tw.fuse(lambda a, b: a + b), tw.asarray(IMAGE, "cuda")
    with driver.cupy.cuda.Stream(non_blocking=False) as stream:
        img = driver.cupy.asarray(IMAGE)
        attempts = [
            lambda: tw.asarray(img),
            lambda: tw.asarray(IMAGE[1:], "cuda"),
            lambda: tw.state(img, 1),
            lambda: add(img, IMAGE),
            lambda: add(img, img, out=IMAGE.copy()),
            lambda: add(img, img, device="cpu"),
            lambda: doubled(Interfaced(img, stream=stream.ptr)),
            lambda: np.asarray(ours),
        ]
        with stream.capture() as launches:
            for attempt in attempts:
                with pytest.raises(tw.DeviceError, match="captured"):
                    attempt()
            result = doubled(img)
        launches[0]()
        assert_array_equal(result.get(), IMAGE * 2)


def test_a_host_image_is_refused_in_a_capture_that_would_not_notice_its_copy(cupy):
    img = cupy.asarray(IMAGE)
    with cupy.cuda.get_current_stream(0).capture(), pytest.raises(tw.DeviceError, match="all of"):
        tw.fuse(lambda a, b: a + b)(img, IMAGE)


@pytest.mark.parametrize("context", [0, 1, 2])
def test_a_thread_stays_on_its_gpu(driver, context):
    def call():
        driver._cuCtxSetCurrent(context)
        for _ in range(2):
            assert_array_equal(doubled(tw.asarray(IMAGE, "cuda:1")), IMAGE * 2)
        return driver._cuCtxGetCurrent()

    assert on_another_thread(call) == context


class Interfaced:
    """Speaks the CUDA array interface and nothing else."""

    def __init__(self, array, offset=0, read_only=False, **changes):
        self.array, data = array, (array.data.ptr + offset, read_only)
        described = {"shape": array.shape, "typestr": array.dtype.str, "data": data, "version": 3}
        self.__cuda_array_interface__ = described | changes


def test_the_cuda_array_interface_is_read_and_written_in_its_streams_order(cupy):
    stream = cupy.cuda.get_current_stream(0).ptr
    img, out = cupy.asarray(IMAGE), cupy.asarray(IMAGE.T.copy())
    turned = Interfaced(img, shape=out.shape, strides=img.strides[::-1], stream=stream)
    for _ in range(2):
        assert_array_equal(doubled(Interfaced(img, stream=stream)), IMAGE * 2)
        doubled(turned, out=Interfaced(out, stream=stream))
        assert_array_equal(out.get(), IMAGE.T * 2)
    empty = Interfaced(img, shape=(0, 5), data=(0, False))
    assert doubled(empty).shape == (0, 5)


def test_our_arrays_have_the_cuda_array_interface_only_on_cuda(driver):
    class Producer:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    result = doubled(Producer(tw.asarray(IMAGE, "cuda:1")))
    assert result.device.name == "cuda:1"
    assert_array_equal(result, IMAGE * 2)
    assert not hasattr(tw.asarray(IMAGE), "__cuda_array_interface__")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"read_only": True}, "read-only"),
        ({"mask": object()}, "mask would be lost"),
        ({"offset": 2}, "not aligned"),
        ({"strides": (142, 4)}, "not aligned"),
        ({"typestr": ">i4"}, "byte order"),
        ({"typestr": "<c8"}, "not a supported type"),
        ({"data": (64, False)}, "not in a GPU's memory"),
    ],
)
def test_cuda_array_interfaces_that_are_refused(cupy, changes, message):
    img = cupy.asarray(IMAGE)
    with pytest.raises(tw.Error, match=message):
        doubled(img, out=Interfaced(cupy.asarray(IMAGE), **changes))


@pytest.mark.parametrize("strides", [None, (1, 20)])
def test_dlpack_copies_on_the_gpu_when_asked(driver, strides):
    ours = tw.asarray(IMAGE, "cuda")
    ours = tw.Array(ours.device, ours.memory, ours.shape, ours.element, strides)
    wanted, producer = np.asarray(ours), Foreign(ours)
    producer.__dlpack__ = lambda **options: ours.__dlpack__(**options, copy=True)
    copied = tw.asarray(producer)
    doubled(ours, out=ours)
    assert copied.device is ours.device
    assert_array_equal(copied, wanted)
    assert_array_equal(np.from_dlpack(ours, device="cpu"), wanted * 2)
    assert_array_equal(pickle.loads(pickle.dumps(ours)), wanted * 2)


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
    ferry = PinnedCopier("cuda")
    for gain in (1, 2, 3):
        assert_array_equal(ferry.fetch(doubled(ferry.send(IMAGE * gain))), IMAGE * gain * 2)
    assert len(driver.pinned) == 2  # one for each size


def test_dropped_blocks_are_reused_and_few_are_kept(driver, monkeypatch):
    monkeypatch.setattr(memory, "_SPARE_BYTES", 10_000)
    device = tw.asarray([0], "cuda").device
    for size in range(1024, 8192, 512):
        assert len({device.allocate(size).address for _ in range(3)}) == 1
        assert sum(device.pool.spare) <= 10_000
