"""An expression on whole images means what it means in NumPy, or raises.

Shapes are cubic, so that a wrong axis cannot show as a wrong shape.
"""

import contextlib
import itertools
import random
import warnings

import numpy as np
import pytest

import tilewise as tw
from tilewise.language.numpy import on_images, on_pixels

LAYOUTS = ("W", "HW", "HWC", "CHW", "NHW", "DHW", "NHWC", "NCHW", "DHWC")
COUNT = 100
WEIGHTS = np.array([0.5, 2.0, -1.0])


def cube(layout, seed=0):
    """Different numbers, whose sums and products are exact."""
    numbers = np.random.default_rng(seed).permutation(3 ** len(layout)) - 1.0
    return numbers.reshape((3,) * len(layout))


def compiled(source):
    return eval(f"lambda x: {source}", {"np": np, "tw": tw, "w": WEIGHTS})


def in_numpy(function, *images):
    """None where NumPy refuses."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        return function(*(each.copy() for each in images))
    return None


def assert_same(fused, expected, what=""):
    if isinstance(expected, tuple):
        assert len(fused) == len(expected), what
        for pair in zip(fused, expected, strict=True):
            assert_same(*pair, what)
        return
    assert fused.shape == np.shape(expected), what
    np.testing.assert_allclose(fused * 1.0, expected * 1.0, rtol=1e-5, atol=1e-5, err_msg=what)


def compiles_rightly(source, layout, **options):
    """Whether it compiles, which it may only to NumPy's result. None if NumPy has none."""
    function, image = compiled(source), cube(layout)
    expected = in_numpy(function, image)
    if expected is None:
        return None
    try:
        fused = tw.fuse(function)(image, layout=layout, **options)
    except tw.Error:
        return False
    assert_same(fused, expected, f"{source} under {layout}")
    return True


def at_channels(layout, part):
    return ", ".join([":"] * (layout + "C").index("C") + [part])


def random_expression(choose, layout, depth):
    if not depth:
        return "x"
    a, b = (random_expression(choose, layout, n) for n in (depth - 1, choose(range(depth))))
    channels = (layout + "C").index("C")
    axis = choose([channels, channels, channels, -1, *range(len(layout))])
    part = choose(["0", "-1", "::-1", "1:", "[2, 0, 1]", "None", ":1"])
    reduction = choose(["sum", "mean", "max", "min", "var", "argmax", "median", "ptp", "prod"])
    forms = [
        f"({a} {choose('+-*')} {b})",
        f"np.maximum({a}, {b})",
        f"np.where({a} > 2, {b}, {choose(['x', '1', 'w'])})",
        f"np.select([{a} > 5, x < 1], [{b}, -1], 7)",
        f"({a} * {choose(['w', '[1, 2, 3]', '[2]', 'w[:, None]', 'w[:, None, None]'])})",
        f"{a}[{choose([part, f'..., {part}', f':, {part}'])}]",
        f"{a}[{at_channels(layout, part)}]",
        f"np.{reduction}({a}, axis={axis})",
        f"np.{reduction}({a}, axis={axis}, keepdims=True)",
        f"{a}.{choose(['sum', 'max'])}({choose(['', '(0, 1)', '(-2, -1)', '(1, 2)'])})",
        f"np.{choose(['sort', 'cumsum', 'diff', 'flip'])}({a}{choose(['', f', axis={axis}'])})",
        f"np.roll({a}, 1, {axis})",
        f"np.{choose(['stack', 'concatenate'])}([{a}, {a} + 1], axis={axis})",
        f"np.{choose(['mean', 'max', 'array'])}([{a}, -{a}]{choose(['', ', axis=0'])})",
        choose([f"({a} @ {b})", f"np.dot({a}, {b})", f"({a} @ w)", f"(w @ {a})"]),
        choose([f"sum({a})", f"({a} + len({a}))", f"[*{a}][1]", f"{a}.T"]),
    ]
    return choose(forms)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_expressions_are_numpys_or_refused(layout):
    choose = random.Random(layout).choice
    sources = (random_expression(choose, layout, choose([1, 2, 2, 3])) for _ in range(COUNT))
    outcomes = [compiles_rightly(each, layout) for each in sources]
    assert outcomes.count(True) > outcomes.count(False) / 3


CALLS = (
    "{f}(x{axis})", "{f}(x, 1{axis})", "{f}(x, [0, 2]{axis})", "{f}(x, x * 2{axis})",
    "{f}(x, w{axis})", "{f}(w, x{axis})", "{f}([x, -x]{axis})", "{f}(x > 3, x, w)",
    "{f}(x, [0, 5, 9], w)", "{f}([0, 5, 9], x)",
)  # fmt: skip


@pytest.mark.parametrize("layout", ["HW", "HWC", "CHW"])
def test_every_overload_along_every_axis(layout):
    known = {*on_pixels.ON_SYMBOLIC_ARGUMENTS, *on_images.ON_WHOLE_IMAGES} - {np.empty_like}
    if layout != "HW":  # these are slow to compile, and share all but a flag with np.quantile
        known -= {np.percentile, np.nanpercentile, np.nanquantile, np.nanmedian}
    names = sorted("np.linalg.norm" if f is np.linalg.norm else f"np.{f.__name__}" for f in known)
    axes = ["", *(f", axis={each}" for each in range(-1, len(layout) - 1))]
    sources = {c.format(f=f, axis=a) for f, c, a in itertools.product(names, CALLS, axes)}
    counts = ("np.ndim", "np.size")  # a number is returned as an image of it
    outcomes = [
        compiles_rightly(f"x * 0 + {each}" if each.startswith(counts) else each, layout)
        for each in sorted(sources)
        if not each.partition("(")[0].endswith("split")  # a list is returned as channels
        and not each.startswith("np.searchsorted(w")  # unsorted, so NumPy promises nothing
    ]
    assert outcomes.count(True) > 50


@pytest.mark.parametrize(
    ("layout", "source"),
    [
        ("HWC", "x[..., ::-1] - x[:, :, :1]"),
        ("HWC", "np.dstack([x[..., [2, 0]], x @ w])"),
        ("HWC", "x - x.mean(-1)[..., None] + x.mean((0, 1))[::-1]"),
        ("HWC", "np.full_like(x, w) * np.percentile(x, 75, axis=2, keepdims=True)"),
        ("HWC", "np.sort(x) @ np.eye(3)[::-1] + np.cumsum(x, axis=0)"),
        ("HW", "x.max(axis=-1)"),
        ("HW", "np.dot(x, x)[..., None] * w"),
        ("CHW", "np.array([x[2], sum(x), x[0] * len(x)]) ** np.abs(2 * w)[:, None, None]"),
        ("CHW", "np.diff(x[::-1], axis=0) * x[1]"),
        ("NCHW", "x * x[:, 0][:, None] - np.median(x, 1, keepdims=True)"),
        ("DHW", "x.max(axis=-1)"),
    ],
)
def test_these_compile(device, layout, source):
    function, image = compiled(source), cube(layout).astype(np.float32)
    assert_same(tw.fuse(function)(image, layout=layout, device=device), function(image))


@pytest.mark.parametrize(
    ("layout", "source", "advice"),
    [
        ("HWC", "x[[0, 2]]", "np.concatenate"),
        ("HWC", "len(x)", 'np.unstack(img, axis="C")'),
        ("HWC", "sum(x)", 'np.unstack(img, axis="C")'),
        ("HWC", "max(x)", 'np.unstack(img, axis="C")'),
        ("HWC", "sorted(x)", 'np.unstack(img, axis="C")'),
        ("W", "any(x)", "img.sum()"),
        ("HWC", "np.sort(x, axis=0)", "before the call"),
        ("HW", "np.prod(x)", "before the call"),
        ("HW", "x.max(axis=2)", 'axis="C"'),
        ("HW", "x.sum('D')", "no axis 'D'"),
        ("HW", "x * w", "grey[..., None]"),
        ("CHW", "x * w", "[:, None, None]"),
        ("HWC", "x * x[..., 0]", "grey[..., None]"),
        ("CHW", "x - x.mean((1, 2))", "keepdims=True"),
        ("HW", "np.sqrt([x, x])", 'np.stack(images, axis="C")'),
        ("HWC", "x @ x", '(a * b).sum(axis="C")'),
        ("HWC", "x[x > 0]", "np.where"),
        ("HW", "np.ascontiguousarray(x)", "whole image"),
    ],
)
def test_these_are_refused_with_a_way_out(layout, source, advice):
    with pytest.raises(tw.LanguageError, match="line 1") as caught:
        tw.fuse(compiled(source))(cube(layout), layout=layout)
    assert advice in str(caught.value)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_axis_may_be_a_letter(layout):
    image, last = cube(layout), layout.replace("C", "")[-1]

    def numbers(letters):
        return tuple(place for place, letter in enumerate(layout) if letter in letters)

    @tw.fuse
    def lettered(x):
        return (
            x.mean(axis="C"),
            x - np.median(x, axis="C", keepdims=True),
            np.max(x, axis=("N", last)),
            np.unstack(x, axis="C")[-1] + np.size(x, "C"),
        )

    channels = numbers("C")
    expected = (
        image.mean(channels),
        image - np.median(image, channels, keepdims=True) if channels else image * 0,
        image.max(numbers("N" + last)),
        image.take(-1, *channels) + 3 if channels else image + 1,
    )
    assert_same(lettered(image, layout=layout), expected)
    assert_same(tw.reduce(image, "sum", "NC", layout=layout), image.sum(numbers("NC")))
    assert_same(tw.scan(image, axis=last, layout=layout), image.cumsum(*numbers(last)))


def test_a_letter_takes_the_usual_layout_for_the_rank():
    colour, grey = cube("HWC"), cube("HW")
    assert_same(tw.reduce(colour, "mean", "C"), colour.mean(2))
    assert_same(tw.scan(colour, axis="H"), colour.cumsum(0))
    assert_same(tw.scan(grey, axis="C"), grey)
    with pytest.raises(tw.ArgumentError, match="layout="):
        tw.reduce(np.ones((5, 5, 5)), "mean", "C")


@pytest.mark.parametrize(
    ("layout", "shape", "spread"),
    [("HWC", (3, 4, 3), np.s_[..., None]), ("NCHW", (2, 3, 4, 4), np.s_[:, None])],
)
def test_grey_goes_with_each_channel_only_where_numpy_refuses(rng, layout, shape, spread):
    def operands(shape):
        colour = rng.random(shape)
        return colour, colour.sum(layout.index("C"))

    masked = tw.fuse(lambda colour, grey: colour * grey, layout=layout)
    for each in shape, (1, *shape[1:]):
        colour, grey = operands(each)
        assert_same(masked(colour, grey), colour * grey[spread])
    with pytest.raises(tw.LanguageError, match="channel axis"):
        masked(*operands((3,) * len(layout)))


def test_a_stage_of_a_list_unpacks_as_the_list_does(rng):
    @tw.fuse
    def difference(a, b):
        first, second = tw.gaussian([a, b], 1)
        return first - second

    a, b = rng.random((2, 5, 5))
    assert_same(difference(a, b), tw.gaussian(a, 1) - tw.gaussian(b, 1))
    assert tw.fuse(lambda a, b: [a, b])(*np.ones((2, 5, 5), np.uint8)).dtype == np.uint8


def test_tables_indexed_by_images():
    palette, index = np.arange(27.0).reshape(9, 3), cube("HW").astype(np.int32) + 1

    def green(index, palette: tw.Table):
        return palette[index][..., 1], palette[index] * WEIGHTS

    assert_same(tw.fuse(green)(index, palette), green(index, palette))
    assert_same(tw.fuse(lambda i: palette[i][1])(index), palette[index][1])
    with pytest.raises(tw.LanguageError):
        tw.fuse(lambda i: WEIGHTS[i > 0])(index)
    with pytest.raises(tw.LanguageError, match="last axes"):
        tw.fuse(lambda i: palette[i])(index, layout="CHW")


def test_a_colour_image_is_not_filtered_as_a_batch_of_matrices(rng):
    def mixed(img, matrix):
        return tw.gaussian(img @ matrix, 1)

    def by_table(img, matrix: tw.Table):
        return mixed(img, matrix)

    img, matrix = rng.random((4, 5, 3)), rng.random((3, 3))
    with pytest.raises(tw.ArgumentError, match=r"tw\.Table"):
        tw.fuse(mixed)(img, matrix)
    assert_same(tw.fuse(by_table)(img, matrix), mixed(img, matrix))
    assert_same(tw.fuse(lambda a, b: a @ b)(img, matrix), img @ matrix)


def aliased(x, k):
    a = x * 2
    b, c = a, a.copy()
    b += 1
    return a, c


def through_views(x, k):
    red, turned, picked = x[..., 0], x[..., ::-1], x[..., [0, 1]]
    x[..., 0] = 5
    turned *= 2
    red -= 1
    return x, red, picked


def swapped_without_a_copy(x, k):
    x[..., 0], x[..., 2] = x[..., 2], x[..., 0]
    return x


def stacked_before_the_change(x, k):
    grey = x[..., 1] + 0
    stack, spread, most = np.stack([grey, grey], -1), grey[..., None], np.clip(grey, None, None)
    grey += 1
    stack[..., 0] -= 3
    return stack, spread, most


def under_a_condition(x, k):
    other = x
    if k > 0:
        x[..., 1:] += 2
    if x.mean() > 12.5:
        x *= 3
    return other


def by_masks(x, k):
    x[x > 20] = 0
    x[x[..., 0] < 5] = [7, 8, 9]
    return x


def single_values(x, k):
    means = x.mean((0, 1))
    first, total = means[0], x.sum()
    before = total
    means[0] = 0
    total += 1
    return means, first, before


def converted(x, k):
    whole = x.astype(np.int16)
    whole[..., k] = x[..., 0] / 2
    np.add(whole, 1, out=whole)
    return whole


def sorted_twice(x, k):
    before = np.sort(x)
    x *= -1
    return before, np.sort(x)


def in_a_helper(x, k):
    def brighten(img):
        img += k

    images = [x, x * 2]
    brighten(x)
    images[k][..., 0] = 0
    return tuple(images)


def from_numbers(x, k):
    gains = np.array([k, 2.0, 3.0])
    gains[1] = x.mean()
    return x * gains + gains[2]


def of_another_shape(x, k):
    return x.mean(-1) if k > 0 else x


@pytest.mark.parametrize(
    "function",
    [
        aliased, through_views, swapped_without_a_copy, stacked_before_the_change, by_masks,
        under_a_condition, single_values, converted, sorted_twice, in_a_helper, of_another_shape,
        from_numbers,
    ],
)  # fmt: skip
def test_statements_are_numpys(function):
    fused, image = tw.fuse(function), cube("HWC")
    for k in 0, 1:
        assert_same(fused(image, k), function(image.copy(), k))
    assert_same(image, cube("HWC"))


def test_channels_keep_their_type_as_they_move_and_change(device, rng):
    def changed(img):
        pair = np.stack([img[..., 2], img[..., 0]], axis=-1)
        pair[..., 0] += 200
        pair[..., 1] = img[..., 1] * 0.5
        return tw.dilate(pair, 3)[..., ::-1]

    img = rng.integers(0, 256, (5, 6, 3), np.uint8)
    np.testing.assert_array_equal(tw.fuse(changed)(img, device=device), changed(img), strict=True)


def test_stating_a_type_makes_a_new_image():
    @tw.fuse
    def reddened(grey):
        colour = tw.stored_as([grey] * 3, np.float32)
        colour[..., 0] += 1
        return colour, grey

    grey = cube("HW")
    assert_same(reddened(grey), (np.dstack([grey + 1, grey, grey]), grey))


def test_an_image_chosen_at_run_time_cannot_change_its_other_name():
    @tw.fuse
    def brighter(x, k):
        chosen = x if k > 0 else x * 2
        chosen += 1
        return chosen + x

    with pytest.raises(tw.LanguageError, match="choose a copy"):
        brighter(cube("HW"), 1)
