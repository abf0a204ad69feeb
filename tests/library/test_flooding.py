"""Reconstruction and the watershed, against scikit-image and against the stated rule for ties."""

import itertools

import numpy as np
import pytest
from scipy import ndimage
from skimage import morphology, segmentation

import tilewise as tw
from tests.conftest import DEVICES, usable
from tests.library.test_labels import spiral
from tests.support import hosts

SHAPE = (37, 90)
_QUICK = "cpu", "cuda", "metal", "simulator", "guarded"


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture(params=[each for each in DEVICES if each in _QUICK] or ["cpu"])
def place(request):
    """Software GPUs take half a minute to compile these sweeps, and so run only the export."""
    return usable(request.param)


def masks(rng, shape):
    chequers = np.indices(shape).sum(0) % 2 == 0
    found = [np.ones(shape, bool), np.zeros(shape, bool), chequers, rng.random(shape) < 0.75]
    return np.stack([*found, *([spiral(*shape)] if len(shape) == 2 else [])])


def markers_in(rng, shape, count=4):
    markers = np.zeros(shape, np.int32)
    for sample in markers:
        sample.flat[rng.choice(sample.size, count, replace=False)] = [-7, *range(2, count + 1)]
        sample.flat[0] = 99
    return markers


def batch_of(rank):
    return "N" + "DHW"[-rank:]


def reconstructed(seed, mask, method="dilation", connectivity=3):
    footprint = ndimage.generate_binary_structure(seed.ndim, connectivity)
    clipped = (np.minimum if method == "dilation" else np.maximum)(seed, mask)
    return morphology.reconstruction(clipped, mask, method, footprint).astype(mask.dtype)


def by_the_rule(img, markers, mask, connectivity=1):
    """The docstring of `tw.watershed`, in plain Python."""
    offsets = sorted(itertools.product((-1, 0, 1), repeat=img.ndim), key=np.count_nonzero)
    offsets = [each for each in offsets if 0 < np.count_nonzero(each) <= connectivity]
    ground = np.where(mask, img, 1e9)
    level = reconstructed(np.where(markers, ground, 1e9), ground, "erosion", connectivity)
    inside = {*map(tuple, np.argwhere(mask).tolist())}
    around = {
        p: [q for o in offsets if (q := tuple(map(sum, zip(p, o, strict=True)))) in inside]
        for p in inside
    }
    lowest = {p: min((level[q] for q in around[p]), default=1e9) for p in inside}
    source = {p: p for p in inside if markers[p]}
    for p in inside - source.keys():
        if lowest[p] < level[p]:
            source[p] = min(around[p], key=lambda q: (level[q], lowest[q]))
    front = {*source}
    while front:
        front = {q for p in front for q in around[p] if level[q] == level[p]} - source.keys()
        source |= {
            p: next(q for q in around[p] if q in source and level[q] == level[p]) for p in front
        }
    labels = np.zeros_like(markers)
    for p, end in source.items():
        while source[end] != end:
            end = source[end]
        labels[p] = markers[end]
    return labels


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        (SHAPE, "f4", {}),
        (SHAPE, "u1", {"method": "erosion", "connectivity": 1}),
        ((6, 7, 9), "i2", {"connectivity": 2}),
    ],
)
def test_reconstruction_is_scikit_images(place, rng, shape, dtype, options):
    walls = masks(rng, shape)
    mask = np.where(walls, rng.uniform(50, 99, walls.shape), 9)
    seed = np.where(markers_in(rng, walls.shape), 80, rng.uniform(0, 20, walls.shape))
    seed, mask = ((100 - each if "method" in options else each) for each in (seed, mask))
    seed, mask = ((each - 60 * (dtype != "u1")).astype(dtype) for each in (seed, mask))
    found = tw.reconstruct(seed, mask, layout=batch_of(len(shape)), device=place, **options)
    same(found, np.stack([reconstructed(*e, **options) for e in zip(seed, mask, strict=True)]))


def test_a_mask_of_bools_keeps_its_seeded_regions(rng):
    mask, seed = rng.random((9, 40, 2)) < 0.4, rng.random((9, 40)) < 0.05
    expected = [reconstructed(seed, mask[..., channel]) for channel in (0, 1)]
    same(tw.reconstruct(seed, mask, layout="HWC"), np.stack(expected, -1))
    same(tw.reconstruct(~seed, ~mask[..., 0], "erosion"), ~expected[0])


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_nan_is_a_wall(dtype):
    seed = np.array([np.inf, np.nan, 0, 0, -np.inf, -3], dtype)
    mask = np.array([np.inf, 4, 5, np.nan, 6, 6], dtype)
    same(tw.reconstruct(seed, mask), np.array([np.inf, 4, 4, np.nan, -3, -3], dtype))


@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_integers_keep_every_bit(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    seed = np.array([high, low, low, low], dtype)
    mask = np.array([high, high - 1, low + 1, high], dtype)
    same(tw.reconstruct(seed, mask), np.array([high, high - 1, low + 1, low + 1], dtype))


def assert_is_scikit_images(place, rng, shape, connectivity):
    mask = masks(rng, shape)
    img = rng.permutation(mask.size).reshape(mask.shape).astype(np.float32) - 99
    markers, options = markers_in(rng, mask.shape), {"connectivity": connectivity}
    found = tw.watershed(img, markers, mask, layout=batch_of(len(shape)), device=place, **options)
    for labels, *sample, inside in zip(found, img, markers, mask, strict=True):
        same(labels, segmentation.watershed(*sample, mask=inside, **options))


def test_with_distinct_values_the_watershed_is_scikit_images(place, rng):
    assert_is_scikit_images(place, rng, SHAPE, 1)


def test_volumes_are_flooded_too(rng):
    assert_is_scikit_images("cpu", rng, (6, 7, 9), 2)


@pytest.mark.parametrize("levels", [1, 3])
def test_ties_follow_the_rule(place, rng, levels):
    mask = masks(rng, SHAPE)
    img, markers = np.float32(rng.integers(0, levels, mask.shape)), markers_in(rng, mask.shape, 2)
    found = tw.watershed(img, markers, mask, layout="NHW", device=place)
    same(found, np.stack([*map(by_the_rule, img, markers, mask)]))


def test_a_marker_on_the_edge_is_not_its_own_neighbour():
    img, markers = np.full((5, *SHAPE), 8, np.float32), np.zeros((5, *SHAPE), np.int32)
    img[0, 1, :4], markers[0, 1, :4] = (5, 7, 5, 5), (1, 0, 0, 2)
    assert tw.watershed(img, markers, img > 0, layout="NHW")[0, 1, 1] == 2


def test_diagonals_channels_and_the_highest_value(rng):
    img = rng.integers(253, 256, (9, 80, 2), np.uint8)
    markers = markers_in(rng, (1, 9, 80), 2)[0].astype(np.int8)
    found = tw.watershed(img, markers, connectivity=2, layout="HWC", mode="wrap")
    expected = [by_the_rule(img[..., n], markers, markers < 100, 2) for n in (0, 1)]
    same(found, np.stack(expected, -1))


def test_nan_is_flooded_last_and_the_zeros_are_level():
    img = np.float32([0, np.nan, np.inf, 0, -0.0, -0.0, -0.0, 0, 0, 0])
    markers = np.int32([1, 0, 0, 2, 0, 0, 0, 0, 3, 0])
    same(tw.watershed(img, markers), np.int32([1, 1, 2, 2, 2, 2, 3, 3, 3, 3]))


def test_touching_discs_are_parted_at_their_neck():
    @tw.fuse
    def parted(distances, markers):
        return tw.watershed(-distances, markers, distances > 0)

    y, x = np.indices((41, 70))
    mask = (np.hypot(y - 20, x - 20) < 18) | (np.hypot(y - 20, x - 49) < 18)
    markers = np.zeros(mask.shape, np.int32)
    markers[20, 20], markers[20, 49] = 1, 2
    distances = np.float32(ndimage.distance_transform_edt(mask))
    same(parted(distances, markers), np.int32(mask * (1 + (x > 34))))


def test_empty_images():
    img = np.zeros((0, 5), np.float32)
    assert tw.reconstruct(img, img).shape == (0, 5)
    assert tw.watershed(img, np.int32(img)).shape == (0, 5)


def test_mistakes_are_named():
    img, markers = np.zeros((4, 5), np.float32), np.zeros((4, 5), np.int32)
    for call, message in [
        (lambda: tw.watershed(img, img), "markers must hold integers"),
        (lambda: tw.watershed(img, 3), "must be an image"),
        (lambda: tw.watershed(img, markers, 1), "must be an image"),
        (lambda: tw.watershed(img, markers[:3]), "shape"),
        (lambda: tw.watershed(img, markers, connectivity=0), "connectivity"),
        (lambda: tw.reconstruct(img, img, "opening"), "method"),
        (lambda: tw.reconstruct(0, img), "must be an image"),
    ]:
        with pytest.raises(tw.Error, match=message):
            call()


def test_they_pass_the_check_and_export(rng):
    img, markers = np.float32(rng.integers(0, 2, (5, 150))), markers_in(rng, (1, 5, 150), 1)[0]
    assert tw.check(tw.watershed, img[0, :20], markers[0, :20]).ok
    exported = tw.export(tw.watershed, img[:4, :9], markers[:4, :9], target="wgsl")
    found = hosts.run_wgsl(exported, {"img": img, "markers": markers}, height=5, width=150)
    same(found["result"], by_the_rule(img, markers, img < 9))
