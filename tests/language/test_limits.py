"""Absurd requests are refused, with the limit stated, before they can take long."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tilewise.language.core import limits

IMG = np.ones((8, 8), np.float32)
LIMITS = {name: each for name, each in vars(limits).items() if isinstance(each, limits.Limit)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.gaussian(IMG, 1e9), "the limit is 4,096"),
        (lambda: tw.gaussian(IMG, 1, truncate=1e308), "the limit is 4,096"),
        (lambda: tw.gaussian(IMG, math.nan), "sigma must be finite"),
        (lambda: tw.box(IMG, -3), "at least 1"),
        (lambda: tw.erode(IMG, 10**30), "the limit is 4,096"),
        (lambda: tw.median(IMG, 8001), "at most 4,194,304 values"),
        (lambda: tw.harris(IMG, size=8001), "at most 4,194,304 values"),
        (lambda: tw.bilateral(IMG[None], 1000, 1, 1, layout="DHW"), "2001 x 2001 x 2001"),
        (lambda: tw.bilateral(IMG, 1, math.inf, 1), "sigma_color must be finite"),
        (lambda: tw.harris(IMG, math.nan), "k must be finite"),
        (lambda: tw.fuse(lambda img: tw.unsharp(img, 1, math.inf))(IMG), "amount must be finite"),
        (lambda: tw.laplace(np.broadcast_to(IMG[0, 0], 1 << 41)), "at most 1,099,511,627,776"),
        (lambda: tw.kernel(lambda img: tw.local(10**9)[0])[1, 1](IMG), "at most 65,536"),
    ],
)
def test_arguments(call, message):
    with pytest.raises(tw.Error, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError)


def test_a_number_that_must_be_finite_is_checked_at_every_call(device):
    scale = tw.stencil(lambda img, gain: img[0, 0] * tw.finite("gain", gain))
    out = scale(IMG, 2.0, device=device)
    for gain in (math.nan, -math.inf):
        with pytest.raises(tw.ArgumentError, match="gain must be finite"):
            scale(IMG, gain, out=out, device=device)
    assert (out == 2).all()


def _spin(img):
    while True:
        pass


def _doubling(value, depth=30):
    return value if depth == 0 else _doubling(value, depth - 1) + _doubling(value, depth - 1)


def _repeated(img):
    while True:
        img = tw.laplace(img)


@pytest.mark.parametrize(
    ("limit", "function"),
    [
        ("OPERATIONS", tw.stencil(lambda img: sorted(img[0, dx] for dx in range(10**9))[0])),
        ("OPERATIONS", tw.stencil(lambda img: sum(img[0, 0] * i for i in itertools.count()))),
        ("OPERATIONS", tw.stencil(lambda img: _doubling(img[0, 0]))),
        ("STEPS", tw.stencil(_spin)),
        ("STEPS", tw.stencil(lambda img: _doubling(1))),
        ("STEPS", tw.stencil(lambda img: [img[0, 0] for i in range(10**12) if i < 0])),
        ("STENCILS", tw.fuse(_repeated)),
    ],
)
def test_endless_work(monkeypatch, limit, function):
    monkeypatch.setattr(limits, limit, LIMITS[limit]._replace(most=200))
    with pytest.raises(tw.LimitError, match="more than 200 "):
        function(IMG)


def _forever(img):
    return _forever(img)


@pytest.mark.parametrize(
    ("limit", "body", "args"),
    [
        ("CALL_DEPTH", _forever, [IMG]),
        ("TRIPS", lambda img: sum(img[0, 0] for _ in range(10**30)), [IMG]),
        ("TRIPS", lambda img, n: sum(img[0, 0] for _ in range(n)), [IMG, 1 << 40]),
        ("SORTED", lambda img: sorted([img[0, 0]] * 2000)[0], [IMG]),
        ("CHANNELS", lambda img: [img[0, 0]] * 2000, [IMG]),
        ("CHANNELS", lambda img: img[0, 0].sum(), [np.ones((1, 1, 2000))]),
        ("OUTPUTS", lambda img: (img[0, 0],) * 2000, [IMG]),
    ],
)
def test_sizes(limit, body, args):
    with pytest.raises(tw.LimitError, match=re.escape(str(LIMITS[limit].error))):
        tw.stencil(body, layout="HWC")(*args)


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text("utf-8")
    for limit in LIMITS.values():
        assert f"| {limit.most:,} |" in page
