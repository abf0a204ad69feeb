"""What a kernel cannot see or be seen by: tensors without storage, gradients, tracers and masks."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import apple_stand_ins, reference
from tests.support.reference import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's, of what is new and what is old
IMAGE = np.random.default_rng(0).random((6, 8), np.float32)


@tw.stencil
def scaled(img, gain=2.0):
    return img[0, 1] * gain


@tw.stencil
def summed(img, total: tw.State):
    total[0] += img[0, 0]
    return total[0]


@tw.fuse
def by_constant(img, gains: tw.Const):
    return img * float(np.sum(gains))


@tw.kernel
def copied(source, target):
    target[0, tw.position()] = source[0, tw.position()]


def launched(img):
    out = img * 0
    copied[1, 8](img, out, device="cpu")
    return out


USES = {
    "image": scaled,
    "number": lambda a: scaled(IMAGE, a[0, 0]),
    "table": lambda a: tw.correlate(IMAGE, a),
    "list": lambda a: tw.correlate(IMAGE, [[a[0, 0], 1.0]]),
    "constant": lambda a: by_constant(IMAGE, a),
    "out": lambda a: scaled(a, out=a * 0),
    "state": lambda a: summed(a, tw.state(IMAGE, 1)),
    "kernel": launched,
    "asarray": tw.asarray,
    "reduction": lambda a: tw.reduce(a, "sum"),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def _freed(tensor):
    view = tensor.new_ones(7, 8)[1:]
    view.untyped_storage().resize_(0)
    return view


def _fake(torch, tensor):
    return torch._subclasses.FakeTensorMode().from_tensor(tensor)


WITHOUT_STORAGE = {
    "masked": lambda torch, t: torch.masked.masked_tensor(t, t > 0.5),
    "fake": _fake,
    "meta": lambda torch, t: t.to("meta"),
    "sparse": lambda torch, t: t.to_sparse(),
    "compressed": lambda torch, t: t.to_sparse_csr(),
    "nested": lambda torch, t: torch.nested.nested_tensor([t, t]),
    "quantised": lambda torch, t: torch.quantize_per_tensor(t, 0.1, 0, torch.quint8),
    "functional": lambda torch, t: torch._to_functional_tensor(t),
    "zero": lambda torch, t: torch._efficientzerotensor(t.shape),
    "conjugate": lambda torch, t: (t * 1j).conj(),
    "freed": lambda torch, t: _freed(t),
}


@pytest.mark.parametrize("kind", WITHOUT_STORAGE)
def test_a_tensor_with_nothing_to_read_is_refused_cold_and_warm(torch, kind):
    plain = torch.tensor(IMAGE)
    odd, fresh = WITHOUT_STORAGE[kind](torch, plain), tw.fuse(lambda img: img * 2)
    calls = [
        fresh,
        lambda a: fresh(plain, out=a),
        lambda a: tw.correlate(plain, a),
        lambda a: copied[1, 8](a, plain.clone(), device="cpu"),
        tw.asarray,
    ]
    for call in calls:
        for _ in range(2):
            with pytest.raises(tw.ArgumentTypeError):
                call(odd)
            call(plain.clone())


def test_subclasses_with_storage_and_empty_tensors_are_read(torch):
    class Named(torch.Tensor):
        pass

    plain = torch.tensor(IMAGE)
    for tensor in plain.as_subclass(Named), torch.nn.Parameter(plain, requires_grad=False):
        assert_close(tw.gaussian(tensor, 1).numpy(), reference.gaussian(IMAGE, 1))
    assert scaled(torch.ones(0, 8)).shape == (0, 8)


def _forward(torch, function, tensor):
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        return function(torch.autograd.forward_ad.make_dual(tensor, tensor))


def _faked(torch, function, tensor):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        return function(tensor)


def _exported(torch, function, tensor):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, a: function(a)})
    return torch.export.export(module(), (tensor,), strict=False).module()


def _make_fx(**options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return lambda function: make_fx(lambda a: function(a), **options)


TRACERS = {
    "jit.trace": lambda torch, f, t: torch.jit.trace(lambda a: f(a), t, check_trace=False),
    "make_fx": lambda torch, f, t: _make_fx()(f)(t),
    "make_fx, before dispatch": lambda torch, f, t: _make_fx(pre_dispatch=True)(f)(t),
    "export": _exported,
}
TRANSFORMS = {
    **TRACERS,
    "backward": lambda torch, f, t: f(t.requires_grad_()),
    "forward": _forward,
    "fake": _faked,
    "grad": lambda torch, f, t: torch.func.grad(f)(t),
    "jvp": lambda torch, f, t: torch.func.jvp(f, (t,), (t,)),
    "vmap": lambda torch, f, t: torch.vmap(f)(t[None]),
    "functionalize": lambda torch, f, t: torch.func.functionalize(f)(t),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_pytorchs_transforms_are_refused_cold_and_warm(torch, transform):
    for use in (tw.fuse(lambda img: img * 3), *USES.values()):
        for _ in range(2):
            with pytest.raises(tw.Error):
                TRANSFORMS[transform](torch, use, torch.tensor(IMAGE))
            use(torch.tensor(IMAGE))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_custom_operator_can_be_traced(torch, tracer):
    blur = torch.library.custom_op(
        f"tilewise_test::blur{[*TRACERS].index(tracer)}",
        lambda img: tw.gaussian(img, 1),
        mutates_args=(),
        schema="(Tensor img) -> Tensor",
    )
    blur.register_fake(torch.empty_like)
    traced = TRACERS[tracer](torch, lambda img: blur(img), torch.zeros(IMAGE.shape))
    assert_close(traced(torch.tensor(IMAGE)), reference.gaussian(IMAGE, 1))


def test_an_autograd_function_can_give_the_derivatives(torch):
    class Blur(torch.autograd.Function):
        forward = staticmethod(lambda img: tw.gaussian(img, 1, mode="wrap"))
        setup_context = staticmethod(lambda context, inputs, output: None)
        backward = jvp = staticmethod(lambda context, change: Blur.apply(change))

    img, blurred = torch.tensor(IMAGE), reference.gaussian(IMAGE, 1, mode="wrap")
    tangent = _forward(
        torch, lambda a: torch.autograd.forward_ad.unpack_dual(Blur.apply(a))[1], img
    )
    assert_close(tangent, blurred)
    assert_close(torch.func.grad(lambda a: (Blur.apply(a) * img).sum())(img), blurred)


def test_calls_that_no_transform_follows_still_run(torch):
    from torch.utils.flop_counter import FlopCounterMode

    img, blurred = torch.tensor(IMAGE), reference.gaussian(IMAGE, 1)
    assert_close(_forward(torch, lambda a: tw.gaussian(a.detach(), 1), img), blurred)
    with FlopCounterMode(display=False):
        assert_close(tw.gaussian(img, 1), blurred)


WRITES = {
    "out": lambda t: scaled(t.clone(), out=t),
    "out that is the input": lambda t: scaled(t, out=t),
    "out of an array's result": lambda t: scaled(IMAGE, out=t),
    "out on another device": lambda t: scaled(IMAGE, out=t, device="simulator"),
    "alias": lambda t: scaled(IMAGE, out=tw.asarray(t)),
    "state": lambda t: summed(IMAGE, t[None]),
    "alias as state": lambda t: summed(IMAGE, tw.asarray(t[None])),
    "kernel": lambda t: copied[1, 8](IMAGE, t, device="cpu"),
    "alias in a kernel": lambda t: copied[1, 8](IMAGE, tw.asarray(t), device="cpu"),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_sees_that_a_saved_tensor_was_written(torch, write):
    for _ in range(2):
        saved = torch.ones(IMAGE.shape)
        loss = (torch.ones(IMAGE.shape, requires_grad=True) * saved).sum()
        WRITES[write](saved)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_autograd_sees_a_write_that_was_cut_short(torch):
    def stop(done):
        raise KeyboardInterrupt

    saved = torch.ones(8, 8)
    with pytest.raises(KeyboardInterrupt), tw.progress(stop):
        tw.iterate(lambda x: tw.transpose(x) + 1, 9, torch.ones(8, 8), out=saved)
    assert saved._version > 0


@pytest.fixture(params=[False, True], ids=["cpu", "metal stand-in"])
def mx(request, monkeypatch):
    mx = pytest.importorskip("mlx.core")
    if request.param:
        apple_stand_ins.give_mlx_metal(mx, monkeypatch)
    return mx


def _uses_in(mx):
    img = mx.array(IMAGE)
    return {
        **USES,
        "table beside an MLX image": lambda a: tw.correlate(img, a),
        "number beside an MLX image": lambda a: scaled(img, a[0, 0]),
        "by keyword": lambda a: scaled(img=a),
    }


def test_mlx_gets_no_wrong_derivative(mx):
    for use in _uses_in(mx).values():

        def loss(a, use=use):
            result = use(a)
            return (result if isinstance(result, mx.array) else mx.array(result)).sum() + a.sum()

        for _ in range(2):
            with pytest.raises(tw.ArgumentTypeError, match=r"mx\.grad"):
                mx.grad(loss)(mx.array(IMAGE))
            with pytest.raises(tw.ArgumentTypeError, match=r"mx\.grad"):
                mx.jvp(loss, [mx.array(IMAGE)], [mx.array(IMAGE)])


def test_mlx_arrays_without_values_are_refused():
    mx = pytest.importorskip("mlx.core")
    for use in _uses_in(mx).values():
        with pytest.raises(tw.Error):
            mx.vmap(lambda a, use=use: use(a))(mx.array(IMAGE)[None])
        with pytest.raises(tw.Error):
            mx.compile(lambda a, use=use: use(a))(mx.array(IMAGE))


def test_mlx_differentiates_around_a_call_that_needs_no_gradient(mx):
    img, blurred = mx.array(IMAGE), reference.gaussian(IMAGE, 1)
    for source in (lambda a: img, mx.stop_gradient):
        gradient = mx.grad(lambda a, source=source: (a * tw.gaussian(source(a), 1)).sum())(img)
        assert_close(np.asarray(gradient), blurred)


def test_an_mlx_custom_function_can_give_the_gradient(mx):
    blur = mx.custom_function(lambda img: tw.gaussian(img, 1, mode="wrap"))
    blur.vjp(lambda primal, cotangent, output: blur(cotangent))
    img = mx.array(IMAGE)
    gradient = mx.grad(lambda a: (blur(a) * img).sum())(img)
    assert_close(np.asarray(gradient), reference.gaussian(IMAGE, 1, mode="wrap"))


@pytest.mark.parametrize("use", [*USES, "rows"])
def test_a_numpy_mask_is_never_dropped(use):
    call = USES.get(use, lambda a: scaled([*a]))
    call(np.ma.array(IMAGE, mask=False))
    with pytest.raises(tw.ArgumentError, match="mask would be lost"):
        call(np.ma.array(IMAGE, mask=np.eye(6, 8)))
