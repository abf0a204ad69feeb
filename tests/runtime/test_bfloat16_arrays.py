"""bfloat16 arrays of each library, with ml_dtypes and without."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewise as tw
from tests.support import apple_stand_ins
from tilewise import bfloat16 as on_host

VALUES = np.array([[1.5, -2.0, 3e30, 0.25], [7.0, 0.125, -1e-30, 9.0]], bfloat16).astype("f4")
TRIPLED = (VALUES * 3).astype(bfloat16).astype("f4")


@tw.fuse
def tripled(img):
    return tw.cast(img * 3, img.dtype)


@pytest.fixture(params=["with ml_dtypes", "without ml_dtypes"])
def either_way(request, monkeypatch):
    if request.param.startswith("without"):
        monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    on_host.host_type.cache_clear()
    yield
    on_host.host_type.cache_clear()


def fresh():
    """A function that has kept no allocator from another test."""
    return tw.fuse(lambda img: tripled(img))


def test_pytorch(device, either_way):
    torch = pytest.importorskip("torch")
    x = torch.tensor(VALUES).bfloat16()
    function, out = fresh(), torch.zeros(4, 2, dtype=torch.bfloat16).T
    function(x, out=out, device=device)
    for found in (out, function(x, device=device), function(x, device=device)):
        assert found.dtype == torch.bfloat16
        np.testing.assert_array_equal(found.float(), TRIPLED)
    assert torch.equal(function(x.float(), dtype=torch.bfloat16, device=device), out)
    weights = torch.tensor([[0.0, 3.0, 0.0]], dtype=torch.bfloat16)
    assert torch.equal(tw.correlate(x, weights, device=device), out)


def test_a_tensor_that_is_read_on_the_host(either_way):
    torch = pytest.importorskip("torch")
    x, footprint = torch.tensor(VALUES).bfloat16(), torch.tensor([[1, -0.0, 1]]).bfloat16()
    wanted = tw.erode(VALUES, footprint=[[1, 0, 1]])
    np.testing.assert_array_equal(tw.erode(x, footprint=footprint).float(), wanted)


def test_a_tilewise_array(device, either_way):
    torch = pytest.importorskip("torch")
    found = fresh()(tw.asarray(torch.tensor(VALUES).bfloat16(), device))
    assert found.dtype == "bfloat16"
    np.testing.assert_array_equal(np.asarray(found, np.float32), TRIPLED)
    assert tw.reduce(found, "min").item() == -6


def test_dlpack_shares_the_memory(either_way):
    torch = pytest.importorskip("torch")
    x = torch.tensor(VALUES).bfloat16().T
    back = torch.from_dlpack(tw.asarray(x))
    assert (back.dtype, back.data_ptr(), back.stride()) == (x.dtype, x.data_ptr(), x.stride())


def test_jax(device):
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.asarray(VALUES, jnp.bfloat16)
    for found in (tripled(x, device=device), tripled(x.astype("f4"), dtype=jnp.bfloat16)):
        assert (type(found), found.dtype) == (type(x), jnp.bfloat16)
        np.testing.assert_array_equal(found.astype("f4"), TRIPLED)


@pytest.mark.parametrize("has_metal", [False, True])
def test_mlx(monkeypatch, either_way, has_metal):
    mx = pytest.importorskip("mlx.core")
    if has_metal:
        apple_stand_ins.give_mlx_metal(mx, monkeypatch)
    x, function = mx.array(VALUES.T).astype(mx.bfloat16).T, fresh()
    for found in (function(x), function(x, device="cpu")):
        assert found.dtype == mx.bfloat16
        np.testing.assert_array_equal(found.astype(mx.float32), TRIPLED)


@pytest.mark.parametrize("either_way", ["without ml_dtypes"], indirect=True)
def test_a_numpy_result_needs_ml_dtypes(device, either_way):
    function = fresh()
    with pytest.raises(tw.ArgumentTypeError, match="pip install ml_dtypes"):
        np.asarray(function(tw.asarray(VALUES, device), dtype="bfloat16"))
    for _ in range(2):
        with pytest.raises(tw.ArgumentTypeError, match="pip install ml_dtypes"):
            function(VALUES, dtype="bfloat16", device=device)


def test_only_bfloat16_imports_ml_dtypes():
    program = "import sys, tilewise as tw; tw.box([1.0], 3); assert 'ml_dtypes' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
