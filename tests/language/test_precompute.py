"""`tw.precompute`, and parameters that take a number or a table."""

import numpy as np
import pytest

import tilewise as tw
from tilewise.call import specialize

RAMP = np.arange(12, dtype=np.uint8).reshape(3, 4)


@pytest.fixture
def slow_paths(monkeypatch):
    """A list that gets an item for each trace and each plan."""
    seen = []

    def counted(name, function):
        return lambda *args: (seen.append(name), function(*args))[1]

    monkeypatch.setattr(specialize, "trace", counted("trace", specialize.trace))
    plan = specialize.Specialization.plan
    monkeypatch.setattr(specialize.Specialization, "plan", counted("plan", plan))
    return seen


def curve(gamma, length=12):
    return np.linspace(1, 2, length) ** gamma


def parts(level):
    return int(level), level % 1, curve(level) if level > 2 else None


def inverse(number):
    return 1 / number


@pytest.mark.parametrize("length", [12, 5000])
def test_new_numbers_take_neither_a_trace_nor_a_plan(device, slow_paths, length):
    graded = tw.fuse(lambda img, gamma: tw.precompute(curve, gamma, length)[img])
    graded(RAMP, 1.5, device=device)
    slow_paths.clear()
    for gamma in 0.5, 2.5, np.float64(0.7), 0.5, 0.0, 1.5:
        expected = curve(gamma, length).astype(np.float32)[RAMP]
        assert np.array_equal(graded(RAMP, gamma, device=device), expected)
    assert not slow_paths
    expected = curve(3.5, length).astype(np.float32)[RAMP[:2]]
    assert np.array_equal(graded(RAMP[:2], 3.5, device=device), expected)
    assert slow_paths == ["plan"]


def test_each_kind_of_result_takes_one_trace(slow_paths):
    @tw.fuse
    def mixed(img, level=2.5):
        whole, fraction, table = tw.precompute(parts, level)
        return sum([img] * whole) + fraction + (0 if table is None else table[img])

    for level in 1.25, 3.5, 1.75, 3.25, 1.5:
        expected = RAMP * int(level) + level % 1 + (curve(level)[RAMP] if level > 2 else 0)
        assert np.allclose(mixed(RAMP, level), expected)
    assert slow_paths.count("trace") == 2
    assert np.allclose(mixed(RAMP), RAMP * 2 + 0.5 + curve(2.5)[RAMP])


def test_results_can_be_passed_on_or_needed_while_compiling():
    @tw.fuse
    def chained(img, gamma):
        return tw.precompute(np.cumsum, tw.precompute(curve, gamma))[img]

    @tw.fuse
    def summed(img, gamma):
        return img + tw.precompute(curve, gamma).cumsum()[-1].item()

    for gamma in 1.0, 2.0:
        assert np.allclose(chained(RAMP, gamma), curve(gamma).cumsum()[RAMP])
        assert np.allclose(summed(RAMP, gamma), RAMP + curve(gamma).sum())


def test_an_error_is_raised_and_leaves_later_calls_quick(slow_paths):
    scaled = tw.fuse(lambda img, by: img * tw.precompute(inverse, by))
    scaled(RAMP, 2.0)
    with pytest.raises(Exception, match="division by zero"):
        scaled(RAMP, 0.0)
    scaled(RAMP[:1], 4.0)
    slow_paths.clear()
    assert np.array_equal(scaled(RAMP[:1], 8.0), RAMP[:1] / 8)
    assert not slow_paths


def test_a_branch_on_the_number_guards_the_function():
    @tw.fuse
    def scaled(img, by):
        return img * tw.precompute(inverse, by) if by else img * 1.0

    for by in 2.0, 0.0, 4.0:
        assert np.array_equal(scaled(RAMP, by), RAMP / (by or 1))


def test_what_the_function_captures_is_guarded():
    settings = {"bias": 1.0}

    def biased(number):
        return number + settings["bias"]

    shifted = tw.fuse(lambda img, by: img + tw.precompute(biased, by))
    for settings["bias"] in 1.0, 2.0, 1.0:
        for by in 1.0, 5.0:
            assert np.array_equal(shifted(RAMP, by), RAMP + by + settings["bias"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda img, by: img * tw.precompute(lambda x: x, by), "define that outside"),
        (lambda img, by: tw.precompute(inverse, img), "cannot take pixels"),
        (lambda img, by: tw.precompute(by), "takes a function first"),
    ],
)
def test_misuse_is_named(function, message):
    with pytest.raises(tw.Error, match=message):
        tw.fuse(function)(RAMP, 2.0)


def test_a_parameter_takes_a_number_a_list_or_a_table(slow_paths):
    @tw.stencil
    def scaled(img, by: float | tw.Table):
        if isinstance(by, list):
            return img[0, 0] * len(by)
        return img[0, 0] * (by[1] if by.ndim else by)

    for by in 2.0, 3.0:
        assert np.array_equal(scaled(RAMP, by), RAMP * by)
        assert np.array_equal(scaled(RAMP, np.array([1, by])), RAMP * by)
        assert np.array_equal(scaled(RAMP, [7, 7, 7]), RAMP * 3)
    assert slow_paths.count("trace") == 3
