import dataclasses
import functools
import gc
import os
import re
import tempfile

import hypothesis
import numpy as np
import pytest

os.environ.setdefault("TILEWISE_CACHE", os.path.join(tempfile.gettempdir(), "tilewise-test-cache"))
# JAX would take most of a GPU's memory, in each process that runs tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("GALLIVM_PERF", "nopt")  # Mesa compiles sooner, and the images are small
# Mesa's own cache would hand back shaders that it compiled for another SIMD width.
os.environ["MESA_SHADER_CACHE_DIR"] = os.path.join(
    tempfile.gettempdir(), f"tilewise-test-mesa{os.environ.get('LP_NATIVE_VECTOR_WIDTH', '')}"
)

import tilewise as tw
from tests.support import installed
from tilewise.runtime.cpu import llvm
from tilewise.runtime.cpu.device import CpuDevice
from tilewise.runtime.devices import find_device

DEVICES = os.environ.get("TILEWISE_TEST_DEVICES", "cpu,cuda").split(",")
"""Also "webgpu", "bare-webgpu", "metal", "simulator", "msl" for Metal source run as C++, and
"guarded" or "guarded-avx2" for the CPU between guard pages."""
_SIMD_TESTS = os.environ.get("TILEWISE_TEST_LIST_SIMD")
"""A file in which to list the tests that launch WGSL with SIMD-group operations."""
_EXAMPLES = 25 if {"cpu", "cuda"} & set(DEVICES) else 10  # the others are slow to compile for

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # shrinking compiles for minutes
    max_examples=int(os.environ.get("TILEWISE_TEST_EXAMPLES", _EXAMPLES)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

_MAY_SKIP_IN_CI = re.compile("needs a real GPU|'cupy'|the public test files")
gc.set_threshold(50_000)  # at Python's own threshold, collecting is a seventh of the suite's time


def pytest_collection_finish():
    gc.freeze()  # the modules stay, so no later collection need visit them


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _strictly((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _strictly((yield))


def _strictly(report):
    """In CI, a skip for want of something that could have been installed is a failure."""
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if installed.IS_CI and is_skipped and not _MAY_SKIP_IN_CI.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"CI may not skip this. {reason}"
    return report


@functools.cache
def bare_webgpu():
    """Without 64-bit types, SIMD-group operations or stores to one lane, as on the least GPUs."""
    from tilewise.runtime.webgpu.device import WebGpuDevice

    bare = WebGpuDevice("webgpu", installed.webgpu().adapter, features=())
    bare.limits = dataclasses.replace(bare.limits, has_lane_stores=False)
    return bare


def usable(name):
    """The device that tests call `name`, or a skip if it is a GPU that this machine lacks."""
    if name == "avx2":
        if llvm.host().limits.vector_bytes < 32:
            pytest.skip("this processor has no AVX2")
        return AVX2
    if name == "bare-webgpu":
        return bare_webgpu()
    if name.startswith("guarded"):
        from tests.support import guarded

        return guarded.DEVICES[name]
    if name == "msl":
        from tests.support import msl

        return msl.FORWARDS
    if name == "webgpu":
        installed.webgpu()
    try:
        find_device(name)
    except tw.DeviceError:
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


@pytest.fixture(autouse=True)
def _without_float64(request, monkeypatch):
    """Skips a test, or one example of a property, for which its device would need float64.

    CI leaves out the tests marked `float64` on such devices, so there an unmarked one fails.
    """
    names = {"device", "target"} & set(request.fixturenames)
    tested = [find_device(request.getfixturevalue(name)) for name in names]
    if all(getattr(each.limits, "has_float64", True) for each in tested):
        return
    call = tw.Function.__call__

    def call_or_skip(self, /, *args, **options):
        try:
            return call(self, *args, **options)
        except tw.DeviceError as error:
            if "float64" not in str(error):
                raise
        if hypothesis.currently_in_test_context():
            hypothesis.reject()
        return installed.missing("a device with float64")

    monkeypatch.setattr(tw.Function, "__call__", call_or_skip)


@pytest.fixture(autouse=bool(_SIMD_TESTS))
def _listed_if_it_uses_simd_groups(request, monkeypatch):
    from tilewise.runtime.webgpu.device import _Program

    sources, pipeline = set(), _Program._pipeline

    def noting(program, *args):
        sources.add(program._source)
        return pipeline(program, *args)

    monkeypatch.setattr(_Program, "_pipeline", noting)
    yield
    if any(b"subgroup" in each for each in sources):
        with open(_SIMD_TESTS, "a") as listed:
            print(request.node.nodeid, file=listed)


@pytest.fixture(scope="session")
def cuda():
    return usable("cuda")


@pytest.fixture(scope="session")
def webgpu():
    return installed.webgpu()


@pytest.fixture(scope="session")
def dawn():
    from tests.support import hosts

    validator = hosts.Dawn()
    yield validator
    validator.process.communicate(timeout=30)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
