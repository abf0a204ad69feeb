"""What goes in comes out: kinds of array, odd memory, `out=`, streams."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tilewise as tw
from tests.support import reference
from tests.support.reference import assert_close, random_image
from tilewise.runtime import dlpack


@tw.stencil
def slope(img):
    return img[0, 1] - img[1, -1]


@tw.stencil
def both_ways(img):
    return img[0, 1], img[1, 0]


def exact_slope(img):
    return reference.correlate(img, [[0, 0, 0], [0, 0, 1], [-1, 0, 0]])


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def _converters(kind, device):
    """To that kind of array on that device, and back."""
    if kind == "torch":
        torch = pytest.importorskip("torch")
        return (lambda a: torch.tensor(a, device=device)), (lambda a: a.cpu().numpy())
    if kind == "cupy":
        cupy = pytest.importorskip("cupy")
        return cupy.asarray, cupy.asnumpy
    if kind == "jax":
        jax = pytest.importorskip("jax")
        return (lambda a: jax.device_put(a, jax.devices(device)[0])), np.asarray
    return (lambda a: tw.asarray(a.copy(), device)), np.asarray


KINDS = [(kind, on) for on in ("cpu", "cuda") for kind in ("torch", "jax", "tilewise")]


@pytest.fixture(params=[*KINDS, ("cupy", "cuda")], ids="-".join)
def kind(request):
    name, on = request.param
    return name, *_converters(name, on if on == "cpu" else request.getfixturevalue("cuda"))


def test_the_result_is_of_the_same_kind_on_the_same_device(kind, device, rng):
    _, there, back = kind
    img = random_image(rng, (33, 70))
    given = there(img)
    for options in ({}, {}, {"device": device}, {"device": "auto"}):
        result = slope(given, **options)
        assert type(result) is type(given)
        assert result.device == given.device
        assert_close(back(result), exact_slope(img))
    np.testing.assert_array_equal(back(given), img)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
def test_views(kind, rng, dtype):
    name, there, back = kind
    img = random_image(rng, (70, 524), dtype)
    given = there(img)
    views = [lambda a: a[3:, 1:], lambda a: a[:, 2:-1], lambda a: a[::2, ::3], lambda a: a.T]
    for view in views if name != "tilewise" else [lambda a: a]:
        assert_close(back(tw.gaussian(view(given), 1)), reference.gaussian(view(img), 1))


def test_weights_may_be_of_any_kind(kind, rng):
    name, there, back = kind
    img, weights = random_image(rng, (20, 40)), random_image(rng, (3, 5))
    exact = reference.correlate(img, weights)
    assert_close(back(tw.correlate(there(img), there(weights))), exact)
    assert_close(back(tw.correlate(there(img), weights.tolist())), exact)
    assert_close(tw.correlate(img, there(weights)), exact)
    if name != "tilewise":
        assert_close(back(tw.correlate(there(img), there(weights.T.copy()).T)), exact)


def test_out_may_be_the_input(kind, device, rng):
    name, there, back = kind
    img = random_image(rng, (40, 70))
    for options in ({}, {}, {"device": device}):
        given = there(img)
        if name == "jax":
            with pytest.raises(tw.ArgumentError, match="read-only"):
                slope(given, out=given)
        else:
            assert slope(given, out=given, **options) is given
            assert_close(back(given), exact_slope(img))


def test_out_may_overlap_be_transposed_or_swapped(device, rng):
    img = random_image(rng, (41, 40))
    exact = exact_slope(img[:40])
    slope(img[:40], out=np.empty((40, 40), "f4"), device=device)  # the warm path must look too
    for out in (np.empty((40, 40), "f4").T, np.empty((40, 40), ">f4"), img[1:]):
        assert slope(img[:40], out=out, device=device) is out
        assert_close(out, exact)


def test_several_outs(device, rng):
    img = random_image(rng, (9, 20), "u1")
    exact = np.roll(img, -1, 1), np.roll(img, -1, 0)
    first, second = both_ways(img, out=(img, None), dtype=(None, "f4"), mode="wrap", device=device)
    assert first is img
    assert second.dtype == np.float32
    np.testing.assert_array_equal((first, second), exact)


def test_out_may_be_none(device):
    img = np.ones((3, 4), np.float32)
    for _ in range(2):
        assert not slope(img, out=None, device=device).any()
        assert np.all(both_ways(img, out=(None, None), device=device))


def test_unaligned_read_only_and_broadcast_inputs(device, rng):
    img = random_image(rng, (9, 20))
    unaligned = np.frombuffer(b"." + img.tobytes(), np.float32, offset=1).reshape(img.shape)
    packed = np.zeros(img.shape, [("flag", "u1"), ("value", "f4")])
    packed["value"] = img
    for given in (unaligned, packed["value"], np.broadcast_to(img[0], img.shape)):
        assert_close(slope(given, device=device), exact_slope(given))


def test_lists_and_pillow_images_give_numpy(rng):
    assert slope([[1, 5], [2, 3]]).tolist() == [[3, 3], [1, 1]]
    picture = Image.fromarray(random_image(rng, (8, 9, 3), "u1"))
    assert_close(slope(picture), exact_slope(picture))
    assert_close(slope(picture.quantize(8)), exact_slope(picture.quantize(8).convert("RGB")))


def test_other_dlpack_producers_give_an_array_of_ours(rng):
    img = random_image(rng, (8, 20))[:, ::2]
    result = slope(Foreign(img))
    assert isinstance(result, tw.Array)
    assert_close(np.from_dlpack(result), exact_slope(img))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[1, 2], [3]], "rectangular"),
        (np.ones((2, 2), complex), "not a supported type"),
        ([["a"]], "not a supported type"),
        (np.ma.masked_equal([[1, 2]], 1), "mask would be lost"),
    ],
)
def test_arrays_that_are_refused(given, message):
    with pytest.raises(tw.Error, match=message):
        slope(given)


def test_read_only_memory_stays_so():
    frozen = np.frombuffer(bytes(16), np.float32).reshape(2, 2)
    assert not np.asarray(tw.asarray(frozen)).flags.writeable
    assert not np.from_dlpack(tw.asarray(frozen)).flags.writeable
    with pytest.raises(tw.ArgumentError, match="read-only"):
        slope(np.eye(2), out=Foreign(frozen))


def test_a_copy_through_dlpack_is_its_own_and_is_not_taken_for_the_array():
    ours = tw.asarray(np.ones((2, 2), np.float32))
    np.from_dlpack(ours, copy=True)[:] = 5
    assert np.all(np.asarray(ours) == 1)
    producer = Foreign(ours)
    producer.__dlpack__ = lambda **options: ours.__dlpack__(**options, copy=True)
    with pytest.raises(tw.ArgumentError, match="read-only"):
        slope(np.eye(2), out=producer)


def test_a_later_major_version_of_dlpack_is_refused():
    capsule, producer = np.eye(2).__dlpack__(max_version=(1, 0)), Foreign(np.eye(2))
    dlpack._opened(capsule)[0].major = 2
    producer.__dlpack__ = lambda **options: capsule
    with pytest.raises(tw.ArgumentTypeError, match="DLPack 2"):
        slope(producer)


def test_the_image_and_not_the_state_gives_the_results_kind():
    @tw.stencil
    def running(total: tw.State, img):
        total[0] += img[0]
        return total[0]

    img = np.ones(4, np.float32)
    total = tw.state(img, 1)
    assert [type(running(total, img)) for _ in range(2)] == [np.ndarray] * 2


def test_a_lazily_negated_tensor_can_be_written():
    torch = pytest.importorskip("torch")
    out = torch.zeros(1, 2, dtype=torch.complex64).conj().imag
    assert slope(torch.tensor([[1.0, 5.0]]), out=out).tolist() == [[4, 4]]


def test_an_array_of_ours_is_as_true_as_its_one_value():
    assert [bool(tw.asarray([[each]])) for each in (0, 3)] == [False, True]
    with pytest.raises(tw.ArgumentError, match="not one number"):
        bool(tw.asarray([0, 0]))


def test_arrays_that_are_no_grid_of_numbers_are_refused():
    torch, jax = map(pytest.importorskip, ("torch", "jax"))
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    for array in jagged, jax.random.split(jax.random.key(0), 4):
        with pytest.raises(tw.ArgumentTypeError):
            tw.laplace(array)


def test_a_tensor_that_does_not_fit_is_our_error():
    torch = pytest.importorskip("torch")
    with pytest.raises(tw.OutOfMemoryError):
        slope(torch.ones(1, 1).expand(1 << 28, 1 << 28))


def test_no_gradient_is_lost_silently():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(4, 4, requires_grad=True)
    with torch.no_grad():
        for _ in range(3):
            assert not slope(tensor).any()
    with pytest.raises(tw.ArgumentError, match="requires grad"):
        slope(tensor)
    with pytest.raises(tw.Error, match="requires grad"):
        slope([*tensor])
    with pytest.raises(tw.Error, match="requires grad"):
        tw.gaussian([1.0, 2.0], tensor[0, 0])


def test_the_first_image_gives_its_kind_to_every_result():
    jax = pytest.importorskip("jax")

    @tw.stencil
    def pair(gain, taps: tw.Table, first, second):
        return first[0] * gain, second[0] * taps[0]

    host, there = np.ones(3, np.float32), jax.numpy.ones(3)
    for first, second in ((there, host), (host, there)) * 2:
        results = pair(jax.numpy.float32(2), there, first, second)
        assert [(type(each), each[0]) for each in results] == [(type(first), 2), (type(first), 1)]


def test_jax_cannot_narrow_a_result_silently():
    jax = pytest.importorskip("jax")
    with pytest.raises(tw.Error, match="jax_enable_x64"):
        slope(jax.numpy.ones((2, 2)), dtype=np.float64)
    with pytest.raises(tw.Error, match=r"jax\.jit"):
        jax.jit(lambda img: slope(img))(jax.numpy.ones((2, 2)))


def test_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps((tw.gaussian, slope))) == (tw.gaussian, slope)


SCRIPT = """
import concurrent.futures, copy, multiprocessing, pickle, threading
import cloudpickle, numpy as np, tilewise as tw

LOCK = threading.Lock()  # which cannot be pickled

@tw.stencil
def clipped(signal):
    if LOCK and signal[0] > 2:
        return 2
    return signal[0]

@tw.fuse
def doubled(signal, times: tw.Const):
    return doubled(signal, times - 1) * 2 if times else signal

@tw.kernel
def fill(values):
    if tw.position() > 0:
        values[tw.position()] = 7

def both(signal):
    return doubled(clipped(signal), 1)

if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = [pool.submit(f, [1, 5]).result().tolist() for f in (clipped, tw.fuse(both))]
    assert results == [[1, 2], [2, 4]]
    assert all(pickle.loads(pickle.dumps(clipped, n)) is clipped for n in (2, 5))
    assert pickle.loads(pickle.dumps(fill[1, 2])).function is fill
    assert copy.copy(tw.fuse(both))([1, 5]).tolist() == [2, 4]
    sent, values = cloudpickle.dumps((doubled, fill[1, 2])), np.zeros(2)
    doubled = fill = None
    twice, launch = pickle.loads(sent)
    launch(values, device="cpu")
    assert twice(values, 2).tolist() == [0, 28]
"""


def test_a_scripts_functions_go_by_name_with_pickle_and_by_value_with_cloudpickle(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=99)


def test_every_device_is_found_by_its_name():
    assert [tw.asarray([1], str(each)).device for each in tw.devices()] == tw.devices()
