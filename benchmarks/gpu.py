"""tilewise beside NPP, CuPy, cuCIM and PyTorch on a GPU: python benchmarks/gpu.py [words]"""

import functools
import math

import common
import cupy
import cupyx.scipy.ndimage as ndimage
import numpy as np
import torch
from common import ODD, UHD, WEIGHTS, WORK

import tilewise as tw

_SETS = 6  # in rotation, so that the L2 cache does not hold them


@functools.lru_cache(maxsize=1)
def inputs(shape, dtype):
    first = cupy.asarray(common.image(shape, dtype))
    return [cupy.roll(first, shift, 0) for shift in range(_SETS)]


def microseconds(call, images, calls=24, rounds=5):
    """Median device time. The calls queue behind a sleep, so the host is never waited for."""
    call(images[0])
    cupy.cuda.runtime.deviceSynchronize()
    once = common.seconds_once(lambda: (call(images[0]), cupy.cuda.runtime.deviceSynchronize()))
    calls, times = 1 if once > 0.01 else calls, []
    for _ in range(rounds):
        start, end, results = cupy.cuda.Event(), cupy.cuda.Event(), [None] * _SETS
        torch.cuda._sleep(10_000_000)
        start.record()
        for place in range(calls):
            results[place % _SETS] = call(images[place % len(images)])
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) * 1e3 / calls)
        if sum(times) * calls > 3e5:
            break
    return float(np.median(times))


def copy_of(img):
    out = cupy.empty_like(img)
    out.data.copy_from_device_async(img.data, img.nbytes)
    return out


def _shifts(img):
    padded = torch.nn.functional.pad(img[None], (1, 1, 1, 1), "replicate")[0]
    height, width = img.shape
    return [[padded[y : y + height, x : x + width] for x in range(3)] for y in range(3)]


def _torch_gradient(img):
    (a, b, c), (d, _, f), (g, h, i) = _shifts(img)
    return c + 2 * f + i - a - 2 * d - g, g + 2 * h + i - a - 2 * b - c


@torch.compile(dynamic=False)
def torch_harris(img):
    gx, gy = _torch_gradient(img)
    xx, xy, yy = (sum(map(sum, _shifts(each))) for each in (gx * gx, gx * gy, gy * gy))
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def peers_for(name):
    import npp

    if "Harris" in name:
        return {"torch.compile": lambda img: torch_harris(torch.from_dlpack(img))}
    if "Sobel" in name:
        slope = np.outer([1, 2, 1], [-1, 0, 1])
        both = [cupy.asarray(each.copy(), "f4") for each in (slope, slope.T)]
        return {"NPP": lambda img: cupy.hypot(*(npp.correlate(img, each) for each in both))}
    if "correlate" in name:
        weights = cupy.asarray(WEIGHTS[int(name.rpartition("x")[2])])
        return {
            "NPP": lambda img: npp.correlate(img, weights),
            "CuPy": lambda img: ndimage.correlate(img, weights),
        }
    sigma = 5 if "sigma 5" in name else 2
    taps = cupy.asarray(common.gaussian_taps(sigma), "f4")
    blurs = {
        "NPP": lambda img: npp.gaussian(img, taps),
        "NPP, two passes": lambda img: npp.two_passes(img, taps),
        "CuPy": lambda img: ndimage.correlate1d(ndimage.correlate1d(img, taps, 0), taps, 1),
    }
    if "unsharp" in name:
        sharpen = cupy.ElementwiseKernel("T a, T b", "T c", "c = a + (a - b)")
        return {peer: lambda img, f=f: sharpen(img, f(img)) for peer, f in blurs.items()}
    return blurs


def fastest(peers, images):
    return min((microseconds(call, images, 3, 3), name) for name, call in peers.items())


def filters():
    columns = "tilewise, µs", "fastest peer, µs", "ratio", "copy, µs", "4001x2003, cost a pixel"
    common.heading("3840x2160", *columns)
    for name in common.chosen(WORK):
        dtype, channels, ours = WORK[name]
        images = inputs(UHD + channels, dtype)
        mine, copy = microseconds(ours, images), microseconds(copy_of, images)
        peer, who = fastest(peers_for(name), images)
        uneven = microseconds(ours, inputs(ODD + channels, dtype))
        cost = uneven / math.prod(ODD) / (mine / math.prod(UHD))
        common.row(
            name,
            f"{mine:.1f}",
            f"{peer:.0f} {who}",
            f"{peer / mine:.1f}x",
            f"{copy:.1f}",
            f"{cost:.2f}",
        )


def nonlinear():
    import npp
    from cucim.skimage import filters as cucim_filters
    from cucim.skimage._vendored import ndimage as cucim_ndimage  # what its public filters call

    common.heading("work", "tilewise, µs", "fastest peer, µs", "ratio", "first call, s")
    for name in common.chosen(common.NONLINEAR):
        shape, dtype, function, *args = common.NONLINEAR[name]
        images, ours = inputs(shape, dtype), common.nonlinear_call(name)
        first = common.seconds_once(functools.partial(ours, images[0]))
        peers = {}
        if function is tw.bilateral:
            peers["NPP"] = lambda img, args=args: npp.bilateral(img, *args)
        else:
            given = [cupy.asarray(each) if np.ndim(each) else each for each in args]
            for who, module in (("CuPy", ndimage), ("cuCIM", cucim_ndimage)):
                theirs = getattr(module, common.NDIMAGE[function])
                peers[who] = lambda img, f=theirs, given=given: f(img, *given)
        if function is tw.median:  # which chooses among its histogram and other algorithms
            window = cupy.ones((args[0], args[0]), bool)
            peers["cuCIM"] = lambda img, w=window: cucim_filters.median(img, w, mode="reflect")
        if function is tw.median and args[0] <= 5:
            peers["NPP"] = lambda img, args=args: npp.median(img, *args)
        mine, (peer, who) = microseconds(ours, images), fastest(peers, images)
        common.row(name, f"{mine:.1f}", f"{peer:.0f} {who}", f"{peer / mine:.1f}x", f"{first:.2f}")


def tables():
    table, cube = cupy.random.random(1 << 20, "f4"), common.CUBE
    indices = [cupy.random.randint(0, 1 << 20, UHD, "i4") for _ in range(_SETS)]
    photos = [cupy.roll(cupy.asarray(common.photograph()), shift, 0) for shift in range(_SETS)]
    volume = torch.tensor(cube.table, device="cuda").permute(3, 0, 1, 2)[None].contiguous()
    grids = [torch.from_dlpack(each)[None, None] / 127.5 - 1 for each in photos]
    sample = functools.partial(torch.nn.functional.grid_sample, volume, align_corners=True)
    common.heading("3840x2160", "tilewise, µs", "peer, µs", "ratio")
    for name, ours, given, who, theirs, prepared in (
        (
            "lookup in 2²⁰ floats",
            lambda i: tw.lookup(table, i),
            indices,
            "CuPy",
            table.take,
            indices,
        ),
        (
            "grade through 33³",
            lambda p: tw.grade(p, cube),
            photos,
            "`grid_sample` alone",
            sample,
            grids,
        ),
    ):
        mine, peer = microseconds(ours, given), microseconds(theirs, prepared)
        common.row(name, f"{mine:.1f}", f"{peer:.0f} {who}", f"{peer / mine:.1f}x")


def latency():
    small = common.image((128, 128), "f4")
    tensor = torch.tensor(small, device="cuda")
    common.heading("latency", "time")
    kinds = {"PyTorch": tensor, "CuPy": cupy.asarray(small), "tw.Array": tw.asarray(small, "cuda")}
    for name, img in kinds.items():
        taken = common.host_microseconds(
            lambda img=img: tw.gaussian(img, 2.0), torch.cuda.synchronize
        )
        common.row(f"Gaussian sigma 2 of 128x128, {name}, host time", f"{taken:.1f} µs")
    floor = common.host_microseconds(lambda: tensor + tensor, torch.cuda.synchronize)
    common.row("`x + x` in PyTorch", f"{floor:.1f} µs")
    _, cold, cached = common.first_call_seconds(
        "import torch; img = torch.ones(2160, 3840, device='cuda'); torch.cuda.synchronize()",
        "tw.gaussian(img, 2.0); torch.cuda.synchronize()",
    )
    common.row("first call: cold; cached on disk", f"{cold:.3f} s; {cached:.3f} s")


if __name__ == "__main__":
    print(f"{tw.devices()[1].model}, CuPy {cupy.__version__}, PyTorch {torch.__version__}")
    filters()
    nonlinear()
    for section in common.chosen(["tables", "latency"]):
        globals()[section]()
