"""`tw.iterate` equals the same steps called one by one."""

import functools
import tracemalloc

import numpy as np
import pytest

import tilewise as tw
from tests.support import compiling, hosts
from tilewise.call.wrappers import unwrap
from tilewise.plan.steps import launches
from tilewise.runtime.cpu import llvm
from tilewise.runtime.simulator.device import Simulator
from tilewise.targets.limits import BASELINE, H100

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]


@tw.stencil
def jacobi(p, rhs):
    return (p[0, -1] + p[0, 1] + p[-1, 0] + p[1, 0] - rhs[0, 0]) * 0.25


@tw.stencil
def wave(now, before):
    around = now[0, -1] + now[0, 1] + now[-1, 0] + now[1, 0]
    return 1.5 * now[0, 0] - before[0, 0] + around / 8, now[0, 0]


def noise(*shape, dtype=np.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).random(shape)
    return (values if np.dtype(dtype).kind == "f" else values * 255).astype(dtype)


def one_by_one(step, n, state, *fixed, **options):
    for _ in range(n):
        images = state if isinstance(state, tuple) else (state,)
        dtype = tuple(each.dtype for each in images)
        state = step(*images, *fixed, dtype=dtype, **options)
    return state


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5, strict=True)


@pytest.fixture(params=["cpu", "simulator"])
def place(request):
    """For wide sweeps: the simulator runs the GPU's kernels, and compiles nothing."""
    return request.param


def plan_of(limits, *args, **options):
    return compiling.plan_for(limits, *unwrap(tw.iterate, args, options)[:3])


def test_every_count(device):
    p, rhs = noise(131, 140), noise(131, 140, seed=1)
    for n in (0, 1, 2, 3, 8, 9, 17, 40):
        result = tw.iterate(jacobi, n, p, rhs, device=device)
        close(result, one_by_one(jacobi, n, p, rhs))
        assert not np.shares_memory(result, p)
    same(p, noise(131, 140))


def test_a_tuple_of_images(device):
    state = noise(20, 33), noise(20, 33, seed=1)
    close(tw.iterate(wave, 11, state, device=device), np.array(one_by_one(wave, 11, state)))


def test_inside_a_fused_function_and_inside_itself(place):
    @tw.fuse
    def solve(img, level):
        def cycle(p, rhs):
            return tw.iterate(jacobi, 3, p, rhs) + tw.iteration() * level

        return tw.laplace(tw.iterate(cycle, img.shape[0] - 7, img * 2, tw.laplace(img)))

    img = noise(10, 21)
    p = img * 2
    for number in range(3):
        p = one_by_one(jacobi, 3, p, tw.laplace(img)) + number * 0.5
    close(solve(img, 0.5, device=place), tw.laplace(p))


@tw.fuse
def cycles(img):
    def cycle(p):
        return tw.iterate(jacobi, 3, p, img) + tw.iteration()

    return tw.iterate(cycle, img.shape[0] - 7, img)


@pytest.mark.parametrize("language", ["metal", "wgsl"])
def test_exported_loops_replay_at_other_sizes(language):
    exported = tw.export(cycles, noise(9, 12), target=language)
    assert len(exported.kernels) == 5  # into each loop, their steps, and out
    run = {"metal": hosts.run_metal, "wgsl": hosts.run_wgsl}[language]
    for height in (7, 10):
        img = noise(height, 35)
        close(run(exported, {"img": img}, height=height, width=35)["result"], cycles(img))


@tw.stencil
def lopsided(img):
    y, x = tw.position()
    return (img[0, 2] + 2 * img[-1, -1] + img[2, 0] + img[0, 0]) / 5 + y % 3 - x % 5


@tw.stencil
def life(cell):
    around = sum(cell[dy, dx] for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx)
    return around == 3 or (cell[0, 0] and around == 2)


@tw.stencil
def mixing(img, weight):
    right, above = img[0, 1], img[-1, 0]
    return [tw.lerp(right[1], above[0], weight[1, 1]), above[2], img[1, -1][0]]


@tw.stencil
def red_black(p, rhs):
    y, x = tw.position()
    if (y + x + tw.iteration()) % 2:
        return p[0, 0]
    return (p[0, -1] + p[0, 1] + p[-1, 0] + p[1, 0] - rhs[0, 0]) * 0.25


@pytest.mark.parametrize("mode", MODES)
def test_borders_positions_and_rounding_at_every_step(mode, place):
    for shape in ((1, 1), (2, 3), (70, 133)):
        img, options = noise(*shape, dtype=np.uint8), {"mode": mode, "cval": 9}
        result = tw.iterate(lopsided, 11, img, schedule="staged", device=place, **options)
        same(result, one_by_one(lopsided, 11, img, **options))


def test_a_glider_circles_a_torus(device):
    board = np.zeros((9, 9), bool)
    board[[0, 1, 2, 2, 2], [1, 2, 0, 1, 2]] = True
    run = functools.partial(tw.iterate, life, mode="wrap", schedule="staged", device=device)
    same(run(4, board), np.roll(board, (1, 1), (0, 1)))
    same(run(36, board), board)


KINDS = {
    "channels alike": (jacobi, noise(40, 50, 3), noise(40, 50, 3, seed=1)),
    "channels that mix": (mixing, noise(40, 50, 3), noise(40, 50)),
    "a batch and views": (jacobi, noise(2, 50, 40, 1).swapaxes(1, 2), noise(40, 100)[::-1, ::2]),
    "float16": (jacobi, noise(40, 50, dtype=np.float16), noise(40, 50)),
    "two stages": (tw.gaussian, noise(40, 150), 0.3),
    "a number": (tw.stencil(lambda a, *rest: a[0, 1] * rest[0]), noise(9, 9), 0.5),
    "a line": (tw.stencil(lambda a: (a[-1] + a[3]) / 2), noise(3000)),
    "no neighbours": (tw.stencil(lambda a: a[0, 0] * (1 - a[0, 0])), noise(9, 9)),
    "gathers": (tw.stencil(lambda a: a.sample(a[0, 0] * 9, 2.5)), noise(9, 9)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_step(kind, place):
    step, *arguments = KINDS[kind]
    result = tw.iterate(step, 10, *arguments, schedule="staged", device=place)
    same(result, one_by_one(step, 10, *arguments, device=place))


def test_a_volume(place):
    step, volume = (
        tw.stencil(lambda a: (a[1, 0, 1] + a[0, -1, 0]) / 2, layout="DHW"),
        noise(4, 5, 6),
    )
    same(tw.iterate(step, 5, volume, device=place), one_by_one(step, 5, volume))


@pytest.mark.parametrize("schedule", ["direct", "staged"])
def test_the_iteration_number(schedule, place):
    p, rhs = noise(30, 140), noise(30, 140, seed=1)
    expected, colours = p, np.indices(p.shape).sum(axis=0)
    for number in range(35):
        expected = np.where((colours + number) % 2, expected, jacobi(expected, rhs))
    same(tw.iterate(red_black, 35, p, rhs, schedule=schedule, device=place), expected)


def test_the_iteration_number_as_an_offset(place):
    doubling = tw.stencil(lambda a: a[0] + a[-(1 << min(tw.iteration(), 9))], mode="constant")
    values = np.arange(50, dtype=np.int32)
    same(tw.iterate(doubling, 6, values, device=place), values.cumsum(dtype=np.int32))


def test_a_step_with_a_reduction_and_states_of_two_sizes(place):
    def power(vector, length):
        grown = tw.laplace(vector) / length
        return grown, tw.reduce(abs(grown), "max")

    largest = tw.fuse(lambda x: tw.iterate(power, 5, (x, tw.reduce(x, "max"))))
    vector = noise(12, 17)
    found, length = largest(vector, device=place), vector.max()
    for _ in range(5):
        vector = tw.laplace(vector) / length
        length = abs(vector).max()
    close(found[0], vector)
    close(found[1], length)


def test_what_no_step_changes_is_computed_once():
    @tw.fuse
    def smooth(img):
        return tw.iterate(
            lambda p, rhs: jacobi(p, rhs) / tw.reduce(p, "max"), 50, img, tw.sobel(img)
        )

    plan = compiling.plan_for(llvm.AVX2.limits, smooth, (noise(9, 9),), {})
    assert [times for step, times in launches(plan.steps) if "sqrt" in step.key] == [1]


def test_keywords():
    img, wrapped = noise(9, 12, dtype=np.uint8), tw.stencil(lopsided.__wrapped__, mode="wrap")
    expected = one_by_one(wrapped, 3, img)
    same(tw.iterate(wrapped, 3, img), expected)
    same(tw.iterate(wrapped, 3, img, dtype=np.float32), expected.astype(np.float32))
    same(tw.iterate(wrapped, 3, img, mode="reflect"), one_by_one(lopsided, 3, img))
    same(tw.iterate(step=tw.erode, n=2, state=img, size=3), tw.erode(img, 5))
    same(tw.iterate(wrapped, 3, img[:0]), img[:0])
    assert tw.iterate(wrapped, 3, img, out=img) is img
    same(img, expected)


def test_a_changed_capture_is_seen():
    gain = 2
    step = tw.stencil(lambda a: a[0] * gain)
    assert tw.iterate(step, 3, [1]) == [8]
    gain = 3
    assert tw.iterate(step, 3, [1]) == [27]


@pytest.mark.parametrize("limits", [llvm.AVX2.limits, H100, BASELINE])
def test_one_kernel_and_two_arrays_serve_every_count(limits):
    big, kernels = np.zeros((2048, 2048), np.float32), set()
    for n in (3, 8, 40, 41, 10**9):
        plan = plan_of(limits, jacobi, n, big, big)
        kernels |= {step.identity for step in plan.kernels}
        assert len(plan.temporaries) <= 2 and len(plan.kernels) <= 3
        assert sum(times for _, times in launches(plan.steps)) <= -(-n // 8)
    assert len(kernels) == 1


def test_memory_does_not_grow_with_the_count():
    p, peaks = noise(64, 64), []
    for n in (10, 10, 5000, 5000):
        tracemalloc.start()
        tw.iterate(jacobi, n, p, p)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[3] < peaks[1] + p.nbytes


@pytest.mark.parametrize("limits", [H100, BASELINE])
def test_no_races_with_shuffles_or_without(limits):
    img = noise(150, 300)
    for step, *rest in ((jacobi, img), (tw.gaussian, 0.3)):
        report = tw.check(
            tw.iterate, step, 9, img, *rest, schedule="staged", device=Simulator(limits)
        )
        assert report.ok and not report.bank_conflicts and report.launches < 9
        close(report.result, one_by_one(step, 9, img, *rest))


@pytest.mark.parametrize("language", ["metal", "wgsl"])
def test_several_steps_to_a_launch_export(language):
    example = noise(300, 300)
    exported = tw.export(
        tw.iterate, red_black, 19, example, example, target=language, schedule="staged"
    )
    assert len([*exported.in_order()]) <= 5
    p, rhs = noise(70, 131), noise(70, 131, seed=1)
    run = {"metal": hosts.run_metal, "wgsl": hosts.run_wgsl}[language]
    result = run(exported, {"p": p, "rhs": rhs}, height=70, width=131)["result"]
    close(result, tw.iterate(red_black, 19, p, rhs))


def run_exported(step, state, *fixed, **options):
    """Exports 11 steps for a large example, and runs them on WebGPU at the arguments' size."""
    rank = 1 if state.ndim == 1 else 2
    images = {"state": state, "fixed": next((each for each in fixed if np.ndim(each)), state)}

    @tw.fuse(**options)
    def steps(state, fixed_image):
        return tw.iterate(step, 11, state, *(fixed_image if np.ndim(f) else f for f in fixed))

    examples = (np.zeros((300, 301)[:rank] + e.shape[rank:], e.dtype) for e in images.values())
    exported = tw.export(steps, *examples, target="wgsl")
    assert "var<workgroup>" in str(exported) and len([*exported.in_order()]) < 11
    sizes = dict(zip(("height", "width")[-rank:], state.shape, strict=False))
    inputs = {"state": state, "fixed_image": images["fixed"]}
    return hosts.run_wgsl(exported, inputs, **sizes)["result"], steps(*images.values())


@pytest.mark.parametrize("mode", [*MODES, ("wrap", "constant")])
def test_an_export_takes_several_steps_to_a_launch_under_every_border(mode):
    step = tw.stencil(lambda a: (a[0, 2] + 2 * a[-1, -1] + a[2, 0] + tw.position()[1]) % 251)
    for shape in ((2, 3), (70, 133)):
        same(*run_exported(step, noise(*shape, dtype=np.uint8), mode=mode, cval=9))


@pytest.mark.parametrize("kind", ["channels alike", "channels that mix", "a line"])
def test_kinds_of_step_in_an_export(kind):
    close(*run_exported(*KINDS[kind]))


def test_an_exported_step_of_two_stages_with_their_own_borders():
    def twice(p, rhs):
        return jacobi(jacobi(p, rhs * 2, mode="constant"), p, mode="mirror")

    close(*run_exported(twice, noise(40, 70), noise(40, 70, seed=1)))


@tw.stencil
def counting(img, seen: tw.State):
    seen[0] += 1
    return img[0, 0]


GREY = noise(4, 6)
MISTAKES = [
    ((jacobi, -1, GREY, GREY), ValueError, "cannot be -1"),
    ((jacobi, 2.0, GREY, GREY), TypeError, "n must be an integer"),
    ((jacobi, 2**31, GREY, GREY), tw.LimitError, "the limit is"),
    ((jacobi, 2, 0.0, GREY), TypeError, "the state is an image"),
    ((jacobi, 2, ()), ValueError, "cannot be empty"),
    ((jacobi, 2, GREY), TypeError, "rhs"),
    ((GREY, 2, GREY), TypeError, "the step is a stencil"),
    ((wave, 2, GREY, GREY), tw.LanguageError, "1 image.*returns 2"),
    ((jacobi, 2, GREY, noise(4, 6, 3)), tw.LanguageError, "same axes and channels"),
    ((lambda x: tw.tile_reduce(x, (2, 2), "max"), 2, GREY), ValueError, "must keep the shape"),
    ((lambda x: tw.gaussian(x, tw.iteration()), 2, GREY), tw.LanguageError, "from step to step"),
    ((counting, 2, GREY, tw.state(GREY, 1, np.int32)), tw.LanguageError, "tw.State"),
]


@pytest.mark.parametrize(("arguments", "kind", "message"), MISTAKES)
def test_mistakes(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        tw.iterate(*arguments)
    assert isinstance(caught.value, tw.Error)


def test_misplaced_calls():
    with pytest.raises(tw.LanguageError, match="only in a step"):
        red_black(GREY, GREY)
    with pytest.raises(tw.LanguageError, match="inside a stencil"):
        tw.stencil(lambda img: tw.iterate(jacobi, 2, img, img))(GREY)


def test_only_a_step_that_asks_for_its_sample_goes_one_at_a_time(device):
    @tw.stencil
    def numbered(img):
        return img[0, 1] + tw.position("N")

    @tw.stencil
    def shifted(img):
        return img[0, 1]

    @tw.fuse(layout="NHW", mode="wrap")
    def both(img):
        return tw.iterate(shifted, 8, tw.iterate(numbered, 3, img))

    img = np.random.default_rng(0).integers(0, 99, (2, 96, 128), np.int32)
    expected = np.roll(img, -11, 2) + 3 * np.arange(2)[:, None, None]
    np.testing.assert_array_equal(both(img, device=device), expected)
    assert str(tw.explain(both, img)).count("a launch, through line buffers") == 1
