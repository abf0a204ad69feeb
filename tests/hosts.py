"""Hosts for exported source, which know only what the export tells them."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import installed
import msl
import numpy as np

_DAWN = Path(__file__).parent / "dawn"
_TEXEL_TYPES = {"unorm": "u", "uint": "u", "sint": "i", "float": "f"}


def _arrays(exported, inputs, values):
    """Each buffer's contents at the start. Those that are not inputs hold rubbish."""
    arrays = {}
    for buffer in exported.buffers:
        shape = tuple(size(**values) for size in buffer.shape)
        given = inputs.get(buffer.name, buffer.contents)
        if given is None:
            assert buffer.role != "input"
            given = np.full(shape, 0 if buffer.is_zeroed else 77, buffer.dtype)
        assert buffer.format or given.shape == shape
        arrays[buffer.name] = np.array(given, buffer.dtype, order="C")
    return arrays


def _lengths(launch, values):
    return [size(**values) for size, _ in launch.threadgroup_lengths]


def run_metal(exported, inputs, **changed):
    values, library = {**exported.parameters, **changed}, msl.library(str(exported))
    arrays = _arrays(exported, inputs, values)
    for launch, now in exported.in_order(**changed):
        packed = exported.pack(**now) or b"\0"
        x, y, z = (size(**values) for size in launch.groups)
        addresses = [msl.address_of(packed), *(arrays[n].ctypes.data for n in launch.arguments)]
        lengths = [size(**values) * kind.itemsize for size, kind in launch.threadgroup_lengths]
        grid, group = (x * launch.threads, y, z), (launch.threads, 1, 1)
        library.dispatch(launch.entry, addresses, grid, group, lengths)
    return arrays


def _texel_of(buffer):
    """The type of a component, and how many there are."""
    channels, bits, kind = re.fullmatch(r"(\D+)(\d+)(\D+)", buffer.format).groups()
    return np.dtype(f"{_TEXEL_TYPES[kind]}{int(bits) // 8}"), len(channels)


def _texture(gpu, buffer, array, shape):
    *slices, height, width = shape
    size, (dtype, count) = (width, height, *(slices or [1])), _texel_of(buffer)
    usage = (
        "COPY_DST|TEXTURE_BINDING"
        if buffer.role == "input"
        else "COPY_SRC|STORAGE_BINDING|RENDER_ATTACHMENT"
    )
    texture = gpu.create_texture(size=size, format=buffer.format, usage=usage)
    if buffer.role == "input":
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


def _drawn(exported):
    return [each for each in exported.buffers if each.role == "output" and each.format]


def run_wgsl(exported, inputs, **changed):
    """A texture is given with its slices first and components last, and comes back so."""
    gpu, values = installed.webgpu().queue.gpu, {**exported.parameters, **changed}
    arrays, held, bound = _arrays(exported, inputs, values), {}, {}
    shapes = {b.name: tuple(size(**values) for size in b.shape) for b in exported.buffers}
    for buffer in exported.buffers:
        name = buffer.name
        if buffer.format:
            held[name], bound[name] = _texture(gpu, buffer, arrays[name], shapes[name])
        else:
            data = arrays[name].tobytes() + bytes(-arrays[name].nbytes % 4)
            held[name] = gpu.create_buffer_with_data(data=data, usage="STORAGE|COPY_SRC")
            bound[name] = {"buffer": held[name]}
    module, encoder = gpu.create_shader_module(code=str(exported)), gpu.create_command_encoder()
    pipelines = {}
    for launch, now in exported.in_order(**changed):
        uniforms = gpu.create_buffer_with_data(
            data=exported.pack(**now) or bytes(4), usage="UNIFORM"
        )
        drawn = [] if launch.groups else [each.name for each in _drawn(exported)]
        if launch.groups:
            stage = {
                "module": module,
                "entry_point": launch.entry,
                "constants": _stage(launch, values),
            }
            if launch not in pipelines:
                pipelines[launch] = gpu.create_compute_pipeline(layout="auto", compute=stage)
            pipeline = pipelines[launch]
            commands = encoder.begin_compute_pass()
        else:
            fragment = {
                "module": module,
                "targets": [{"format": b.format} for b in _drawn(exported)],
            }
            pipeline = gpu.create_render_pipeline(
                layout="auto", vertex={"module": module}, fragment=fragment
            )
            views = [{"view": bound[n], "load_op": "clear", "store_op": "store"} for n in drawn]
            commands = encoder.begin_render_pass(color_attachments=views)
        entries = [{"binding": 0, "resource": {"buffer": uniforms}}] * bool(exported.packing)
        numbered = enumerate(launch.arguments, 1)
        entries += [
            {"binding": n, "resource": bound[name]} for n, name in numbered if name not in drawn
        ]
        commands.set_pipeline(pipeline)
        commands.set_bind_group(
            0, gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        )
        if launch.groups:
            commands.dispatch_workgroups(*(size(**values) for size in launch.groups))
        else:
            commands.draw(3)
        commands.end()
    gpu.queue.submit([encoder.finish()])
    for buffer in (each for each in exported.buffers if "output" in each.role):
        name = buffer.name
        if buffer.format:
            arrays[name] = _read_texture(gpu, buffer, held[name], shapes[name])
        else:
            data = gpu.queue.read_buffer(held[name])
            arrays[name] = np.frombuffer(data, buffer.dtype, arrays[name].size).reshape(
                shapes[name]
            )
    return arrays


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
        render = [] if compute else [[{"format": each.format} for each in _drawn(exported)]]
        request = {"code": code or str(exported), "compute": compute, "render": render}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())
