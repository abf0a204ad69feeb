"""An explicit kernel's export shows what the user wrote, and computes the same."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.support import hosts
from tests.support.reference import random_image

GUIDE = Path(__file__).parents[2] / "docs" / "threadgroup-memory.md"


def sizes_of(**arrays):
    labels = {1: ["length"], 2: ["height", "width"]}
    return {
        f"{name}_{label}": extent
        for name, array in arrays.items()
        for label, extent in zip(
            labels.get(array.ndim, ["extent0", "extent1", "extent2"]), array.shape, strict=True
        )
    }


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """What the guide's examples define."""
    path = tmp_path_factory.mktemp("guide") / "guide.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)))
    return runpy.run_path(str(path))


def test_every_kernel_of_the_guide_is_tested_here():
    names = re.findall(r"@tw\.(?:kernel|stencil|fuse).*\ndef (\w+)", GUIDE.read_text())
    assert names == ["cross", "blur_rows", "busy_tiles", "product", "band_of_costs", "spread"]


def test_the_guides_tile_and_halo_in_metal(guide, rng):
    exported = tw.export(guide["launch"], guide["img"], guide["out"], 2, target="metal")
    img = rng.random((13, 70), np.float32)
    changed = sizes_of(img=img, out=img) | {"halo": 5, "groups_x": 3, "groups_y": 2}
    padded = np.pad(img, 5, "edge")
    found = hosts.run_metal(exported, {"img": img}, **changed)["out"]
    np.testing.assert_array_equal(found, padded[:-10, 5:-5] + padded[5:-5, 10:])


def test_the_guides_product_in_metal(guide, rng):
    arguments = guide["a"], guide["b"], guide["ab"]
    exported = tw.export(guide["product"][(2, 1), (4, 4)], *arguments, target="metal")
    assert str(exported).count("fma(") == 1
    a, b = (rng.integers(-9, 10, shape).astype("f4") for shape in ((9, 27), (27, 40)))
    changed = sizes_of(a=a, b=b, out=a @ b) | {"groups_x": 2, "groups_y": 1}
    found = hosts.run_metal(exported, {"a": a, "b": b}, **changed)["out"]
    np.testing.assert_array_equal(found, a @ b)


def test_the_guides_bands_in_metal(guide, rng):
    launch = guide["band_of_costs"][2, guide["THREADS"]]
    exported = tw.export(launch, guide["img"], guide["cost"], 1, target="metal")
    energy = cost = rng.random((12, 101), np.float32)
    for first_row in (1, 9):
        changed = sizes_of(energy=energy, cost=cost) | {"first_row": first_row, "groups_x": 3}
        cost = hosts.run_metal(exported, {"energy": energy, "cost": cost}, **changed)["cost"]
    above = ndimage.minimum_filter1d(cost[:-1], 3, axis=1)
    np.testing.assert_array_equal(cost[1:], energy[1:] + above)


def test_the_guides_stencils_in_metal(guide, rng):
    img, sizes = rng.random((11, 67), np.float32), {"height": 11, "width": 67}

    def run(name, inputs, *more):
        exported = tw.export(guide[name], guide["img"], *more, target="metal")
        (output,) = (each.name for each in exported.buffers if each.role == "output")
        return hosts.run_metal(exported, inputs, **sizes)[output]

    blurred = ndimage.uniform_filter1d(img, 41, axis=1, mode="nearest")
    np.testing.assert_allclose(run("blur_rows", {"img": img}), blurred, rtol=1e-5)
    busy = run("busy_tiles", {"img": img}, 0.62)
    assert busy.any() and not busy.all()
    np.testing.assert_array_equal(busy, guide["busy_tiles"](img, 0.62))
    seen = np.full((2, 11, 67), 0.5, np.float32)
    found = run("spread", {"frame": img, "seen": seen}, guide["seen"])
    np.testing.assert_array_equal(found, abs(img - 0.5))


@tw.kernel
def diagonal(img, out, mode):
    tile = tw.load_tile(img, halo=2, mode=mode, cval=7)
    (ty, tx), (y, x) = tw.thread_position(), tw.position()
    if y < out.shape[0] and x < out.shape[1]:
        out[y, x] = tile[ty, tx + 4] // 2 + tile[ty + 4, tx + 1] // 2


@pytest.mark.parametrize(
    ("mode", "padding", "dtype", "channels", "language"),
    [
        ("reflect", "symmetric", "u1", (3,), "metal"),
        ("mirror", "reflect", "i4", (2,), "wgsl"),
        ("wrap", "wrap", "u1", (4,), "wgsl"),
        ("constant", "constant", "i4", (6,), "wgsl"),
        ("nearest", "edge", "i4", (), "wgsl"),
    ],
)
def test_a_tile_keeps_its_axes(rng, mode, padding, dtype, channels, language):
    example = np.zeros((16, 64, *channels), dtype)
    launch = diagonal[(2, 2), (8, 32)]
    exported = tw.export(launch, example, example.copy(), mode, target=language)
    assert exported.launches[0].threadgroup == (32, 8, 1)
    is_packed = (dtype, language) == ("u1", "wgsl")
    assert is_packed or "tile[ty + 4][tx + 1]" in str(exported)
    img = random_image(rng, (9, 35, *channels), dtype)
    more = {"constant_values": 7} if mode == "constant" else {}
    padded = np.pad(img, [(2, 2), (2, 2), *[(0, 0)] * len(channels)], padding, **more)
    sizes = sizes_of(img=img, out=img).items()
    changed = {name: size for name, size in sizes if name in exported.parameters}
    found = getattr(hosts, f"run_{language}")(exported, {"img": img}, **changed)["out"]
    np.testing.assert_array_equal(found, padded[:-4, 4:] // 2 + padded[4:, 1:-3] // 2)


def test_threads_stay_on_one_axis_where_they_share_simd_groups():
    @tw.kernel
    def totals(out):
        ty, tx = tw.thread_position()
        out[ty, tx] = tw.simd_sum(ty * 16 + tx)

    exported = tw.export(totals[(1, 1), (4, 16)], np.zeros((4, 16), "i4"), target="metal")
    assert exported.launches[0].threadgroup == (64, 1, 1)
    expected = np.arange(64).reshape(2, 32).sum(axis=1).repeat(32).reshape(4, 16)
    np.testing.assert_array_equal(hosts.run_metal(exported, {})["out"], expected)


def test_atomics_on_an_array_with_axes():
    @tw.kernel
    def pairs(out):
        (z, y, x), counts = tw.thread_position(), tw.threadgroup((3, 4), int)
        if z == 0:
            counts[y, x] = 0
        tw.barrier()
        tw.atomic_add(counts, (y, x), z + y * x)
        tw.barrier()
        out[y, x] = counts[y, x]

    exported = tw.export(pairs[1, (5, 3, 4)], np.zeros((3, 4), "i4"), target="wgsl")
    expected = 10 + 5 * np.outer(range(3), range(4))
    np.testing.assert_array_equal(hosts.run_wgsl(exported, {})["out"], expected)


def equalize(tile):
    counts, rows = tw.local(4, int), tw.local((10, 40), np.int16)
    for level in tw.parallel(4):
        counts[level] = 0
    for y, x in tw.parallel(10, 40):
        rows[y, x] = tile[y, x] + tile[y, x + 2]
        tw.atomic_add(counts, tile[y, x + 1] // 64, 1)
    out, darkest = tw.local((40, 8)), counts[0]
    for y, x in tw.parallel(8, 40):
        out.reshape(8, 40)[y, x] = rows[y, x] - rows[y + 2, x] + darkest / 4
    return out.reshape(8, 40)


@pytest.mark.parametrize(("language", "mode"), [("metal", "reflect"), ("wgsl", "constant")])
def test_a_tile_maps_arrays_keep_their_names_and_axes(rng, language, mode):
    mapped = tw.fuse(lambda img: tw.map_tiles(equalize, img, tile=(8, 40), halo=1), mode=mode)
    exported = tw.export(mapped, np.zeros((64, 64, 2), "u1"), target=language)
    assert "rows[y + 2][x]" in str(exported) and "tile[y][x + 2]" in str(exported)
    img = random_image(rng, (19, 45, 2), "u1")
    found = getattr(hosts, f"run_{language}")(exported, {"img": img}, height=19, width=45)
    np.testing.assert_array_equal(found["result"], mapped(img))
