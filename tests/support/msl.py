"""Checking and running Metal source without a Mac: Clang checks its types, and g++ runs it.

Both rest on the headers in metal_headers/, which state what we believe of Metal.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from tests.support import installed
from tilewise.runtime.apple.metal import MetalDevice
from tilewise.runtime.cpu.device import CPU

_HEADERS = Path(__file__).parent / "metal_headers"
_BUILT_INS = {
    "thread_position_in_threadgroup": ("uint3", "uint3(Gpu::current, 0, 0)"),
    "threadgroup_position_in_grid": ("uint3", "uint3(Gpu::group[0], Gpu::group[1], Gpu::group[2])"),
    "thread_index_in_simdgroup": ("uint", "Gpu::current % Gpu::SIMD_WIDTH"),
    "simdgroup_index_in_threadgroup": ("uint", "Gpu::current / Gpu::SIMD_WIDTH"),
    "threads_per_simdgroup": ("uint", "Gpu::SIMD_WIDTH"),
    "position": ("float4", None),
    "vertex_id": ("uint", None),
}
_NUMBERED = {
    "buffer": (r"(const )?device \w+\*|(const )?constant \w+[&*]", 31),
    "threadgroup": (r"threadgroup \w+\*", 31),
    "texture": (r"texture2d(_array)?<.*>", 128),
}
_FUNCTION = re.compile(r"^(kernel|fragment|vertex) \w+ (\w+)\((.*?)\) \{$", re.M | re.S)
_ARGUMENT = re.compile(r"(\S.*) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]")
_SHARED_ARRAY = re.compile(r"threadgroup (\w+ (\w+)\[\w+\]);")
_FAULTS = (None, "a vector is not aligned to its size", "threads diverged at a barrier")
_ONE_AT_A_TIME = threading.Lock()


class Rejected(Exception):
    pass


def built_ins_in(body):
    return {name: kind for name, (kind, _) in _BUILT_INS.items() if f"{name};" in body}


def _arguments(text):
    """For each function, its arguments' types, attributes and numbers."""
    return {name: _ARGUMENT.findall(listed) for _, name, listed in _FUNCTION.findall(text)}


def _compile(command, text):
    if not shutil.which(command[0]):
        installed.missing(f"{command[0]}, to check Metal source")
    done = subprocess.run([*command, "-"], input=text, capture_output=True, text=True)
    if done.returncode:
        raise Rejected(done.stderr[:3000])


def check(text):
    if not text.isascii():
        raise Rejected("PyTorch takes only ASCII source")
    for arguments in _arguments(text).values():
        if len({each[1:] for each in arguments}) < len(arguments):
            raise Rejected("an attribute is repeated")
        for kind, attribute, number in arguments:
            pattern, count = _NUMBERED.get(attribute) or (_BUILT_INS.get(attribute, [""])[0], 1)
            if not re.fullmatch(pattern, kind) or int(number or 0) >= count:
                raise Rejected(f"{kind} cannot be [[{attribute}]] {number}")
    # OpenCL has no graphics stages, and restricts its kernels' arguments but not their variables.
    text = re.sub(
        r"^(fragment |vertex |\[\[max_total_threads_per_threadgroup.*)", "", text, flags=re.M
    )
    text = _FUNCTION.sub(_with_arguments_inside, text)
    language = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-target", "spir64"]
    warnings = ["-Werror=double-promotion", "-Werror=return-type"]
    _compile(["clang", *language, *warnings, "-fsyntax-only", f"-I{_HEADERS / 'check'}"], text)


def _with_arguments_inside(function):
    arguments = re.findall(r"(\S.*) (\w+) \[\[", function[3])
    declared = (f"{kind} {name} = Given<{kind}>();" for kind, name in arguments)
    return f"template <class T> T Given();\nkernel void {function[2]}() {{ {' '.join(declared)}"


class Library:
    """Its kernels take addresses by buffer number. Threadgroup memory starts out as NaN."""

    def __init__(self, text):
        check(text)
        self.text, self.kernels = text, _arguments(text)

    @functools.cache  # noqa: B019
    def _load(self, entry):
        passed = []
        for kind, attribute, number in self.kernels[entry]:
            if attribute in _BUILT_INS:
                passed.append(_BUILT_INS[attribute][1])
                continue
            place = f"Gpu::buffers[{int(number) + 31 * (attribute == 'threadgroup')}]"
            passed.append(f"*({kind[:-1]}*){place}" if kind[-1] == "&" else f"({kind}){place}")
        text = _SHARED_ARRAY.sub(r"static \1; Gpu::poison(\2, sizeof \2);", self.text)
        text = text.replace("[[threadgroup(", "[[buffer(")  # the word is a macro here
        text += f"\nvoid Gpu::run_thread() {{ {entry}({', '.join(passed)}); }}\n"
        flags = ["-std=c++17", "-fsigned-char", "-ffp-contract=off", "-fno-operator-names", "-w"]
        with tempfile.TemporaryDirectory() as folder:
            output = ["-shared", "-fPIC", "-o", path := f"{folder}/{id(self)}{entry}.so"]
            _compile(["g++", *flags, *output, f"-I{_HEADERS / 'run'}", "-x", "c++"], text)
            return ctypes.CDLL(path).dispatch

    def dispatch(self, entry, addresses, grid, group, lengths=(), backwards=False):
        """`grid` counts threads, and `lengths` the bytes of each threadgroup argument."""
        assert group[1:] == (1, 1)
        assert grid[0] % group[0] == 0, "a partial threadgroup would leave a barrier short"
        shared = [np.full(length, 0xFF, np.uint8) for length in lengths]
        padding = [None] * (31 - len(addresses))
        buffers = (ctypes.c_void_p * 62)(*addresses, *padding, *(a.ctypes.data for a in shared))
        groups = (ctypes.c_uint * 3)(grid[0] // group[0], *grid[1:])
        waits = "threadgroup_barrier" in self.text or "simd_" in self.text
        with _ONE_AT_A_TIME:
            fault = self._load(entry)(buffers, groups, group[0], waits, backwards)
        if fault:
            raise Rejected(_FAULTS[fault])


library = functools.cache(Library)


def address_of(data):
    return np.frombuffer(data, np.uint8).ctypes.data


class MslDevice(MetalDevice):
    """Runs, on host memory, the source that PyTorch is given."""

    name, model, is_software = "msl", "Metal source compiled as C++", True
    allocate, write, read = CPU.allocate, CPU.write, CPU.read

    def __init__(self, backwards=False):
        self.backwards = backwards

    def compile(self, text, entry, arrays):
        compiled = library(text)

        def run(packed, addresses, grid, group):
            buffers = [address_of(packed), *addresses]
            compiled.dispatch(entry, buffers, grid, group, backwards=self.backwards)

        return run


FORWARDS, BACKWARDS = MslDevice(), MslDevice(backwards=True)
