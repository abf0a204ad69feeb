"""Slices, pads, joins and transposes of whole images in a fused function, against NumPy."""

import random

import numpy as np
import pytest

import tilewise as tw
from tilewise.call import specialize

SHAPES = {
    "W": (11,), "HW": (6, 7), "HWC": (6, 7, 3), "CHW": (3, 6, 7), "NHW": (4, 6, 7),
    "NHWC": (4, 6, 7, 3), "NCHW": (4, 3, 6, 7), "DHW": (4, 6, 7),
}  # fmt: skip


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def check(function, *arguments, **keywords):
    """Asserts that `function` gives the same shapes, types and values when it is fused."""
    expected = function(*(np.copy(e) if isinstance(e, np.ndarray) else e for e in arguments))
    found = tw.fuse(function)(*arguments, **keywords)
    pairs = zip(found, expected, strict=True) if type(expected) is tuple else [(found, expected)]
    for result, wanted in pairs:
        np.testing.assert_array_equal(result, wanted, strict=True)


MOVEMENTS = {
    "slices": lambda x: (x[1:-1], x[::2, 1::3], x[::-1], x[-2:0:-2, :99], x[..., 1:], x[4:2]),
    "integers": lambda x: (x[0], x[-1, 2], x[..., 1], x[1:, -2]),
    "new axes": lambda x: (x[None], x[:, None], x[..., None], x[0, None], np.expand_dims(x, 1)),
    "transposes": lambda x: (x.T, np.moveaxis(x, -1, 0), x.swapaxes(0, 1), x.mT),
    "flips": lambda x: (np.flip(x), np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(x, -1)),
    "rolls": lambda x: (np.roll(x, 2, 0), np.roll(x, (-9, 1), (1, -1))),
    "repeats": lambda x: (x.repeat(2, 0), np.repeat(x, 3, -1), np.tile(x, (2, 1)), np.tile(x, 2)),
    "pads": lambda x: (np.pad(x, 2), np.pad(x, (1, 9), "reflect"), np.pad(x, (3, 0), "edge")),
    "joins": lambda x: (np.concatenate([x, x[1:]]), np.hstack([x, x]), np.dstack([x, x[::-1]])),
    "stacks": lambda x: (np.stack([x, x[::-1]]), np.stack([x, x], 1), np.stack([x, x], -1)),
    "splits": lambda x: (*np.array_split(x, 2, 1), *np.split(x, [1, -1]), np.unstack(x)[1]),
}


@pytest.mark.parametrize("layout", ["HW", "HWC", "NCHW"])
@pytest.mark.parametrize("name", MOVEMENTS)
def test_movements_are_numpys(name, layout):
    check(MOVEMENTS[name], noise(*SHAPES[layout], dtype=np.uint8), layout=layout)


def random_index(rng, shape):
    def bound(length):
        return rng.choice([None, None, rng.randint(-length - 1, length + 1)])

    def part(length):
        if length and rng.random() < 0.2:
            return rng.randrange(-length, length)
        return slice(bound(length), bound(length), rng.choice([None, None, -1, 2, -2, 3]))

    parts = [part(length) if rng.random() < 0.6 else slice(None) for length in shape]
    if rng.random() < 0.25:
        parts.insert(rng.randint(0, len(parts)), None)
    gap = rng.randint(0, len(parts))
    return (*parts[:gap], ..., *parts[gap + 1 :]) if rng.random() < 0.3 else tuple(parts)


def random_statement(rng, shape):
    """A line that changes `x`, which has `shape`, or `y`, which is often a view of it."""
    rank, index = len(shape), random_index(rng, shape)
    axis, order = rng.randrange(-rank, rank), rng.sample(range(rank), rank)
    widths = [(rng.choice([0, 0, 1, 9]), rng.choice([0, 2])) for _ in shape]
    mode = rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
    values = [
        *[f"x[{index}]"] * 4,
        *[f"x.transpose({order})"] * 2,
        f"np.flip(x, {axis})",
        f"np.roll(x, {rng.randint(-9, 9)}, {axis})",
        f"np.repeat(x, 2, {axis})",
        f"np.diff(x, axis={axis}, prepend=x.max())",
        f"np.pad(x, {widths}, {mode!r})",
        f"np.pad(x, {widths}, constant_values=(3, 4))",
        f"np.concatenate([x, np.flip(x) + 1, x], {axis})",
        f"np.stack([x, -x], {rng.randint(0, rank)})",
        f"x - x[{index}]",
        f"x + x.transpose({order})",
        f"x - np.expand_dims(x.max({axis}), {axis})",
        f"np.cumsum(x, {axis})",
        f"x.sum({axis}, keepdims={rng.random() < 0.5})",
        "np.squeeze(x)",
    ]
    changes = [f"x[{index}] = 7", f"x[{index}] += np.flip(x[{index}])", "x += 1", "y *= 2"]
    views = [f"y, x = x, x[{index}]", f"y, x = x, x.transpose({order})"]
    return rng.choice([*(f"x = {each}" for each in values), *changes * 2, *views * 2])


def random_program(rng, image):
    """The source of a function of a few statements that NumPy accepts, on arrays with pixels."""
    lines, names = ["x = y = x + 1"], {"np": np, "x": image}
    exec(lines[0], names)
    for _ in range(rng.randint(2, 5)):
        line, before = random_statement(rng, names["x"].shape), dict(names)
        try:
            exec(line, names)
        except ValueError:
            continue
        if 0 < names["x"].ndim <= image.ndim + 1 and 0 < names["x"].size < 20_000:
            lines.append(line)
        else:
            names = before
    return "\n    ".join(["def program(x):", *lines, "return x, y"])


@pytest.mark.parametrize("layout", SHAPES)
def test_random_programs_are_numpys(layout):
    rng, refused = random.Random(layout), []
    for _ in range(20):
        shape = rng.choice([SHAPES[layout], (3,) * len(layout)])
        image, names = noise(*shape, dtype=np.float64), {"np": np}
        exec(source := random_program(rng, image), names)
        try:
            check(names["program"], image, layout=layout)
        except tw.LanguageError as error:
            refused.append(f"{source}\n{error}")
        except Exception as error:
            error.add_note(f"on shape {shape}:\n{source}")
            raise
    assert len(refused) <= 2, "\n".join(refused)


def test_movements_on_every_device(device):
    def moved(x):
        padded = np.pad(x[:, ::-2, 1::3], [(0, 0), (2, 9), (1, 0), (0, 0)], "symmetric")
        both = np.concatenate([padded, np.roll(padded, 3, 1)[::-1]], 2)
        return np.moveaxis(both, -1, 1), np.stack([x, x[::-1]]).swapaxes(2, 3), x[1, :, 2]

    check(moved, noise(3, 20, 70, 3, dtype=np.uint8), device=device)


def test_nv12_to_a_normalised_tensor(device):
    matrix = np.array([[1, 0, 1.402], [1, -0.344, -0.714], [1, 1.772, 0]], np.float32)
    mean, deviation = np.float32([124, 116, 104]), np.float32([58, 57, 57])

    def prepared(luma, chroma):
        chroma = chroma.repeat(2, 1).repeat(2, 2) - 128.0
        rgb = np.concatenate([luma[..., None] * 1.0, chroma], -1) @ matrix.T
        cropped = tw.resize(np.clip(rgb, 0, 255), (16, 20))[:, 2:14, 4:16]
        return np.moveaxis((cropped - mean) / deviation, -1, 1).astype(np.float16)

    planes = noise(2, 36, 48, dtype=np.uint8), noise(2, 18, 24, 2, dtype=np.uint8) + 80
    result = tw.fuse(prepared)(*planes, device=device)
    np.testing.assert_allclose(result, prepared(*planes), atol=4e-3, strict=True)


def test_sizes_and_integer_arguments_are_not_compiled_in(monkeypatch):
    def moved(x, start, stop):
        height = x.shape[0]
        padded = np.pad(x, ((height // 3, 1), (0, 0)), "wrap")
        return x[start:stop], x[stop:start:-2], x[: height // 2], np.roll(x, start, 1), padded

    fused = tw.fuse(moved)
    traces, trace = [], specialize.trace
    monkeypatch.setattr(specialize, "trace", lambda *args: traces.append(args) or trace(*args))
    for height, start, stop in (9, 2, 7), (12, -5, -1), (5, 3, -4), (7, -20, 30), (8, 0, 0):
        image = noise(height, 6)
        for pair in zip(fused(image, start, stop), moved(image, start, stop), strict=True):
            np.testing.assert_array_equal(*pair, strict=True)
    assert len(traces) == 1


def test_a_cached_trace_still_checks_its_index():
    row = tw.fuse(lambda x, at: x[at])
    image = noise(6, 7)
    for at in 5, -6, 0:
        np.testing.assert_array_equal(row(image, at), image[at])
    for rows, at in (6, 6), (6, -7), (5, 5):
        with pytest.raises(IndexError, match=f"index {at} is out of bounds for axis 0 with size"):
            row(image[:rows], at)


BROADCASTS = {
    "a column": lambda x: x - x[:, :1],
    "a column with a new axis": lambda x: x - x[:, 0][:, None],
    "a row": lambda x: (x - x[0], x * x[-1][None]),
    "a reduction with a new axis": lambda x: x - x.max(1)[:, None],
    "an outer product": lambda x: x[0][:, None] * x[1],
    "another order": lambda x: x.T + x.T[..., :1] * x.T[0],
    "broadcast_to": lambda x: np.broadcast_to(x[:1], (2, 4, *[np.size(x, 1), 3][: x.ndim - 1])),
    "a Laplacian": lambda x: x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2],
}


@pytest.mark.parametrize("shape", [(5, 5), (6, 7), (6, 7, 3)])
@pytest.mark.parametrize("name", BROADCASTS)
def test_axes_line_up_by_position(name, shape):
    check(BROADCASTS[name], noise(*shape))


def test_arguments_of_different_sizes():
    check(lambda a, b: (np.vstack([a, b]), a[:2] + b), noise(6, 7), noise(2, 7))
    check(lambda a, b: a[:, None] * b, noise(5), noise(4))
    check(lambda a, b: np.moveaxis(a, -1, 0) * b, noise(6, 7, 3), noise(3, 6, 1))


def test_a_1d_argument_goes_with_the_last_axis(device):
    grey, colour = noise(6, 7), noise(6, 7, 3)
    check(lambda x, row: (x * row, np.vstack([x, row])), grey, noise(7), device=device)
    check(lambda x, column: x * column[:, None], grey, noise(6), device=device)
    check(lambda x, gains: x * gains, colour, noise(3), device=device)
    check(lambda x, gains: x * gains[:, None, None], colour, noise(6), device=device)
    with pytest.raises(tw.Error, match="cannot be combined"):
        tw.fuse(lambda x, row: x * row)(grey, noise(6))


def test_a_cached_trace_still_checks_what_lines_up():
    added = tw.fuse(lambda x: x + x.T)
    for shape in (3, 3, 3), (3, 5, 3), (1, 5, 3):
        image = noise(*shape)
        np.testing.assert_array_equal(added(image), image + image.T, strict=True)
    with pytest.raises(tw.Error, match="could not be broadcast"):
        added(noise(4, 5, 3))


def test_layout_letters_name_axes():
    image = noise(2, 6, 7, 3)
    lettered = tw.fuse(
        lambda x: (x.transpose("NCHW"), np.flip(x, "W"), np.concatenate([x, x], "H"))
    )
    expected = image.transpose(0, 3, 1, 2), image[:, :, ::-1], np.concatenate([image, image], 1)
    for pair in zip(lettered(image), expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_empty_results_and_operands():
    def emptied(x):
        none = x[4:2]
        x = x.copy()
        x[9:] = none + 1
        joined = np.concatenate([none, x, none])
        return joined, np.pad(none, ((1, 2), (0, 1))), none.sum(0), none.T, np.repeat(x, 0, 1)

    check(emptied, noise(6, 7))
    check(lambda a, b: (np.vstack([a, b]), a[::-1], np.roll(a, 1, 0)), noise(0, 7), noise(2, 7))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, np.int64, np.float16])
def test_types_are_kept(dtype):
    def moved(x):
        return x[::2].T, np.pad(x, 1, constant_values=1), np.vstack([x, x]), np.stack([x, x])

    check(moved, (noise(6, 7) % 3).astype(dtype))


def test_bfloat16_is_padded_and_joined():
    def joined(x):
        padded = np.pad(x.astype("bfloat16"), 1, constant_values=257)
        return np.vstack([padded, padded.astype(np.float16)])

    padded = np.pad(image := noise(6, 7), 1, constant_values=256)
    np.testing.assert_array_equal(tw.fuse(joined)(image), np.vstack([padded, padded]), strict=True)


def test_joins_promote_and_pads_convert():
    a, b = noise(6, 7, dtype=np.uint8), -noise(6, 7, dtype=np.int8)
    check(lambda a, b: np.hstack([a, b]), a, b)
    check(lambda a: (np.pad(a, 1, constant_values=2.7), np.diff(a > 50, 2, 0)), a)
    check(lambda a, fill: np.pad(a, (1, 2), constant_values=(fill, a.max())), a, 9)


@pytest.mark.parametrize("stage", [lambda x: tw.box(x, 2), lambda x: tw.gaussian(x, 1.0) + x])
def test_a_stage_is_stored_alike_sliced_and_whole(stage):
    image = noise(20, 30, dtype=np.uint8)
    sliced = tw.fuse(lambda x: stage(x)[::-1, 1::2])(image)
    np.testing.assert_array_equal(sliced, tw.fuse(stage)(image)[::-1, 1::2], strict=True)


def interior(x):
    out = np.zeros_like(x)
    out[1:-1, 1:-1] = x[2:, 1:-1] - x[:-2, 1:-1]
    out[0], out[:, -1] = x[-1], 5
    return out


def through_views(x):
    x = x.copy()
    rows, columns = x[::2], x.T[..., ::-1]
    rows += 1
    columns[1:3] *= 2
    x -= 3
    x[1::2] += rows[:1]
    return x, rows, columns


def overlapping(x):
    x, copied = x.copy(), np.roll(x, 0, 0)
    x[1:] = x[:-1]
    x[:, ::-1] += x
    return x, copied


def in_a_loop(x):
    x = x.copy()
    inner = x[1:-1]
    for _ in range(3):
        inner += x[2:] - x[:-2]
    for step in range(60):
        inner += np.sqrt(inner * 0 + 4) + inner * 0 * step
    return x


def one_channel_outlives_its_view(x):
    x = x.copy()
    first = x[::2][..., 0]
    first += 1
    x *= 2
    return x, first


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 3)])
@pytest.mark.parametrize(
    "function", [interior, through_views, overlapping, in_a_loop, one_channel_outlives_its_view]
)
def test_views_and_assignment(function, shape):
    check(function, noise(*shape))


def test_assignment_keeps_the_type():
    def brightened(x):
        x = x.copy()
        x[::2] += 200
        x[1] = 2.7
        return x

    check(brightened, noise(6, 7, dtype=np.uint8))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_views_under_run_time_conditions(count):
    def chosen(x, count):
        x = x.copy()
        top = x[:2]
        if count > 0:
            top += 1
        for _ in range(count):
            top *= 2
        return x, x[:1] if count > 1 else x

    check(chosen, noise(6, 7), count)


def test_a_run_time_choice_between_sizes():
    def halved(x, level):
        while x.shape[0] > 3:
            x = x[::2]
        return [x[:1], x, x.T][level] + 1

    for level in range(3):
        check(halved, noise(6, 7), level)


def test_an_index_into_an_axis_longer_than_any_argument():
    check(lambda x: np.repeat(x, 1024)[-1] + x, noise(1100))


@tw.stencil
def slopes(img):
    return [img[0, 1] - img[0, 0], img[1, 0] - img[0, 0]]


@tw.stencil
def shifted(img):
    return img[1, -1]


STAGES = {
    "channels first": lambda x: shifted(np.moveaxis(x, -1, 0), layout="CHW"),
    "channels as a batch": lambda x: slopes(np.moveaxis(x, -1, 0), layout="NHW"),
    "rows as a batch": lambda x: shifted(x.swapaxes(0, 1)[None][0], layout="NHW"),
    "a stack": lambda x: shifted(np.stack([x, x[::-1]])),
    "a plane of another order": lambda x: slopes(np.moveaxis(x, -1, 0)[1]),
    "a plane under a layout": lambda x: slopes(x.T[1], layout="CHW"),
    "reductions": lambda x: (x.T.max((0, 2)), np.stack([x, -x]).sum(0) + x, x[None].min(-1)),
    "scans": lambda x: (x.T.cumsum(1), np.stack([x, x], 2).cumsum(2)),
    "a product": lambda x: np.moveaxis(x, -1, 0)[0] @ x.T[1],
    "a loop": lambda x: tw.iterate(lambda a: np.roll(a, 1, -1) + a, 3, np.moveaxis(x, -1, 0)),
    "unpacking": lambda x: [*np.stack([x, x[::-1]])][1],
}


@pytest.mark.parametrize("name", STAGES)
def test_stages_on_moved_axes(name):
    check(STAGES[name], noise(6, 7, 3) if name != "a loop" else noise(4, 4, 3))


@tw.stencil
def looked_up(img, table: tw.Table):
    return table[1][img[0, 0] % 7]


def test_a_stack_as_a_table():
    check(lambda x: looked_up(x, np.stack([x[0], x[1]])), noise(6, 7, dtype=np.uint8))


def assigned(x, index, value):
    x[index] = value
    return x


def either_slice(x, flag=1):
    part = x[:2] if flag else x[2:4]
    part += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[6], "index 6 is out of bounds for axis 0 with size 6"),
        (lambda x: x[::0], "step cannot be zero"),
        (lambda x: x[1.5:], "must be an integer"),
        (lambda x: x[0, 0, 0, 0], "too many indices"),
        (lambda x: x[: (x > 0).sum()], "cannot depend on pixels"),
        (lambda x: x[None, None, None], "would have 6 axes"),
        (lambda x: x[1:] + x[2:], "cannot be combined"),
        (lambda x: x + x.T, "could not be broadcast"),
        (lambda x: np.vstack([x, x[:, :1]]), r"except along axis 0, not \(6, 7, 3\), \(6, 1, 3\)"),
        (lambda x: np.stack([x[..., 0], x[:1, :, 0]]), "must have the same shape"),
        (lambda x: np.pad(x, 1, "mean"), "compiles the modes"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), "reflect_type"),
        (lambda x: np.pad(x, -1), "cannot be negative"),
        (lambda x: np.pad(x, ((1, 1), (2, 2))), "each of the 3 axes"),
        (lambda x: np.pad(x[:0], 1, "edge"), "no pixel to read"),
        (lambda x: np.roll(x, 1), "say which axis"),
        (lambda x: np.repeat(x, [1, 2], 0), "one count"),
        (lambda x: np.split(x, 4), "equal division"),
        (lambda x: np.squeeze(x, 0), "length is not 1"),
        (lambda x: x.transpose(1, 0), "do not match"),
        (lambda x: assigned(x, slice(1), x[2:]), "could not broadcast"),
        (lambda x: assigned(np.broadcast_to(x[:1], (6, 7, 3)), 0, 1), "read-only"),
        (lambda x: shifted(x[0]), "lacks a spatial axis"),
        (lambda x: shifted(x.swapaxes(1, 2)), "could mean several things"),
        (lambda x: shifted(x.T, layout="DHW"), "other numbers of spatial axes"),
        (lambda x: looked_up(x[..., 0], np.stack([x, x])), "batch axis that was added"),
        (either_slice, "chosen at run time"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(tw.Error, match=message):
        tw.fuse(function)(noise(6, 7, 3))
