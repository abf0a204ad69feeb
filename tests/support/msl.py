"""Checking and running Metal source without a Mac: Clang checks its types, and g++ runs it.

Both rest on the headers in metal_headers/, which state what we believe of Metal.
"""

import ctypes
import functools
import math
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from tests.support import installed, msl_source
from tests.support.msl_source import INDICES, POSITIONS, Rejected, lanes_of
from tilewise.runtime.apple.metal import MetalDevice
from tilewise.runtime.cpu.device import CPU

_HEADERS = Path(__file__).parent / "metal_headers"
_ENCODINGS = {"unorm": "u", "uint": "u", "sint": "i", "float": "f"}
_SHADER_TYPES = {
    "unorm": ("float", "half"),
    "float": ("float", "half"),
    "uint": ("uint", "ushort"),
    "sint": ("int", "short"),
}
_FIRST_ATTACHMENT = 120
_AS_WRITTEN = ("-ffp-contract=off", "-fsanitize=bounds")
_ONE_AT_A_TIME = threading.Lock()


def built_ins_in(body):
    kinds = {**dict.fromkeys(POSITIONS, "uint3"), **dict.fromkeys(INDICES, "uint")}
    return {name: kind for name, kind in kinds.items() if f"{name};" in body}


def _compile(command, text):
    if not shutil.which(command[0]):
        installed.missing(f"{command[0]}, to check Metal source")
    done = subprocess.run([*command, "-"], input=text, capture_output=True, text=True)
    if done.returncode:
        raise Rejected(done.stderr[:3000])


def check(text):
    msl_source.check_rules(text)
    language = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-target", "spir64"]
    warnings = ["-Werror=double-promotion", "-Werror=return-type", "-Wno-unknown-attributes"]
    command = ["clang", *language, *warnings, "-fsyntax-only", "-isystem", _HEADERS / "check"]
    _compile(command, msl_source.as_opencl(text))


class Texture(ctypes.Structure):
    """`shape` has any slices first. `texels` has the format's components as one more axis, and
    starts out as `pixels`, with zeros for any components that they lack, or else as rubbish.
    """

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("size", ctypes.c_uint * 3),
        *((name, ctypes.c_uint) for name in ("components", "bytes", "encoding_number")),
    )

    def __init__(self, format, shape, pixels=None):
        channels, bits, self.encoding = re.fullmatch(r"(r|rg|rgba)(\d+)(\D+)", format).groups()
        dtype = np.dtype(f"{_ENCODINGS[self.encoding]}{int(bits) // 8}")
        self.format, self.texels = format, np.full((*shape, len(channels)), 77, dtype)
        if pixels is not None:
            pixels = np.reshape(pixels, (*shape, -1))
            self.texels[...] = 0
            self.texels[..., : pixels.shape[-1]] = pixels
        size, number = (*shape[::-1], 1)[:3], list(_ENCODINGS).index(self.encoding)
        super().__init__(self.texels.ctypes.data, size, len(channels), dtype.itemsize, number)

    def check_as(self, kind):
        """Refuses a shader's type, such as `texture2d<half>` or `half4`, that does not suit."""
        lane = re.search(r"(?:<|^(?!.*<))([a-z]+)", kind)[1]
        is_layered = self.texels.ndim == 4
        if lane not in _SHADER_TYPES[self.encoding] or ("_array" in kind) != is_layered:
            raise Rejected(f"a {self.format} texture of {self.texels.shape} cannot be {kind}")
        if "read_write" in kind and (self.components == 2 or self.format.endswith("16unorm")):
            raise Rejected(f"{self.format} cannot be both read and written")
        if "<" not in kind and lanes_of(kind) < self.components:
            raise Rejected(f"{kind} has too few components for {self.format}")


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("buffers", ctypes.c_void_p * 31),
        ("shared", ctypes.c_void_p * 31),
        ("textures", ctypes.c_void_p * 128),
        ("lengths", ctypes.c_ulong * 31),
        ("groups", ctypes.c_uint * 3),
        ("shape", ctypes.c_uint * 3),
        ("waits", ctypes.c_bool),
        ("backwards", ctypes.c_bool),
    )


def _passed(argument):
    """The C++ that gives an argument its value."""
    kind, _, attribute, number = argument
    if attribute in POSITIONS:
        lanes = (f"{POSITIONS[attribute]}.{axis}" for axis in "xyz"[: lanes_of(kind)])
        return f"{kind}({', '.join(lanes)})"
    if attribute not in msl_source.MOST_BOUND:
        return INDICES.get(attribute, "Position")
    place = f"Gpu::bound[{list(msl_source.MOST_BOUND).index(attribute)}][{number}]"
    kind = kind.removeprefix("const ")
    if attribute == "texture":
        return f"{kind}{{(Gpu::Texture*){place}}}"
    return f"*({kind[:-1]}*){place}" if kind[-1] == "&" else f"({kind}){place}"


def _member(value, result):
    return f"{value}.{result.name}" if result.name else value


class Library:
    """Its functions take a list of addresses and `Texture`s, each at the number that the source's
    attribute gives it. Threadgroup memory starts out as NaN.
    """

    def __init__(self, text, flags=_AS_WRITTEN):
        check(text)
        self.text, self.kernels, self.flags = text, msl_source.functions(text), flags

    def _thread(self, entry, vertex):
        function = self.kernels[entry]
        call = f"{entry}({', '.join(map(_passed, function.arguments))})"
        if function.stage == "kernel":
            too_many = f"Gpu::threads > ({function.most_threads or 1024})"
            return f'if ({too_many}) Gpu::fail("too many threads in a threadgroup"); {call};'
        (position,) = (r for r in self.kernels[vertex].results if r.attribute == "position")
        corners = ", ".join(_member(f"{vertex}({number})", position) for number in range(3))
        drawn = (
            f"Gpu::attach<{each.kind.rstrip('234')}>({each.number}, {_member('Drawn', each)});"
            for each in function.results
        )
        start = f"const float4 Position = Gpu::rasterize({corners}); const auto Drawn = {call};"
        return " ".join((start, *drawn))

    @functools.cache  # noqa: B019
    def _load(self, entry, vertex):
        text = f"""{msl_source.as_cpp(self.text)}
static void RunThread() {{ {self._thread(entry, vertex)} }}
void Gpu::run_thread() {{ RunThread(); }}
"""
        flags = ["-std=c++17", "-fsigned-char", "-fno-operator-names", "-w", *self.flags]
        flags += ["-DUSES_TEXTURES"] * bool(re.search(r"texture2d|sampler|fragment ", text))
        with tempfile.TemporaryDirectory() as folder:
            output = ["-shared", "-fPIC", "-o", path := f"{folder}/{id(self)}{entry}.so"]
            _compile(["g++", *flags, *output, f"-I{_HEADERS / 'run'}", "-x", "c++"], text)
            run = ctypes.CDLL(path).dispatch
        run.restype = ctypes.c_char_p
        return run

    def _bind(self, entry, bound, given, written=()):
        seen = dict.fromkeys(map(id, written), True)
        for kind, name, attribute, number in self.kernels[entry].arguments:
            each = bound[number] if number < len(bound) else None
            if attribute == "threadgroup" and not given.shared[number]:
                raise Rejected(f"{name} was given no length")
            if attribute == "buffer":
                if not isinstance(each, int):
                    raise Rejected(f"no buffer is bound for {name}, at {number}")
                given.buffers[number] = each
            elif attribute == "texture":
                if not isinstance(each, Texture):
                    raise Rejected(f"no texture is bound for {name}, at {number}")
                each.check_as(kind)
                if id(each) in seen and (seen[id(each)] or "write" in kind):
                    raise Rejected(f"the texture of {name} is written, and is bound twice")
                seen[id(each)], given.textures[number] = "write" in kind, ctypes.addressof(each)

    def _run(self, entry, given, vertex=None):
        with _ONE_AT_A_TIME:
            fault = self._load(entry, vertex)(ctypes.byref(given))
        if fault:
            raise Rejected(fault.decode())

    def dispatch(self, entry, bound, grid, group, lengths=(), backwards=False):
        """`grid` counts threads, and `lengths` the bytes of each threadgroup argument."""
        counts = list(zip(grid, group, strict=True))
        assert not any(a % b for a, b in counts), (
            "a partial threadgroup would leave a barrier short"
        )
        assert math.prod(group) <= 1024
        shared = [np.empty(length + 1, np.uint8) for length in lengths]
        given = _Dispatch(
            shared=tuple(each.ctypes.data for each in shared),
            lengths=tuple(lengths),
            groups=tuple(a // b for a, b in counts),
            shape=tuple(group),
            waits="threadgroup_barrier" in self.text or "simd_" in self.text,
            backwards=backwards,
        )
        self._bind(entry, bound, given)
        self._run(entry, given)

    def draw(self, vertex, fragment, bound, attachments):
        """Draws three vertices, which must cover the `attachments`."""
        colors = {each.number: each.kind for each in self.kernels[fragment].results}
        sizes = {tuple(each.size) for each in attachments}
        if sorted(colors) != list(range(len(attachments))) or len(colors) > 8 or len(sizes) > 1:
            raise Rejected(f"{fragment} draws {colors}, to {len(attachments)} textures of {sizes}")
        given = _Dispatch(groups=sizes.pop(), shape=(1, 1, 1))
        for number, each in enumerate(attachments):
            each.check_as(colors[number])
            given.textures[_FIRST_ATTACHMENT + number] = ctypes.addressof(each)
        self._bind(fragment, bound, given, attachments)
        self._run(fragment, given, vertex)


library = functools.cache(Library)


def address_of(data):
    return np.frombuffer(data, np.uint8).ctypes.data


class MslDevice(MetalDevice):
    """Runs, on host memory, the source that PyTorch is given."""

    name, model, is_software = "msl", "Metal source compiled as C++", True
    allocate, write, read = CPU.allocate, CPU.write, CPU.read
    flags = _AS_WRITTEN

    def __init__(self, backwards=False):
        self.backwards = backwards

    def compile(self, text, entry, arrays):
        compiled = library(text, self.flags)

        def run(packed, addresses, grid, group):
            buffers = [address_of(packed), *addresses]
            compiled.dispatch(entry, buffers, grid, group, backwards=self.backwards)

        return run


FORWARDS, BACKWARDS = MslDevice(), MslDevice(backwards=True)
