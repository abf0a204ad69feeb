"""Tests that need more than Python skip without it, but in CI they fail."""

import os

import pytest

import tilewise as tw
from tilewise.runtime.cuda import nvrtc as compilers
from tilewise.runtime.devices import find_device

IS_CI = os.environ.get("CI") == "true"


def missing(what):
    (pytest.fail if IS_CI else pytest.skip)(f"this test needs {what}")


def nvrtc(release):
    return compilers.find(release) or missing(f"the cuda{release} extra")


def webgpu():
    """A software adapter will do."""
    try:
        return find_device("webgpu")
    except tw.DeviceError as error:
        return missing(f"WebGPU: {error}")
