"""A host for GLSL exports: OpenGL ES 3.0 with no window, which knows only what they tell it."""

import ctypes
import ctypes.util
import functools
import os
from ctypes import byref, c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from unittest import mock

import numpy as np

from tests.support import hosts, installed

_SURFACELESS, _ES_API, _MAJOR_VERSION, _END = 0x31DD, 0x30A0, 0x3098, 0x3038
_VERSION, _VERTEX_SHADER, _FRAGMENT_SHADER, _LINK_STATUS = 0x1F02, 0x8B31, 0x8B30, 0x8B82
_2D, _2D_ARRAY, _UNIT0 = 0x0DE1, 0x8C1A, 0x84C0
_FRAMEBUFFER, _COLOR0, _COMPLETE, _UNIFORM_BUFFER = 0x8D40, 0x8CE0, 0x8CD5, 0x8A11
_STATIC_DRAW, _TRIANGLES, _UNPACK_ALIGNMENT, _DITHER, _NO_INDEX = 0x88E4, 4, 0x0CF5, 0x0BD0, -1
_SAMPLING = {
    "magFilter": 0x2800, "minFilter": 0x2801, "addressModeU": 0x2802, "addressModeV": 0x2803,
    "nearest": 0x2600, "linear": 0x2601, "clamp-to-edge": 0x812F, "repeat": 0x2901,
    "mirror-repeat": 0x8370,
}  # fmt: skip
_TYPES = {
    "int8": 0x1400, "uint8": 0x1401, "int16": 0x1402, "uint16": 0x1403, "int32": 0x1404,
    "uint32": 0x1405, "float32": 0x1406, "float16": 0x140B,
}  # fmt: skip
_CHANNELS = {1: (0x1903, 0x8D94), 2: (0x8227, 0x8228), 4: (0x1908, 0x8D99)}
"""As floats, and as integers."""
_FORMATS = {
    "r8unorm": 0x8229, "rg8unorm": 0x822B, "rgba8unorm": 0x8058,
    "r16float": 0x822D, "r32float": 0x822E, "rg16float": 0x822F, "rg32float": 0x8230,
    "rgba16float": 0x881A, "rgba32float": 0x8814,
    "r8sint": 0x8231, "r8uint": 0x8232, "r16sint": 0x8233, "r16uint": 0x8234, "r32sint": 0x8235,
    "r32uint": 0x8236, "rg8sint": 0x8237, "rg8uint": 0x8238, "rg16sint": 0x8239, "rg16uint": 0x823A,
    "rg32sint": 0x823B, "rg32uint": 0x823C,
    "rgba8sint": 0x8D8E, "rgba8uint": 0x8D7C, "rgba16sint": 0x8D88, "rgba16uint": 0x8D76,
    "rgba32sint": 0x8D82, "rgba32uint": 0x8D70,
}  # fmt: skip
LONGEST_SIDE = 2048
"""What every ES 3.0 device allows."""


@functools.cache
def _context():
    """The library, and a function that makes its context current."""
    found = [ctypes.util.find_library(each) for each in ("EGL", "GLESv2")]
    if not all(found):
        installed.missing("OpenGL ES: Debian's libegl1, libgles2 and libgl1-mesa-dri")
    egl, gl = map(ctypes.CDLL, found)
    egl.eglGetPlatformDisplay.restype = egl.eglCreateContext.restype = c_void_p
    gl.glGetString.restype = c_char_p
    # Mesa would otherwise give the latest version that it has.
    with mock.patch.dict(os.environ, MESA_GLES_VERSION_OVERRIDE="3.0", EGL_LOG_LEVEL="fatal"):
        display = c_void_p(egl.eglGetPlatformDisplay(_SURFACELESS, None, None))
        if not (egl.eglInitialize(display, None, None) and egl.eglBindAPI(_ES_API)):
            installed.missing("an EGL display that needs no window, as Mesa has")
        context = egl.eglCreateContext(display, None, None, (c_int * 3)(_MAJOR_VERSION, 3, _END))
    make_current = functools.partial(egl.eglMakeCurrent, display, None, None, c_void_p(context))
    assert make_current()
    assert gl.glGetString(_VERSION).startswith(b"OpenGL ES 3.")
    gl.glPixelStorei(_UNPACK_ALIGNMENT, 1)
    gl.glDisable(_DITHER)
    return gl, make_current


def _gl():
    gl, make_current = _context()
    assert make_current()  # wgpu, looking for adapters, makes another one current
    return gl


def _new(generate):
    name = c_uint()
    generate(1, byref(name))
    return name.value


@functools.lru_cache(64)
def _program(vertex, fragment):
    gl, log, is_linked = _gl(), ctypes.create_string_buffer(4096), c_int()
    program, complaints = gl.glCreateProgram(), ""
    for kind, source in ((_VERTEX_SHADER, vertex), (_FRAGMENT_SHADER, fragment)):
        shader = gl.glCreateShader(kind)
        gl.glShaderSource(shader, 1, byref(c_char_p(source.encode("ascii"))), None)
        gl.glCompileShader(shader)
        gl.glGetShaderInfoLog(shader, len(log), None, log)
        complaints += log.value.decode()
        gl.glAttachShader(program, shader)
    gl.glLinkProgram(program)
    gl.glGetProgramiv(program, _LINK_STATUS, byref(is_linked))
    gl.glGetProgramInfoLog(program, len(log), None, log)
    assert is_linked, complaints + log.value.decode() + fragment
    return program


class _Texture:
    def __init__(self, buffer, shape, given):
        gl, (self.dtype, self.count) = _gl(), hosts._texel_of(buffer)
        assert max(shape) <= LONGEST_SIDE
        self.shape, self.is_integer = shape, buffer.format.endswith("int")
        self.name, self.target = _new(gl.glGenTextures), _2D_ARRAY if shape[2:] else _2D
        texels = np.full((*shape, self.count), 77, self.dtype)
        if buffer.table_shape is not None:
            values = np.ascontiguousarray(given, buffer.dtype).view(self.dtype)
            texels.flat[: values.size] = values
        elif given is not None:
            pixels = given.reshape(*shape, -1)
            texels[..., : pixels.shape[-1]] = pixels
        gl.glBindTexture(self.target, self.name)
        for key, value in (
            buffer.sampler or {"magFilter": "nearest", "minFilter": "nearest"}
        ).items():
            gl.glTexParameteri(self.target, _SAMPLING[key], _SAMPLING[value])
        layout = _CHANNELS[self.count][self.is_integer], _TYPES[self.dtype.name]
        upload = gl.glTexImage3D if shape[2:] else gl.glTexImage2D
        upload(self.target, 0, _FORMATS[buffer.format], *shape[::-1], 0, *layout, texels.ctypes)

    def read(self):
        gl, wide = _gl(), np.dtype(f"{self.dtype.kind}4")
        texels = np.empty((*self.shape, 4), "u1" if wide == "u4" and not self.is_integer else wide)
        _draw_to([self])
        layout = _CHANNELS[4][self.is_integer], _TYPES[texels.dtype.name]
        gl.glReadPixels(0, 0, *self.shape[::-1], *layout, texels.ctypes)
        return texels[..., : self.count].astype(self.dtype)


def _draw_to(textures):
    gl, attachments = _gl(), range(_COLOR0, _COLOR0 + len(textures))
    gl.glBindFramebuffer(_FRAMEBUFFER, _new(gl.glGenFramebuffers))
    for attachment, texture in zip(attachments, textures, strict=True):
        gl.glFramebufferTexture2D(_FRAMEBUFFER, attachment, _2D, texture.name, 0)
    gl.glDrawBuffers(len(textures), (c_uint * len(textures))(*attachments))
    assert gl.glCheckFramebufferStatus(_FRAMEBUFFER) == _COMPLETE
    gl.glViewport(0, 0, *textures[0].shape[::-1])


def run(exported, inputs, **changed):
    """Draws every pass. A texture is given, and comes back, with its components last."""
    gl, values, textures = _gl(), {**exported.parameters, **changed}, {}
    for buffer in exported.buffers:
        shape = tuple(size(**values) for size in buffer.shape)
        given = inputs.get(buffer.name, buffer.contents)
        assert given is not None or buffer.role != "input"
        textures[buffer.name] = _Texture(buffer, shape, given)
    gl.glBindBufferBase(_UNIFORM_BUFFER, 0, _new(gl.glGenBuffers))
    for launch, now in exported.in_order(**changed):
        program = _program(exported.shaders["vertex"], exported.shaders[launch.entry])
        gl.glUseProgram(program)
        if (block := gl.glGetUniformBlockIndex(program, b"Parameters")) != _NO_INDEX:
            packed = exported.pack(**now)
            gl.glUniformBlockBinding(program, block, 0)
            gl.glBufferData(_UNIFORM_BUFFER, c_ssize_t(len(packed)), packed, _STATIC_DRAW)
        drawn = {}
        for slot, name in zip(launch.slots, launch.arguments, strict=True):
            if slot.kind == "render target":
                drawn[slot.number] = textures[name]
                continue
            gl.glActiveTexture(_UNIT0 + slot.number)
            gl.glBindTexture(textures[name].target, textures[name].name)
            gl.glUniform1i(gl.glGetUniformLocation(program, slot.name.encode()), slot.number)
        _draw_to([drawn[number] for number in range(len(drawn))])
        gl.glDrawArrays(_TRIANGLES, 0, 3)
    results = {b.name: textures[b.name].read() for b in exported.buffers if "output" in b.role}
    assert gl.glGetError() == 0
    return results
