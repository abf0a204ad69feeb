"""Calls that between them use all of the compiler, for targets that cannot be run here."""

import numpy as np

import tilewise as tw
from tests.language import test_language, test_types
from tests.ops import test_state
from tests.plan import test_resampling
from tests.support import reduction_examples
from tilewise.call.operands import Operands


def plan_for(limits, function, args, options):
    operands = Operands(function.definition, *function.bind(args, options))
    spec = function.specialize(operands)
    return spec.plan(limits, operands.keywords.schedule)


def awkward_names(float, threadIdx, größe: tw.Table, 速度):
    int, __global__, min_nan, NULL = float[0, 1], threadIdx[1, 0], größe[1], 速度
    exp = tw.exp(int * __global__) + min(min_nan, NULL)
    return exp * exp


GREY, COLOUR = np.zeros((1080, 1920), "f4"), np.zeros((1081, 1921, 3), "u1")
_BYTES = np.zeros((64, 64), "u1")
_TURN = np.array([[0.9, 0.1, 3], [-0.1, 0.9, 2]], "f4")


@tw.fuse
def halved(img):
    return tw.gaussian(img, 1)[::2, ::2]


@tw.fuse
def halved_signal(signal):
    return tw.pyr_down(signal)[::-3]


@tw.fuse
def joined(img):
    return np.concatenate([np.pad(img, 3, "reflect")[:, ::-1], np.pad(img[::2], 3)])


@tw.fuse
def scattered(img, colour):
    index, wide = img.astype("i4"), img.astype("i8")
    totals = tw.scatter((img, wide, wide), index, 1 << 16, ("sum", "sum", "min"))
    return *totals, tw.scatter(1, colour, 256, axis="HW")


RESAMPLING = {
    "strided resampling": (halved, (GREY,), {}),
    "strided odd bytes": (tw.pyr_down, (COLOUR,), {}),
    "doubled halves": (tw.pyr_up, (GREY.astype("f2"),), {}),
    "looked-up columns": (tw.resize, (COLOUR, (50, 277), "cubic"), {}),
    "resized float64": (tw.resize, (GREY.astype("f8"), (10, 20)), {}),
    "gathers in words": (tw.warp, (COLOUR, _TURN, (70, 300)), {}),
    "gathered halves": (test_resampling.sheared, (GREY.astype("f2"), 0.5), {"shape": (70, 300)}),
    "joined": (joined, (GREY,), {}),
    "64-bit positions": (halved_signal, (np.zeros(3 << 20, "u1"),), {}),
}
SAMPLES = {
    "gaussian": (tw.gaussian, (GREY, 2), {}),
    "gaussian of odd bytes": (tw.gaussian, (COLOUR, 2), {"mode": "wrap"}),
    "gaussian of a volume": (tw.gaussian, (np.zeros((9, 9, 9), "f2"), 1), {"layout": "DHW"}),
    "wide gaussian": (tw.gaussian, (GREY.astype("f8"), 100), {"mode": "constant"}),
    "correlate": (tw.correlate, (GREY, np.ones((15, 15))), {"schedule": "staged"}),
    "harris": (tw.harris, (GREY,), {}),
    "sobel, transposed": (tw.sobel, (GREY.T.astype("i2"),), {"mode": "mirror"}),
    "unsharp": (tw.unsharp, (GREY, 2), {}),
    "awkward names": (tw.stencil(awkward_names), (GREY, GREY, np.ones(3), 1.0), {}),
    "state": (test_state.TANGLED, (_BYTES, np.zeros((3, 2, 64, 64), "i4"), 9), {}),
    "scan": (tw.scan, (np.zeros(1 << 22, "i4"),), {}),
    "integral": (tw.integral, (GREY,), {"dtype": "f4"}),
    "matmul": (tw.matmul, (GREY.T.astype("f2"), GREY), {}),
    "iterate": (tw.fuse(lambda img: tw.iterate(tw.laplace, 40, img)), (GREY,), {}),
    "large median": (tw.median, (GREY, 51), {}),
    "tile sums": (reduction_examples.with_tiles, (GREY, 32, "sum"), {}),
    "channel means": (tw.reduce, (COLOUR, "mean", (0, 1)), {}),
    "scatter": (scattered, (GREY, COLOUR), {}),
    "label": (tw.label, (_BYTES, 2), {}),
    "wide integers": (test_types.arithmetic, (np.zeros(99, "u8"),) * 2, {}),
    **RESAMPLING,
    **{body.__name__: (tw.stencil(body), (_BYTES,), {}) for body in test_language.BODIES},
}
