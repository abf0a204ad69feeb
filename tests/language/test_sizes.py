"""Images of several sizes in one call: `shape=`, sampled images, tables and batch positions."""

import numpy as np
import pytest

import tilewise as tw

RANDOM = np.random.default_rng(0)
NUMPY_MODES = {
    "reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap",
    "constant": "constant",
}  # fmt: skip


def noise(*shape, dtype=np.float32):
    return RANDOM.integers(0, 100, shape).astype(dtype)


@tw.stencil
def strided(img):
    y, x = tw.position()
    return img.at(2 * y - 3, 3 * x - 4)


@tw.stencil
def plus_enlarged(img, small):
    y, x = tw.position()
    return img[0, 0] + small.at(y // 2, x // 2)


@tw.stencil
def ramp(slope):
    y, x = tw.position()
    return y * slope + x


@tw.stencil
def numbered(img):
    return img[0, 0] + 1000 * tw.position("N")


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize("size", [(9, 11), (1, 1), (40, 150, 3)])
def test_a_sampled_image_keeps_its_size_and_border(device, mode, size):
    img = noise(*size, dtype=np.uint8)
    padded = np.pad(img, [(3, 80), (4, 200), (0, 0)][: img.ndim], NUMPY_MODES[mode])
    result = strided(img, shape=(25, 60), mode=mode, device=device)
    assert np.array_equal(result, padded[::2, ::3][:25, :60])


@pytest.mark.parametrize("batch", [1, 3])
def test_each_sample_reads_its_own(device, batch):
    img, small = noise(3, 8, 10, 2), noise(batch, 4, 5, 2)
    expected = img + small.repeat(2, 1).repeat(2, 2)
    assert np.array_equal(plus_enlarged(img, small, device=device), expected)


def test_with_a_shape_a_stencil_needs_no_image(device):
    for shape in (3, 4), (3, 4), (5, 2):
        y, x = np.indices(shape)
        result = ramp(7, shape=shape, device=device)
        assert type(result) is np.ndarray
        assert np.array_equal(result, 7 * y + x)


def test_a_shape_inside_a_fused_function(device):
    @tw.fuse
    def shaded(img, rows):
        return img + ramp(2, shape=img.shape), strided(img * 2, shape=(rows, 2))

    img = noise(6, 7)
    y, x = np.indices(img.shape)
    for rows in 2, 3:
        first, second = shaded(img, rows, mode="nearest", device=device)
        assert np.array_equal(first, img + 2 * y + x)
        assert np.array_equal(
            second, np.pad(img * 2, [(3, 9), (4, 9)], "edge")[::2, ::3][:rows, :2]
        )


def test_a_result_may_be_longer_than_any_argument():
    spread = tw.stencil(lambda signal: signal.at(tw.position()[0] // 1024))
    longer = tw.fuse(lambda signal: spread(signal, shape=(signal.shape[0] * 1024,)))
    signal = noise(1100)
    assert np.array_equal(longer(signal), signal.repeat(1024))


@pytest.mark.parametrize("layout", ["NHW", "NHWC", "NCHW", "NNHW"])
def test_the_position_in_the_batch(device, layout):
    img = noise(*(2, 3, 4, 3)[: len(layout)])
    shape = [n if letter == "N" else 1 for n, letter in zip(img.shape, layout, strict=True)]
    expected = img + 1000 * np.arange(np.prod(shape)).reshape(shape)
    assert np.array_equal(numbered(img, layout=layout, device=device), expected)
    summed = tw.fuse(lambda img: np.cumsum(numbered(img), axis=0))
    assert np.array_equal(summed(img, layout=layout, device=device), expected.cumsum(0))


def test_a_broadcast_sample_keeps_its_number(device):
    one, many = noise(1, 4, 5), noise(3, 4, 5)
    added = tw.fuse(lambda one, many: numbered(one) + many)
    assert np.array_equal(added(one, many, layout="NHW", device=device), one + many)
    assert np.array_equal(numbered(one[0], device=device), one[0])


def test_any_stage_is_a_table(device):
    @tw.stencil
    def looked_up(img, table: tw.Table):
        return table[img[0, 0] % 5, 1]

    graded = tw.fuse(lambda img, curve: looked_up(img, curve * 2 + 1))
    img, curve = noise(6, 7, dtype=np.uint8), noise(5, 2)
    assert np.array_equal(graded(img, curve, device=device), (curve * 2 + 1)[img % 5, 1])


def test_axes_of_length_one_broadcast(device):
    img, row, column = noise(6, 7), noise(1, 7), noise(6, 1)
    mixed = tw.fuse(lambda img, row, column: img * (row + 1) - column)
    assert np.array_equal(mixed(img, row, column, device=device), img * (row + 1) - column)


def test_operations_sample_images_of_other_sizes(device):
    img, small = noise(8, 10), noise(4, 5)
    large = small.repeat(2, 0).repeat(2, 1)
    assert np.array_equal(tw.iterate(plus_enlarged, 3, img, small, device=device), img + 3 * large)
    summed = tw.fuse(lambda img, small: plus_enlarged(img, small).sum(axis=0))
    assert np.array_equal(summed(img, small, device=device), (img + large).sum(axis=0))

    @tw.stencil
    def accumulated(img, small, total: tw.State):
        y, x = tw.position()
        total[0] += img[0, 0] + small.at(y // 2, x // 2)
        return total[0]

    total = np.ones((1, 8, 10), np.float32)
    assert np.array_equal(accumulated(img, small, total, device=device), img + large + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: strided(noise(4, 4), shape=(3,)), "a size for each of the 2 spatial axes"),
        (lambda: strided(noise(4, 4), shape=(3, -1)), "cannot be negative"),
        (lambda: strided(noise(4, 4), shape=(3, 2.5)), "tuple of integers"),
        (lambda: strided(noise(0, 4), shape=(3, 2)), "no pixel to read"),
        (lambda: numbered(noise(4, 4), shape=(3, 2)), "must be that image's size"),
        (lambda: plus_enlarged(noise(2, 4, 4, 1), noise(3, 2, 2, 1)), "cannot be combined"),
        (lambda: tw.fuse(lambda a, b: a + b)(noise(4, 4), noise(4, 3)), "cannot be combined"),
        (lambda: ramp(1), "needs an image, shape= or out="),
    ],
)
def test_bad_sizes_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call()


def test_a_fused_functions_shape_goes_to_the_stages_that_only_sample(device):
    @tw.fuse
    def chain(img):
        return strided(img + 1) * 2

    img = noise(9, 11)
    for size in (5, 4), (20, 30):
        y, x = np.ogrid[: size[0], : size[1]]
        wanted = (img + 1)[(2 * y - 3) % 9, (3 * x - 4) % 11] * 2
        np.testing.assert_array_equal(chain(img, shape=size, mode="wrap", device=device), wanted)


def test_deciding_on_a_tables_length_does_not_compile_its_contents_in():
    traces = []

    @tw.stencil
    def first(img, table: tw.Table):
        return img[0, 0] + table[0]

    @tw.fuse
    def plus_first(img, table: tw.Table):
        traces.append(None)
        return first(img, table) * (1 if tw.decide(table.shape[0] > img.shape[0]) else 2)

    for height, factor in (3, 1), (4, 1), (6000, 2), (7000, 2):
        img, table = noise(height, 2), noise(5000)
        np.testing.assert_array_equal(plus_first(img, table), (img + table[0]) * factor)
    assert len(traces) == 2


def test_a_view_of_channels_widens_with_its_image():
    @tw.fuse
    def brighter(img):
        img = img.copy()
        view = img[..., :2]
        img += 300
        return view

    img = noise(4, 5, 3, dtype=np.uint8)
    np.testing.assert_array_equal(brighter(img), img[..., :2].astype(int) + 300)
