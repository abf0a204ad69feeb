"""The languages that an export can be written in."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tilewise.codegen.clike import Printer
from tilewise.codegen.cuda import CudaPrinter
from tilewise.codegen.glsl import VERSION, GlslPrinter
from tilewise.codegen.hlsl import HlslPrinter
from tilewise.codegen.metal import MetalPrinter
from tilewise.codegen.wgsl import WgslPrinter
from tilewise.targets.limits import APPLE, BASELINE, DIRECT3D, H100, OPENGL_ES, GpuLimits
from tilewise.tools.export import direct3d, opengl, webgpu
from tilewise.tools.export.result import Export, Launch


class Dialect(NamedTuple):
    printer: type[Printer]
    limits: GpuLimits
    suffix: str
    shares_names: bool = True
    """Whether other targets avoid its reserved words too, so that a host has one set of names."""
    most_embedded: int = 4096
    """The most values in a table that is written in the source."""
    first_line: str = ""
    """What must come before even the opening comment."""
    format_name: Callable[[str], str] = str
    """Its hosts' name for a texture format of WebGPU's."""
    sampler_setting: Callable[[str, str], str] = "{} {}".format
    """Its hosts' words for a field of WebGPU's description of a sampler, and its value."""
    notes: Callable[[Export], Iterable[str]] = lambda _: ()
    """What else its hosts must be told."""
    launch: Callable[[Export, Launch], Iterable[str]] | None = None
    """Describes a launch, if its arrays are not numbered as Metal's and WGSL's are."""


DIALECTS = {
    "metal": Dialect(MetalPrinter, APPLE, ".metal"),
    "cuda": Dialect(CudaPrinter, H100, ".cu"),
    "wgsl": Dialect(
        WgslPrinter, dataclasses.replace(BASELINE, native_maths=True), ".wgsl", notes=webgpu.notes
    ),
    "glsl": Dialect(
        GlslPrinter,
        OPENGL_ES,
        ".glsl",
        shares_names=False,
        most_embedded=96,  # a driver may count each against as few as 224 uniform vectors
        first_line=VERSION,
        format_name=opengl.format_name,
        sampler_setting=opengl.sampler_setting,
        notes=opengl.notes,
        launch=opengl.describe,
    ),
    "hlsl": Dialect(
        HlslPrinter,
        DIRECT3D,
        ".hlsl",
        shares_names=False,
        most_embedded=512,  # all of a shader's share a constant buffer of 4,096
        format_name=direct3d.format_name,
        notes=direct3d.notes,
        launch=direct3d.describe,
    ),
}
