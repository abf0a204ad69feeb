"""What `.ci/ports` checks on every other platform: generated code, threads and signals."""

import signal
import threading

import numpy as np
import pytest

import tilewise as tw
from tilewise.tools.selftest import CASES, disagreement


@pytest.mark.parametrize("name", CASES)
def test_an_operation_agrees_with_numpy(name):
    for case in CASES[name]:
        assert disagreement(case, "cpu") is None, case.description


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr("tilewise.plan.stencil.thread_count", lambda: 4)


@pytest.mark.usefixtures("four_threads")
def test_threads_share_an_image(rng):
    img = rng.integers(0, 256, (1100, 1000), np.uint8)
    across = tw.stencil(lambda img: img[-1, 0] - img[1, 1], mode="wrap")
    wanted = np.roll(img, 1, 0).astype(np.int32) - np.roll(img, (-1, -1), (0, 1))
    np.testing.assert_array_equal(across(img), wanted)
    assert sum(each.name == "tilewise" for each in threading.enumerate()) >= 3


@tw.stencil
def halved_to_one(img):
    value = img[0, 0]
    while value > 1:
        value /= 2
    return value


@pytest.mark.usefixtures("four_threads")
def test_ctrl_c_stops_a_loop_that_never_ends():
    fours = np.full((601, 1003), 4, np.float32)
    assert (halved_to_one(fours) == 1).all()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
            halved_to_one(fours * np.inf)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (halved_to_one(fours) == 1).all()
