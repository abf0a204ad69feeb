"""Exports of images that differ in size are run at other sizes, and compared with NumPy."""

import numpy as np
import pytest

import tilewise as tw
from tests.language.test_sizes import noise, plus_enlarged, ramp
from tests.support import hosts, msl
from tests.support.compiling import RESAMPLING

RUN = {"wgsl": hosts.run_wgsl, "metal": hosts.run_metal}
SIZES = [(1, 1), (2, 3), (3, 2), (4, 5), (9, 71), (38, 6)]


@pytest.fixture(params=RUN)
def language(request):
    return request.param


def sizes_of(exported, arrays):
    """The parameters that are the extents of `arrays`."""
    buffers = (each for each in exported.buffers if each.name in arrays)
    pairs = (pair for b in buffers for pair in zip(b.shape, arrays[b.name].shape, strict=True))
    return {str(size): extent for size, extent in pairs if str(size) in exported.parameters}


def run(exported, arrays, **numbers):
    return RUN[exported.target](exported, arrays, **sizes_of(exported, arrays), **numbers)["result"]


def admits(exported, arrays, **numbers):
    values = {**exported.parameters, **sizes_of(exported, arrays), **numbers}
    return all(each(**values) for each in exported.conditions)


MOVEMENTS = {
    "every other": lambda img: img[::2, ::3],
    "backwards": lambda img: img[::-1, ::-2] * 2,
    "differences": lambda img: img[2:] - img[:-2],
    "cropped twice": lambda img: img[1:-1][1:-1] + img[2:-2],
    "the corner": lambda img: img[-3:, :4] + 1,
    "one row": lambda img: img - img[0],
    "padded": lambda img: np.pad(img, ((1, 4), (3, 0)), "symmetric"),
    "rolled": lambda img: np.roll(img, (3, -2), (0, 1)),
    "repeated": lambda img: np.repeat(img, 3, 1),
    "joined": lambda img: np.concatenate([img[2:], img[:2] * 2]),
    "stacked": lambda img: np.stack([img, img[::-1]]),
    "transposed": lambda img: img.T + 1,
    "new axes": lambda img: img[None, :, None] * 2,
    "summed down": lambda img: img.T[1:].sum(axis=0),
    "running sums": lambda img: np.cumsum(img.T[::-1], axis=1),
    "the first column": lambda img: np.cumsum(img[:, 0]),
}


@pytest.mark.parametrize("name", MOVEMENTS)
def test_movements_at_any_size_that_leaves_pixels(language, name):
    function = MOVEMENTS[name]
    exported = tw.export(tw.fuse(function), noise(6, 4), target=language)
    for size in SIZES:
        img = noise(*size)
        if admits(exported, {"img": img}):
            assert np.array_equal(run(exported, {"img": img}), function(img)), size
        else:
            assert function(img).size == 0 or size[name == "summed down"] <= 2


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (lambda img: img[1:-1][1:-1] + img[2:-2], "height >= 5"),
        (lambda img: img[::2] + img[1::2], "(height + 1) / 2 == height / 2"),
        (lambda img: img - np.repeat(img[::2], 2, 0), "((height + 1) / 2) * 2 == height"),
    ],
)
def test_what_holds_only_at_some_sizes_is_stated_and_checked(language, function, condition):
    exported = tw.export(tw.fuse(function), noise(6, 4), target=language)
    assert f"// It is for sizes at which {condition}." in str(exported)
    img = noise(38, 3)
    assert np.array_equal(run(exported, {"img": img}), function(img))
    with pytest.raises(tw.ArgumentError, match=r"sizes at which|height from 5"):
        exported.pack(height=3)


def test_what_holds_at_every_size_is_not_stated():
    detail = tw.fuse(lambda img: img - tw.pyr_up(tw.pyr_down(img), img.shape))
    exported = tw.export(detail, noise(8, 8), target="wgsl")
    assert not exported.conditions
    img = noise(7, 9)
    np.testing.assert_allclose(run(exported, {"img": img}), detail(img), atol=1e-4)


@pytest.mark.parametrize(
    "function", [lambda img, k: img[k::3] * 2, lambda img, k: np.roll(img, k, 0)[:k]]
)
def test_an_integer_in_a_size_may_have_either_sign(language, function):
    exported, img = tw.export(tw.fuse(function), noise(6, 4), 2, target=language), noise(11, 5)
    for k in (-50, -4, -1, 0, 1, 10, 11):
        expected = function(img, k)
        assert admits(exported, {"img": img}, k=k) == bool(expected.size)
        assert not expected.size or np.array_equal(run(exported, {"img": img}, k=k), expected)


def test_each_image_has_the_sizes_that_no_other_decides(language):
    joined = tw.fuse(lambda a, b, gains: np.concatenate([a, b], axis=1) * gains)
    exported = tw.export(joined, noise(4, 4), noise(4, 4), noise(4, 1), target=language)
    assert set(exported.parameters) == {"height", "width", "b_width"}
    arrays = {"a": noise(9, 2), "b": noise(9, 35), "gains": noise(9, 1)}
    assert np.array_equal(run(exported, arrays), joined.definition.function(**arrays))


def test_a_stencil_without_an_image(language):
    exported = tw.export(ramp, 0.5, shape=(4, 4), target=language)
    assert set(exported.parameters) == {"result_height", "result_width", "slope"}
    y, x = np.indices((3, 41))
    assert np.array_equal(run(exported, {}, result_height=3, result_width=41), 0.5 * y + x)


def test_a_table_that_gives_the_size_has_each_extent_once(language):
    exported = tw.export(tw.remap, noise(4, 4), noise(99, 99, 2), "nearest", target=language)
    assert len(exported.parameters) == 4
    img, (y, x) = noise(7, 5), np.indices((3, 40))
    coordinates = np.stack([2 * y, x % 5], axis=-1).astype(np.float32)
    assert np.array_equal(
        run(exported, {"img": img, "coordinates": coordinates}), img[2 * y, x % 5]
    )


FORMS = {"buffers": {}, "textures": {"textures": True}, "fragment": {"stage": "fragment"}}


def run_in_any_form(exported, arrays, **numbers):
    """The result, without the components that a texel has to spare."""
    shapes = {b.name: len(b.shape) for b in exported.buffers}
    pixels = {n: np.empty(each.shape[: shapes[n]]) for n, each in arrays.items()}
    result = hosts.run_wgsl(exported, arrays, **sizes_of(exported, pixels), **numbers)["result"]
    first = next(iter(arrays.values()))
    return result[..., :3] if first.shape[-1] == 3 else result.reshape(result.shape[: first.ndim])


@pytest.mark.parametrize("form", FORMS)
def test_resize_at_any_ratio(form):
    example = noise(8, 8, 3, dtype=np.uint8)
    exported = tw.export(tw.resize, example, (8, 8), "cubic", target="wgsl", **FORMS[form])
    assert list(exported.parameters) == ["width", "height", "result_height", "result_width"]
    for size, shape in ((1, 1), (3, 2)), ((40, 9), (2, 35)), ((5, 70), (11, 1)):
        img = noise(*size, 3, dtype=np.uint8)
        result = run_in_any_form(
            exported, {"img": img}, result_height=shape[0], result_width=shape[1]
        )
        np.testing.assert_allclose(result, tw.resize(img, shape, "cubic").astype(int), atol=1)


@pytest.mark.parametrize("form", FORMS)
def test_images_that_are_sampled_or_broadcast(form):
    mixed = tw.fuse(lambda img, small, row: plus_enlarged(img, small, mode="wrap") * row)
    exported = tw.export(mixed, noise(4, 4), noise(4, 4), noise(1, 4), target="wgsl", **FORMS[form])
    img, small, row = noise(9, 37), noise(2, 5), noise(1, 37)
    y, x = np.indices(img.shape)
    result = run_in_any_form(exported, {"img": img, "small": small, "row": row})
    assert np.array_equal(result, (img + small[y // 2 % 2, x // 2 % 5]) * row)


def test_textures_whose_samples_are_moved():
    def shuffled(a, b):
        return np.concatenate([a[::-1, ::2], b]) + b[0]

    options = {"target": "wgsl", "textures": True, "layout": "NHW"}
    exported = tw.export(tw.fuse(shuffled), noise(2, 8, 4), noise(2, 4, 4), **options)
    a, b = noise(3, 10, 7), noise(4, 5, 7)
    assert np.array_equal(run_in_any_form(exported, {"a": a, "b": b}), shuffled(a, b))


def test_a_launch_that_reads_no_parameter_binds_none():
    def level(img):
        return np.hstack([img, img[:, ::-1]]) - img[1, 1]

    exported = tw.export(tw.fuse(level), noise(4, 4), target="wgsl", textures=True)
    img = noise(5, 2)
    assert np.array_equal(run_in_any_form(exported, {"img": img}), level(img))


def test_a_row_broadcasts_along_the_last_axis(language):
    exported = tw.export(
        tw.fuse(lambda row, img: img * row), noise(4), noise(4, 4), target=language
    )
    row, img = noise(37), noise(3, 37)
    assert np.array_equal(run(exported, {"row": row, "img": img}), img * row)


@pytest.mark.parametrize("form", ["textures", "fragment"])
@pytest.mark.parametrize("name", ["strided odd bytes", "looked-up columns", "gathers in words"])
def test_each_compiler_accepts_resampled_textures(dawn, name, form):
    function, args, _ = RESAMPLING[name]
    msl.check(str(tw.export(function, *args, target="metal", **FORMS[form])))
    assert dawn.complaint(tw.export(function, *args, target="wgsl", **FORMS[form])) is None
