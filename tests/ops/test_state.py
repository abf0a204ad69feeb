"""Stencils with state."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts


def by_python(body, frame, state, *args):
    """The body run on each pixel by Python itself."""
    padded, results = np.pad(frame.astype(int), 1, "symmetric"), np.zeros(frame.shape, int)

    class Window:
        def __getitem__(self, offset):
            return int(padded[y + 1 + offset[0], x + 1 + offset[1]])

    for y, x in np.ndindex(frame.shape):
        results[y, x] = body(Window(), state[..., y, x], *args)
    return results


def tangled(img, memory: tw.State, level):
    """Branches, loops and indices that differ from pixel to pixel."""
    memory[img[0, 0] % 3, 1] += img[0, 1] - img[-1, 0]
    for k in range(img[0, 0] % 2, 3):
        if memory[k, 0] > level:
            memory[k, 0] = 0
            continue
        memory[k, 0] += img[1, k - 1]
        if memory[k, 1] < -100:
            return -k
    total = memory[-1, 1]
    while total > 7:
        total //= 3
        memory[0, 1] -= 1
        if total % 5 == 0:
            break
    return total + memory[-1 - img[0, 0] % 2, 0]


TANGLED = tw.stencil(tangled)


@tw.stencil
def average(frame, mean: tw.State, rate):
    mean[:] = mean[:] + (frame[0, 0] - mean[:]) * rate
    return mean.copy()


@tw.stencil
def add_up(img, total: tw.State):
    total[()] += img[(0,) * img.ndim]


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 16), (5, 37), (3, 130), (0, 4)])
def test_state_follows_the_body(target, rng, shape):
    state = tw.state(np.zeros(shape), (3, 2), np.int32, device=target)
    expected = np.zeros(state.shape, np.int32)
    for frame in rng.integers(0, 256, (4, *shape), np.uint8):
        result = TANGLED(frame, state, 200)
        assert not frame.size or (result == by_python(tangled, frame, expected, 200)).all()
        assert (np.asarray(state) == expected).all()


def test_channels_batches_and_strides(device, rng):
    frames = rng.integers(0, 256, (3, 2, 5, 21, 3), np.uint8)
    for layout, view in (("NHWC", lambda x: x), ("NCHW", lambda x: x.transpose(0, 3, 1, 2))):
        mean, expected = tw.state(view(frames[0]), 3, layout=layout, device=device), 0
        for frame in frames:
            expected += (frame - 1.0 * expected) * 0.25
            result = average(view(frame), mean, 0.25, layout=layout, dtype=np.uint8)
            assert (result == view(np.rint(expected))).all()
        assert (np.asarray(mean) == np.moveaxis(expected, -1, 0)).all()


def test_a_long_signal_is_updated_once_and_saturates(device):
    signal = np.arange(40_001).astype(np.uint8)
    total = tw.state(signal, dtype=np.uint8, device=device)
    assert add_up(signal, total) is None
    add_up(signal, total)
    assert (np.asarray(total) == np.minimum(2 * signal.astype(int), 255)).all()


def test_in_a_fused_function_each_call_updates_once_and_in_order(device, rng):
    @tw.stencil
    def swap(img, held: tw.State):
        before, held[()] = held[()], img[0, 0]
        return before

    def steps(img, total: tw.State):
        add_up(tw.box(img, 3), total)
        before = tw.dilate(swap(img, total), 3)
        add_up(img * 2, total)  # nothing reads this
        return before + img

    img = rng.integers(0, 9, (20, 45)).astype(np.float32) * 9
    total, expected = tw.state(img, device=device), tw.state(img)
    for _ in range(2):
        assert np.allclose(tw.fuse(steps)(img, total), steps(img, expected))
        assert np.allclose(total, 3 * img)


def test_state_elsewhere_is_brought_back(device):
    img, total = np.ones((3, 20), np.float32), np.full((3, 20), 2, np.float32)
    add_up(img, total, device=device)
    assert (total == 3).all()


def test_a_call_with_nothing_but_state():
    @tw.stencil
    def tick(clock: tw.State):
        clock[0] += tw.position()[1]
        return clock[0]

    clock = tw.state(np.zeros((1, 3)), 1, np.int32)
    assert [np.asarray(tick(clock)).tolist() for _ in range(2)] == [[[0, 1, 2]], [[0, 2, 4]]]


def test_an_index_out_of_range_stays_in_the_pixel(device):
    @tw.stencil
    def mark(img, seen: tw.State):
        seen[img[0, 0]] = 1

    seen = tw.state(np.zeros((1, 3)), 2, np.int32, device=device)
    mark(np.array([[99, -99, -1]], np.int32), seen)
    assert np.asarray(seen)[:, 0].tolist() == [[0, 1, 0], [1, 0, 1]]


def test_the_tools_take_state(rng):
    frame = rng.integers(0, 256, (6, 19), np.uint8)
    state = tw.state(frame, (3, 2), np.int32)
    assert "6 values a pixel, in place" in str(tw.explain(TANGLED, frame, state, 200))
    tw.tune(TANGLED, frame, state, 200, seconds=0.01)
    assert not np.asarray(state).any()
    exported = tw.export(
        TANGLED, frame[:2, :3], tw.state(frame[:2, :3], (3, 2), "i4"), 1, target="wgsl"
    )
    arguments = {"img": frame, "memory": np.zeros((6, *frame.shape), np.int32)}
    replayed = hosts.run_wgsl(exported, arguments, width=19, height=6, level=200)
    report = tw.check(TANGLED, frame, state, 200)
    assert report.ok
    assert (replayed["result"] == report.result).all()
    assert (replayed["memory"].ravel() == np.ravel(state)).all()


IMG = np.ones((4, 5), np.float32)


@tw.fuse
def sometimes(img, total: tw.State):
    if img > 0:
        add_up(img, total)
    return img


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda total: add_up(IMG[:3], total), "does not end with this call's"),
        (lambda total: add_up(IMG, np.asarray(total)[:, ::-1]), "must be contiguous"),
        (lambda total: add_up(IMG, IMG.tolist()), "make one with tw.state"),
        (lambda total: add_up(total, total), "shares memory"),
        (lambda total: sometimes(IMG, total), "cannot be called under a condition"),
        (lambda total: tw.fuse(lambda a, b: add_up(a, b))(IMG, total), "annotate"),
        (lambda total: tw.state(IMG, (2, 0)), "positive integers"),
        (lambda total: tw.state(IMG, 10**9), "at most 4,096"),
    ],
)
def test_mistakes_leave_the_state_alone(call, complaint):
    total = tw.state(IMG)
    with pytest.raises(tw.Error, match=complaint):
        call(total)
    assert not np.asarray(total).any()


@pytest.mark.parametrize("step", [-1, 2, -3])
def test_frames_and_results_may_be_views(rng, step):
    frame = rng.integers(0, 256, (3, 120, 2), np.uint8)[:, ::step]
    whole = np.full((3, 120, 2), -1, np.float32)
    average(frame, tw.state(frame, 2), 0.5, out=whole[:, ::step])
    assert (whole[:, ::step] == frame / 2).all()
    assert (whole == -1).sum() == whole.size - frame.size


def test_planes_with_gaps_between_them(device, rng):
    @tw.stencil
    def count(frame, counts: tw.State):
        counts[frame[0, 0] // 3, frame[0, 0] % 3] += 1

    frame = rng.integers(0, 6, (8, 64), np.uint8)
    expected = frame == np.arange(6).reshape(2, 3, 1, 1)
    padded, larger = tw.state(frame, (2, 3)), np.zeros((2, 3, 9, 64), np.float32)
    assert padded.strides[1] > frame.size
    for counts in padded, larger[:, :, :8]:
        tw.explain(count, frame, counts)
        count(frame, counts, device=device)
        assert (np.asarray(counts) == expected).all()
    assert not larger[:, :, 8].any()
    with pytest.raises(tw.Error, match="must be contiguous"):
        count(frame, np.zeros((2, 4, 8, 64), np.float32)[:, :3])
