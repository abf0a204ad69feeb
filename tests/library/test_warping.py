"""`warp` and `remap`, against SciPy."""

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tilewise.tools import resampling_reference as reference

TURN = np.array([[0.96, -0.29, 2.313], [0.29, 0.96, -4.627]])
TILT = np.array([[1.1, 0.1, -2], [0.2, 0.9, 1], [0.01, -0.005, 1]])
SCIPY_MODES = {
    "reflect": "reflect", "mirror": "mirror", "nearest": "nearest", "wrap": "grid-wrap",
    "constant": "grid-constant",
}  # fmt: skip


@pytest.mark.parametrize("mode", SCIPY_MODES)
@pytest.mark.parametrize(("method", "order"), [("nearest", 0), ("linear", 1)])
def test_an_affine_warp_is_scipys(device, rng, mode, method, order):
    img = rng.random((17, 23), np.float32)
    options = {"order": order, "mode": SCIPY_MODES[mode], "cval": 0.5}
    expected = ndimage.affine_transform(img, TURN, output_shape=(20, 31), **options)
    result = tw.warp(img, TURN, (20, 31), method, mode=mode, cval=0.5, device=device)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("cval", [0.5, -3])
def test_wide_margins_beyond_the_image_are_the_constant(target, rng, cval):
    img, matrix = rng.random((17, 43), np.float32), TURN - [[0, 0, 25], [0, 0, 60]]
    options = {"order": 1, "mode": "grid-constant", "cval": cval}
    expected = ndimage.affine_transform(img, matrix, output_shape=(90, 171), **options)
    result = tw.warp(img, matrix, (90, 171), mode="constant", cval=cval, device=target)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_a_gather_that_few_pixels_want(target, rng):
    @tw.stencil(mode="wrap")
    def patched(img, holes):
        y, x = tw.position()
        return img.at(x * 7, y * x) if holes[0, 0] else img.at(y + x, 3)

    img, holes = rng.random((30, 200), np.float32), rng.random((30, 200)) < 0.02
    y, x = np.indices(img.shape)
    expected = np.where(holes, img[x * 7 % 30, y * x % 200], img[(y + x) % 30, 3])
    np.testing.assert_array_equal(patched(img, holes, device=target), expected)


@pytest.mark.parametrize("method", ["linear", "cubic", "lanczos"])
def test_a_projective_warp(device, rng, method):
    img = rng.integers(0, 256, (17, 23, 3), np.uint8)
    result = tw.warp(img, TILT, method=method, device=device)
    assert result.dtype == np.uint8
    assert abs(result - reference.warp(img, TILT, None, method).clip(0, 255)).max() <= 0.502


def test_the_horizon_is_outside_the_image():
    result = tw.warp(np.ones(4, np.float32), [[0, 1], [1, -2]], mode="constant", cval=7)
    assert result.tolist() == [4, 7, 7, 1]


@pytest.mark.parametrize("layout", ["NHW", "NHWC", "NCHW", "NNHW"])
def test_each_sample_has_its_own(device, rng, layout):
    img = rng.random((2, 3, 9, 3)[: len(layout)], np.float32)
    rest = layout.lstrip("N")
    samples = img.reshape(-1, *img.shape[-len(rest) :])
    matrices = TURN + rng.normal(0, 0.1, (len(samples), 2, 3))
    expected = [tw.warp(s, m, (4, 5), layout=rest) for s, m in zip(samples, matrices, strict=True)]
    expected = np.reshape(expected, (*img.shape[: -len(rest)], *expected[0].shape))
    points = np.stack([*np.indices((4, 5)), np.ones((4, 5))], -1)
    coordinates = np.einsum("nij,yxj->nyxi", matrices, points)
    options = {"layout": layout, "device": device}
    np.testing.assert_allclose(tw.warp(img, matrices, (4, 5), **options), expected, atol=1e-5)
    np.testing.assert_allclose(tw.remap(img, coordinates, **options), expected, atol=1e-5)
    shared = tw.warp(img, matrices[0], (4, 5), **options)
    np.testing.assert_allclose(tw.remap(img, coordinates[0], **options), shared, atol=1e-5)


@pytest.mark.parametrize(("layout", "shape"), [("W", (9,)), ("HW", (130, 70)), ("DHW", (3, 4, 5))])
def test_remap_is_scipys(device, rng, layout, shape):
    img = rng.random((6, 7, 8)[: len(layout)], np.float32)
    coordinates = rng.uniform(-3, 10, (*shape, len(layout))).astype(np.float32)
    expected = ndimage.map_coordinates(img, np.moveaxis(coordinates, -1, 0), order=1, mode="mirror")
    result = tw.remap(img, coordinates, layout=layout, mode="mirror", device=device)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_volume_is_warped(rng):
    volume, matrix = rng.random((6, 7, 8)), np.eye(3, 4) + rng.normal(0, 0.2, (3, 4))
    expected = ndimage.affine_transform(volume, matrix, order=1, mode="nearest")
    np.testing.assert_allclose(tw.warp(volume, matrix, layout="DHW", mode="nearest"), expected)


@tw.stencil
def displaced(flow):
    y, x = tw.position()
    return [y + flow[0, 0][0], x + flow[0, 0][1]]


@pytest.mark.parametrize("layout", ["HWC", "NHWC"])
def test_coordinates_may_be_a_stage(device, rng, layout):
    advected = tw.fuse(lambda img, flow: tw.remap(img, displaced(flow)))
    for size in (5, 8), (9, 4):
        batch = (2,) * (layout == "NHWC")
        img, flow = rng.random((*batch, 7, 6, 3), "f4"), rng.random((*batch, *size, 2), "f4")
        expected = tw.remap(img, flow + np.stack(np.indices(size), -1), layout=layout)
        result = advected(img, flow, layout=layout, device=device)
        np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_every_type_is_kept(rng, dtype):
    img = np.frombuffer(rng.bytes(48 * np.dtype(dtype).itemsize), dtype).reshape(6, 8)
    img = rng.random((6, 8)) > 0.5 if dtype == "?" else img
    turned = tw.warp(img, [[0, 1, 0], [1, 0, 0]], (8, 6), "cubic")
    assert turned.dtype == dtype
    np.testing.assert_array_equal(turned, img.T)
    flat = np.full((6, 8), 0.3 if "f" in dtype else img.max(), dtype)
    assert (tw.warp(flat, TURN, (8, 6), "cubic") == flat.T).all()


@pytest.mark.parametrize("method", ["linear", "lanczos"])
def test_wide_integers_keep_their_low_digits(device, rng, method):
    detail = rng.integers(0, 1000, (9, 12))
    result = tw.warp(np.int32(detail + 2_000_000_000), TURN, method=method, device=device)
    assert abs(result - 2_000_000_000 - reference.warp(detail, TURN, None, method)).max() <= 0.51


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_wide_integers_beside_a_border_with_a_fraction(method):
    signal = np.int32([2_000_000_001, 2_000_000_003])
    result = tw.warp(signal, [[1, -1]], (3,), method, mode="constant", cval=2.7)
    assert result.tolist() == [3, *signal]


IMG = np.ones((3, 5, 6, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.warp(IMG, np.eye(2)), r"\(2, 3\) or \(3, 3\).*not of shape \(2, 2\)"),
        (lambda: tw.warp(IMG, np.eye(4, 3)), r"not of shape \(4, 3\)"),
        (lambda: tw.warp(IMG, [1, 0, 0]), r"not of shape \(3,\)"),
        (lambda: tw.warp(IMG, [[1, 0, np.nan], [0, 1, 0]]), "matrix must be finite"),
        (lambda: tw.fuse(lambda a: tw.warp(a, TURN * np.inf))(IMG), "matrix must be finite"),
        (lambda: tw.warp(IMG, TURN * np.nan), "matrix must be finite"),
        (lambda: tw.warp(IMG, None), "must be an array"),
        (lambda: tw.warp(IMG, [TURN] * 2), "batch of 2, but the image has 3"),
        (lambda: tw.warp(IMG[0], [TURN] * 2), "batch of 2, but the image has 1"),
        (lambda: tw.warp(IMG, TURN, (4,)), "each of the 2 spatial axes"),
        (lambda: tw.warp(IMG, TURN, method="area"), "method must be one of"),
        (lambda: tw.remap(IMG, np.ones((2, 5, 6))), r"last axis of 2.*\(2, 5, 6\)"),
        (lambda: tw.remap(IMG, np.ones((5, 2))), "2 spatial axes"),
        (lambda: tw.remap(IMG, np.ones((4, 5, 6, 2))), "batch of 4, but the image has 3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call()
