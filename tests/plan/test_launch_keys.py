"""A kernel's key follows from everything that its lowering is given."""

from functools import partial

import pytest

from tilewise.plan.launch_key import key_of


def lower(*args, **options):
    raise NotImplementedError


def test_each_argument_counts():
    arguments = [(), (64,), (128,), (0.5,), (0.25,), ((64,),), ("64",), (None,)]
    lowerings = [partial(lower, *each) for each in arguments]
    lowerings += [partial(lower, threads=64), partial(lower, threads=128), partial(lower, rows=64)]
    assert len(set(map(key_of, lowerings))) == len(lowerings)
    assert key_of(partial(lower, 1, a=2, b=3)) == key_of(partial(lower, 1, b=3, a=2))


def test_what_a_key_cannot_hold_is_refused():
    threads = 64
    with pytest.raises(AssertionError, match="captures"):
        key_of(partial(lambda: threads))
    with pytest.raises(AssertionError, match="a dict cannot"):
        key_of(partial(lower, {}))
