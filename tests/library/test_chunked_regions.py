"""`label` and `regions` on Dask arrays equal those of the whole array."""

import weakref

import dask
import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tilewise.library.chunked_labels import label_in_chunks


def random_chunks(rng, shape):
    """Uneven ones, some of one pixel and some empty."""
    return [tuple(np.diff([0, *np.sort(rng.integers(0, n + 1, 2)), n]).tolist()) for n in shape]


def assert_same_tables(lazy, whole):
    (found,) = dask.compute(lazy)
    assert [*found] == [*whole]
    for name, column in whole.items():
        assert lazy[name].dtype == column.dtype
        np.testing.assert_array_equal(found[name], column, name, strict=True)


@pytest.mark.parametrize(("connectivity", "count"), [(1, 4), (2, 1)])
def test_a_diagonal_joins_across_the_corners_of_chunks(connectivity, count):
    for mask in np.eye(4, dtype=bool), np.eye(4, dtype=bool)[::-1]:
        labels, found = dask.compute(*tw.label(da.from_array(mask, 2), connectivity))
        assert found == count == labels.max()


def scipys_label(mask, connectivity, layout):
    structure = ndimage.generate_binary_structure(mask.ndim, connectivity)
    labels, count = ndimage.label(mask, structure) if mask.size else (mask.astype(np.int32), 0)
    return labels, np.array(count, np.int32)


@pytest.mark.parametrize("shape", [(40,), (17, 23), (6, 7, 9)])
def test_chunks_of_any_size_are_joined(shape):
    """SciPy labels the chunks too, since each odd shape would be compiled for."""
    rng, layout = np.random.default_rng(0), "DHW"[-len(shape) :]
    label = tw.fuse(chunked=lambda _, **given: label_in_chunks(scipys_label, **given))(
        lambda mask, connectivity: mask
    )
    for connectivity in range(1, len(shape) + 1):
        chunks = random_chunks(rng, shape)
        for mask in (rng.random(shape) < share for share in (0, 0.15, 0.35, 0.6, 1)):
            lazy = label(da.from_array(mask, chunks), connectivity, layout=layout)
            expected = scipys_label(mask, connectivity, layout)
            for found, each in zip(dask.compute(*lazy), expected, strict=True):
                np.testing.assert_array_equal(found, each, strict=True)


def test_a_volume_has_scipys_labels():
    mask = np.random.default_rng(4).random((8, 10, 12)) < 0.3
    labels, _ = tw.label(da.from_array(mask, (4, 5, 6)), layout="DHW")
    np.testing.assert_array_equal(labels, ndimage.label(mask)[0])


def test_samples_and_channels_are_labelled_apart():
    masks = np.random.default_rng(1).random((3, 8, 10, 2)) < 0.5
    lazy = tw.label(da.from_array(masks, (2, 4, 5, 2)), dtype=np.uint8)
    for found, expected in zip(dask.compute(*lazy), tw.label(masks, dtype=np.uint8), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "of_img", "layout", "dtype"),
    [
        ((20, 24), (20, 24), None, "f4"),
        ((6, 8, 9), (6, 8, 9), "DHW", "i2"),
        ((8, 10), (4, 2, 8, 10), "NCHW", "u1"),
    ],
)
def test_regions_are_the_whole_arrays(shape, of_img, layout, dtype):
    rng = np.random.default_rng(2)
    labels = rng.choice(np.int32([-1, 0, 1, 2, 4, 7]), shape)
    img = rng.integers(0, 200, of_img).astype(dtype)
    lazy = da.from_array(labels, 4), da.from_array(img, random_chunks(rng, of_img))
    for count in None, 5:
        table = tw.regions(*lazy, count=count, layout=layout)
        assert_same_tables(table, tw.regions(labels, img, count=count, layout=layout))
    assert table["area"].shape[-1] == 5


def test_an_empty_array_has_no_regions():
    labels, count = tw.label(da.zeros((0, 6), dtype=bool, chunks=3))
    assert labels.compute().shape == (0, 6)
    assert_same_tables(tw.regions(labels, count=count), tw.regions(np.zeros((0, 6), np.int32)))


def test_few_chunks_are_held_at_once():
    img, held, most = np.random.default_rng(3).random((48, 48), np.float32), [], []

    def read(block_id=None):
        y, x = (4 * each for each in block_id)
        chunk = img[y : y + 4, x : x + 4].copy()
        held.append(weakref.ref(chunk))
        most.append(sum(each() is not None for each in held))
        return chunk

    lazy = da.map_blocks(read, chunks=((4,) * 12,) * 2, meta=img[:0, :0])
    labels, count = tw.label(lazy > 0.5)
    table = tw.regions(labels, lazy, count=count, measures=("bbox", "max"))
    assert not held
    with dask.config.set(scheduler="synchronous"):
        whole = tw.regions(tw.label(img > 0.5)[0], img, measures=("bbox", "max"))
        assert_same_tables(table, whole)
    assert max(most) < 12


def test_a_mask_that_changes_between_readings_is_refused():
    values = iter([True, False])
    mask = da.map_blocks(lambda: np.full(4, next(values)), chunks=((4,),), meta=np.ones(0, bool))
    with pytest.raises(tw.Error, match="has changed"):
        tw.label(mask)[0].compute()


def test_a_function_can_bring_its_own_chunked_form():
    def in_chunks(function, img, gain, layout):
        assert layout == "HW"
        return img.cumsum(0) * gain

    @tw.fuse(chunked=in_chunks)
    def totals(img, gain=2):
        return np.cumsum(img, 0) * gain

    img = np.arange(12).reshape(4, 3)
    np.testing.assert_array_equal(totals(da.from_array(img, 2)), totals(img))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: tw.label(a, 0), "connectivity"),
        (lambda a: tw.label(a, out=np.zeros((4, 6))), "out= cannot"),
        (lambda a: tw.label(da.stack([a, a])), "layout="),
        (lambda a: tw.label(a, layout="DHW"), "does not fit"),
        (lambda a: tw.regions(a * 0.5), "must hold integers"),
        (lambda a: tw.regions(a, a[1:]), "one size"),
        (lambda a: tw.regions(a[a[:, 0] > 0]), "unknown"),
        (lambda a: tw.argwhere(a), "dask.array.argwhere"),
    ],
)
def test_mistakes_are_named_before_anything_runs(call, message):
    with pytest.raises(tw.Error, match=message):
        call(da.ones((4, 6), dtype=np.int32, chunks=2))
