"""Metal source, and the launchers for PyTorch and MLX. None of this runs on an Apple GPU."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import apple_stand_ins, msl, reference
from tests.support.compiling import SAMPLES, plan_for
from tests.support.kernel_examples import EXAMPLES
from tests.support.reference import assert_close, random_image
from tilewise.runtime import devices
from tilewise.targets.limits import APPLE
from tilewise.tools.selftest import CASES, disagreement


@pytest.mark.parametrize("name", SAMPLES)
def test_the_source_type_checks(name):
    try:
        sources = [step.source("metal").text for step in plan_for(APPLE, *SAMPLES[name]).kernels]
    except tw.DeviceError as error:
        assert "float64" in str(error)
        assert "double" in plan_for(APPLE, *SAMPLES[name]).kernels[-1].source("cuda").text
    else:
        for source in sources:
            msl.check(source)


@pytest.mark.parametrize("name", CASES)
def test_every_library_function_runs_in_both_thread_orders(name):
    for case in CASES[name]:
        for device in (msl.FORWARDS, msl.BACKWARDS):
            assert disagreement(case, device) is None


def _blur_source():
    img = np.zeros((64, 256), "f4")
    (step,) = plan_for(APPLE, tw.gaussian, (img, 1), {}).steps
    return step.source("metal").text


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(threadgroup float4*)", "(device float4*)"),
        ("const device float* img", "const float* img"),
        ("[[buffer(2)]]", "[[buffer(1)]]"),
        ("uint3 group_id", "uint2 group_id"),
        ("position_in_grid", "position_in_gird"),
        ("fma(", "fmaf("),
        ("    device float* ", "    const device float* "),
    ],
)
def test_the_type_check_catches_planted_mistakes(right, wrong):
    source = _blur_source()
    assert right in source
    with pytest.raises(msl.Rejected):
        msl.check(source.replace(right, wrong))


def test_running_catches_a_missing_barrier(rng):
    class Careless(msl.MslDevice):
        def compile(self, text, entry, arrays):
            return super().compile(text.replace("threadgroup_barrier", "//"), entry, arrays)

    img = random_image(rng, (64, 256))
    assert np.isnan(tw.gaussian(img, 1, device=Careless())).any()


@tw.fuse
def several_launches(img, table: tw.Table, level):
    blurred = tw.gaussian(tw.gaussian(img, 1), 20)
    return blurred, look_up(img, table) > level


@tw.stencil
def look_up(img, table: tw.Table):
    return table[int(img[0, 1] * 900)]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


@pytest.fixture(params=["torch", "mlx"])
def library(request, monkeypatch):
    """How to put an array there, how to get it back, and the launches so far."""
    if request.param == "torch":
        torch = request.getfixturevalue("torch")
        there, launches = apple_stand_ins.give_torch_mps(torch, monkeypatch)
        return there, lambda tensor: tensor.cpu().numpy(), launches
    mx = request.getfixturevalue("mx")
    return mx.array, np.asarray, apple_stand_ins.give_mlx_metal(mx, monkeypatch)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((40, 132), "f4"), ((21, 67, 3), "u1"), ((20, 72), "f2"), ((1, 3), "i2"), ((0, 4), "f4")],
)
def test_arrays_are_filtered_where_they_are(library, rng, shape, dtype):
    there, back, launches = library
    img = random_image(rng, shape, dtype)
    given = there(img)
    for options in ({}, {}, {"device": "metal"}, {"device": "auto"}):
        result = tw.gaussian(given, 1, **options)
        assert isinstance(result, type(given))
        assert result.dtype == given.dtype
        assert_close(back(result), reference.gaussian(img, 1))
    assert len(launches) == (4 if img.size else 0)
    assert all(any(each is given for each in passed) for passed in launches)


def test_views_temporaries_tables_and_several_results(library, rng):
    there, back, launches = library
    img, table = random_image(rng, (30, 51)), random_image(rng, (1000,))
    for view in (lambda a: a[3:, 1:], lambda a: a.T):
        exact = several_launches(view(img), table, 0.5)
        for weights in (table, there(table)):
            launches.clear()
            blurred, mask = several_launches(view(there(img)), weights, 0.5)
            assert len(launches) > 1
            assert_close(back(blurred), exact[0])
            np.testing.assert_array_equal(back(mask), exact[1], strict=True)


def test_out_and_other_devices(library, rng):
    there, back, _ = library
    img = random_image(rng, (12, 40))
    exact = reference.gaussian(img, 1)
    for options in ({}, {"device": "cpu"}):
        given = there(img)
        assert_close(back(tw.gaussian(given, 1, **options)), exact)
        assert tw.gaussian(given, 1, out=given, **options) is given
        assert_close(back(given), exact)
    np.testing.assert_array_equal(tw.asarray(there(img)), img)


def test_overlapping_views_of_one_tensor_are_noticed(torch, monkeypatch, rng):
    there, _ = apple_stand_ins.give_torch_mps(torch, monkeypatch)
    img = random_image(rng, (41, 40))
    given = there(img)
    tw.gaussian(given[:40], 1, out=given[1:])
    assert_close(given[1:].cpu().numpy(), reference.gaussian(img[:40], 1))


@pytest.mark.parametrize("name", EXAMPLES)
def test_explicit_kernels_write_to_tensors_in_place(torch, monkeypatch, rng, name):
    there, launches = apple_stand_ins.give_torch_mps(torch, monkeypatch)
    launch, args, written, expected = EXAMPLES[name](rng)
    args = [there(each) if isinstance(each, np.ndarray) else each for each in args]
    launch(*args, device="metal")
    assert any(each is args[written] for each in launches[0])
    assert_close(args[written].cpu().numpy(), expected)


def test_parameters_too_long_to_go_inline(torch, monkeypatch, rng):
    @tw.stencil
    def five(img, a: tw.Table, b: tw.Table, c: tw.Table, d: tw.Table, e: tw.Table):
        return sum(table[img[0]] for table in (a, b, c, d, e))

    there, _ = apple_stand_ins.give_torch_mps(torch, monkeypatch)
    img, tables = random_image(rng, (50,), "u1"), random_image(rng, (5, 256))
    assert_close(five(there(img), *tables).cpu().numpy(), tables[:, img].sum(0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mlx_arrays_that_metal_cannot_take_run_on_the_cpu(mx, monkeypatch, rng, dtype):
    monkeypatch.setattr(mx.metal, "is_available", lambda: dtype == "float64")
    img = random_image(rng, (9, 20), dtype)
    result = tw.gaussian(mx.array(img, getattr(mx, dtype)), 1)
    assert result.dtype == getattr(mx, dtype)
    assert_close(result, reference.gaussian(img, 1))


@tw.stencil
def _blend(img):
    return (img[0, 1] + img[1, 0]) / 2


@pytest.mark.parametrize(
    "call",
    [
        lambda img: tw.tile_reduce(img, 8, "max"),
        lambda img: tw.scan(img, axis=0),
        lambda img: tw.iterate(_blend, 300, img),
        lambda img: tw.iterate(_blend, None, img, until=lambda _, new: np.ptp(new) < 99),
        lambda img: tw.carve(img, 30),
        lambda img: tw.median(img, 15),
    ],
    ids=["tile_reduce", "scan", "iterate", "until", "carve", "median"],
)
def test_operations_take_those_arrays_too(library, rng, webgpu, monkeypatch, call):
    there, back, _ = library
    monkeypatch.setitem(devices._BACK_ENDS, "metal", lambda: [webgpu])
    img = rng.integers(0, 256, (20, 35)).astype("f4")
    result = call(there(img))
    assert isinstance(result, type(there(img)))
    assert_close(back(result), call(img))
