"""An image is computed at its own size, with its own borders, and only then broadcast."""

import dask.array as da
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tilewise as tw
from tests.support import hosts

below = tw.stencil(lambda i: i[1, 0] + 1, mode="constant")
PADS = {"constant": "constant", "wrap": "wrap", "nearest": "edge", "reflect": "symmetric"}


@tw.stencil
def placed(img, dy: tw.Const, dx: tw.Const):
    (y, x), (height, width) = tw.position(), img.shape
    return (img[dy, dx] + img.at(y - dx, 0) + 2 * y + 3 * x + 5 * height + 7 * width) % 23


class Tilewise:
    """The steps of a program, on images of layout NHWC."""

    transpose, crop, extend = map(staticmethod, (tw.transpose, tw.crop, tw.extend))

    def stencil(self, img, dy, dx, mode):
        return placed(img, dy, dx, mode=mode, cval=4, layout="NHWC")

    def size(self, img):
        return img.shape

    def reduce(self, img, axis):
        return img.max(axis=axis, keepdims=True)

    def tile_reduce(self, img):
        return tw.tile_reduce(img, (2, 4), "max", layout="NHWC")

    def scan(self, img, axis):
        return tw.scan(img, "max", axis)


class NumPy(Tilewise):
    def stencil(self, img, dy, dx, mode):
        (height, width), (y, x) = img.shape[1:3], np.indices(img.shape[1:3])
        fill = {"constant_values": 4} if mode == "constant" else {}
        wide = np.pad(img, [(0, 0), (1, 1), (1, 1), (0, 0)], PADS[mode], **fill)
        read = wide[:, y + dy + 1, x + dx + 1] + wide[:, y - dx + 1, 1]
        return (read + (2 * y + 3 * x + 5 * height + 7 * width)[..., None]) % 23

    def size(self, img):
        return img.shape[1:3]

    def transpose(self, img):
        return img.swapaxes(1, 2)

    def crop(self, img, shape):
        return img[:, : shape[0], : shape[1]]

    def extend(self, img, shape):
        more = [(0, max((n or 0) - own, 0)) for n, own in zip(shape, img.shape[1:3], strict=True)]
        return np.pad(img, [(0, 0), *more, (0, 0)])

    def tile_reduce(self, img):
        rows = np.maximum.reduceat(img, range(0, img.shape[1], 2), axis=1)
        return np.maximum.reduceat(rows, range(0, img.shape[2], 4), axis=2)

    def scan(self, img, axis):
        return np.maximum.accumulate(img, axis)


def run(library, program, *images):
    images = list(images)
    for name, place, *args in program:
        img = images[place]
        if name == "add":
            images.append((img + 2 * images[args[0]]) % 23)
        elif name == "sized":
            height, width = library.size(images[args[0]])
            images.append((img + height + 2 * width) % 23)
        else:
            images.append(getattr(library, name)(img, *args))
    return images[-1], images[-2]


def broadcast_together(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape, b.shape, strict=True))


@st.composite
def programs(draw):
    """With two images. Every other step is a sum, where possible of images of unequal shapes."""
    size = draw(st.sampled_from([(1, 3), (3, 1), (1, 1), (3, 3), (1, 5), (2, 3)]))
    channels, rng = draw(st.sampled_from([1, 2])), np.random.default_rng(0)
    images = [rng.integers(0, 23, (batch, *size, channels), np.int32) for batch in (2, 1)]
    offset, side = st.integers(-1, 1), st.sampled_from([None, 1, 3, 5])
    stencils = st.tuples(st.just("stencil"), offset, offset, st.sampled_from([*PADS]))
    steps = st.one_of(
        stencils,
        st.tuples(st.sampled_from(["transpose", "tile_reduce"])),
        st.tuples(st.sampled_from(["crop", "extend"]), st.tuples(side, side)),
        st.tuples(st.just("reduce"), st.sampled_from([0, 1, 2, (1, 2)])),
        st.tuples(st.just("scan"), st.integers(0, 2)),
    )
    program = []

    def add(name, place, *args):
        program.append((name, place, *args))
        images.append(run(NumPy(), program[-1:], *images)[0])

    def any_image():
        return draw(st.integers(0, len(images) - 1))

    for _ in range(draw(st.integers(1, 3))):
        for name, *args in (draw(steps), draw(stencils)):
            add(name, any_image(), *args)
        others = [n for n, each in enumerate(images) if broadcast_together(each, images[-1])]
        unequal = [n for n in others if images[n].shape != images[-1].shape]
        add("add", len(images) - 1, draw(st.sampled_from(unequal or others)))
        if draw(st.booleans()):
            add("sized", any_image(), len(images) - 1)
    return tuple(program), images[:2]


@hypothesis.given(programs())
def test_random_programs_equal_numpy(device, drawn):
    program, images = drawn
    fused = tw.fuse(lambda a, b: run(Tilewise(), program, a, b), layout="NHWC")
    exact = run(NumPy(), program, *images)
    for result, expected in zip(fused(*images, device=device), exact, strict=True):
        assert_array_equal(result, expected)


def with_its_transpose(i):
    return below(i) + tw.transpose(i)


def under_an_extension(i):
    return placed(i, 1, 0) + tw.extend(i, (4, None))


def in_a_loop(i):
    return tw.iterate(lambda x, i: x + below(i), 2, tw.extend(i, (4, None)), i)


ROW = np.array([[1, 2, 3]], np.int32)


@pytest.mark.parametrize("function", [with_its_transpose, under_an_extension])
def test_a_row_equals_its_calls_apart(device, function):
    assert_array_equal(tw.fuse(function)(ROW, device=device), function(ROW))


def test_a_row_in_a_loop(device):
    assert_array_equal(tw.fuse(in_a_loop)(ROW, device=device), tw.extend(ROW, (4, None)) + 2)


@pytest.mark.parametrize("function", [with_its_transpose, under_an_extension])
@pytest.mark.parametrize("language", ["wgsl", "metal"])
def test_an_export_broadcasts_as_its_example_does(function, language):
    host = {"wgsl": hosts.run_wgsl, "metal": hosts.run_metal}[language]
    exported = tw.export(tw.fuse(function), ROW, target=language)
    longer = np.arange(7, dtype=np.int32)[None]
    assert_array_equal(host(exported, {"i": longer}, width=7)["result"], function(longer))


def each_on_its_own(batch, one):
    return below(batch, layout="NHW") + one, one * 2


@pytest.mark.parametrize("shape", [(4, 6), (1, 4, 6)])
def test_a_result_has_the_batch_of_what_it_is_made_from(device, rng, shape):
    batch, one = (rng.random(each, np.float32) for each in ((5, 4, 6), shape))
    fused = tw.fuse(each_on_its_own, layout="NHW")
    lazy = fused(da.from_array(batch, (2, 2, 6)), one)
    for results in (fused(batch, one, device=device), [each.compute() for each in lazy]):
        for result, expected in zip(results, each_on_its_own(batch, one), strict=True):
            assert_array_equal(result, expected, strict=True)
    assert lazy[1].shape == shape


def test_a_run_time_loop_keeps_the_batch_that_it_carries(device):
    def halved(batch, one):
        while batch > 3:
            batch = batch // 2
        return tw.scan(batch + one, "max", 2)

    batch = np.array([[[9, 1]], [[3, 40]]], np.int32)
    result = tw.fuse(halved, layout="NHW")(batch, batch[:1], device=device)
    assert result.tolist() == [[[11, 11]], [[12, 12]]]
