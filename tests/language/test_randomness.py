"""`tw.random` and `tw.normal`: their statistics, and all that must not change a number."""

import runpy
import subprocess
import sys

import dask.array
import numpy as np
import pytest
from scipy import ndimage, stats

import tilewise as tw
from tests.support.hosts import run_metal, run_wgsl
from tilewise.dtypes import U32
from tilewise.ir import build
from tilewise.language import randomness
from tilewise.language.python import loops

BLANK = np.zeros((96, 100), np.float32)
SMALL = np.zeros((9, 21), np.float32)


@tw.stencil
def uniform(img, seed):
    return img[0, 0] + tw.random(seed)


@tw.stencil
def gaussian(img, seed):
    return img[0, 0] + tw.normal(seed)


def assert_independent(planes):
    """No two are correlated, and none is tied to the next in any coarse way."""
    rows = np.reshape(planes, (len(planes), -1))
    correlations = np.corrcoef(rows) - np.eye(len(rows))
    assert np.abs(correlations).max() < 5 / np.sqrt(rows.shape[1])
    pairs, _, _ = np.histogram2d(rows[:-1].ravel(), rows[1:].ravel(), 8, [(0, 1), (0, 1)])
    assert stats.chisquare(pairs.ravel()).pvalue > 1e-5


@pytest.mark.parametrize(
    ("words", "published"),
    [
        ([0] * 8, [0x531C7E4F, 0x39491EE5, 0x2C855A92, 0x3D6ABF9A]),
        ([2**32 - 1] * 8, [0xC4189358, 0x1C9CC83A, 0xD5881C67, 0x6A0A89E0]),
    ],
)
def test_the_hash_is_threefry(words, published):
    words = [build.const(each, U32) for each in words]
    assert [each.attr for each in randomness.threefry(words[:4], words[4:])] == published


def test_uniformity():
    numbers = uniform(np.zeros((512, 512), np.float32), 1).ravel()
    assert numbers.dtype == np.float32
    assert 0 <= numbers.min() < numbers.max() < 1
    assert stats.kstest(numbers, "uniform").pvalue > 1e-4
    bits = (np.int32(numbers * 2**24)[:, None] >> np.arange(24)) & 1
    assert np.abs(bits.mean(0) - 0.5).max() < 5 * 0.5 / 512


def test_normality(device):
    numbers = gaussian(np.zeros((256, 256), np.float32), 1, device=device)
    assert stats.kstest(numbers.ravel(), "norm").pvalue > 1e-4
    assert stats.normaltest(numbers.ravel()).pvalue > 1e-4
    assert 3.7 < np.abs(numbers).max() < 6
    np.testing.assert_allclose(gaussian(BLANK, 1), numbers[:96, :100], atol=2e-3)


def test_neighbours_are_independent():
    numbers = uniform(np.zeros((256, 256), np.float32), 2)
    assert_independent([numbers[y::4, x::4] for y in range(4) for x in range(4)])
    power = np.abs(np.fft.rfft2(numbers - numbers.mean())) ** 2 / (numbers.size / 12)
    assert power.max() < 22  # each is exponential, with a mean of 1


def test_samples_and_slices_are_independent(device):
    batch = uniform(np.zeros((6, *BLANK.shape), np.float32), 3, layout="NHW", device=device)
    assert_independent(batch)
    assert np.array_equal(batch[0], uniform(BLANK, 3))
    in_depth = tw.stencil(lambda img: tw.random(3), layout="NDHW")
    assert_independent(in_depth(np.zeros((2, 3, 64, 64), np.float32), device=device).reshape(6, -1))


def test_seeds_are_independent():
    seeds = [*range(-2, 8), *(2**bit for bit in (15, 31, 32, 33, 62, 63)), 2**32 + 1]
    assert_independent([uniform(BLANK, seed) for seed in seeds])


@pytest.mark.parametrize("seed", [7, -7, 2**31 + 5, -(2**40), 2**63 - 1])
def test_a_seed_counts_by_its_value_on_every_device(device, seed):
    expected = uniform(SMALL, seed)
    assert np.array_equal(uniform(SMALL, seed, device=device), expected)
    assert np.array_equal(tw.fuse(lambda img: uniform(img, seed))(SMALL, device=device), expected)


def test_the_working_type_changes_no_number():
    assert np.array_equal(uniform(np.float64(SMALL), 1), uniform(SMALL, 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32, np.int64, np.uint64, bool])
def test_a_seed_for_each_pixel_and_channel(dtype):
    seeded = tw.stencil(lambda seeds: tw.random(seeds[0, 0]))
    seeds = np.random.default_rng(0).integers(0, 2, (9, 21, 3))
    zeros, ones = (seeded(np.full((9, 21), each, np.int32))[..., None] for each in (0, 1))
    assert np.array_equal(seeded(seeds.astype(dtype)), np.where(seeds, ones, zeros))


def test_a_seed_for_each_step(device):
    stepped = tw.iterate(lambda img: uniform(img, 5 + tw.iteration()), 3, SMALL, device=device)
    assert np.array_equal(stepped, uniform(uniform(uniform(SMALL, 5), 6), 7))


def test_a_new_seed_is_not_traced(capsys):
    @tw.stencil
    def noisy(img, seed):
        print("traced")
        return tw.random(seed)

    first = noisy(SMALL, 1)
    assert "traced" in capsys.readouterr().out
    assert not np.array_equal(noisy(SMALL, 2), first)
    assert not capsys.readouterr().out


def draw(seed):
    return tw.random(seed)


def two_in_a_loop(seed):
    found = []
    for _ in range(2):
        found.append(draw(seed))
    return found


def stream(seed):
    while True:
        yield tw.random(seed)


def test_places_are_independent():
    @tw.stencil
    def many(img, seed):
        def inner():
            return tw.random(seed)

        short, numbers = (lambda: tw.random(seed)), stream(seed)
        found = [tw.random(seed), tw.random(seed), draw(seed), draw(seed)]
        found += [inner(), inner(), short(), short(), next(numbers), next(numbers)]
        found += [draw(seed) for _ in range(2) for _ in range(2)]
        found += tuple(tw.random(seed) for _ in "ab")
        found += map(tw.random, [seed, seed])
        for pair in map(two_in_a_loop, [seed, seed]):
            found += pair
        for _ in "ab":
            found += two_in_a_loop(seed)
        count = 0
        while (count := count + 1) < 3:
            found.append(tw.random(seed))
        return found

    others = [tw.stencil(lambda i, s: tw.random(s)), tw.stencil(lambda i, s: tw.random(s + 0))]
    planes = np.moveaxis(many(BLANK, 1), 2, 0)
    assert len(planes) == 28
    assert_independent([*planes, *(each(BLANK, 1) for each in (uniform, *others))])


@tw.stencil
def for_loop(turns, count, seed):
    last = -1.0
    for row in range(count):
        for column in range(3):
            if row * 3 + column > turns[0, 0]:
                break
            last = draw(seed)
    return last


@tw.stencil
def while_loop(turns, count, seed):
    last, turn = -1.0, 0
    while turn < 2 or (turn < 3 * count and turn <= turns[0, 0]):
        number = draw(seed)
        last = number if turn <= turns[0, 0] else last
        turn += 1
    return last


@tw.stencil
def summed(turns, count, seed):
    return sum(tw.random(seed) for turn in range(3 * count) if turn == turns[0, 0])


@pytest.mark.parametrize("loop", [for_loop, while_loop, summed])
def test_iterations_are_independent_and_the_same_in_any_form(loop, device, monkeypatch):
    turns = np.random.default_rng(0).integers(0, 12, BLANK.shape, np.uint8)
    planes = np.array([loop(np.full_like(turns, turn), 4, 1) for turn in range(12)])
    assert_independent(planes)
    expected = np.take_along_axis(planes, turns[None], 0)[0]
    assert np.array_equal(loop(turns, 4, 1, device=device), expected)
    assert np.array_equal(tw.fuse(lambda t: loop(t, 4, 1))(turns, device=device), expected)
    monkeypatch.setattr(loops, "_try_keeping", lambda *_: False)
    assert np.array_equal(tw.fuse(lambda t: loop(t, 4, 1))(turns), expected)


def test_rejection_sampling(device):
    @tw.stencil
    def rejections(img, seed):
        count = 0
        while tw.random(seed) > 0.25:
            count += 1
        return count

    counts = rejections(BLANK, 1, device=device)
    np.testing.assert_allclose([counts.mean(), counts.var()], [3, 12], rtol=0.1)


def test_loops_of_a_stencil_with_state(device):
    @tw.stencil
    def record(img, seed, drawn: tw.State):
        turn = 0
        while turn < img[0, 0] + 3:
            drawn[turn] = tw.random(seed)
            turn += 1
        for turn in range(3, 6):
            drawn[turn] = tw.random(seed)

    drawn = np.zeros((6, *BLANK.shape), np.float32)
    record(BLANK, 1, drawn, device=device)
    assert_independent(drawn)


def test_rows_of_a_sweep_are_independent():
    @tw.sweep
    def walk(above, img, seed):
        return above[0] + img[0, 0] + tw.random(seed)

    walked = walk(np.zeros((2, 4, 4000), np.float32), 1, layout="NHW")
    assert_independent(np.diff(walked, axis=1, prepend=0).reshape(8, -1))


def test_a_branch_changes_no_other_number(device):
    @tw.stencil
    def optional(img, amount):
        first = draw(1) if amount > 0 else 0.0
        if img[0, 0] > 0:
            first += draw(1)
        return [first, draw(1), *[draw(1) if each > 0 else 0.0 for each in (amount, 1)]]

    expected = optional(SMALL + 1, 1.0)[..., [1, 3]]
    literal = tw.fuse(lambda img: optional(img, 0.0))
    for found in optional(SMALL, 0.0, device=device), literal(SMALL, device=device):
        assert np.array_equal(found[..., [1, 3]], expected)


@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_fusion_changes_no_number(device, mode):
    @tw.fuse
    def pipeline(img):
        for seed in range(2):
            img = tw.dilate(uniform(img, seed), 3)
        return img

    expected = np.zeros((40, 70, 3), np.float32)
    found = pipeline(expected, mode=mode, device=device)
    for seed in range(2):
        expected = ndimage.maximum_filter(uniform(expected, seed), (3, 3, 1), mode=mode)
    assert np.array_equal(found, expected)


def test_chunks_change_no_number():
    batch = np.zeros((3, 20, 30), np.float32)
    chunked = uniform(dask.array.from_array(batch, (2, 7, 16)), 1, layout="NHW")
    assert np.array_equal(chunked.compute(), uniform(batch, 1, layout="NHW"))


@pytest.mark.parametrize("loop", [for_loop, while_loop])
def test_an_export_changes_no_number(loop):
    turns = np.random.default_rng(0).integers(0, 12, (9, 21), np.int32)
    for target, run in ("wgsl", run_wgsl), ("metal", run_metal):
        found = run(tw.export(loop, turns, 4, 1, target=target), {"turns": turns})
        assert np.array_equal(found["result"], loop(turns, 4, 1))


SCRIPT = """
import tilewise as tw
def helper(seed):
    return tw.random(seed)
@tw.stencil
def noise(seed):
    total = helper(seed) + tw.random(seed)
    for _ in range(2):
        total += sum(helper(seed) for _ in range(2))
    return total
numbers = noise(1, shape=(2, 3)).tolist()
if __name__ == "__main__":
    print(numbers)
"""


def test_another_process_and_layout_change_no_number(tmp_path):
    plain, spaced = tmp_path / "plain.py", tmp_path / "spaced.py"
    plain.write_text(SCRIPT)
    spaced.write_text(SCRIPT.replace("\n", "\n\n# a comment\n").replace("(seed)", "(\n seed)"))
    printed = subprocess.check_output([sys.executable, spaced], text=True)
    assert printed.strip() == str(runpy.run_path(str(plain))["numbers"])


def test_without_source():
    source = "lambda i: [tw.random(1), tw.random(1), *[tw.random(1) for _ in range(2)]]"
    first, second = (tw.stencil(eval("\n" * lines + source))(BLANK) for lines in (0, 3))
    assert np.array_equal(first, second)
    assert_independent(np.moveaxis(first, 2, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.random(1), "only inside a @tw.stencil"),
        (lambda: tw.fuse(lambda img: img + tw.normal(1))(SMALL), "only inside a @tw.stencil"),
        (lambda: uniform(SMALL, 0.5), "an integer as its seed"),
        (lambda: uniform(SMALL, None), "an integer as its seed"),
        (lambda: uniform(SMALL, 2**64), "up to 64 bits"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call()
