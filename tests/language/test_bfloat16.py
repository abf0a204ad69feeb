"""bfloat16 is stored in 16 bits and computed in float32, on every device."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import ndimage

import tilewise as tw
from tests.support import hosts, installed
from tests.support.compiling import plan_for
from tilewise.codegen import cuda
from tilewise.dtypes import BF16, as_dtype, promoted
from tilewise.ir import build
from tilewise.runtime.cuda import nvrtc
from tilewise.targets.limits import H100

EVERY = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")


@tw.fuse
def same(img):
    return img


def noise(*shape):
    return np.random.default_rng(3).normal(size=shape).astype(bfloat16)


def assert_same(found, wanted):
    assert found.dtype == bfloat16
    found, wanted = (np.asarray(a, bfloat16).astype(np.float32) for a in (found, wanted))
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


def assert_rounds(found, exact):
    assert found.dtype == bfloat16
    np.testing.assert_allclose(np.asarray(found, np.float32), exact, rtol=2**-8, atol=1e-5)


def test_every_value_widens_exactly(device):
    found = same(EVERY, dtype=np.float32, device=device)
    np.testing.assert_array_equal(found, EVERY.astype(np.float32))
    assert_same(same(EVERY, device=device), EVERY)


def test_float32_rounds_to_nearest_even_and_keeps_nan(device):
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.array([1, 0x7FFF, 0x8000, 0xFFFF], np.uint32)).view(np.float32)
    assert_same(same(x, dtype=bfloat16, device=device), x.astype(bfloat16))


def about_ties():
    """Float64s just below, at and just above ties, and what they round to."""
    low, high = (EVERY[start:0x7F80:37].astype(np.float64) for start in (0, 1))
    ties = (low + high) / 2
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), [1e300, np.nan]])
    wanted = np.concatenate([low, np.where(np.arange(len(low)) % 2, high, low), high])
    wanted = np.append(wanted, [np.inf, np.nan])
    return np.append(x, -x), np.append(wanted, -wanted)


@pytest.mark.float64
def test_float64_rounds_once(device):
    x, wanted = about_ties()
    is_normal = ~(abs(x) < 2.0**-126) | (device == "cpu")  # a GPU may flush the others
    assert_same(same(x[is_normal], dtype="bfloat16", device=device), wanted[is_normal])


def test_constants_round_once():
    x, wanted = about_ties()
    assert_same(np.array([build.const(each, BF16).attr for each in x.tolist()], bfloat16), wanted)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_wide_integers_round_once(device, dtype):
    limits = np.iinfo(dtype)
    pairs = [
        (sign * ((257 << shift) + nudge), sign * ((258 if nudge > 0 else 256) << shift))
        for shift in range(1, limits.max.bit_length() - 8)
        for nudge in (-1, 0, 1)
        for sign in ((1, -1) if limits.min else (1,))
    ] + [(limits.max, limits.max + 1), (limits.min, limits.min), (3, 3)]
    x = np.array([given for given, _ in pairs], dtype)
    assert_same(same(x, dtype=bfloat16, device=device), [float(each) for _, each in pairs])


@pytest.mark.parametrize(
    ("other", "wanted"),
    [("bfloat16", "bfloat16"), ("u1", "bfloat16"), ("f2", "f4"), ("i2", "f4"), ("i4", "f8")],
)
def test_it_promotes_to_a_type_that_holds_both(other, wanted):
    assert promoted(BF16, as_dtype(other)) is as_dtype(wanted)


def test_conversions_inside_a_function(device):
    @tw.fuse
    def conversions(x, y):
        rounded = x.astype(bfloat16) * 3, tw.cast(x, "bfloat16"), y.dtype.type(x)
        return *rounded, y.astype(np.float16), tw.cast(y * 50, np.int8), y.astype(bool)

    x, y = np.linspace(-3, 3, 35, dtype=np.float32), noise(35)
    tripled, cast, typed, half, whole, truth = conversions(x, y, device=device)
    np.testing.assert_array_equal(tripled, x.astype(bfloat16).astype(np.float32) * 3)
    assert_same(cast, x)
    assert_same(typed, x)
    assert_same(same(half, dtype=bfloat16, device=device), y)
    np.testing.assert_array_equal(whole, np.rint(y.astype(np.float32) * 50).clip(-128, 127))
    assert truth.all()


@pytest.mark.parametrize(
    ("ours", "theirs", "argument", "mode"),
    [
        (tw.gaussian, ndimage.gaussian_filter, 1.5, "reflect"),
        (tw.box, ndimage.uniform_filter, 3, "constant"),
        (tw.sobel, ndimage.sobel, 1, "wrap"),
        (tw.correlate, ndimage.correlate, noise(3, 3), "nearest"),
        (tw.erode, ndimage.grey_erosion, 3, "constant"),
        (tw.median, ndimage.median_filter, 3, "mirror"),
        (tw.median, ndimage.median_filter, 13, "reflect"),
    ],
)
def test_filters_treat_it_as_a_float(device, ours, theirs, argument, mode):
    img = noise(19, 37)
    exact = argument.astype(float) if np.ndim(argument) else argument
    wanted = theirs(img.astype(float), exact, mode=mode, cval=0.3)
    assert_rounds(ours(img, argument, mode=mode, cval=0.3, device=device), wanted)


def test_channels_strides_and_out(device):
    img, out = noise(21, 13, 3).transpose(1, 0, 2), np.zeros((13, 42, 3), bfloat16)
    tw.gaussian(img, 1, out=out[:, 1::2], device=device)
    assert_rounds(out[:, 1::2], ndimage.gaussian_filter(img.astype(float), (1, 1, 0)))
    assert not out[:, ::2].any()


@pytest.mark.parametrize("length", [7, 3000])
def test_tables(device, length):
    table, index = noise(length), np.arange(90, dtype=np.int32) * 31 % length
    assert_same(tw.lookup(table, index, device=device), table[index])


def test_reductions_and_scans_accumulate_in_float32(device):
    x = abs(noise(9, 700))
    exact = x.astype(float)
    for op, axis in (("sum", 1), ("mean", 0), ("max", None)):
        found = tw.reduce(x, op, axis, device=device)
        like = tw.reduce(x.astype(np.float16), op, axis)
        assert found.dtype == (bfloat16 if like.dtype == np.float16 else like.dtype)
        np.testing.assert_allclose(found.astype(float), getattr(exact, op)(axis), 2**-8)
    assert_rounds(tw.scan(x, axis=1, dtype=bfloat16, device=device), exact.cumsum(1))


def test_products(device):
    a, b = noise(9, 70), noise(70, 11)
    assert_rounds(tw.matmul(a, b, dtype=bfloat16, device=device), a.astype(float) @ b.astype(float))


def test_iteration_rounds_each_step(device):
    steps = tw.fuse(lambda img: tw.iterate(lambda each: tw.box(each, 3), 3, img))
    wanted = img = noise(12, 20)
    for _ in range(3):
        wanted = tw.box(wanted, 3, device=device)
    assert_same(steps(img, device=device), wanted)


def test_state(device):
    @tw.stencil
    def accumulate(img, total: tw.State):
        if img[0, 0] > 0:
            total[0] += img[0, 0] * 1.25
        return total[0]

    img, total = noise(5, 39), tw.state(np.zeros((5, 39)), 1, bfloat16, device=device)
    step = np.maximum(img.astype(np.float32), 0) * 1.25
    accumulate(img, total, device=device)
    accumulate(img, total, device=device)
    assert_same(np.asarray(total).reshape(5, 39), step.astype(bfloat16).astype(np.float32) + step)


def test_small_arrays(device):
    @tw.stencil
    def thirds(img):
        parts = np.zeros(2, img.dtype)
        parts[0], parts[1] = img[0] / 3, 1 / 3
        return parts[0] + parts[1]

    img = noise(33)
    parts = (np.asarray(a, bfloat16).astype(np.float32) for a in (img.astype("f4") / 3, 1 / 3))
    np.testing.assert_array_equal(thirds(img, device=device), sum(parts))


@tw.kernel
def neighbours(x, out):
    tile, thread, at = tw.load_tile(x, halo=1), tw.thread_position(), tw.position()
    out[at] = tile[thread] - tile[thread + 2]


def test_kernels(device):
    x, out = noise(64), np.zeros(64, bfloat16)
    neighbours[2, 32](x, out, device=device)
    padded = np.pad(x.astype(np.float32), 1, "symmetric")
    assert_same(out, padded[:-2] - padded[2:])
    assert tw.check(neighbours[2, 32], x, out)


@pytest.mark.parametrize("release", nvrtc.OLDEST_GPUS)
@pytest.mark.parametrize(
    ("function", "args", "options"),
    [
        (tw.correlate, (noise(64, 256), noise(3, 3)), {}),
        (same, (np.zeros(99),), {"dtype": bfloat16}),
        (tw.matmul, (noise(64, 64), noise(64, 64)), {"dtype": bfloat16}),
    ],
)
def test_cuda_compiles_with_and_without_the_instruction(release, function, args, options):
    for step in plan_for(H100, function, args, options).kernels:
        source = cuda.source(step.lower(), H100)
        assert "cvt.rn.bf16.f32" in source
        assert installed.nvrtc(release).cubin(source, 90).startswith(b"\x7fELF")
    exported = tw.export(function, *args, target="cuda", **options)
    assert installed.nvrtc(release).cubin(str(exported), 75).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("language", "run"), [("metal", hosts.run_metal), ("wgsl", hosts.run_wgsl)]
)
def test_exports(language, run):
    img = noise(9, 21)
    exported = tw.export(tw.gaussian, img, 1, target=language)
    assert "bfloat16" in str(exported)
    (result,) = (each.name for each in exported.buffers if each.role == "output")
    found = run(exported, {"img": img})[result]
    assert_rounds(found, ndimage.gaussian_filter(img.astype(float), 1))


def test_textures_refuse_it():
    with pytest.raises(tw.ArgumentTypeError, match="no texture holds bfloat16"):
        tw.export(tw.gaussian, noise(9, 21), 1, target="wgsl", textures=True)


def test_a_product_keeps_the_type():
    assert tw.matmul(noise(3, 4), noise(4, 2)).dtype == bfloat16


def test_numpys_functions_take_it_for_a_float():
    @tw.fuse
    def finite(img, wide):
        assert np.issubdtype(img.dtype, np.floating)
        return np.nan_to_num(img).astype(img.dtype), bfloat16(wide)

    img, wide = np.array([np.inf, np.nan, 2], bfloat16), np.array([0.1, 0.2, 0.3], np.float32)
    bounded, narrowed = finite(img, wide)
    assert_same(bounded, [EVERY[0x7F7F], 0, 2])
    assert_same(narrowed, wide)


def test_slices_pads_and_joins(device):
    def moved(img):
        return np.concatenate([np.pad(img[::2], 1, constant_values=0.3).T] * 2)

    assert_same(tw.fuse(moved)(noise(9, 14), device=device), moved(noise(9, 14)))
