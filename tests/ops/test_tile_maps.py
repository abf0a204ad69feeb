"""`tw.map_tiles`, and the large medians that are written with it."""

import dask.array as da
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewise as tw
from tests.call.test_chunks import SmallDevice
from tests.support import hosts
from tests.support.reference import MODES, random_image
from tilewise.ops.tile_map import schedule

NUMPYS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}


def padded(img, widths, mode="reflect", cval=0):
    value = {"constant_values": cval} if mode == "constant" else {}
    return np.pad(
        img, [*widths, *[(0, 0)] * (img.ndim - len(widths))], NUMPYS.get(mode, mode), **value
    )


def medians(img, sizes, **border):
    """Over the leading axes."""
    around = padded(img, [(n // 2, (n - 1) // 2) for n in sizes], **border)
    values = sliding_window_view(around, sizes, range(len(sizes))).reshape(*img.shape, -1)
    middle = np.partition(values, values.shape[-1] // 2)[..., values.shape[-1] // 2]
    return np.where(np.isnan(values).any(-1), np.nan, middle) if img.dtype.kind == "f" else middle


def turned(tile):
    """Each 5x7 tile rotated 180°, less the far corner of its halo of (1, 2) and (3, 0)."""
    result = tw.local((5, 7), tile.dtype)
    for y, x in tw.parallel(5, 7):
        result[y, x] = tile[5 - y, 9 - x] - tile[0, 0] + 2 * tile[-1, -1]
    return result


def rotated_by_numpy(img, **border):
    height, width = img.shape[:2]
    around = padded(img, [(1, 2 + -height % 5), (3, -width % 7)], **border)
    result = np.empty_like(around)
    for y in range(0, height, 5):
        for x in range(0, width, 7):
            tile = around[y : y + 8, x : x + 10]
            result[y : y + 5, x : x + 7] = tile[5:0:-1, 9:2:-1] - tile[0, 0] + 2 * tile[-1, -1]
    return result[:height, :width]


TURNED = {"tile": (5, 7), "halo": ((1, 2), (3, 0))}


@pytest.mark.parametrize("mode", MODES)
def test_tiles_have_their_halo_and_border(device, rng, mode):
    for shape in [(23, 40), (1, 1), (2, 3)]:
        img = rng.integers(-99, 99, shape, np.int32)
        result = tw.map_tiles(turned, img, **TURNED, mode=mode, cval=7, device=device)
        np.testing.assert_array_equal(result, rotated_by_numpy(img, mode=mode, cval=7))


def test_channels_batches_views_and_empty_images(device, rng):
    batch = rng.integers(-99, 99, (2, 11, 32, 3), np.int32)[:, ::-1, ::2]
    out = np.zeros(batch.shape, np.int32)
    tw.map_tiles(turned, batch, **TURNED, out=out, device=device)
    np.testing.assert_array_equal(out, [rotated_by_numpy(each) for each in batch])
    assert tw.map_tiles(turned, batch[0, :0], **TURNED, device=device).shape == (0, 16, 3)


def test_planes_that_are_told_apart(device, rng):
    @tw.fuse
    def swapped(img):
        return tw.map_tiles(turned, [img[..., 1], img[..., 0] + 1], **TURNED)

    img = rng.integers(-99, 99, (9, 12, 2), np.int32)
    expected = rotated_by_numpy(img[..., ::-1] + [0, 1])
    np.testing.assert_array_equal(swapped(img, device=device), expected)


@tw.fuse
def equalised(img, gain, bins: tw.Table):
    def rank_in_tile(tile):
        counts, result = tw.local(4, int), tw.local((8, 16))
        for i in tw.parallel(4):
            counts[i] = 0
        for y, x in tw.parallel(8, 16):
            if tile[y, x] == 0:
                continue
            tw.atomic_add(counts, bins[tile[y, x]], 1)
        for y, x in tw.parallel(8, 16):
            result[y, x] = counts[bins[tile[y, x]]] * gain
        return result

    return tw.map_tiles(rank_in_tile, img, (8, 16))


def test_atomics_numbers_and_tables(device, rng):
    img, bins = rng.integers(0, 8, (16, 16), np.uint8), np.arange(8, dtype=np.int32) // 2
    for gain in (0.5, 3.0):
        counts = [np.bincount(bins[t[t > 0]], minlength=4)[bins[t]] for t in (img[:8], img[8:])]
        result = equalised(img, gain, bins, device=device)
        np.testing.assert_array_equal(result, np.concatenate(counts) * gain)


def test_an_index_outside_an_array_is_clamped(device):
    def stray(tile):
        result = tw.local(16, int)
        for x in tw.parallel(16):
            result[x] = tile[tile[x]]
        return result

    img = np.array([2**31 - 1, -(2**31), 1, 10**6] * 4, np.int32)
    np.testing.assert_array_equal(tw.map_tiles(stray, img, 16, device=device), img[img.clip(0, 15)])


def test_an_unset_index_stays_inside_too():
    def stray(tile):
        large, unset, sevens = tw.local(16, int), tw.local(16, np.uint8), tw.local(256, int)
        for x in tw.parallel(16):
            large[x] = 1 << 20  # in the memory that `unset` takes over
        for x in tw.parallel(256):
            sevens[x] = 7
        for x in tw.parallel(16):
            tile[x] = sevens[unset[x]]
        return tile

    report = tw.check(tw.map_tiles, stray, np.zeros(16, np.int32), 16)
    assert "out of range" not in str(report) and (report.result == 7).all()


def test_a_tile_decides_what_runs(device):
    def raised(tile):
        if tile[0]:
            step = tile[1]
        else:
            return tile
        if tile[2] == 0:
            return tile
        while tile[0] < 50:
            for x in tw.parallel(4):
                tile[x] += step
        return tile

    result = tw.map_tiles(
        raised, np.array([0, 1, 2, 3, 4, 20, 0, 7, 8, 9, 10, 11]), 4, device=device
    )
    assert result.tolist() == [0, 1, 2, 3, 4, 20, 0, 7, 53, 54, 55, 56]


@tw.fuse
def _plus_sizes(img):
    half = img[::2]
    sizes = 100 * img.shape[0] + half.shape[0]

    def added(tile):
        for x in tw.parallel(4):
            tile[x] += sizes
        return tile

    return tw.map_tiles(added, half, 4)


@tw.fuse
def _plus_length(img):
    (length,) = img.shape

    def added(tile):
        for x in tw.parallel(4):
            tile[x] += length
        return tile

    return tw.map_tiles(added, img, 4)


def test_a_tile_sees_sizes(device):
    for length in 9, 12:
        result = _plus_sizes(np.zeros(length, np.int32), device=device)
        assert result.tolist() == [100 * length + (length + 1) // 2] * ((length + 1) // 2)


@pytest.mark.parametrize("function", [_plus_sizes, _plus_length])
def test_a_tile_is_not_told_the_size_of_a_chunk(function):
    with pytest.raises(tw.ArgumentError, match="cannot be run in chunks"):
        function(da.zeros(16, np.int32, chunks=8))


def test_check_finds_iterations_that_race():
    def racing(tile):
        for x in tw.parallel(7):
            tile[x] = tile[x + 1]
        return tile

    report = tw.check(tw.map_tiles, racing, np.arange(8, dtype=np.float32), 8)
    assert {fault.kind for fault in report.faults} == {"race"}


def _writes_outside_a_loop(tile):
    tile[0] = 1
    return tile


def _carries_a_sum(tile):
    total = 0
    for x in tw.parallel(4):
        total += tile[x]
    for x in tw.parallel(4):
        tile[x] = total
    return tile


def _breaks(tile):
    for x in tw.parallel(4):
        if tile[x]:
            break
    return tile


def _nests(tile):
    for _ in tw.parallel(2):
        for x in tw.parallel(4):
            tile[x] = 0
    return tile


def _asks_its_position(tile):
    for x in tw.parallel(4):
        tile[x] = tw.position()[0]
    return tile


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (_writes_outside_a_loop, "written only inside"),
        (_carries_a_sum, "each iteration has its own"),
        (_breaks, "no `break`"),
        (_nests, "do not nest"),
        (_asks_its_position, "sees only its tile"),
        (lambda tile: tile[0], "must return a whole tw.local array"),
        (lambda tile: tw.local(5), r"of the tile's shape, \(4,\)"),
        (lambda tile: tw.local(4), "never writes"),
        (lambda tile: tile.reshape(3), "cannot take"),
    ],
)
def test_mistakes_are_explained(function, words):
    with pytest.raises(tw.LanguageError, match=words):
        tw.map_tiles(function, np.ones(8, np.float32), 4)


@pytest.mark.parametrize("geometry", [(0, 0), (2.5, 0), ((2, 2), 0), (4, -1), (4, [(1, 2, 3)])])
def test_bad_tiles_are_refused(geometry):
    with pytest.raises((tw.ArgumentError, tw.ArgumentTypeError), match="map_tiles"):
        tw.map_tiles(lambda tile: tile, np.ones(8, np.float32), *geometry)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_chunks_keep_the_tiles_where_they_were(rng, mode):
    img = rng.integers(-99, 99, (83, 101), np.int32)
    lazy = da.from_array(img, (17, 23))
    result = tw.map_tiles(turned, lazy, **TURNED, mode=mode)
    np.testing.assert_array_equal(result.compute(), rotated_by_numpy(img, mode=mode))


def test_an_image_too_large_for_the_device_goes_in_strips(rng):
    img, small = rng.integers(-99, 99, (200, 60), np.int32), SmallDevice(40_000)
    result = tw.map_tiles(turned, img, **TURNED, device=small)
    np.testing.assert_array_equal(result, rotated_by_numpy(img))
    assert small.allocations > 4


def test_chunks_of_a_fused_function(rng):
    @tw.fuse
    def twice(img, bins: tw.Table):
        return equalised(tw.erode(img, 3), 2.0, bins) - img

    img, bins = rng.integers(0, 8, (50, 70), np.uint8), np.arange(8, dtype=np.int32) // 2
    np.testing.assert_array_equal(twice(da.from_array(img, 20), bins).compute(), twice(img, bins))


def _hard_images(rng, shape):
    """Medians that lie far from their tile's, at its very ends, and among many equal values."""
    y, x = np.indices(shape)
    noise = rng.random(shape)
    return [noise, (y + 2 * x + 9 * noise) / 500, x > 37, y * x < 90, x * 0, (x + y) % 2]


@pytest.mark.parametrize(("dtype", "sizes"), [("u1", (13, 13)), ("i1", (5, 40)), ("f4", (34, 19))])
def test_a_median_of_any_picture(device, rng, dtype, sizes):
    img = (np.stack(_hard_images(rng, (45, 70)), -1) * 255).astype("i2").astype(dtype)
    result = tw.median(img, sizes, layout="HWC", device=device)
    np.testing.assert_array_equal(result, medians(img, sizes))


@pytest.mark.parametrize("sizes", [(255, 257), (256, 17), (17, 3900)])
def test_a_median_of_bytes_whose_counts_fill_their_bits(rng, sizes):
    y, x = np.indices((300, 290))
    for img in (y * 0 + 255, (y + x) * 255 // 590, (y > 150) * 255, rng.integers(0, 256, y.shape)):
        result = tw.median(img.astype("u1"), sizes, mode="nearest")
        around = padded(img, [(n // 2, (n - 1) // 2) for n in sizes], "nearest")
        for top, left in rng.integers(0, 290, (12, 2)):
            values = np.sort(around[top : top + sizes[0], left : left + sizes[1]], None)
            assert result[top, left] == values[len(values) // 2]


@pytest.mark.parametrize(
    ("shape", "sizes", "layout"), [((700,), (301,), "W"), ((4, 9, 40), (7, 6, 5), "DHW")]
)
def test_a_large_median_of_a_signal_and_a_volume(device, rng, shape, sizes, layout):
    img = random_image(rng, shape, "i2")
    result = tw.median(img, sizes, layout=layout, mode="wrap", device=device)
    np.testing.assert_array_equal(result, medians(img, sizes, mode="wrap"))


def test_nan_of_either_sign_stays_in_its_windows(device, rng):
    img = random_image(rng, (45, 70, 6), "f4")
    img[5, 5, 0], img[30, 50, 1] = np.nan, -np.nan
    result = tw.median(img, (34, 19), layout="HWC", device=device)
    np.testing.assert_array_equal(result, medians(img, (34, 19)))


def test_a_large_median_passes_the_check_and_runs_in_chunks(rng):
    img = random_image(rng, (70, 90), "u1")
    report = tw.check(tw.median, img, 35)
    assert report.ok, report
    np.testing.assert_array_equal(report.result, medians(img, (35, 35)))
    tall = np.tile(img, (5, 1))
    lazy = tw.median(da.from_array(tall, (100, -1)), 13)
    np.testing.assert_array_equal(lazy.compute(), tw.median(tall, 13))


def test_more_tiles_than_there_is_device_memory_for_at_once(device, rng):
    def spacious(tile):
        room = tw.local((1 << 22, 2), int)
        for x in tw.parallel(4):
            room[(1 << 22) - 1 - x * 1000, 1], room[x, 0] = tile[x], 0
        for x in tw.parallel(4):
            tile[x] = room[(1 << 22) - 1 - (3 - x) * 1000, 1]
        return tile

    signal = rng.integers(99, size=44, dtype=np.int32)
    result = tw.map_tiles(spacious, signal, 4, device=device)
    np.testing.assert_array_equal(result, signal.reshape(-1, 4)[:, ::-1].ravel())


@pytest.mark.parametrize("language", ["wgsl", "metal"])
def test_an_exported_median_serves_other_sizes(rng, language, monkeypatch):
    monkeypatch.setattr(schedule, "SPILL_BYTES", 1 << 19)  # so that it takes several launches
    exported = tw.export(tw.median, np.zeros((480, 640, 3), "u1"), 35, target=language)
    img = random_image(rng, (70, 37, 3), "u1")
    run = getattr(hosts, f"run_{language}")
    result = run(exported, {"img": img}, height=70, width=37)["result"]
    np.testing.assert_array_equal(result, medians(img, (35, 35)))
