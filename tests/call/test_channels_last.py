"""A tensor in one of PyTorch's channels-last formats gives results in that format."""

import numpy as np
import pytest

import tilewise as tw
from tests.support.compiling import plan_for
from tilewise.runtime.cpu.device import CPU

torch = pytest.importorskip("torch")


def tensor(*shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    return torch.from_numpy(values).movedim(-1, 1)


def is_channels_last(result):
    return result.movedim(1, -1).is_contiguous() and not result.is_contiguous()


@tw.stencil
def two_channels(img):
    return [img[0, 1][0], img[1, 0][2]]


@tw.stencil
def halved(img):
    y, x = tw.position()
    return img.at(2 * y, 2 * x)


@tw.fuse
def doubled(img):
    return img * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda img, **keywords: tw.gaussian(img, 1.0, **keywords),
        lambda img, **keywords: halved(img, shape=(4, 5), **keywords),
        two_channels,
        doubled,
        tw.integral,
    ],
)
def test_results_keep_the_format(call, device):
    img = tensor(2, 9, 11, 3)
    expected = call(img.contiguous(), layout="NCHW", device=device)
    assert expected.is_contiguous()
    for _ in range(2):
        result = call(img, layout="NCHW", device=device)
        assert is_channels_last(result)
        torch.testing.assert_close(result, expected)


def test_volumes_crops_and_calls_without_a_layout():
    volume, img = tensor(2, 4, 5, 6, 3), tensor(2, 9, 11, 3)
    blurred = tw.gaussian(volume, 1.0, layout="NCDHW")
    assert blurred.is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(blurred, tw.gaussian(volume.contiguous(), 1.0, layout="NCDHW"))
    for each in (img, img[:, :, 1:-1, 2:], img[0][None]):
        assert is_channels_last(doubled(each))
        assert torch.equal(doubled(each), each * 2)


def test_other_results_are_contiguous():
    img = tensor(2, 9, 11, 3)
    assert doubled(img.numpy()).flags.c_contiguous
    assert doubled(img.transpose(2, 3)).is_contiguous()
    assert halved(torch.ones(2, 3, 1, 1), shape=(4, 4), layout="NCHW").is_contiguous()
    assert tw.fuse(lambda x: x.sum(axis="C"))(img, layout="NCHW").is_contiguous()


@pytest.mark.parametrize("sigma", [1.0, 9.0])
def test_the_code_is_that_of_the_same_data_as_nhwc(sigma):
    img = tensor(2, 400, 500, 3)
    as_nchw = plan_for(CPU.limits, tw.gaussian, (img, sigma), {"layout": "NCHW"})
    as_nhwc = plan_for(CPU.limits, tw.gaussian, (img.movedim(1, -1), sigma), {})
    assert [each.key for each in as_nchw.kernels] == [each.key for each in as_nhwc.kernels]


def test_an_export_is_for_contiguous_arrays():
    img = tensor(2, 9, 11, 3)
    one, other = (
        tw.export(tw.gaussian, each, 1.0, layout="NCHW", target="wgsl")
        for each in (img, img.contiguous())
    )
    assert one.source == other.source
