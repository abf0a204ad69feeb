"""`tw.iterate` with `until=` gives the state at which a plain Python loop stops."""

import _thread
import itertools
import json
import threading

import numpy as np
import pytest
from scipy import ndimage

import tilewise as tw
from tests.conftest import usable
from tests.ops.test_iterate import noise, plan_of, same
from tests.support import cuda_host, cuda_stand_in, direct3d, hosts, installed
from tilewise.call import binding
from tilewise.ops.iterate import trace
from tilewise.plan.steps import tested_loops as loops_with_tests
from tilewise.targets.limits import BASELINE, H100


def looped(step, n, state, until):
    for number in itertools.count() if n is None else range(n):
        old, state = state, step(state, number)
        if until(old, state):
            break
    return state


@tw.stencil(mode="nearest")
def spread(now, limit):
    return min(max(now[0, 0], now[0, 1], now[0, -1], now[1, 0], now[-1, 0]), limit[0, 0])


def spread_by_scipy(n, seed, limit):
    cross = ndimage.generate_binary_structure(2, 1).reshape((1,) * (seed.ndim - 2) + (3, 3))

    def step(now, _):
        return np.minimum(ndimage.grey_dilation(now, footprint=cross), limit)

    return looped(step, n, seed, np.array_equal)


def seeded(*shape):
    seed = np.zeros(shape, np.uint8)
    seed[..., 0, 0] = 255
    return seed, noise(*shape, dtype=np.uint8) | 128


def halved(x):
    return x // 2 + tw.iteration() % 2


def is_small(old, new):
    return new.max() < 9


@pytest.mark.parametrize("schedule", ["staged", "direct"])
def test_it_stops_when_unchanged_or_at_the_cap(device, schedule):
    seed, limit = seeded(21, 50)
    for n in (None, 0, 1, 7, 34, 1000):
        found = tw.iterate(
            spread, n, seed, limit, until="unchanged", schedule=schedule, device=device
        )
        same(found, spread_by_scipy(n, seed, limit))


def test_a_batch_goes_on_until_every_sample_is_unchanged(device):
    seed, limit = seeded(3, 5, 40)
    seed[0] = limit[0]
    found = tw.iterate(spread, None, seed, limit, until="unchanged", layout="NHW", device=device)
    same(found, spread_by_scipy(None, seed, limit))


def test_a_function_stops_it_at_the_very_step(device):
    for n, top in itertools.product((None, 3, 13), (0, 100, 1 << 11, 1 << 12, 1 << 30)):
        start = np.arange(60, dtype=np.int32).reshape(5, 4, 3) * (top // 60)
        expected = looped(lambda x, number: x // 2 + number % 2, n, start, is_small)
        same(tw.iterate(halved, n, start, until=is_small, device=device), expected)


@tw.fuse
def shrunk(x):
    return tw.iterate(lambda y: y // 2, None, x + 1, until=lambda y: y.max() < 9)


def test_a_test_keeps_its_defaults():
    def is_low(x, most=1.5):
        return x.max() < most

    def is_settled(old, new, most=1.5):
        return (old - new).max() < most

    for until in (is_low, is_settled):
        same(tw.iterate(lambda x: x / 2, 50, np.full(4, 8.0), until=until), np.ones(4))


def test_a_test_of_the_state_alone_may_allow_no_step(device):
    for start, expected in ((7, 8), (8, 4), (1 << 20, 8)):
        assert shrunk(np.int32([[0, start]]), device=device)[0, 1] == expected


@pytest.mark.parametrize("where", ["cpu", "simulator"])
def test_a_cycle_is_not_taken_for_a_fixed_point(where):
    turn = tw.stencil(lambda x: x[0, 1], mode="wrap")
    for period, n in ((2, 67), (4, 70)):
        img = np.tile(np.arange(period, dtype=np.uint8), (3, 8 // period))
        found = tw.iterate(turn, n, img, until="unchanged", schedule="staged", device=where)
        same(found, np.roll(img, -n, 1))


def test_a_step_that_pauses_stops_at_the_pause(device):
    def pausing(x):
        return x + (tw.iteration() != 5)

    found = tw.iterate(pausing, 50, np.zeros((3, 4), np.int32), until="unchanged", device=device)
    assert (found == 5).all()


def test_nan_is_unchanged_and_a_zeros_sign_is_a_change(device):
    def step(x):
        return tw.where(x == 0, tw.where(np.signbit(x), 7.0, -np.abs(x)), x)

    start = np.float32([np.nan, 0, np.inf])
    found = tw.iterate(step, None, start, until="unchanged", device=device)
    same(found, np.float32([np.nan, 7, np.inf]))


def test_a_tuple_is_tested_whole(device):
    def euclid(a, b):
        return tw.where(b == 0, a, b), tw.where(b == 0, b, a % b)

    state = a, b = noise(4, 9, dtype=np.int32) + 1, noise(4, 9, dtype=np.uint8, seed=1)
    for until in ("unchanged", lambda old, new: not new[1].any()):
        found, _ = tw.iterate(euclid, None, state, until=until, device=device)
        same(found, np.gcd(a, b))


def test_loops_nest_in_a_fused_function(device):
    def shrink(x, least):
        return tw.iterate(lambda y: y // 2, None, x, until=lambda _, new: new.max() < least)

    @tw.fuse
    def nested(img, total):
        least = img.max() // 4

        def outer(x):
            return tw.iterate(lambda y: y + shrink(y, least), 2, x)

        return tw.iterate(outer, 40, img + 1, until=lambda _, new: new.sum() > total) - 1

    img = noise(6, 7, dtype=np.int32)

    def twice(x, _):
        for _ in range(2):
            x = x + looped(lambda y, _: y // 2, None, x, lambda _, y: y.max() < img.max() // 4)
        return x

    expected = looped(twice, 40, img + 1, lambda _, new: new.sum() > 15000) - 1
    same(nested(img, 15000, dtype=np.int32, device=device), expected)


def test_the_test_may_be_of_the_steps_number_and_the_state_empty(device):
    for img in (np.zeros((2, 3), np.int32), np.zeros((0, 3), np.int32)):
        found = tw.iterate(
            lambda x: x + 1, None, img, until=lambda *_: tw.iteration() == 10, device=device
        )
        same(found, img + 11)
    same(tw.iterate(lambda x: x + 1, None, img, until="unchanged", device=device), img)


def test_a_captured_tolerance_may_change():
    for least in (9, 99):
        until = lambda old, new: new.max() < least  # noqa: B023, E731
        assert least / 2 - 1 < tw.iterate(halved, None, np.array([5000]), until=until)[0] < least


def test_a_step_keeps_its_own_parameter_of_that_name():
    assert tw.iterate(lambda x, until: x + until, 3, np.zeros(1), until=2)[0] == 6


@pytest.mark.parametrize(
    ("n", "until", "message"),
    [
        (None, None, "needs until="),
        (3, "stable", 'until is "unchanged", or a function'),
        (3, 1e-3, 'until is "unchanged", or a function'),
        (3, lambda: True, "of the old and the new state"),
        (3, lambda old, new: old == new, "one bool, not many"),
        (3, lambda old, new: new.sum(), "must give one bool"),
        (3, lambda old, new: None, "must give one bool"),
        (-1, "unchanged", "cannot be -1"),
    ],
)
def test_mistakes_are_named(n, until, message):
    with pytest.raises(tw.Error, match=message):
        tw.iterate(halved, n, np.zeros((2, 3), np.int32), until=until)


def test_an_endless_loop_meets_the_limit_or_ctrl_c(monkeypatch):
    def endless():
        return tw.iterate(lambda x: ~x, None, np.zeros(4, bool), until="unchanged")

    with monkeypatch.context() as patch:
        patch.setattr(trace, "MOST_ITERATIONS", 50)
        with pytest.raises(tw.LimitError, match="until has not held"):
            endless()
    looping = binding._until_flagged

    def interrupted(*args):
        threading.Timer(0.01, _thread.interrupt_main).start()
        return looping(*args)

    monkeypatch.setattr(binding, "_until_flagged", interrupted)
    with pytest.raises(KeyboardInterrupt):
        endless()


@pytest.mark.parametrize("limits", [BASELINE, H100])
def test_unchanged_keeps_its_time_tiles(limits):
    plan = plan_of(limits, spread, None, *seeded(600, 800), until="unchanged")
    (loop,) = loops_with_tests(plan.steps)
    assert "steps" in loop.steps[0].steps[0].facts


def test_the_tools_take_it():
    call = tw.iterate, spread, None, *seeded(9, 30)
    expected = spread_by_scipy(*call[2:])
    report = tw.check(*call, until="unchanged")
    assert report.ok
    same(report.result, expected)
    assert "the host waits for the test" in repr(tw.explain(*call, until="unchanged"))
    best = tw.tune(*call, until="unchanged", seconds=0.2)
    same(tw.iterate(*call[1:], until="unchanged", schedule=best), expected)


def test_cuda_replays_no_graph_and_refuses_a_capture():
    installed.nvrtc(13)
    start = np.int32([[1 << 20]])
    expected = tw.iterate(halved, 99, start, until=is_small)
    with cuda_stand_in.installed() as driver:
        stream, replays = driver.cupy.cuda.Stream(keeps_memory=True), driver.replays
        with stream:
            there = driver.cupy.asarray(start)
            for _ in range(6):
                same(tw.iterate(halved, 99, there, until=is_small).get(), expected)
            with stream.capture() as launches, pytest.raises(tw.DeviceError, match="until="):
                tw.iterate(halved, 99, there, until=is_small)
        assert (driver.replays, launches, driver.faults) == (replays, [], [])


HOSTS = {
    "metal": hosts.run_metal,
    "wgsl": hosts.run_wgsl,
    "hlsl": direct3d.run,
    "cuda": cuda_host.run_cuda,
}


@pytest.mark.parametrize(
    ("language", "n"), [("metal", 40), ("wgsl", None), ("hlsl", None), ("cuda", 40)]
)
def test_an_export_runs_until_unchanged(language, n):
    if language == "cuda":
        usable("cuda")
    exported = tw.export(tw.iterate, spread, n, *seeded(99, 99), until="unchanged", target=language)
    seed, limit = seeded(21, 50)
    found = HOSTS[language](exported, {"now": seed, "limit": limit}, height=21, width=50)
    same(found["result"], spread_by_scipy(n, seed, limit))


def test_an_export_may_take_no_step():
    exported = tw.export(shrunk, np.zeros((2, 2), np.int16), target="wgsl")
    assert "skip the next loop" in str(exported)
    for start, expected in ((7, 8), (99, 6)):
        found = hosts.run_wgsl(exported, {"x": np.full((2, 2), start, np.int16)})
        assert (found["result"] == expected).all()


def test_an_export_describes_its_test(tmp_path):
    start = np.arange(12, dtype=np.int32).reshape(3, 4) << 15
    call = tw.iterate, halved, None, start
    exported = tw.export(*call, until=is_small, target="wgsl", name="it")
    same(hosts.run_wgsl(exported, {"x": start})["result"], tw.iterate(*call[1:], until=is_small))
    assert "leave this loop if stopped[0] is not 0" in str(exported)
    exported.save(tmp_path)
    described = json.loads((tmp_path / "it.json").read_text())
    loop = next(each for each in described["launches"] if "count" in each)
    every = exported.loops[0].until.every
    assert loop["until"] == {"flag": "stopped", "every": every, "at_first": False}
    assert sum("is_read_back" in each for each in described["buffers"]) == 2
    with pytest.raises(tw.ArgumentError, match="not known beforehand"):
        [*exported.in_order()]
    with pytest.raises(tw.ArgumentError, match="a fragment shader cannot"):
        tw.export(*call, until=is_small, target="glsl")
