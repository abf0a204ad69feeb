"""A stage of a fused function is what it would be if stored, but for its fraction."""

import numpy as np
import pytest
import scipy.ndimage as ndi

import tilewise as tw

PALETTE = np.random.default_rng(1).integers(0, 1000, 256, np.int32)


def test_an_average_of_bools_is_a_bool(device):
    mask = np.zeros((7, 7), bool)
    mask[3, 3] = mask[:3, :2] = True
    result = tw.fuse(lambda m: tw.where(tw.box(m, 3), 1, 0))(mask, device=device)
    np.testing.assert_array_equal(result, ndi.uniform_filter(mask * 1.0, 3) > 0.5)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2"])
def test_a_stage_saturates(device, rng, dtype):
    limits = np.iinfo(dtype)
    img = rng.choice([limits.min, limits.max], (12, 40)).astype(dtype)
    sharp = np.clip(3.0 * img - 2 * ndi.gaussian_filter(img * 1.0, 1), limits.min, limits.max)
    result = tw.fuse(lambda a: tw.box(tw.unsharp(a, 1, 2.0), 3))(img, device=device)
    np.testing.assert_allclose(result, ndi.uniform_filter(sharp, 3), atol=0.52)


@pytest.mark.parametrize(
    "change", [lambda a: ~a, lambda a: np.where(a > 9, a, 0), lambda a: 255 - tw.box(a, 1)]
)
def test_what_its_type_holds_keeps_that_type(device, rng, change):
    img, cube = rng.integers(0, 256, (6, 7, 3), np.uint8), tw.Cube(curves=[[1, 1, 1], [0, 0.2, 0]])
    for stage in (lambda a: tw.grade(a, cube), lambda a: tw.unsharp(a, 1, 3.0)):
        result = tw.fuse(lambda a: stage(change(a)))(img, device=device)  # noqa: B023
        assert result.dtype == np.uint8
        np.testing.assert_allclose(result, stage(change(img)) * 1.0, atol=1)
    with pytest.raises(tw.ArgumentError, match="widened"):
        tw.fuse(lambda a: tw.grade(a + 9, cube))(img)


def test_a_border_value_saturates_too(device):
    img = np.ones((4, 9), "u1")
    result = tw.fuse(lambda a: tw.dilate(a, 3, mode="constant", cval=300) + 1)(img, device=device)
    assert (result[0, 0], result[1, 1]) == (256, 2)


def test_a_stage_keeps_its_fraction(device):
    signal = np.array([0, 0, 1, 0, 0], "u1")
    result = tw.fuse(lambda a: tw.box(a, 3) * 3)(signal, device=device)
    np.testing.assert_allclose(result, [0, 1, 1, 1, 0], rtol=1e-6)


@tw.stencil
def _through_table(img, table: tw.Table):
    return table[img[0, 1]] + img[0, 0] // 1


@tw.stencil
def _bits_of_median(img):
    return sorted([img[0, -1], img[0, 0], img[0, 1]])[1] >> 2


@pytest.mark.parametrize(
    "use",
    [
        lambda g: g & 15,
        lambda g: (g // 2 + 1) >> 1,
        lambda g: g % 7,
        lambda g: ~g,
        lambda g: g == 128,
        lambda g: g.astype(np.uint8),
        lambda g: np.maximum(g, 100) ^ 1,
        lambda g: tw.lookup(PALETTE, g),
        lambda g: _through_table(g, PALETTE),
        _bits_of_median,
        lambda g: tw.tile_reduce(g, 4, "xor"),
        lambda g: tw.scan(g, "or", axis=1),
        lambda g: tw.integral(g, dtype=np.int32),
        lambda g: g.max() & 63,
        lambda g: tw.lookup(PALETTE, np.maximum(g, 9)),
        lambda g: tw.map_tiles(lambda tile: tile, g, 4),
    ],
)
@pytest.mark.parametrize("shape", [(12, 40), (12, 40, 3)])
def test_a_stage_is_rounded_where_an_integer_is_needed(device, rng, use, shape):
    img = rng.integers(0, 256, shape, np.uint8)
    stored = np.rint(ndi.uniform_filter(img * 1.0, 3, axes=(0, 1))).astype(np.uint8)
    result = tw.fuse(lambda a: use(tw.box(a, 3)))(img, device=device)
    assert result.dtype.kind != "f"
    np.testing.assert_array_equal(result, use(stored))


@tw.stencil
def _local_contrast(img, means: tw.Table):
    y, x = tw.position()
    return img[0, 0] - means[y // 4, x // 4]


def _tile_means(img, layout):
    """Repeated to the image's size."""
    for axis in map(layout.index, "HW"):
        starts = np.arange(0, img.shape[axis], 4)
        img = np.repeat(np.add.reduceat(img, starts, axis) / 4, 4, axis)
    return img


@pytest.mark.parametrize(
    "layout", ["HW", "NHW", "CHW", "HWC", "NHWC", "NCHW", "NNHW", "HWN", "HCW"]
)
def test_each_sample_reads_its_own_table(device, rng, layout):
    img = rng.random([{"H": 12, "W": 12}.get(letter, 3) for letter in layout], np.float32)
    flattened = tw.fuse(lambda a: _local_contrast(a, tw.tile_reduce(a, 4, "mean")))
    result = flattened(img, layout=layout, device=device)
    np.testing.assert_allclose(result, img - _tile_means(img, layout), atol=1e-6)


def test_a_table_with_one_number_or_one_row_for_each_sample(device, rng):
    @tw.stencil
    def levelled(img, means: tw.Table, columns: tw.Table):
        return img[0, 0] - means[0] + columns[len(columns) - 1]

    batch = rng.random((4, 5, 6), np.float32)
    fused = tw.fuse(lambda a: levelled(a, a.mean(axis=(1, 2)), a.max(axis=1)))
    wanted = batch - batch.mean((1, 2), keepdims=True) + batch.max(1, keepdims=True)[..., -1:]
    np.testing.assert_allclose(fused(batch, layout="NHW", device=device), wanted, atol=1e-6)


def test_a_shape_with_channels_first_cannot_size_a_position():
    @tw.stencil
    def last(img, table: tw.Table):
        return img[0, 0] + table[table.shape[0] - 1, table.shape[1] - 1]

    with pytest.raises(tw.LanguageError, match="channels before"):
        tw.fuse(lambda a: last(a, tw.tile_reduce(a, 2, "max")))(np.ones((3, 8, 8)), layout="CHW")


def test_an_index_for_every_axis_reads_any_sample(device, rng):
    @tw.stencil
    def corner(img, table: tw.Table):
        return img[0, 0] * 0 + table[1, 2, 0, 1]

    batch = rng.random((3, 3, 8, 8), np.float32)
    fused = tw.fuse(lambda a: corner(a, tw.tile_reduce(a, 4, "max")))
    assert (fused(batch, layout="NCHW", device=device) == batch[1, 2, :4, 4:].max()).all()


def test_each_sample_is_filtered_by_its_own_weights(device, rng):
    batch = rng.random((3, 6, 6), np.float32)
    fused = tw.fuse(lambda a: tw.correlate(a, tw.tile_reduce(a, 2, "max")))
    wanted = [ndi.correlate(each, each.reshape(3, 2, 3, 2).max((1, 3))) for each in batch]
    np.testing.assert_allclose(fused(batch, layout="NHW", device=device), wanted, rtol=1e-5)


def test_the_differences_of_bools_are_bools(rng):
    masks = rng.random((4, 5, 3)) > 0.5
    np.testing.assert_array_equal(tw.fuse(lambda m: np.diff(m))(masks), np.diff(masks), strict=True)
