"""Exports of work on whole images are run, at another size than the example's."""

import numpy as np
import pytest

import tilewise as tw
from tests.support import hosts
from tests.support.cuda_host import run_cuda
from tilewise.tools.selftest import ANALYSES


def assert_export_is_exact(name, run, target, **options):
    analysis = ANALYSES[name]
    function, img = tw.fuse(analysis.function), analysis.image((19, 45))
    exported = tw.export(function, analysis.image((480, 640)), target=target, **options)
    (output,) = (each for each in exported.buffers if each.role == "output")
    found = run(exported, {"img": img}, height=19, width=45)[output.name]
    expected = analysis.exact(img)
    found = found[..., 0] if output.format else found
    found = found != 0 if expected.dtype == bool else found  # a texture holds 255 for true
    np.testing.assert_allclose(found.reshape(np.shape(expected)), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ANALYSES)
def test_as_wgsl_with_textures(name):
    assert_export_is_exact(name, hosts.run_wgsl, "wgsl", textures=True)


@pytest.mark.parametrize("name", ["equalize", "regions", "fill_holes"])
def test_as_metal(name):
    assert_export_is_exact(name, hosts.run_metal, "metal")


@pytest.mark.parametrize("name", ANALYSES)
def test_as_cuda(cuda, name):
    assert_export_is_exact(name, run_cuda, "cuda")


def test_a_count_is_a_buffer_beside_textures():
    exported = tw.export(tw.label, np.zeros((48, 64), "u1"), target="hlsl", textures=True)
    formats = [bool(each.format) for each in exported.buffers if each.role == "output"]
    assert formats == [True, False]


def test_a_fragment_shader_cannot_scatter():
    with pytest.raises(tw.ArgumentError, match="scatters, which a fragment shader cannot"):
        tw.export(tw.scatter, 1, np.zeros((48, 64), "u1"), 256, target="glsl")
