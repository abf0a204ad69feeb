"""A host for HLSL exports: glslang compiles each entry to SPIR-V, which wgpu runs."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support import hosts, installed

_FIRST = {"SRV": 100, "UAV": 200}
"""Vulkan numbers all registers together."""
_FIRST_SAMPLER, _ZEROS = 300, 99
_ACCESS_CHAIN, _DECORATE, _BINDING = 65, 71, 33


@functools.lru_cache(64)
def glslang(source, stage, *options):
    """What glslang makes of `source`, which must be valid."""
    if not shutil.which("glslangValidator"):
        installed.missing("Debian's glslang-tools")
    with tempfile.TemporaryDirectory() as folder:
        command = ["glslangValidator", "--stdin", "-S", stage, *options]
        done = subprocess.run(command, input=source, text=True, capture_output=True, cwd=folder)
        assert done.returncode == 0, done.stdout + source
        return b"".join(each.read_bytes() for each in Path(folder).iterdir())


def spirv(exported, launch, values=None, entry=None):
    source, buffers = str(exported), {each.name: each for each in exported.buffers}
    for slot, name in zip(launch.slots, launch.arguments, strict=True):
        if stride := buffers[name].stride:
            lanes = re.search(rf"StructuredBuffer<\D+(\d?)> {slot.name} :", source)[1]
            assert stride == 4 * int(lanes or 1)
        elif slot.kind == "UAV" and (
            texel := buffers[name].format
        ):  # Vulkan wants it in the source
            short = re.sub("unorm|loat|nt|s", "", texel)
            is_read = re.search(rf"\b{slot.name}\[(?![^=;]*\] =\s)", source)
            hints = f"[[spv::format_{short}]] " + "[[spv::nonreadable]] " * (not is_read)
            source = re.sub(rf"(?m)^(?=RWTexture.* {slot.name} :)", hints, source)
    # wgpu refuses a constant that is not finite, so it is read from a buffer of zeros.
    source = re.sub(r"asfloat\((0x[7f]f[8c]00000u)\)", r"asfloat(\1 ^ Zeros[0])", source)
    source = f"StructuredBuffer<uint> Zeros : register(t{_ZEROS});\n{source}"
    lengths = (size(**values) for size, _ in launch.threadgroup_lengths) if values else ()
    macros = (f"-DTHREADGROUP_LENGTH_{number}={n}" for number, n in enumerate(lengths))
    shifts = (
        "--stb",
        str(_FIRST["SRV"]),
        "--suavb",
        str(_FIRST["UAV"]),
        "--ssb",
        str(_FIRST_SAMPLER),
    )
    stage = "vert" if entry else "comp" if launch.groups else "frag"
    options = "-D", "-V", "-e", entry or launch.entry, "--hlsl-iomap", *shifts, *macros
    # wgpu misreads some optimised code, but a texture that is passed to a function must be inlined.
    return glslang(source, stage, *options, *["-Od"] * (not launch.samplers))


def _buffers_used(code):
    """The bindings of the buffers that a SPIR-V module indexes."""
    words, at, bindings, used = np.frombuffer(code, "u4").tolist(), 5, {}, set()
    while at < len(words):
        length, operation = divmod(words[at], 1 << 16)
        if operation == _DECORATE and words[at + 2] == _BINDING:
            bindings[words[at + 1]] = words[at + 3]
        elif operation == _ACCESS_CHAIN:
            used.add(bindings.get(words[at + 3]))
        at += length
    return used


class _Host(hosts.WgslHost):
    def _pipeline(self, _, launch):
        code = spirv(self.exported, launch, self.values)
        self.used[launch.entry] = _buffers_used(code)
        stage = {"module": self.gpu.create_shader_module(code=code), "entry_point": launch.entry}
        if launch.groups:
            return self.gpu.create_compute_pipeline(layout="auto", compute=stage)
        vertex = self.gpu.create_shader_module(
            code=spirv(self.exported, launch, entry=launch.vertex)
        )
        return self.gpu.create_render_pipeline(
            layout="auto",
            vertex={"module": vertex},
            primitive={"front_face": "cw", "cull_mode": "back"},  # Direct3D's default
            fragment={**stage, "targets": hosts._targets(self.exported, launch)},
        )

    def _bindings(self, launch, packed):
        if 0 in self.used[launch.entry]:
            uniforms = self.gpu.create_buffer_with_data(data=packed, usage="UNIFORM")
            yield {"binding": 0, "resource": {"buffer": uniforms}}
        if (number := _FIRST["SRV"] + _ZEROS) in self.used[launch.entry]:
            zeros = self.gpu.create_buffer(size=4, usage="STORAGE")
            yield {"binding": number, "resource": {"buffer": zeros}}
        for slot, name in zip(launch.slots, launch.arguments, strict=True):
            if slot.kind in _FIRST:
                yield {"binding": _FIRST[slot.kind] + slot.number, "resource": self.bound[name]}
        samplers = {each.name: each.sampler for each in self.exported.buffers}
        for number, name in enumerate(launch.samplers, _FIRST_SAMPLER):
            yield {"binding": number, "resource": hosts._sampler(self.gpu, samplers[name])}

    @functools.cached_property
    def used(self):
        return {}


def run(exported, inputs, **changed):
    return _Host(installed.webgpu().queue.gpu, exported, inputs, changed).run()
