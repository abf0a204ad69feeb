"""Faults that users of other libraries have reported."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage as ndi

import tilewise as tw
from tests.support import reference
from tests.support.reference import MODES, assert_close, random_image
from tilewise.runtime.devices import find_device


def test_one_row_under_mirror(device):
    result = tw.correlate([[1, 2, 3]], np.ones((3, 1)), mode="mirror", device=device)
    assert result.tolist() == [[3, 6, 9]]


def test_a_window_far_longer_than_the_data(device):
    assert tw.correlate([1, 2], np.ones(17), device=device).tolist() == [25, 26]


def test_an_even_window_is_anchored_at_every_origin(device):
    impulse = np.eye(9)[4]
    for origin in range(-2, 2):
        result = tw.correlate(impulse, [1, 2, 3, 4], origin, device=device)
        assert result[3 + origin : 7 + origin].tolist() == [4, 3, 2, 1]
    for origin in (-3, 2):
        with pytest.raises(tw.ArgumentError, match="outside"):
            tw.correlate(impulse, [1, 2, 3, 4], origin, device=device)


@pytest.mark.parametrize("intruder", [np.nan, 1e20])
def test_one_bad_value_affects_only_its_window(device, intruder):
    signal = np.ones(10, np.float32)
    signal[4] = intruder
    result = tw.correlate(signal, [0.25, 0.5, 0.25], device=device)
    assert np.flatnonzero(result != 1).tolist() == [3, 4, 5]


def test_a_nan_stays_inside_a_blurs_window(device):
    img = np.ones((70, 300), np.float32)
    img[30, 255] = np.nan
    assert np.isnan(tw.gaussian(img, 2, device=device)).sum() == 17 * 17


def test_an_integer_average_of_ones_is_one(device):
    signal = np.repeat([0, 1, 0], 9).astype(np.int32)
    result = tw.correlate(signal, np.full(6, 1 / 6), dtype=np.int32, device=device)
    assert result[12:16].tolist() == [1] * 4


def test_a_flat_image_stays_flat(device):
    assert (tw.gaussian(np.full((40, 50), 216, np.uint8), 3, device=device) == 216).all()


def test_the_derivative_of_a_falling_step_is_negative(device):
    assert tw.sobel(np.array([[200, 200, 10, 10]], np.uint8), 1, device=device).min() == -760


@pytest.mark.parametrize(("dtype", "sigma"), [("f8", 30), ("u1", 250), ("f4", 250)])
@pytest.mark.parametrize("shape", [(40, 90), (30, 41, 3)])
def test_a_blur_too_wide_for_a_tile(device, rng, dtype, sigma, shape):
    img = random_image(rng, shape, dtype)
    mode = MODES[(sigma + len(shape) + img.itemsize) % len(MODES)]
    assert_close(
        tw.gaussian(img, sigma, mode=mode, device=device), reference.gaussian(img, sigma, mode=mode)
    )


@tw.stencil
def ahead(img):
    return img[(1,) * img.ndim]


@pytest.mark.parametrize("shape", [(46400, 46400), ((1 << 31) + 77,)], ids=["image", "signal"])
def test_over_two_billion_elements(device, shape):
    if find_device(device).is_software:
        pytest.skip("needs a real GPU: an imitated one takes many minutes")
    img = np.zeros(shape, np.uint8)
    img.flat[-1], img.flat[0] = 7, 9
    result = ahead(img, mode="wrap", dtype=np.uint8, device=device)
    assert (result[(-2,) * img.ndim], result.flat[-1], np.count_nonzero(result)) == (7, 9, 2)


@pytest.mark.parametrize(("shape", "layout"), [((2_600_000, 3), "HW"), ((70_000, 2, 3), "NHW")])
def test_more_tiles_than_a_grid_axis_holds(device, rng, shape, layout):
    img = random_image(rng, shape, "u1")
    result = ahead(img, mode="wrap", layout=layout, device=device)
    np.testing.assert_array_equal(result, np.roll(img, (-1, -1), (-2, -1)))


def test_different_blurs_at_once(device, rng):
    img = random_image(rng, (700, 900))
    sigmas = [1 + step / 7 for step in range(8)] * 4
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda sigma: tw.gaussian(img, sigma, device=device), sigmas))
    for sigma, result in zip(sigmas, results, strict=True):
        np.testing.assert_array_equal(result, tw.gaussian(img, sigma, device=device))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("name", ["cpu", "cuda", "webgpu"])
def test_filtering_after_a_fork(request, name):
    if name != "cpu":
        request.getfixturevalue(name)
    program = f"""
import os, numpy as np, tilewise as tw
img = tw.asarray(np.ones((2000, {2000 if name == "cpu" else 20}), np.uint8), "{name}")
tw.gaussian(img, 2)
if os.fork() == 0:
    try: print(*(np.asarray(tw.gaussian(img, sigma)).min() for sigma in (2, 1)), flush=True)
    except tw.DeviceError as error: print(error, flush=True)
    os._exit(0)
os.wait()
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert printed == "1 1\n" if name == "cpu" else '"spawn"' in printed


@pytest.mark.parametrize("intruder", [np.nan, np.inf])
@pytest.mark.parametrize("filter", [tw.correlate, tw.convolve])
def test_a_weight_of_zero_is_outside_the_window(device, filter, intruder):
    signal = np.array([1, intruder, 1], np.float32)
    weights = np.ones(3, np.float32)
    assert not np.isfinite(filter(signal, weights, device=device)).any()
    weights[::2] = 0  # the same array, so a call that remembered the last one would be wrong
    for given in (weights, tw.asarray(weights, device), weights.tolist()):
        np.testing.assert_array_equal(filter(signal, given, device=device), signal)
    np.testing.assert_array_equal(
        tw.separable([signal], [1], weights, dtype="f4", device="cpu"), [signal]
    )


def test_a_weight_of_zero_is_outside_a_wide_window_too(device, rng):
    img, weights = random_image(rng, (30, 50)), rng.integers(0, 2, (21, 21)).astype("f4")
    img[15, 25] = np.nan
    wanted = ndi.correlate(img.astype("f8"), weights, mode="constant")
    assert_close(tw.correlate(img, weights, mode="constant", device=device), wanted)


@pytest.mark.parametrize(
    "blur",
    [
        *(functools.partial(tw.gaussian, sigma=each) for each in (0.6, 1, 2.3, 7, 40)),
        *(functools.partial(tw.box, size=each) for each in (3, 10, 45, 131)),
        functools.partial(tw.bilateral, radius=2, sigma_color=1, sigma_space=2),
    ],
)
def test_a_blur_leaves_flat_images_exactly_as_they_are(device, rng, blur):
    levels = np.append(rng.uniform(-300, 300, 200), [1, 255, 0.7, 1e30]).astype("f4")
    batch = np.repeat(levels, 20).reshape(-1, 4, 5)
    np.testing.assert_array_equal(blur(batch, layout="NHW", device=device), batch)


@pytest.mark.parametrize("sigma", np.geomspace(0.3, 30, 12).round(2))
def test_a_blur_stays_in_the_inputs_range(rng, sigma):
    img = np.ones((40, 300), np.float32)
    img[:, :20] = rng.random((40, 20))
    img[::3, 200::3] = 1 - 2**-22
    assert tw.gaussian(img, sigma).max() <= 1
