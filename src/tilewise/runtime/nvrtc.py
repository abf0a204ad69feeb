"""Compiling CUDA source with NVRTC, which needs no GPU."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from tilewise.errors import DeviceError

_INSTALL = 'CUDA needs the `cuda` extra: in a clone of tilewise, run pip install ".[cuda]"'


@functools.cache
def version() -> str:
    """Names the compiler without loading it, which takes longer than loading a cached kernel."""
    try:
        found = [importlib.util.find_spec(name) for name in ("cuda.bindings", "nvidia")]
    except ModuleNotFoundError:
        raise DeviceError(_INSTALL) from None
    if found[0] is None:
        raise DeviceError(_INSTALL)
    folders = (found[1] and found[1].submodule_search_locations) or ()
    wheels = sorted(
        each.name for folder in folders for each in Path(folder).parent.glob("nvidia_cuda_nvrtc*")
    )
    return " ".join(wheels) or str(_binding().nvrtcVersion()[1:])


@functools.cache
def _binding() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"{_INSTALL} ({error})") from None
    return nvrtc


def compile_cubin(text: str, architecture: str) -> bytes:
    nvrtc = _binding()
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        # Multiplies and adds are fused in the IR, so that every device rounds alike.
        options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"--minimal"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(
                f"NVRTC could not compile for {architecture}:\n{log.decode(errors='replace')}"
            )
        cubin: bytes = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
