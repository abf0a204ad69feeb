"""What a release pickled loads, and carries on as a new object would."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tests.stored.objects import FRAMES, SCHEDULES, make


@tw.stencil
def count_bright(frame, counts: tw.State):
    counts[1] += frame[0, 0].max() > 120
    return counts[1]


def stepped(fluid):
    fluid.step(1.0)
    return fluid.dye


USES = {
    "array": lambda array: tw.gaussian(array, 1.0),
    "state": lambda state: count_bright(FRAMES[0], state),
    "cube": lambda cube: tw.grade(FRAMES[0], cube),
    "subtractor": lambda subtractor: (subtractor.apply(FRAMES[-1]), subtractor.background())[1],
    "fluid": stepped,
}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.pickle")), ids=lambda path: path.stem)
def stored(request):
    return pickle.loads(request.param.read_bytes())


@pytest.mark.parametrize("kind", USES)
def test_a_stored_object_carries_on(stored, kind, tmp_path):
    new = make(tmp_path / "table.cube")[kind]
    np.testing.assert_allclose(USES[kind](stored[kind]), USES[kind](new), atol=1e-6)


def test_a_stored_schedule_pins_the_same_choices(stored):
    assert stored["schedule"] == tw.Schedule(*SCHEDULES, fused=False)
    assert [str(each) for each in stored["schedule"].kernels] == SCHEDULES
