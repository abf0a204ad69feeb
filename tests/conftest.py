import os
import tempfile

import hypothesis
import numpy as np
import pytest

os.environ.setdefault("TILEWISE_CACHE", os.path.join(tempfile.gettempdir(), "tilewise-test-cache"))

import tilewise as tw
from tilewise.runtime import llvm
from tilewise.runtime.cpu import CpuDevice

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # shrinking compiles for minutes
    max_examples=int(os.environ.get("TILEWISE_TEST_EXAMPLES", 25)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

DEVICES = os.environ.get("TILEWISE_TEST_DEVICES", "cpu,cuda").split(",")


def usable(name):
    """`name`, or a skip if this machine has no such device."""
    if name == "avx2":
        if llvm.host().limits.vector_bytes < 32:
            pytest.skip("this processor has no AVX2")
        return AVX2
    if not any(str(each).startswith(name) for each in tw.devices()):
        pytest.skip(f"needs a real GPU: there is no {name} device")
    return name


AVX2 = CpuDevice(llvm.AVX2._replace(triple=llvm.host().triple))


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    """Every test that takes this runs on every device."""
    return usable(request.param)


@pytest.fixture(scope="session", params=[*DEVICES, "avx2"] if "cpu" in DEVICES else DEVICES)
def target(request):
    """The devices, and the CPU again with a narrower instruction set."""
    return usable(request.param)


@pytest.fixture(scope="session")
def cuda():
    return usable("cuda")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
