"""NEON code, run. `.ci/ports` runs this file under QEMU."""

import platform

import pytest

from tilewise.runtime.cpu import llvm
from tilewise.runtime.cpu.device import CpuDevice
from tilewise.targets import limits
from tilewise.tools.selftest import CASES, disagreement

APPLE_M1 = llvm.Machine("arm64-apple-darwin23.0.0", "apple-m1", "", limits.NEON)
"""Its Mach-O objects load here too, though no part of macOS is there."""


def test_this_is_arm64():
    assert platform.machine() == "aarch64"
    assert llvm.host().triple.startswith("aarch64")
    assert llvm.host().limits == limits.NEON


@pytest.mark.parametrize("name", ["gaussian", "pixel types", "maths", "64-bit integers", "scan"])
def test_code_for_apples_m1_agrees_with_numpy(name):
    assert disagreement(CASES[name][-1], CpuDevice(APPLE_M1)) is None
