"""Hosts for exported source, which know only what the export tells them."""

import functools
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

from tests.support import installed, msl

_DAWN = Path(__file__).parents[1] / "dawn"
_GAP = 55
"""What lies between strided rows, and must stay there."""
_TEXEL_TYPES = {"unorm": "u", "uint": "u", "sint": "i", "float": "f"}


def _values(exported, changed):
    """The parameters, with those that follow from the others."""
    return next(exported.in_order(**changed))[1]


def _arrays(exported, inputs, values):
    """Each buffer's contents at the start. Those that are not inputs or state hold rubbish."""
    arrays = {}
    for buffer in exported.buffers:
        shape = tuple(size(**values) for size in buffer.shape)
        given = inputs.get(buffer.name, buffer.contents)
        if given is None:
            starts_as_zeros = buffer.is_zeroed or (buffer.is_state and not buffer.replaces)
            assert starts_as_zeros or buffer.role != "input"
            given = np.full(shape, 0 if starts_as_zeros else 77, buffer.dtype)
        assert buffer.format or given.shape == shape
        arrays[buffer.name] = array = np.array(given, buffer.dtype, order="C")
        if buffer.row_stride:
            length, stride = buffer.row_length(**values), buffer.row_stride(**values)
            gaps = (0, 0), (0, stride - length)
            arrays[buffer.name] = np.pad(array.reshape(-1, length), gaps, constant_values=_GAP)
    return arrays


def _without_gaps(exported, arrays, values):
    for buffer in (each for each in exported.buffers if each.row_stride):
        rows, gaps = np.split(arrays[buffer.name], [buffer.row_length(**values)], axis=1)
        assert (gaps == np.array(_GAP).astype(buffer.dtype)).all()
        arrays[buffer.name] = rows.reshape([size(**values) for size in buffer.shape])
    return arrays


def _lengths(launch, values):
    return [size(**values) for size, _ in launch.threadgroup_lengths]


def run_metal(exported, inputs, **changed):
    """Takes and returns textures as `WgslHost` does."""
    values, library = _values(exported, changed), msl.library(str(exported))
    arrays, held = _arrays(exported, inputs, values), {}
    for buffer in exported.buffers:
        name, shape = buffer.name, tuple(size(**values) for size in buffer.shape)
        held[name] = arrays[name].ctypes.data
        if buffer.format:
            held[name] = msl.Texture(buffer.format, shape, arrays[name])
            arrays[name] = arrays[name] if buffer.role == "input" else held[name].texels
    for launch, now in exported.in_order(lambda flag: arrays[flag][0], **changed):
        packed = exported.pack(**now) or b"\0"
        bound = [msl.address_of(packed), *(held[name] for name in launch.arguments)]
        if launch.groups:
            group, sizes = launch.threadgroup, launch.threadgroup_lengths
            grid = [size(**values) * n for size, n in zip(launch.groups, group, strict=True)]
            lengths = [size(**values) * kind.itemsize for size, kind in sizes]
            library.dispatch(launch.entry, bound, grid, group, lengths)
        else:
            drawn = [held[name] for name in launch.attachments]
            library.draw(launch.vertex, launch.entry, bound, drawn)
    return _without_gaps(exported, arrays, values)


def _texel_of(buffer):
    """The type of a component, and how many there are."""
    channels, bits, kind = re.fullmatch(r"(\D+)(\d+)(\D+)", buffer.format).groups()
    return np.dtype(f"{_TEXEL_TYPES[kind]}{int(bits) // 8}"), len(channels)


def _texture(gpu, buffer, array, shape, is_drawn):
    *slices, height, width = shape
    size, (dtype, count) = (width, height, *(slices or [1])), _texel_of(buffer)
    usage = "COPY_SRC|COPY_DST|TEXTURE_BINDING"
    if buffer.role != "input":
        usage += "|RENDER_ATTACHMENT" if is_drawn else "|STORAGE_BINDING"
    texture = gpu.create_texture(size=size, format=buffer.format, usage=usage)
    if "input" in buffer.role:
        pixels, texels = array.reshape(*shape, -1), np.zeros((*shape, count), dtype)
        texels[..., : pixels.shape[-1]] = pixels
        layout = {"bytes_per_row": width * count * dtype.itemsize, "rows_per_image": height}
        gpu.queue.write_texture({"texture": texture}, texels, layout, size)
    return texture, texture.create_view(dimension="2d-array" if slices else "2d")


def _read_texture(gpu, buffer, texture, shape):
    dtype, count = _texel_of(buffer)
    layout = {"bytes_per_row": shape[-1] * count * dtype.itemsize, "rows_per_image": shape[-2]}
    data = gpu.queue.read_texture({"texture": texture}, layout, texture.size)
    return np.frombuffer(data, dtype).reshape(*shape, count)


def _stage(launch, values):
    return {str(number): length for number, length in enumerate(_lengths(launch, values))}


def _targets(exported, launch):
    formats = {each.name: each.format for each in exported.buffers}
    return [{"format": formats[name]} for name in launch.attachments]


def _sampler(gpu, description):
    named = {re.sub("([A-Z])", r"_\1", key).lower(): each for key, each in description.items()}
    return gpu.create_sampler(**named)


class WgslHost:
    """Holds an export's arrays and pipelines on the GPU, so that it can be run many times.

    A texture is given with its slices first and components last, and comes back so.
    """

    def __init__(self, gpu, exported, inputs, changed=None, trusted=False):
        from tilewise.runtime.webgpu.device import shader_module  # which needs wgpu

        self.gpu, self.exported = gpu, exported
        self.values = values = _values(exported, changed or {})
        self.arrays, self.held, self.bound = _arrays(exported, inputs, values), {}, {}
        self.shapes = {b.name: tuple(size(**values) for size in b.shape) for b in exported.buffers}
        for buffer in exported.buffers:
            self._upload(buffer, buffer.name)
        module = shader_module(gpu, str(exported), trusted) if exported.target == "wgsl" else None
        self._pipeline_for = functools.cache(lambda launch: self._pipeline(module, launch))
        self.changed, self.passes = changed or {}, []
        if not exported.waits:
            self._add_passes()

    def _add_passes(self):
        """Where a loop's flag is read, the passes so far are run and dropped."""
        for launch, now in self.exported.in_order(self._read_flag, **self.changed):
            pipeline = self._pipeline_for(launch)
            entries = [*self._bindings(launch, self.exported.pack(**now))]
            layout = pipeline.get_bind_group_layout(0)
            group = self.gpu.create_bind_group(layout=layout, entries=entries)
            groups = [size(**self.values) for size in launch.groups]
            self.passes.append((pipeline, group, groups, launch.attachments))

    def _read_flag(self, name):
        self._submit()
        self.passes = []
        return np.frombuffer(self.gpu.queue.read_buffer(self.held[name]), np.int32)[0]

    def _submit(self):
        encoder = self.gpu.create_command_encoder()
        self.encode(encoder)
        self.gpu.queue.submit([encoder.finish()])

    def _upload(self, buffer, name):
        array = self.arrays[name]
        if buffer.format:
            shape, is_drawn = self.shapes[name], not self.exported.kernels[0].groups
            self.held[name], self.bound[name] = _texture(self.gpu, buffer, array, shape, is_drawn)
        else:
            data = array.tobytes() + bytes(-array.nbytes % 4)
            self.held[name] = self.gpu.create_buffer_with_data(data=data, usage="STORAGE|COPY_SRC")
            self.bound[name] = {"buffer": self.held[name]}

    def _pipeline(self, module, launch):
        if launch.groups:
            constants = _stage(launch, self.values)
            stage = {"module": module, "entry_point": launch.entry, "constants": constants}
            return self.gpu.create_compute_pipeline(layout="auto", compute=stage)
        targets = _targets(self.exported, launch)
        return self.gpu.create_render_pipeline(
            layout="auto",
            vertex={"module": module, "entry_point": launch.vertex},
            fragment={"module": module, "entry_point": launch.entry, "targets": targets},
        )

    def _bindings(self, launch, packed):
        if self.exported.packing and launch.reads_parameters:
            uniforms = self.gpu.create_buffer_with_data(data=packed, usage="UNIFORM")
            yield {"binding": 0, "resource": {"buffer": uniforms}}
        for number, name in enumerate(launch.arguments, 1):
            if name not in launch.attachments:
                yield {"binding": number, "resource": self.bound[name]}
        samplers = {each.name: each.sampler for each in self.exported.buffers}
        for number, name in enumerate(launch.samplers, len(launch.arguments) + 1):
            yield {"binding": number, "resource": _sampler(self.gpu, samplers[name])}

    def encode(self, encoder):
        for pipeline, group, groups, drawn in self.passes:
            if groups:
                commands = encoder.begin_compute_pass()
            else:
                views = [self.bound[name] for name in drawn]
                views = [{"view": each, "load_op": "clear", "store_op": "store"} for each in views]
                commands = encoder.begin_render_pass(color_attachments=views)
            commands.set_pipeline(pipeline)
            commands.set_bind_group(0, group)
            if groups:
                commands.dispatch_workgroups(*groups)
            else:
                commands.draw(3)
            commands.end()

    def run(self):
        if self.exported.waits:
            self.passes = []
            self._add_passes()
        self._submit()
        arrays = dict(self.arrays)
        for buffer in (each for each in self.exported.buffers if "output" in each.role):
            name, held, shape = buffer.name, self.held[buffer.name], self.shapes[buffer.name]
            if buffer.format:
                arrays[name] = _read_texture(self.gpu, buffer, held, shape)
            else:
                data = self.gpu.queue.read_buffer(held)
                values = np.frombuffer(data, buffer.dtype, arrays[name].size)
                arrays[name] = values.reshape(arrays[name].shape)
        return _without_gaps(self.exported, arrays, self.values)


def run_wgsl(exported, inputs, **changed):
    return WgslHost(installed.webgpu().queue.gpu, exported, inputs, changed).run()


class Dawn:
    """One Node process, which validates shaders as a browser would."""

    def __init__(self):
        if not (shutil.which("node") and (_DAWN / "node_modules").exists()):
            installed.missing("Node and Dawn: run `npm install` in tests/dawn")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(["node", _DAWN / "validate.js"], text=True, **pipes)

    def complaint(self, exported, code=None):
        compute = [
            {"entryPoint": each.entry, "constants": _stage(each, exported.parameters)}
            for each in exported.kernels
            if each.groups
        ]
        render = [
            {"entryPoint": each.entry, "targets": _targets(exported, each)}
            for each in exported.kernels
            if not each.groups
        ]
        request = {"code": code or str(exported), "compute": compute, "render": render}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())
