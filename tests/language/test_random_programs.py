"""Random functions mean in a stencil, a kernel and a fused function what they mean in Python."""

import os

import numpy as np
import pytest

import tilewise as tw
from tests.conftest import DEVICES
from tests.support.random_pipelines import Case
from tests.support.random_programs import program
from tilewise.call import kernel_plans
from tilewise.lower.gpu.explicit import lower

SEEDS = range(int(os.environ.get("TILEWISE_TEST_EXAMPLES", 25)))
VALUES = np.random.default_rng(0).integers(0, 256, 40, np.uint8)
LEVEL = 3


def in_python(body):
    """For each element, the result and a digest of what was noted."""
    rows = []
    for i in range(len(VALUES)):
        notes, digest = [], 0
        result = body(lambda dx, i=i: int(VALUES[(i + dx) % len(VALUES)]), LEVEL, notes.append)
        for value in notes:
            digest = (digest * 3 + value % 1009) % 10007
        rows.append((result, digest))
    return np.array(rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_as_a_stencil(device, seed):
    body, source = program(seed)

    @tw.stencil(mode="wrap")
    def stencil(values, level):
        return body(lambda dx: values[dx], level, lambda value: None)

    result = stencil(VALUES, LEVEL, device=device)
    np.testing.assert_array_equal(result, in_python(body)[:, 0], source)


@pytest.mark.parametrize("seed", SEEDS)
def test_as_a_kernel(device, seed, monkeypatch):
    body, source = program(seed)
    if seed % 4:  # the simulator then runs the very statements that a GPU gets
        monkeypatch.setattr(kernel_plans, "lower", lambda *given: lower(*given[:3]))

    @tw.kernel
    def kernel(values, out, level):
        i = tw.position()

        def note(value):
            out[i, 1] = (out[i, 1] * 3 + value % 1009) % 10007

        out[i, 0] = body(lambda dx: values[(i + dx) % len(values)], level, note)

    out = np.zeros((len(VALUES), 2), np.int32)
    kernel[2, 20](VALUES, out, LEVEL, device=device)
    np.testing.assert_array_equal(out, in_python(body), source)


@pytest.mark.parametrize("seed", SEEDS[:: 2 if "cpu" in DEVICES else 5])
def test_as_a_stencil_with_state(device, seed):
    body, source = program(seed)

    @tw.stencil(mode="wrap")
    def stencil(values, digest: tw.State, level):
        def note(value):
            digest[()] = (digest[()] * 3 + value % 1009) % 10007

        return body(lambda dx: values[dx], level, note)

    digest = tw.state(VALUES, dtype=np.int32, device=device)
    result = stencil(VALUES, digest, LEVEL)
    np.testing.assert_array_equal(np.transpose([result, digest]), in_python(body), source)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // (2 if "cpu" in DEVICES else 5)])
def test_pipelines(device, seed):
    case = Case(seed)
    case.verify(case.function(*case.args, **case.options, out=case.out, device=device))


@pytest.mark.parametrize("seed", SEEDS[len(SEEDS) // 2 :: 2])
def test_pipelines_in_the_checker(seed):
    case = Case(seed)
    report = tw.check(case.function, *case.args, **case.options)
    assert report, f"{report}\n{case.description}"
    case.verify(report.result)


def test_lists_chosen_again_and_again_trace_quickly():
    @tw.stencil(mode="wrap")
    def shuffled(values):
        rows = [[0, 1], [2, 3]]
        for dx in [*range(40)]:
            if values[dx] % 2:
                rows[0], rows[1] = rows[1], rows[0]
        return rows[0][1]

    np.testing.assert_array_equal(shuffled(VALUES), [1 + 2 * (VALUES.sum() % 2)] * len(VALUES))
