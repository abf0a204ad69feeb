"""The languages that an export can be written in."""

import dataclasses
from typing import NamedTuple

from tilewise.codegen.clike import Printer
from tilewise.codegen.cuda import CudaPrinter
from tilewise.codegen.metal import MetalPrinter
from tilewise.codegen.wgsl import WgslPrinter
from tilewise.targets.limits import APPLE, BASELINE, H100, GpuLimits


class Dialect(NamedTuple):
    printer: type[Printer]
    limits: GpuLimits


DIALECTS = {
    "metal": Dialect(MetalPrinter, APPLE),
    "cuda": Dialect(CudaPrinter, H100),
    "wgsl": Dialect(WgslPrinter, dataclasses.replace(BASELINE, native_maths=True)),
}
