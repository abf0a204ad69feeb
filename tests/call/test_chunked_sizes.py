"""Dask arrays and strips where images differ in size: each equals the call on the whole."""

import collections
import os
import pickle
from random import Random

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tests.call.test_chunks import SmallDevice, lopsided, march, placed, warp
from tests.support.samples import noise
from tilewise.call.specialize import Specialization
from tilewise.call.streaming import halo_of
from tilewise.ir.graph import MODES

IMAGE = noise((37, 29))
FLOATS = noise((37, 29), "f4")


@tw.stencil
def mapped(img, scale, offset, divisor: tw.Const = 1):
    y, x = tw.position()
    return img.at((scale * y + offset) // divisor, x - offset)


@tw.stencil
def plus_enlarged(img, small):
    y, x = tw.position()
    return img[0, 1] + small.sample(y / 2 - 0.25, x / 2 - 0.25)


@tw.stencil
def displaced(img, flow):
    y, x = tw.position()
    return img.at(y + flow[0, 0] % 7 - 3, x - flow[0, 0] % 3)


@tw.stencil
def numbered(img):
    return img[0, 1] + 1000 * tw.position("N")


@tw.fuse
def detail(img):
    return img - tw.pyr_up(tw.pyr_down(img), img.shape)


def turn(degrees, shift=(0, 0)):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin, shift[0]], [sin, cos, shift[1]]])


def check(function, *args, **keywords):
    """Compares a call on Dask arrays with the call on their values."""
    results = function(*args, **keywords)
    wholes = function(*dask.compute(*args, scheduler="sync"), **keywords)
    pairs = zip(results, wholes, strict=True) if type(wholes) is tuple else [(results, wholes)]
    for result, whole in pairs:
        assert isinstance(result, da.Array)
        assert (result.shape, result.dtype) == (whole.shape, whole.dtype)
        assert_array_equal(result.compute(scheduler="sync"), whole, strict=True)
    return results


def lazy(image=IMAGE, chunks=(10, 8)):
    return da.from_array(image, chunks)


def counted(image, chunks):
    """A Dask array, and how often each of its chunks has been read."""
    reads = collections.Counter()

    def read(block, block_id):
        reads[block_id] += 1
        return block

    return lazy(image, chunks).map_blocks(read, meta=image[:0], name=f"counted-{id(reads)}"), reads


@pytest.mark.parametrize("mode", MODES)
def test_a_shape_reaches_past_every_border(mode):
    for scale, offset, shape in (2, -3, (25, 40)), (-1, 70, (160, 9)), (1, 200, (9, 9)):
        check(mapped, lazy(), scale, offset, shape=shape, mode=mode, cval=7)


@pytest.mark.parametrize("mode", ["mirror", "wrap", ("wrap", "constant"), ("nearest", "wrap")])
def test_stencils_on_both_sides_of_a_change_of_size(mode):
    fused = tw.fuse(lambda img: placed(mapped(placed(img), 3, -2, 2, shape=(30, 33))))
    check(fused, lazy(), mode=mode, cval=3)
    check(lopsided, lazy(), mode=mode, cval=3)


def test_sampled_images_of_other_sizes_lazy_or_not(device):
    small = noise((19, 15), "f4")
    for images in (lazy(), lazy(small, 6)), (lazy(), small), (IMAGE, lazy(small, 6)):
        check(plus_enlarged, *images, device=device)


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic", "lanczos", "area"])
def test_resize(method):
    for shape in (11, 13), (80, 41):
        check(tw.resize, lazy(FLOATS, (20, 12)), shape, method)
    check(tw.resize, lazy(noise((900,), "f4"), 300), (6,), method)


def test_resize_of_batches_and_volumes(device):
    check(tw.resize, lazy(noise((3, 20, 22, 3)), (2, 8, 9, 2)), (9, 30), device=device)
    check(tw.resize, lazy(noise((9, 10, 11)), 5), (4, 13, 6), layout="DHW", device=device)


def test_pyramids(device):
    assert check(tw.pyr_down, lazy(), device=device).chunks == ((5, 5, 5, 4), (4, 4, 4, 3))
    assert check(tw.pyr_up, lazy(), device=device).chunks == ((20, 20, 20, 14), (16, 16, 16, 10))
    assert check(detail, lazy(FLOATS), device=device).chunks == lazy().chunks
    check(tw.fuse(lambda img: (tw.pyr_down(img), img + 1, tw.pyr_down(img * 2))), lazy())


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("mode", ["constant", "reflect", "wrap"])
def test_warp(method, mode):
    for matrix in turn(17, (3, -4)), turn(200, (30, 9)) * 1.7, turn(0):
        check(tw.warp, lazy(FLOATS), matrix, method=method, mode=mode)


def test_warp_past_a_horizon_and_by_a_matrix_for_each_sample():
    for last in [0.01, 0.005, 1], [0.1, 0, -1]:
        check(tw.warp, lazy(FLOATS), np.vstack([turn(10), last]), (30, 31))
    with pytest.raises(tw.ArgumentError, match="must be finite"):
        tw.warp(lazy(FLOATS), turn(0, (np.nan, 0)))
    matrices = np.stack([turn(40 * n, (n, 9)) for n in range(5)])
    check(tw.warp, lazy(noise((5, 20, 22, 3)), (2, 8, 9, 3)), matrices)


def test_axes_of_length_one_broadcast():
    mixed = tw.fuse(lambda img, row, column: lopsided(img * placed(row)) - placed(column))
    row, column = noise((1, 29)), noise((37, 1))
    check(mixed, lazy(), lazy(row, 7), column, mode="constant")
    check(mixed, IMAGE, row, lazy(column, 1), mode="wrap")


@pytest.mark.parametrize(
    ("layout", "shape", "chunks"),
    [("NHW", (5, 9, 8), (2, 4, 8)), ("NNHWC", (3, 4, 6, 5, 2), (2, 3, 4, 2, 1)),
     ("HWN", (9, 8, 5), (9, 8, 1))],
)  # fmt: skip
def test_a_sample_knows_its_number(layout, shape, chunks):
    images = lazy(noise(shape), chunks)
    check(numbered, images, layout=layout)
    check(tw.stencil(lambda img, seed: img[0, 0] + tw.random(seed)), images, 3, layout=layout)


def test_each_sample_reads_its_own_table():
    @tw.stencil
    def graded(img, gains: tw.Table, curve: tw.Table):
        return gains[tw.position("N")] * curve[img[0, 0] % 4, tw.position()[1]]

    fused = tw.fuse(lambda img, curves: graded(img, np.arange(5), curves * 2))
    images, curves = noise((5, 9, 8)), noise((5, 4, 8))
    check(fused, lazy(images, (2, 4, 3)), lazy(curves, (3, 4, 5)), layout="NHW")
    with pytest.raises(tw.ArgumentError, match="could be anywhere; keep each image"):
        fused(images, lazy(curves, 2), layout="NHW", halo=2)


def test_reductions_and_tile_maps_between_changes_of_size():
    @tw.fuse
    def levelled(img):
        small = tw.pyr_down(img)
        return small - small.min(), tw.resize(tw.tile_reduce(img, 4, "max"), img.shape), small.sum()

    check(levelled, lazy())
    check(tw.fuse(lambda img: tw.pyr_down(tw.median(tw.pyr_up(img), 21))), lazy(chunks=20))
    check(tw.fuse(lambda img: mapped(img.max(keepdims=True), 1, 0) + img), lazy(), mode="constant")


def test_reads_by_pixel_need_a_halo_or_a_whole_source():
    flow, fused = noise((19, 15)), tw.fuse(lambda img, flow: tw.pyr_up(displaced(img, flow)))
    check(fused, lazy(), lazy(flow, 6), halo=3, mode="wrap")
    check(fused, IMAGE, lazy(flow, 6))
    check(warp, IMAGE, lazy(IMAGE[::-1]))
    with pytest.raises(tw.ArgumentError, match=r"reads img at a computed position.*halo="):
        fused(lazy(), flow)
    with pytest.raises(tw.ArgumentError, match="further from its pixel than halo=2"):
        fused(lazy(), flow, halo=2).compute()


def test_a_task_reads_only_the_chunks_that_it_needs():
    def chunks_read(function, block, *args, **keywords):
        source, reads = counted(noise((80, 80)), 10)
        result = function(source, *args, **keywords)
        assert not reads
        result.blocks[block].compute(scheduler="sync")
        return sorted(reads)

    def square(rows, columns):
        return [(row, column) for row in rows for column in columns]

    assert chunks_read(tw.resize, (3, 5), (40, 160), "nearest") == [(3, 5)]
    assert chunks_read(tw.resize, (3, 0), (40, 40)) == square([2, 3, 4], [0, 1])
    assert chunks_read(detail, (7, 4)) == square([6, 7], [3, 4, 5])
    assert chunks_read(tw.transpose, (1, 6)) == [(6, 1)]
    assert chunks_read(tw.pyr_down, (0, 0), mode="wrap") == square([0, 1, 7], [0, 1, 7])
    assert chunks_read(tw.warp, (2, 2), turn(0, (31, 0.5))) == square([5, 6], [2, 3])
    assert chunks_read(tw.warp, (2, 2), turn(0, (500, 0)), mode="constant") == []


def test_a_chunk_of_an_enlargement_is_of_a_size_that_dask_allows():
    result = tw.resize(da.zeros((64, 64), dtype="f4"), (30_000, 30_000), "nearest")
    assert 1 < result.npartitions < 100
    assert result.blocks[0, 0].nbytes <= dask.utils.parse_bytes(dask.config.get("array.chunk-size"))


def test_a_graph_can_be_sent_to_a_worker_and_tells_calls_apart():
    results = [tw.warp(lazy(), turn(each)) for each in (5, 6)]
    sent = pickle.loads(pickle.dumps(results))
    assert_array_equal(dask.compute(*sent), [tw.warp(IMAGE, turn(each)) for each in (5, 6)])


def test_empty_results_and_sources():
    check(mapped, lazy(), 1, 0, shape=(0, 5))
    check(mapped, lazy()[:0], 1, 0, shape=(3, 5), mode="constant", cval=4)


@pytest.mark.parametrize(
    "function",
    [
        detail,
        tw.transpose,
        tw.fuse(lambda img: (tw.resize(img, (70, 200)), tw.pyr_down(img, mode="wrap"))),
        tw.fuse(lambda img: tw.warp(img, turn(17))),
        tw.stencil(lambda img: img.at(199 - tw.position()[0], tw.position()[1])),
    ],
)
def test_strips(function):
    image, small = noise((200, 90)), SmallDevice(30_000)
    np.testing.assert_equal(function(image, device=small), function(image))
    assert small.allocations > 4


def test_strips_of_samples_and_of_reads_by_pixel():
    images = noise((9, 40, 50, 3))
    assert_array_equal(numbered(images, device=SmallDevice(60_000)), numbered(images))
    image, flow = noise((400, 90)), noise((399, 90))
    with pytest.raises(tw.OutOfMemoryError, match=r"no room.*halo="):
        displaced(image, flow, device=SmallDevice(30_000))
    result = displaced(image, flow, device=SmallDevice(30_000), halo=3)
    assert_array_equal(result, displaced(image, flow))


def test_a_file_is_filtered_in_blocks_only_if_it_keeps_its_size():
    assert halo_of(lopsided, [IMAGE], {}).widths == (2, 3)
    assert halo_of(tw.stencil(lambda img: 1), [IMAGE], {"shape": (3, 4)}) is None
    assert halo_of(tw.fuse(lambda img, row: img + row), [IMAGE, IMAGE[:1]], {}) is None


def test_the_automatic_device_weighs_images_of_any_size():
    assert_array_equal(tw.resize(IMAGE, (9, 50), device="auto"), tw.resize(IMAGE, (9, 50)))
    ramp = tw.stencil(lambda: tw.position()[0])
    assert_array_equal(ramp(shape=(4,), device="auto"), np.arange(4))


PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}


@tw.stencil
def neighbours(img):
    y, x = tw.position()
    return (img[-2, 1] + 3 * img[1, 0] + 5 * y + x * img.shape[0] + 7 * tw.position("N")) % 251


def neighbours_in_numpy(img, mode):
    padded = np.pad(img, [(0, 0), (2, 2), (2, 2), (0, 0)], PADS.get(mode, mode))
    n, y, x, _ = np.indices(img.shape, np.int32)
    total = padded[:, :-4, 3:-1] + 3 * padded[:, 3:-1, 2:-2]
    return (total + 5 * y + x * img.shape[1] + 7 * n) % 251


def random_step(random, shape):
    """A step on an image of layout NHWC and this shape. It takes the stencil to use, too."""
    axis, other = random.sample(range(3), 2)
    extent, mode = shape[axis], random.choice(MODES)

    def along(part):
        return (slice(None),) * axis + (part,)

    low = random.randrange(extent)
    high, step = random.randint(low + 1, extent), random.choice([1, 2, 3, -1, -2])
    part = slice(low, high, step) if step > 0 else slice(high - 1, low - 1 if low else None, step)
    widths = [
        (random.randint(0, 2 * extent), random.randint(0, 3)) if a == axis else (0, 0)
        for a in range(4)
    ]
    shift = random.randint(-extent, extent)
    return random.choice(
        [
            lambda img, stencil: stencil(img, mode=mode),
            lambda img, stencil: stencil(img, mode=mode) - img,
            lambda img, _: img[along(part)],
            lambda img, _: np.pad(img, widths, PADS.get(mode, mode)),
            lambda img, _: img - np.flip(img, axis),
            lambda img, _: np.roll(img, shift, axis),
            lambda img, _: np.repeat(img, 2, axis),
            lambda img, _: np.concatenate([img[along(part)] + 1, img], axis),
            lambda img, _: np.swapaxes(np.swapaxes(img, axis, other)[::-1] + 1, axis, other),
            lambda img, _: img - img[along(slice(low, low + 1))],
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEWISE_TEST_EXAMPLES", "12"))))
def test_random_pipelines_under_random_chunks(seed):
    random = Random(seed)
    image = noise((random.randint(1, 4), random.randint(5, 24), random.randint(5, 24), 2))
    expected, steps = image.astype(np.int32), []
    for _ in range(random.randint(2, 4)):
        steps.append(random_step(random, expected.shape))
        expected = steps[-1](expected, neighbours_in_numpy)

    @tw.fuse
    def pipeline(img):
        for step in steps:
            img = step(img, neighbours)
        return img

    def cuts(extent):
        inner = random.sample(range(1, extent), random.randint(0, min(extent - 1, 2)))
        return tuple(np.diff([0, *sorted(inner), extent]).tolist())

    chunked = lazy(image.astype(np.int32), tuple(map(cuts, image.shape)))
    assert_array_equal(check(pipeline, chunked).compute(scheduler="sync"), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda img: tw.gaussian(img, 1.0)[:, ::2, ::2],
        lambda img: img[2, 5:],
        lambda img: img[1, 2, 3, 0],
        lambda img: img[None, :, None, 3],
        lambda img: np.moveaxis(img, -1, 1)[..., ::-1],
        lambda img: np.transpose(img, (2, 0, 3, 1)),
        lambda img: np.stack([img, img[::-1]]),
        lambda img: np.stack([img[:, 1:], img[:, :-1]], 2).max(axis=(0, 1)),
        lambda img: np.diff(img, axis=0),
        lambda img: np.transpose(img).sum(axis=1),
        lambda img: np.concatenate([img, img[..., :1]], -1)[:, 4:],
    ],
)
def test_slices_and_axis_moves(function):
    check(tw.fuse(function), lazy(noise((3, 12, 10, 2)), (2, 7, 4, 1)))


def test_a_join_reads_only_the_side_that_a_chunk_is_on():
    (first, first_reads), (second, second_reads) = counted(IMAGE, 10), counted(IMAGE[::-1], 10)
    joined = tw.fuse(lambda a, b: np.roll(np.concatenate([a[:30], b]), 10, 1))(first, second)
    assert joined.chunksize == (10, 10)
    assert_array_equal(joined.blocks[4, 1].compute(), IMAGE[::-1][10:20, :10])
    assert (first_reads, second_reads) == ({}, {(1, 0): 1})


def test_a_loop_is_not_run_on_made_up_pixels():
    @tw.stencil
    def halvings(img):
        value, count = img[0, 0], 0
        while value % 2 == 0:
            value, count = value // 2, count + 1
        return count

    check(tw.fuse(lambda a, b: np.concatenate([halvings(a), b])), lazy(IMAGE | 8), IMAGE)


def test_functions_of_a_position_have_the_bits_of_the_whole():
    @tw.stencil
    def rippled(img, k):
        y, x = tw.position()
        return img.sample(y + 3 * tw.sin(x * k), x) * tw.cos(y * 0.37) + tw.exp(x * 0.01)

    check(rippled, lazy(FLOATS), 0.3)
    check(rippled, lazy(FLOATS), 0.3, shape=(40, 30))
    column = tw.fuse(lambda img, row: img + rippled(row, 0.3))
    check(column, lazy(FLOATS), FLOATS[:1])


def test_chunks_share_their_kernels_and_inner_ones_their_plan(monkeypatch):
    plans, plan = [], Specialization.plan
    monkeypatch.setattr(
        Specialization, "plan", lambda *args: plans.append(plan(*args)) or plans[-1]
    )
    tw.pyr_down(lazy(noise((240, 240), "i2"), 40)).compute(scheduler="sync")
    assert len(plans) <= 9
    assert len({tuple(kernel.key for kernel in each.kernels) for each in plans}) == 1


def test_bfloat16():
    image = FLOATS.astype(pytest.importorskip("ml_dtypes").bfloat16)
    check(lopsided, lazy(image))
    check(tw.pyr_down, lazy(image))


def test_axes_longer_than_32_bits():
    length, size = 1 << 33, 1 << 10
    signal = da.arange(length, chunks=((length - 2 * size, size, size),))
    last = tw.fuse(lambda signal: signal[-size:][::-2])(signal)
    assert_array_equal(last.compute(), np.arange(length - 1, length - size, -2))


def test_a_halo_bounds_a_loop_and_checks_every_channel():
    check(tw.fuse(lambda img: march(img[::2])[:, ::2]), lazy(), halo=int(march(IMAGE).max()))
    colour, flow = noise((2, 20, 18, 3)), noise((20, 18))
    fused = tw.fuse(lambda img, flow: displaced(img, flow)[::-1].max(axis=1))
    check(fused, lazy(colour, (1, 7, 9, 3)), flow, halo=3)
    with pytest.raises(tw.ArgumentError, match="further from its pixel"):
        fused(lazy(colour, (1, 7, 9, 3)), flow, halo=(3, 1)).compute()


def test_numbers_that_differ_between_calls():
    for sigma, cval in (1.0, 3), (1.1, 4), (1.05, 5.5):
        blurred = tw.fuse(lambda img, s: tw.gaussian(img, s, radius=3)[::2, 1:])
        check(blurred, lazy(FLOATS), sigma, mode="constant", cval=cval)
        check(tw.gaussian, lazy(FLOATS), sigma, mode="constant", cval=cval)
    sigmas = np.array([0.5, 1.0, 2.0])
    check(tw.gaussian, lazy(noise((3, 12, 10)), (2, 7, 4)), sigmas, radius=3, layout="NHW")
    check(tw.gaussian, lazy(FLOATS), (1.0, 0.5), order=(0, 1))


def test_remap():
    coordinates = (np.dstack(np.indices(IMAGE.shape)) + noise((37, 29, 2)) / 128 - 1).astype("f4")
    check(tw.remap, lazy(FLOATS), lazy(coordinates[::-2], 9))
    check(tw.remap, lazy(FLOATS), np.where(IMAGE[..., None] > 250, np.nan, coordinates))
    source, reads = counted(FLOATS, 10)
    tw.remap(source, coordinates).blocks[0, 0].compute()
    assert sorted(reads) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_line_broadcasts_along_the_last_axis():
    added = tw.fuse(lambda img, line: img + line)
    for image in IMAGE, IMAGE[:1], noise((9, 8, 3)), noise((2, 1, 1, 3)):
        check(added, lazy(image, 5), lazy(noise(image.shape[-1:]), 2))
    check(tw.fuse(lambda img, line: (img + line).max(axis=0)), lazy(), IMAGE[0])
