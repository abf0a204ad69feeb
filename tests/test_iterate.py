"""`tw.iterate` equals the same steps called one by one."""

import hosts
import numpy as np
import pytest

import tilewise as tw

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


def test_every_count(device):
    p, rhs = noise(37, 70), noise(37, 70, seed=1)
    for n in (0, 1, 2, 3, 8, 9, 17, 40):
        result = tw.iterate(jacobi, n, p, rhs, device=device)
        close(result, one_by_one(jacobi, n, p, rhs))
        assert not np.shares_memory(result, p)
    same(p, noise(37, 70))


def test_a_tuple_of_images(device):
    state = noise(20, 33), noise(20, 33, seed=1)
    close(tw.iterate(wave, 11, state, device=device), np.array(one_by_one(wave, 11, state)))


def test_inside_a_fused_function_and_inside_itself(device):
    @tw.fuse
    def solve(img, level):
        def cycle(p, rhs):
            return tw.iterate(jacobi, 3, p, rhs) + tw.iteration() * level

        return tw.laplace(tw.iterate(cycle, img.shape[0] - 7, img * 2, tw.laplace(img)))

    img = noise(10, 21)
    p = img * 2
    for turn in range(3):
        p = one_by_one(jacobi, 3, p, tw.laplace(img)) + turn * 0.5
    close(solve(img, 0.5, device=device), tw.laplace(p))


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
