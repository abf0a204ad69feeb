"""A mistake in a kernel or its launch gets an error that says what to write."""

import dataclasses

import numpy as np
import pytest

import tilewise as tw
from tests.support.kernel_examples import blur
from tilewise.targets.limits import H100


def too_many_indices(values):
    values[0, 0, 0] = 1  # here


def sliced(values):
    values[:, 0] = 1  # here


def float_index(values):
    values[tw.position() / 2, 0] = 1  # here


def constant_out_of_range(values):
    tw.threadgroup(4)[4] = 1  # here


def several_into_one(values):
    values[0, 0] = [1, 2]  # here


def shape_from_a_thread(values):
    tw.threadgroup(tw.thread_position() + 1)  # here


def float_atomic(values):
    tw.atomic_add(values, (0, 0), 1)  # here


def atomic_on_a_value(values):
    tw.atomic_add(values[0, 0], 0, 1)  # here


def changes_a_view(values):
    row = values[0]
    row += 1  # here


def chooses_an_array(values):
    row = values[0] if tw.position() else tw.local(8)  # here
    row[0] = 1


def wrong_border(values):
    tw.load_tile(values, mode="edge")  # here


def wrong_halo(values):
    tw.load_tile(values, halo=(1, 1, 1))  # here


def calls_a_filter(values):
    tw.gaussian(values, 1.0)  # here


def whole_array(values):
    values[0, 0] = (tw.local(5000) + 1)[0]  # here


def step_of_unknown_sign(values):
    for i in range(0, 8, int(values[0, 0])):  # here
        values[0, i] = 1


def unpacks_a_number(values):
    _, _ = tw.position()  # here


MISTAKES = {
    unpacks_a_number: "given tuples",
    too_many_indices: "has 2 axes",
    sliced: "no slices",
    float_index: "must be an integer",
    constant_out_of_range: "out of range",
    several_into_one: "one number",
    shape_from_a_thread: "same for every thread",
    float_atomic: "int32 and uint32",
    atomic_on_a_value: r"atomic_add\(counts, i, 1\)",
    changes_a_view: r"\.copy\(\)",
    chooses_an_array: "between arrays",
    wrong_border: "nearest",
    wrong_halo: "halo has 3",
    calls_a_filter: "whole images",
    whole_array: "at once",
    step_of_unknown_sign: r"max\(step, 1\)",
}


@pytest.mark.parametrize("function", MISTAKES)
def test_a_mistake_shows_its_line(function):
    with pytest.raises(tw.Error, match=MISTAKES[function]) as caught:
        tw.kernel(function)[1, 4](np.zeros((8, 8), "f4"), device="cpu")
    assert "# here" in str(caught.value)


@tw.kernel
def fill(target, source=None):
    target[tw.position()] = 1 if source is None else source[tw.position()]


_VALUES = np.zeros(8, "f4")
_IMAGES = np.zeros((2, 8, 8), "f4")
LAUNCHES = {
    r"fill\[groups, threads\]\(": (TypeError, lambda: fill(_VALUES)),
    r"write fill\[groups, threads\]": (ValueError, lambda: fill[4]),
    "round a quotient up": (TypeError, lambda: fill[8 / 4, 4]),
    "one to three": (ValueError, lambda: fill[1, (1, 1, 1, 1)]),
    "from 1 up": (ValueError, lambda: fill[1, 0]),
    "2,048 threads": (ValueError, lambda: fill[1, 2048](_VALUES, device="cpu")),
    "threadgroups": (ValueError, lambda: fill[1 << 31, 1](_VALUES, device="cpu")),
    "bytes of threadgroup": (ValueError, lambda: blur[(1, 1), (8, 8)](*_IMAGES, 99, device="cpu")),
    r"shape \(-2, -2\)": (ValueError, lambda: blur[(1, 1), (8, 8)](*_IMAGES, -5, device="cpu")),
    "missing a required": (TypeError, lambda: fill[1, 1]()),
    "no array": (ValueError, lambda: fill[1, 1](3)),
    "not a list": (TypeError, lambda: fill[1, 1]([0.0], device="cpu")),
    "read-only": (ValueError, lambda: fill[1, 1](np.frombuffer(bytes(8), "f4"), device="cpu")),
    "overlaps source": (ValueError, lambda: fill[1, 4](_VALUES[1:], _VALUES[:-1], device="cpu")),
    "returns nothing": (TypeError, lambda: tw.kernel(lambda a: a[0])[1, 1](_VALUES, device="cpu")),
    "keyword device": (TypeError, lambda: tw.kernel(lambda device: None)),
    "only inside a @tw.kernel": (TypeError, lambda: tw.stencil(lambda a: tw.barrier())(_VALUES)),
    "lacks": (
        RuntimeError,
        lambda: blur[(1, 1), (8, 8)].plan(
            dataclasses.replace(H100, has_float64=False), *_IMAGES.astype(float), 1
        ),
    ),
}


@pytest.mark.parametrize("message", LAUNCHES)
def test_a_bad_launch_is_refused(message):
    builtin, launch = LAUNCHES[message]
    with pytest.raises(builtin, match=message) as caught:
        launch()
    assert isinstance(caught.value, tw.Error)
