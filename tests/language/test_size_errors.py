"""Mistakes with sizes get an error that shows a way out, and that way works."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw

GREY = np.random.default_rng(0).random((12, 14), np.float32)
BATCH = np.random.default_rng(1).random((3, 6, 7, 3), np.float32)
FLIPS = np.array([True, False, True])


def unpacked(img):
    height, _, _ = img.shape
    return img[:height]


def halved(img):
    return tw.resize(img, (img.shape[0] / 2, img.shape[1] / 2))


def flipped(images, flips: tw.Table):
    return np.where(flips[:, None, None, None], images[:, :, ::-1], images)


def cropped(images, tops: tw.Table):
    return images[:, tops[0] : tops[0] + 3]


@tw.stencil
def sampled(img):
    return img.sample(1.5, 2)


@tw.stencil
def method_by_position(img):
    return img.sample(1.5, 2, "cubic")


@pytest.mark.parametrize(
    ("function", "args", "words"),
    [
        (unpacked, [BATCH[0]], r"\.shape is its spatial size.*np\.size"),
        (lambda x: x[: x.shape[2]], [BATCH], r"\.shape is its spatial size.*np\.size"),
        (halved, [GREY], "shape takes integers.*//"),
        (lambda x: sampled(x, shape=(x.shape[0] / 2, 3)), [GREY], "in shape must be.*//"),
        (lambda x: method_by_position(x), [GREY], "write method='cubic'"),
        (lambda x, size: tw.resize(x, size), [GREY, [4, 5]], r"pass a tuple.*tw\.Shape"),
        (lambda x, size: sampled(x, shape=size), [GREY, [4, 5]], r"pass a tuple.*tw\.Shape"),
        (flipped, [BATCH, FLIPS], "from sample to sample.*without an annotation"),
        (cropped, [BATCH, np.arange(3)], r'img\.at.*tw\.position\("N"\)'),
        (lambda x: x.sample(1.5, 2.5), [GREY], r"no \.sample.*@tw\.stencil"),
        (lambda x: x.permute(0, 3, 1, 2), [BATCH], r"no \.permute.*np\.transpose"),
        (lambda images: np.hstack(images), [[GREY, GREY[:, 2:]]], r"\*images"),
    ],
)
def test_the_way_out_is_named(function, args, words):
    with pytest.raises(tw.Error, match=words):
        tw.fuse(function)(*args)


def test_sigmas_for_each_sample_need_a_radius():
    with pytest.raises(tw.ArgumentError, match=r"3 entries.*radius="):
        tw.gaussian(BATCH, np.float32([1, 2, 3]))


@pytest.mark.parametrize("is_warm", [False, True])
def test_slices_that_differ_are_shown_in_their_line(is_warm):
    @tw.fuse
    def pairs(img):
        return img[::2] + img[1::2]

    if is_warm:
        pairs(GREY)
    with pytest.raises(tw.ArgumentError) as caught:
        pairs(GREY[1:])
    message = str(caught.value)
    sizes, marks = re.findall(r"(\d) x 14 pixels", message), re.findall(r"\^+", message)
    assert dict(zip(sizes, map(len, marks), strict=True)) == {"6": 8, "5": 9}
    assert "return img[::2] + img[1::2]" in message


@pytest.mark.parametrize(
    ("function", "args"), [(tw.pyr_down, []), (tw.remap, [np.ones((5, 6, 2))])]
)
def test_a_function_with_a_size_of_its_own_refuses_another(function, args):
    with pytest.raises(
        tw.ArgumentError, match=rf"^{function.__name__} works out.*leave shape= out"
    ):
        function(GREY, *args, shape=(3, 3))


def test_the_ways_out_work():
    assert_array_equal(tw.fuse(lambda x: x[:, : np.size(x, 1) // 2])(BATCH), BATCH[:, :3])
    flips = FLIPS[:, None, None, None]
    result = tw.fuse(lambda x, flips: np.where(flips, x[:, :, ::-1], x))(BATCH, flips)
    assert_array_equal(result, flipped(BATCH, FLIPS))
    joined = tw.fuse(lambda *images: np.hstack(images))(GREY, GREY[:, 2:])
    assert_array_equal(joined, np.hstack([GREY, GREY[:, 2:]]))


def test_a_float64_matrix_as_a_table_leaves_the_function_in_float32():
    @tw.fuse
    def doubled(img, matrix: tw.Table):
        return tw.warp(img, matrix) * 2

    result = doubled(GREY, np.eye(3))
    assert result.dtype == np.float32
    assert_array_equal(result, GREY * 2)


def test_a_pyramid_keeps_its_own_mode_as_a_stage():
    inherited = tw.fuse(lambda x: tw.pyr_down(x))(GREY, mode="wrap")
    given = tw.fuse(lambda x: tw.pyr_down(x, mode="wrap"))(GREY)
    assert_allclose(inherited, tw.pyr_down(GREY), rtol=1e-6)
    assert_allclose(given, tw.pyr_down(GREY, mode="wrap"), rtol=1e-6)
    assert not np.allclose(inherited, given)


def test_dask_coordinates_stay_lazy_as_an_image():
    da = pytest.importorskip("dask.array")
    places = np.random.default_rng(2).uniform(0, 7, (8, 8, 2)).astype(np.float32)
    looked_up = tw.stencil(lambda places, img: img.sample(*places[0, 0]))
    for img in GREY, BATCH[0]:
        result = looked_up(da.from_array(places, (4, 4, 2)), img)
        assert result.chunksize[:2] == (4, 4)
        assert_allclose(result.compute(), tw.remap(img, places), atol=1e-6)
