import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tilewise.library import measures


def by_numpy(labels, img, count=None):
    """The table of one sample. `img` has any channels last."""
    rows = {name: [] for name in measures.OF_SHAPE + measures.OF_VALUES}
    for label in range(1, (int(labels.max(initial=0)) if count is None else count) + 1):
        places, values = np.argwhere(labels == label), img[labels == label]
        area = len(places)
        if not area:
            places, values = np.zeros((1, labels.ndim), int), np.zeros_like(img[(0,) * labels.ndim])
            values = values[None]
        totals = values.sum(0, dtype=float)
        found = (
            area,
            places.sum(0) / (area or np.nan),
            [*places.min(0), *places.max(0) + (area > 0)],
        )
        found += totals, totals / (area or np.nan), values.min(0), values.max(0)
        for column, value in zip(rows.values(), found, strict=True):
            column.append(value)
    return {name: np.array(column) for name, column in rows.items()}


def assert_same(found, expected):
    assert [*found] == [*expected]
    for name, column in found.items():
        assert np.shape(column) == np.shape(expected[name]), name
        np.testing.assert_allclose(np.asarray(column), expected[name], rtol=2e-6, err_msg=name)


def label_images(rng, shape):
    """Noise with gaps in its numbers, blobs, one region, and a chequerboard."""
    yield rng.choice(np.int32([-3, 0, 1, 2, 5, 9]), shape)
    yield ndimage.label(ndimage.uniform_filter(rng.random(shape), 3) > 0.55)[0]
    yield np.ones(shape, np.int32)
    yield ndimage.label(np.indices(shape).sum(0) % 2)[0]


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((37, 53), None, "f4"),
        ((211,), None, "i2"),
        ((5, 9, 11), "DHW", "u1"),
        ((13, 17, 3), None, "u1"),
        ((13, 17, 6), "HWC", "u1"),
    ],
)
def test_regions_equal_numpys(device, shape, layout, dtype):
    rng = np.random.default_rng(0)
    img = (rng.integers(-800, 800, shape) / (8 if dtype == "f4" else 1)).astype("i2").astype(dtype)
    for labels in label_images(rng, shape if layout == "DHW" else shape[:2]):
        table = tw.regions(labels, img, layout=layout, device=device)
        assert_same(table, by_numpy(labels, img))
        assert table["min"].dtype == table["max"].dtype == img.dtype


def test_regions_equal_scikit_images():
    from skimage.measure import regionprops_table

    rng = np.random.default_rng(1)
    img = ndimage.gaussian_filter(rng.random((90, 120)), 2)
    labels = ndimage.label(img > 0.52)[0]
    table = tw.regions(labels, img)
    theirs = regionprops_table(labels, img, ("area", "centroid", "bbox", "intensity_mean"))
    ours = np.column_stack([table[name] for name in ("area", "centroid", "bbox", "mean")])
    np.testing.assert_allclose(ours, np.column_stack([*theirs.values()]), rtol=1e-12)


def test_each_sample_has_a_table(device):
    rng = np.random.default_rng(2)
    labels, img = rng.integers(0, 4, (3, 6, 7), np.uint8), rng.random((3, 2, 6, 7), np.float32)
    labels[1, 0, 0] = 6
    tables = tw.regions(labels, img, layout="NCHW", device=device)
    for n in range(3):
        expected = by_numpy(labels[n], np.moveaxis(img[n], 0, -1), 6)
        assert_same({name: column[n] for name, column in tables.items()}, expected)


def test_one_label_image_serves_a_batch():
    rng = np.random.default_rng(3)
    labels, frames = rng.integers(0, 4, (6, 7)), rng.random((16, 6, 7))
    (means,) = tw.regions(labels, frames, measures="mean", layout="NHW").values()
    np.testing.assert_allclose(means, [ndimage.mean(each, labels, [1, 2, 3]) for each in frames])


def test_totals_outgrow_the_images_type():
    labels = np.ones(9000, np.int32)
    assert tw.regions(labels, np.full(9000, 9, np.float16), measures="sum")["sum"] == 81_000
    assert tw.regions(labels, np.full(9000, 2**62), measures="mean")["mean"] == 2**62


def test_a_nan_spoils_only_its_region():
    table = tw.regions(np.int32([1, 1, 2]), np.float32([1, np.nan, 3]))
    for name in measures.OF_VALUES:
        np.testing.assert_array_equal(table[name], [np.nan, 3])


@pytest.mark.parametrize("shape", [(0, 5), (4, 5)])
def test_without_regions_there_are_no_rows(device, shape):
    table = tw.regions(np.zeros(shape, np.int32), np.zeros(shape, np.float32), device=device)
    assert [each.shape for each in table.values()] == [(0,), (0, 2), (0, 4), *[(0,)] * 4]


def test_count_sets_the_rows():
    labels = np.int32([[1, 2, 3], [3, 3, 0]])
    for count, areas in [(2, [1, 1]), (np.array(4), [1, 1, 3, 0]), (np.int32([1, 3]), [1, 1, 3])]:
        assert tw.regions(labels, count=count, measures="area")["area"].tolist() == areas
    out = np.zeros(3, np.int16)
    assert tw.regions(labels, measures="area", out=out)["area"] is out
    assert out.tolist() == [1, 1, 3]


def test_results_are_the_inputs_kind(device):
    labels = tw.asarray(np.int32([[[1, 2], [0, 2]], [[3, 0], [0, 0]]]), device)
    boxes = tw.regions(labels, measures="bbox", layout="NHW")["bbox"]
    assert isinstance(boxes, tw.Array) and boxes.device is labels.device
    assert np.asarray(boxes)[:, :, 3].tolist() == [[1, 2, 0], [0, 0, 1]]
    assert tw.reduce(boxes, "sum").item() == np.asarray(boxes).sum()


def test_a_new_count_is_not_planned_again():
    labels = np.zeros((30, 40), np.int32)
    tw.regions(labels)
    plans = len(measures._regions._calls._entries)
    for labels[0, 0] in (1, 300, 4000):
        assert len(tw.regions(labels)["area"]) == labels[0, 0]
    assert len(measures._regions._calls._entries) == plans


@tw.fuse
def bright_regions(labels, img, room):
    means = tw.regions(labels, img, count=room, measures="mean")["mean"]
    return means, tw.argwhere(means > 100, size=room, fill_value=-1)


def test_tables_fuse(device):
    labels, img = np.int32([[1, 2], [4, 4]]), np.uint8([[200, 9], [100, 104]])
    means, bright = bright_regions(labels, img, 4, device=device)
    np.testing.assert_array_equal(means, [200, 9, np.nan, 102])
    assert bright.tolist() == [[0], [3], [-1], [-1]]


def test_tables_export_and_check():
    labels, img = np.int32([[1, 2], [4, 4]]), np.uint8([[200, 9], [100, 104]])
    assert tw.export(bright_regions, labels, img, 4, target="metal").launches
    assert tw.export(tw.regions, labels, img, count=4, target="wgsl").launches
    report = tw.check(tw.regions, labels, img)
    assert report.ok
    assert_same(report.result, by_numpy(labels, img))
    assert tw.check(tw.argwhere, labels).ok


@pytest.mark.parametrize("shape", [(700,), (23, 70), (3, 1, 5, 6), (0, 4)])
def test_argwhere_equals_numpys(device, shape):
    noise = np.random.default_rng(4).random(shape)
    for mask in (noise < level for level in (0, 0.03, 0.5, 1)):
        found = tw.argwhere(mask, device=device)
        np.testing.assert_array_equal(found, np.argwhere(mask), strict=True)


def test_argwhere_counts_channels_as_an_axis():
    rgb = np.random.default_rng(5).random((4, 5, 3)) < 0.5
    found = tw.fuse(lambda img: tw.argwhere(img, size=9))(rgb)
    np.testing.assert_array_equal(found, np.argwhere(rgb)[:9])


def test_argwhere_takes_any_values_and_a_size():
    values = np.float32([[0, np.nan, -0.0], [-2, 0, 0.1]]).T
    assert tw.argwhere(values).tolist() == np.argwhere(values).tolist()
    assert tw.argwhere(values, size=2).tolist() == [[0, 1], [1, 0]]
    assert tw.argwhere(values, size=4, fill_value=7).tolist()[2:] == [[2, 1], [7, 7]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: tw.regions(a * 1.0), "must hold integers"),
        (lambda a: tw.regions(a * np.nan), "must hold integers"),
        (lambda a: tw.regions(a, a[1:]), "one size"),
        (lambda a: tw.regions(np.dstack([a, a])), "cannot have channels"),
        (lambda a: tw.regions(a, measures="mean"), "give regions an img"),
        (lambda a: tw.regions(a, measures=["perimeter"]), "takes some of"),
        (lambda a: tw.regions(a, count=-1), "at least 0"),
        (lambda a: tw.regions(a, count=2.5), "whole number"),
        (lambda a: tw.regions(a << 40), "limit"),
        (lambda a: tw.regions(3), "at least one axis"),
        (lambda a: tw.regions(a, 3), "at least one axis"),
        (lambda a: tw.fuse(lambda x: tw.regions(x)["area"])(a), "give count="),
        (lambda a: tw.fuse(lambda x: tw.regions(x, count=x.max())["area"])(a), "give count="),
        (lambda a: tw.fuse(lambda x: tw.argwhere(x))(a), "give size="),
        (lambda a: tw.argwhere(a, fill_value=0.5), "whole number"),
        (lambda a: tw.argwhere(3), "at least one axis"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call(np.ones((3, 4), np.int64))
