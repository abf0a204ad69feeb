"""A fused function equals its stages called one by one, at the borders too."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewise as tw
from tests.support.compiling import plan_for
from tests.support.reference import MODES, assert_close, random_image
from tilewise.plan.buffers import lay_out
from tilewise.runtime.cpu.device import CPU
from tilewise.schedule.cost import work_of
from tilewise.targets.limits import AVX2


@tw.stencil
def lopsided(img, taps: tw.Const):
    return sum((place + 1) / 4 * img[offset] for place, offset in enumerate(taps))


@tw.stencil
def by_position(img):
    y, x = tw.position()
    return img[1, -1] + (x - 2 * y) / 64


@tw.stencil
def mirrored(img):
    y, x = tw.position()
    return img.at(y + 1, img.shape[1] - x)


def pipeline(img, stages):
    """Runs fused under `tw.fuse`, and stage by stage on NumPy arrays without it."""
    images = [img]
    for kind, taps, mode, (first, second) in stages:
        source, other = images[-1 - first % len(images)], images[second % len(images)]
        border = {"mode": mode, "cval": 0.5}
        if kind == "taps":
            images.append(lopsided(source, taps, **border) - other * 0.5)
        else:
            images.append(
                {"position": by_position, "gather": mirrored}[kind](source, **border) * other
            )
    return images[-1], images[len(images) // 2] + 1


offsets = st.tuples(st.integers(-3, 3), st.integers(-5, 5))


@st.composite
def pipelines(draw):
    usual = draw(st.sampled_from(MODES))
    stage = st.tuples(
        st.sampled_from(["taps", "taps", "taps", "taps", "position", "gather"]),
        st.lists(offsets, min_size=1, max_size=3).map(tuple),
        st.sampled_from([usual] * 12 + list(MODES)),
        st.tuples(st.sampled_from([0, 0, 0, 1]), st.integers(0, 3)),
    )
    return tuple(draw(st.lists(stage, min_size=2, max_size=4)))


sizes = st.tuples(
    st.sampled_from([1, 2, 5, 9, 33, 70]), st.sampled_from([1, 2, 7, 64, 67, 260, 1031])
)


@given(pipelines(), sizes, st.sampled_from([(), (3,)]), st.sampled_from([None, "direct", "staged"]))
def test_fused_equals_unfused(target, stages, size, channels, schedule):
    img = random_image(np.random.default_rng(0), size + channels)
    fused = tw.fuse(pipeline)(img, stages, device=target, schedule=schedule)
    for result, exact in zip(fused, pipeline(img.astype(np.float64), stages), strict=True):
        assert_close(result, exact)


def test_intermediates_stay_unrounded_unless_given_a_type(device, rng):
    img = random_image(rng, (20, 40), "u1")

    @tw.fuse
    def twice(img, between: tw.Const):
        return tw.gaussian(tw.gaussian(img, 1, dtype=between), 1)

    unrounded = twice(img, None, device=device)
    assert unrounded.dtype == np.uint8
    assert_close(unrounded, tw.gaussian(tw.gaussian(img.astype(float), 1), 1))
    stepwise = tw.gaussian(tw.gaussian(img, 1), 1)
    np.testing.assert_array_equal(twice(img, np.uint8, device=device), stepwise)


def test_arithmetic_follows_the_stencil_rules(device):
    a, b = np.array([3, 200], np.uint8), np.array([5, 100], np.uint8)
    difference, mask = tw.fuse(lambda a, b, level: (a - b, a * b > level))(a, b, 255, device=device)
    assert difference.tolist() == [-2, 100]
    assert mask.tolist() == [False, True]


def test_stages_inherit_the_border_unless_they_set_their_own(device):
    step = tw.stencil(lambda a: a[1])
    wrapped = tw.stencil(lambda a: a[1], mode="wrap")
    both = tw.fuse(lambda a: (step(a), wrapped(a), step(a, mode="nearest")))
    results = both([1, 2], mode="constant", cval=9, device=device)
    assert [each.tolist() for each in results] == [[2, 9], [2, 1], [2, 2]]


def test_a_stage_can_name_the_layout(rng):
    stack = random_image(rng, (3, 8, 9))
    blur = tw.fuse(lambda img: tw.gaussian(img, 1, layout="NHW") * 2)
    assert_close(blur(stack), tw.gaussian(stack, 1, layout="NHW") * 2)


def test_integer_and_bool_stages(target, rng):
    grow = tw.stencil(lambda m: m[0, 0] | m[0, 1] | m[-1, 0])
    count = tw.stencil(lambda m: m[1, 1] * 100 + m[0, -1] - 7)

    def chain(img):
        return count(count(grow(grow(img > 200))), mode="constant", cval=0.5)

    img = random_image(rng, (19, 70), "u1")
    np.testing.assert_array_equal(tw.fuse(chain)(img, device=target), chain(img))


def test_colour_to_grey_and_back(device, rng):
    def tint(img):
        blurred = tw.gaussian(img, 1)
        grey = tw.sobel(blurred[..., 0] * 0.5 + blurred[..., 2])
        return np.stack([grey, blurred[..., 1]], axis=-1)

    img = random_image(rng, (40, 90, 3))
    assert_close(tw.fuse(tint)(img, device=device), tint(img))


def test_many_stages_and_wide_halos(device, rng):
    def diffuse(img, steps):
        for _ in range(steps):
            img = img + 0.2 * tw.laplace(img)
        return tw.gaussian(tw.gaussian(img, 12), 30)

    img = random_image(rng, (90, 300))
    assert_close(tw.fuse(diffuse)(img, 20, device=device), diffuse(img, 20))


def test_a_fused_function_can_prepare_its_weights(device, rng):
    @tw.fuse
    def average(img, weights: tw.Table):
        return tw.correlate(img, weights[::-1] / weights.sum())

    img = random_image(rng, (9, 20))
    for weights in rng.random((2, 3, 3)):
        assert_close(average(img, weights, device=device), average.__wrapped__(img, weights))


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_a_loop_ends_even_where_a_tile_overhangs(target, mode):
    @tw.stencil
    def count_down(img):
        n, steps = img[0, 1], 0
        while n != 5:
            n, steps = n - 1, steps + 1
        return steps

    img = np.full((11, 37), 3, np.uint8)
    result = tw.fuse(lambda img: lopsided(count_down(img * 2 + 1), ((1, 1),)))(
        img, mode=mode, device=target
    )
    assert (result == 0.5).all()


@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_expensive_work_that_two_phases_need_is_done_once(device, rng, mode):
    @tw.stencil
    def dear(img):
        return sum(abs(img[dy, dx] - img[0, 0]) for dy in range(-2, 3) for dx in range(-20, 21))

    def both(img):
        contrast = dear(img)
        return lopsided(contrast // 7, ((1, -1), (-2, 0))) - contrast

    img = random_image(rng, (21, 70), "u1")
    fused, contrast = tw.fuse(both, mode=mode), dear(img, mode=mode)
    exact = lopsided(contrast // 7, ((1, -1), (-2, 0)), mode=mode) - contrast
    np.testing.assert_array_equal(fused(img, device=device), exact)
    (step,) = plan_for(AVX2, fused, (img,), {}).steps
    assert sum(work_of(phase).has_loops for phase in step.group.phases) == 1


def test_temporaries_that_are_done_with_share_their_memory(device, rng):
    @tw.stencil
    def flip(img):
        y, x = tw.position()
        return img.at(x, y) + 1

    def chain(img):
        first = flip(img)  # which must outlive the others
        for _ in range(8):
            img = flip(img)
        return flip(img) + flip(first)

    img = rng.random((64, 64), np.float32)
    np.testing.assert_array_equal(tw.fuse(chain)(img, device=device), chain(img))
    plan = plan_for(CPU.limits, tw.fuse(chain), (img,), {})
    assert len(plan.temporaries) == 8
    assert lay_out(plan)[1] < 3.1 * img.nbytes


def test_a_conversion_that_turns_out_to_do_nothing(rng):
    @tw.sweep
    def total(above, img):
        return (img[0, 0] + above[0]) % 256

    @tw.fuse
    def chain(img):
        level = total(img, first=0) // 2 % 255 - 128
        return tw.stencil(lambda u: u[0, -1])(level // 3, mode="constant", dtype="i2") * level

    img = rng.integers(0, 9, (5, 4))
    level = img.cumsum(0) // 2 - 128
    assert (chain(img) == np.pad(level // 3, ((0, 0), (1, 0)))[:, :-1] * level).all()
