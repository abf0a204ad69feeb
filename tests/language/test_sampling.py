"""`.sample` on images and tables, against each kernel's definition in float64."""

import itertools

import numpy as np
import pytest

import tilewise as tw

METHODS = ["nearest", "linear", "cubic", "lanczos"]
PADS = {
    "nearest": "edge",
    "reflect": "symmetric",
    "mirror": "reflect",
    "wrap": "wrap",
    "constant": "constant",
}
MARGIN = 12


def weight(method, distance):
    d = np.abs(distance)
    if method == "nearest":
        return 1.0 * ((distance >= -0.5) & (distance < 0.5))
    if method == "linear":
        return np.maximum(1 - d, 0)
    if method == "cubic":
        inner, outer = 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2
        return np.where(d < 1, inner, np.where(d < 2, outer, 0))
    return np.where(d < 3, np.sinc(d) * np.sinc(d / 3), 0)


def expected(array, position, method, mode="nearest", cval=0):
    margins = [(MARGIN, MARGIN)] * len(position) + [(0, 0)] * (array.ndim - len(position))
    value = {"constant_values": cval} if mode == "constant" else {}
    padded = np.pad(array.astype(np.float64), margins, PADS[mode], **value)
    position = [np.float64(each) for each in position]
    rest = (..., *[None] * (array.ndim - len(position)))
    total = norm = 0
    for offsets in itertools.product(range(-2, 4), repeat=len(position)):
        taps = [np.floor(p).astype(int) + k for p, k in zip(position, offsets, strict=True)]
        share = np.prod([weight(method, p - t) for p, t in zip(position, taps, strict=True)], 0)
        total = total + share[rest] * padded[tuple(tap + MARGIN for tap in taps)]
        norm = norm + share[rest]
    return total / norm


def scattered(extents, shape, dtype=np.float32):
    random = np.random.default_rng(1)
    return [random.uniform(-5, extent + 4, shape).astype(dtype) for extent in extents]


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(2).uniform(0, 255, shape).astype(dtype)


@tw.stencil
def remapped(img, ys, xs, method):
    return img.sample(ys[0, 0], xs[0, 0], method=method)


@pytest.mark.parametrize("mode", PADS)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_under_each_border(method, mode, device):
    img, position = noise(7, 9), scattered((7, 9), (6, 11))
    found = remapped(img, *position, method, mode=mode, cval=3.5, device=device)
    np.testing.assert_allclose(found, expected(img, position, method, mode, 3.5), atol=3e-4)


@pytest.mark.parametrize("method", METHODS)
def test_integer_channels(method, device):
    img, position = noise(7, 9, 3, dtype=np.uint8), scattered((7, 9), (7, 9))
    sampled = tw.stencil(lambda img, ys, xs: img.sample(ys[0, 0], xs[0, 0], method=method))
    planes = [each[..., None] for each in position]
    one = tw.stencil(lambda img, ys, xs: img.sample(ys[0, 0][0], xs[0, 0][0], method=method))
    want = expected(img, position, method, "reflect")
    np.testing.assert_allclose(one(img, *planes, layout="HWC", device=device), want, atol=3e-4)
    found = sampled(img[..., 0].copy(), *position, device=device)
    np.testing.assert_allclose(found, want[..., 0], atol=3e-4)


@pytest.mark.parametrize("method", METHODS)
def test_signals_in_float64_and_volumes(method):
    signal, position = noise(9, dtype=np.float64), scattered([9], 200, np.float64)
    along = tw.stencil(lambda img, xs: img.sample(xs[0], method=method))
    found = along(signal, *position)
    np.testing.assert_allclose(
        found, expected(signal, position, method, "reflect"), atol=1e-12, rtol=0
    )

    @tw.stencil(layout="DHW")
    def within(img, zs, ys, xs):
        return img.sample(zs[0, 0, 0], ys[0, 0, 0], xs[0, 0, 0], method=method)

    volume, position = noise(4, 5, 6), scattered((4, 5, 6), (2, 3, 7))
    found = within(volume, *position)
    np.testing.assert_allclose(found, expected(volume, position, method, "reflect"), atol=5e-4)


@pytest.mark.parametrize("method", METHODS)
def test_whole_positions_give_the_pixel_and_spread_nothing(method, device):
    ys, xs = np.indices((5, 8), np.float32)
    floats, integers = noise(6, 8), noise(6, 8, dtype=np.uint16)
    floats[1, 2], floats[3, 3], floats[4, 6] = np.nan, np.inf, -np.inf
    for img in (floats, integers):
        found = remapped(img, ys, xs, method, mode="constant", cval=np.nan, device=device)
        np.testing.assert_array_equal(found, img[:5])
    np.testing.assert_array_equal(remapped(integers, ys, xs, method, device=device), integers[:5])


@pytest.mark.parametrize("mode", ["nearest", "mirror"])
@pytest.mark.parametrize("method", METHODS)
def test_wild_positions_are_safe(method, mode, device):
    wild = np.float32([1e30, -1e30, 2**31, -(2**31), -1e-10, np.nan, np.inf, -np.inf])
    ys, xs = np.meshgrid(wild, wild)
    found = remapped(np.full((7, 9), 5, np.float32), ys, xs, method, mode=mode, device=device)
    np.testing.assert_allclose(found[:5, :5], 5, rtol=1e-6)


def test_nearest_rounds_halves_up_and_keeps_wide_integers():
    labels = np.arange(4, dtype=np.int32) + 2**30 + 1
    xs = np.float32([-0.5, 0.49999997, 0.5, 1.5, 2.5])
    found = tw.stencil(lambda img, xs: img.sample(xs[0], method="nearest"))(labels, xs)
    np.testing.assert_array_equal(found, labels[[0, 0, 1, 2, 3]])


def test_linear_has_the_same_bits_whether_or_not_sizes_differ():
    img, (ys, xs) = noise(7, 9, dtype=np.uint8), scattered((7, 9), (7, 9))
    same = remapped(img, ys, xs, "linear")
    np.testing.assert_array_equal(remapped(img, ys[:5], xs[:5], "linear"), same[:5])


@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_a_position_from_an_integer_stage_keeps_its_fraction(method):
    img, steps = noise(7, 9), noise(7, 9, dtype=np.uint8) // 40
    fused = tw.fuse(lambda img, steps: remapped(img, steps, tw.box(steps, 1), method))
    xs = tw.box(np.float32(steps), 1)
    np.testing.assert_allclose(
        fused(img, steps), expected(img, (steps, xs), method, "reflect"), atol=1e-3
    )


@pytest.mark.parametrize("method", METHODS)
def test_tables_as_arguments_constants_and_stages(method, device):
    @tw.stencil
    def looked_up(ys, xs, table: tw.Table):
        return table.sample(ys[0, 0], xs[0, 0], method=method)

    table, position = noise(7, 9), scattered((7, 9), (6, 11))
    want = expected(table, position, method)
    constant = tw.fuse(lambda ys, xs: looked_up(ys, xs, table))
    computed = tw.fuse(lambda ys, xs, half: looked_up(ys, xs, half * 2))
    for found in (
        looked_up(*position, table, device=device),
        constant(*position, device=device),
        computed(*position, table / 2, device=device),
    ):
        np.testing.assert_allclose(found, want, atol=3e-4)


@pytest.mark.parametrize("method", METHODS)
def test_fewer_positions_give_a_vector_and_channels_sample_apart(method):
    @tw.stencil
    def coloured(xs, table: tw.Table):
        return table.sample(xs[0, 0], method=method)

    @tw.fuse
    def whole(xs, table: tw.Table):
        return table.sample(xs, method=method)

    palette, curve = noise(9, 3), noise(9)
    (grey,), (colour,) = scattered([9], (5, 6)), scattered([9], (5, 6, 3))
    for function, (xs, table) in itertools.product(
        (coloured, whole), [(grey, palette), (colour, curve)]
    ):
        np.testing.assert_allclose(function(xs, table), expected(table, [xs], method), atol=3e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_captured_array_is_a_table(method):
    curve, (xs,) = noise(9), scattered([9], (5, 6))
    sourceless = eval("lambda xs: curve.sample(xs[0, 0], method=method)", dict(locals()))
    for body in sourceless, lambda xs: curve.sample(xs[0, 0], method=method):
        sampled, curve[4] = tw.stencil(body), 1
        np.testing.assert_allclose(sampled(xs), expected(curve, [xs], method), atol=3e-4)
        curve[4] = np.nan
        np.testing.assert_array_equal(sampled(np.arange(9, dtype=np.float32)[None])[0], curve)


def test_a_table_of_four_axes():
    @tw.stencil
    def looked_up(img, table: tw.Table):
        return table.sample(*img[0, 0])

    table, position = noise(3, 4, 5, 6), scattered((3, 4, 5, 6), (5, 6))
    found = looked_up(np.stack(position, -1), table)
    np.testing.assert_allclose(found, expected(table, position, "linear"), atol=3e-4)


def test_mistakes_are_named():
    img = noise(5, 6)
    with pytest.raises(tw.Error, match="nearest, linear, cubic, lanczos, not 'bicubic'"):
        remapped(img, img, img, "bicubic")

    @tw.stencil
    def too_many(img, table: tw.Table):
        return table.sample(img[0, 0], 0.5)

    with pytest.raises(tw.Error, match="has 1 axes"):
        too_many(img, noise(4))


def test_stacked_curves_are_indexed_as_in_numpy():
    @tw.stencil
    def second(xs, curves: tw.Table):
        return curves[1].sample(xs[0])

    stacked = tw.fuse(lambda xs, a, b: second(xs, np.stack([a, b])))
    curve, (xs,) = noise(9), scattered([9], 20)
    found = stacked(xs, curve + 1, curve)
    np.testing.assert_allclose(found, expected(curve, [xs], "linear"), atol=3e-4)
