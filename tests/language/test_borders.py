"""A border for each axis. The oracles are `np.pad`, axis by axis, and SciPy."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.support import hosts

NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
PAIRS = [*itertools.permutations([*NUMPY_MODES, "constant"], 2)]
KINDS = [*itertools.permutations(["mirror", "wrap", "constant"], 2), ("nearest", "reflect")]
"""A border that is copied, one that is computed and one that is filled, on either axis."""
CVAL = 7
each_kind = pytest.mark.parametrize("modes", KINDS, ids="-".join)


def noise(shape, dtype=np.int32):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def shifted(img, modes, *offsets):
    """`img[position + offsets]`, for the leading axes."""
    for axis, (mode, offset) in enumerate(zip(modes, offsets, strict=True)):
        widths = [(abs(offset) * (each == axis),) * 2 for each in range(img.ndim)]
        how = {"constant_values": CVAL} if mode == "constant" else {"mode": NUMPY_MODES[mode]}
        indices = np.arange(img.shape[axis]) + abs(offset) + offset
        img = np.pad(img, widths, **how).take(indices, axis)
    return img


@tw.stencil
def lopsided(img, reach: tw.Const = 1):
    return img[-reach, -1] + 2 * img[1, reach] - img[0, -reach] + img[reach, 0]


def exact_lopsided(img, modes, reach=1):
    def at(*offsets):
        return shifted(img.astype(np.int64), modes, *offsets)

    return at(-reach, -1) + 2 * at(1, reach) - at(0, -reach) + at(reach, 0)


@tw.fuse
def chain(img, reach: tw.Const):
    return lopsided(lopsided(lopsided(img), reach))


@pytest.mark.parametrize("modes", PAIRS, ids="-".join)
def test_each_axis_has_its_own_border(device, modes):
    img = noise((37, 150))
    result = lopsided(img, mode=modes, cval=CVAL, device=device)
    np.testing.assert_array_equal(result, exact_lopsided(img, modes))


@each_kind
@pytest.mark.parametrize(
    ("shape", "reach", "schedule"),
    [((70, 150), 1, None), ((41, 75, 3), 3, "staged"), ((2, 3), 4, None), ((35, 70), 1, "direct")],
)
def test_fused_stages(device, modes, shape, reach, schedule):
    img = noise(shape)
    result = chain(img, reach, mode=list(modes), cval=CVAL, schedule=schedule, device=device)
    expected = exact_lopsided(exact_lopsided(exact_lopsided(img, modes), modes, reach), modes)
    np.testing.assert_array_equal(result, expected)


def test_stages_whose_borders_differ(device):
    down, across = ("wrap", "nearest"), ("constant", "wrap")
    both = tw.fuse(lambda img: lopsided(lopsided(img, mode=down), mode=across, cval=CVAL))
    img = noise((20, 70))
    expected = exact_lopsided(exact_lopsided(img, down), across)
    np.testing.assert_array_equal(both(img, device=device), expected)


@each_kind
def test_gathers(device, modes):
    @tw.stencil
    def far(img):
        y, x = tw.position()
        return img.at(y - 11, x + 3) + img.sample(y + 2.0, x - 12.5)

    img = noise((9, 10), np.float32)
    halves = shifted(img, modes, 2, -12) + shifted(img, modes, 2, -13)
    result = far(img, mode=modes, cval=CVAL, device=device)
    np.testing.assert_array_equal(result, shifted(img, modes, -11, 3) + halves / 2)


@pytest.mark.parametrize("modes", [*itertools.permutations(["reflect", "wrap", "constant"])])
def test_volumes(device, modes):
    @tw.stencil
    def corners(img):
        return img[-1, 1, -1] - img[1, -1, 0]

    @tw.stencil
    def deep(img):
        return img[-3, 0, 1] + 2 * img[2, 0, 0]

    img = noise((6, 9, 20))
    both = tw.fuse(lambda img: deep(corners(img)))
    first = shifted(img, modes, -1, 1, -1) - shifted(img, modes, 1, -1, 0)
    np.testing.assert_array_equal(
        both(img, mode=modes, cval=CVAL, layout="DHW", device=device),
        shifted(first, modes, -3, 0, 1) + 2 * shifted(first, modes, 2, 0, 0),
    )


@each_kind
@pytest.mark.parametrize("shape", [(9, 14), (70, 150)])
def test_iteration(device, modes, shape):
    step = tw.stencil(mode=modes, cval=CVAL)(
        lambda img: (img[-1, -1] + 2 * img[1, 1] - img[0, -1] + img[1, 0]) & 127
    )
    expected = img = noise(shape)
    for _ in range(7):
        expected = exact_lopsided(expected, modes) & 127
    np.testing.assert_array_equal(tw.iterate(step, 7, img, device=device), expected)


@each_kind
def test_state(device, modes):
    @tw.stencil(mode=modes, cval=CVAL)
    def accumulate(img, total: tw.State):
        total[0] += img[-2, 0] + 3 * img[1, -1]

    img, total = noise((9, 40)), np.zeros((1, 9, 40), np.int32)
    accumulate(img, total, device=device)
    np.testing.assert_array_equal(
        total[0], shifted(img, modes, -2, 0) + 3 * shifted(img, modes, 1, -1)
    )


@each_kind
@pytest.mark.parametrize("axis", [0, 1])
def test_sweeps(device, modes, axis):
    @tw.sweep(axis=axis, mode=modes, cval=CVAL)
    def running(previous, img):
        return previous[0] + img[-1, 0] + 3 * img[1, -2]

    img = noise((30, 70), np.float32)
    terms = shifted(img, modes, -1, 0) + 3 * shifted(img, modes, 1, -2)
    np.testing.assert_array_equal(running(img, device=device), terms.cumsum(axis))


FILTERS = {
    "gaussian": (lambda img, **k: tw.gaussian(img, 1.5, **k), ndimage.gaussian_filter, 1.5),
    "box": (lambda img, **k: tw.box(img, 5, **k), ndimage.uniform_filter, 5),
    "wide box": (lambda img, **k: tw.box(img, 41, **k), ndimage.uniform_filter, 41),
    "erode": (lambda img, **k: tw.erode(img, 41, **k), ndimage.minimum_filter, 41),
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("modes", [("nearest", "wrap"), ("wrap", "constant")], ids="-".join)
def test_separable_filters_match_scipy(device, name, modes):
    """SciPy 9266: `wrap` across and `nearest` down, as on a map of the world."""
    ours, scipys, size = FILTERS[name]
    img = noise((50, 90), np.float32)
    result = ours(img, mode=modes, cval=CVAL, device=device)
    np.testing.assert_allclose(result, scipys(img, size, mode=modes, cval=CVAL), rtol=1e-5)


def test_sobel_matches_scipy():
    img, modes = noise((20, 30), np.float32), ("constant", "mirror")
    for axis in (0, 1):
        expected = ndimage.sobel(img, axis, mode=modes, cval=CVAL)
        np.testing.assert_array_equal(tw.sobel(img, axis, mode=modes, cval=CVAL), expected)


@pytest.mark.parametrize("modes", [("constant", "wrap"), ("mirror", "constant")], ids="-".join)
@pytest.mark.parametrize(("pick", "size"), [("median", 3), ("median", 15), ("erode", 21)])
def test_rank_filters(device, modes, pick, size):
    img, radius = noise((30, 45), np.uint8), size // 2
    offsets = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    disc = np.hypot(*offsets) <= radius if pick == "erode" else np.ones((size, size), bool)
    window = np.sort([shifted(img, modes, *each) for each in offsets[:, disc].T], axis=0)
    result = getattr(tw, pick)(img, footprint=disc, mode=modes, cval=CVAL, device=device)
    np.testing.assert_array_equal(result, window[len(window) // 2 if pick == "median" else 0])


def test_averages_of_wide_integers():
    img, modes = noise((12, 20)) << 24, ("wrap", "constant")
    expected = ndimage.gaussian_filter(img.astype(float), 1.0, mode=modes, cval=1 << 30)
    np.testing.assert_allclose(tw.gaussian(img, 1.0, mode=modes, cval=1 << 30), expected, atol=1)


def test_a_mixed_border_takes_one_launch():
    img = noise((256, 256), np.float32)
    for modes in [("nearest", "wrap"), ("wrap", "constant")]:
        assert tw.explain(tw.gaussian, img, 2.0, mode=modes).launches == 1


@pytest.mark.parametrize("name", ["grid-constant", "grid-wrap", "grid-mirror"])
def test_scipys_grid_names(name):
    img, weights = noise((6, 9), np.float32), noise((5, 5), np.float32)
    expected = ndimage.correlate(img, weights, mode=name, cval=CVAL)
    for mode in (name, [name, name]):
        np.testing.assert_array_equal(tw.correlate(img, weights, mode=mode, cval=CVAL), expected)


def test_border_gives_a_tuple_only_where_the_axes_differ():
    seen = []

    def look(img):
        seen.append(tw.border()[0])
        return img[0, 1]

    for mode in (["wrap", "grid-wrap"], ["grid-mirror", "wrap"]):
        tw.stencil(look)(noise((3, 3)), mode=mode)
    assert seen == ["wrap", ("reflect", "wrap")]


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (("wrap",), "each of the 2 spatial axes"),
        (("wrap",) * 3, "channels and batches have none"),
        ((), "must be one of"),
        (("wrap", "edge"), "called 'nearest' here"),
        (("wrap", ["wrap"]), "must be one of"),
    ],
)
def test_bad_modes_are_refused(mode, message):
    with pytest.raises(tw.ArgumentError, match=message):
        lopsided(noise((4, 4, 3)), mode=mode)


def test_load_tile():
    @tw.kernel
    def corner(img, out):
        tile = tw.load_tile(img, 2, mode=("constant", "wrap"), cval=CVAL)
        y, x = tw.thread_position()
        out[y, x] = tile[y, x + 4]

    img, out = noise((4, 8)), np.zeros((4, 8), np.int32)
    corner[(1, 1), (4, 8)](img, out)
    np.testing.assert_array_equal(out, shifted(img, ("constant", "wrap"), -2, 2))


@pytest.mark.parametrize("modes", [("nearest", "wrap"), ("wrap", "constant")], ids="-".join)
@pytest.mark.parametrize("form", [{}, {"textures": True}, {"stage": "fragment"}], ids=str)
def test_exports(modes, form):
    options = {"mode": modes, "cval": CVAL, "target": "wgsl", **form}
    exported = tw.export(lopsided, noise((480, 640), np.float32), 2, **options)
    for shape in ((3, 70), (41, 4)):
        img = noise(shape, np.float32)
        result = hosts.run_wgsl(exported, {"img": img}, height=shape[0], width=shape[1])["result"]
        np.testing.assert_array_equal(result.reshape(shape), exact_lopsided(img, modes, 2))


@each_kind
def test_chunks(modes):
    img = noise((30, 40))
    chunked = pytest.importorskip("dask.array").from_array(img, chunks=(11, 16))
    result = lopsided(chunked, 2, mode=modes, cval=CVAL).compute()
    np.testing.assert_array_equal(result, exact_lopsided(img, modes, 2))
