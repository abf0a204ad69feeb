"""Resizing, warps and pyramids beside their peers: python benchmarks/sizes.py --help"""

import argparse
import functools
import importlib.util
import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import common
import numpy as np
from common import UHD

import tilewise as tw

EXAMPLES = Path(__file__).parent.parent / "examples"
HD, PHOTO = (1080, 1920), (2560, 1536)
SHRUNK, CROP = (256, 455), np.s_[16:240, 115:339]
MEAN, DEVIATION = 255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])
WINDOW = np.s_[1000:1064, 2000:2064]


def _turning(degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    linear, centre = np.array([[cos, -sin], [sin, cos]]), (np.array(UHD) - 1) / 2
    return np.column_stack([linear, centre - linear @ centre]).astype(np.float32)


TURN = _turning(17)
TURN_XY = np.ascontiguousarray(TURN[::-1, [1, 0, 2]])


@functools.cache
def defined_in(path, name):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


@tw.fuse(layout="NHWC", dtype=np.float16)
def preprocess(frames):
    centre = tw.resize(frames, SHRUNK)[:, *CROP]
    return np.moveaxis((centre - MEAN) * (1 / DEVIATION), 3, 1)


def _levels(halve, img):
    levels = [img]
    for _ in range(6):
        levels.append(halve(levels[-1]))
    return tuple(levels[1:])


@tw.fuse
def pyramid(img):
    return _levels(tw.pyr_down, img)


@tw.fuse
def blur_then_halve(img):
    return tw.gaussian(img, 1.0)[::2, ::2]


@tw.fuse
def crop_of_a_computed_image(img):
    return tw.sobel(tw.gaussian(img, 2.0))[WINDOW]


def nv12(frames):
    luma, chroma = frames[:, : HD[0]], frames[:, HD[0] :].reshape(-1, HD[0] // 2, HD[1] // 2, 2)
    return defined_in(EXAMPLES / "nv12.py", "nv12_to_batch")(luma, chroma)


def interpolate(img):
    return defined_in(EXAMPLES / "interpolate.py", "interpolate")(img)


def local_laplacian(img):
    return defined_in(EXAMPLES / "local_laplacian.py", "local_laplacian")(img, 1 / 7, 1.0)


def bilateral_grid(img):
    return defined_in(EXAMPLES / "bilateral_grid.py", "bilateral_grid")(img)


class PyTorch:
    """Each peer's method gives a function of one image, or None for what the peer cannot do."""

    def __init__(self, device):
        import torch

        self.torch, self.functional, self.device = torch, torch.nn.functional, device

    def _batch(self, img):
        """A channels-last view. Only the CPU resamples uint8."""
        batch = self.torch.from_dlpack(img)
        batch = batch[..., None] if batch.ndim == 2 else batch
        batch = (batch[None] if batch.ndim == 3 else batch).permute(0, 3, 1, 2)
        return batch if self.device == "cpu" else batch.float()

    def _stored(self, batch, img):
        is_widened = img.dtype == "u1" and batch.is_floating_point()
        return batch.round_().clamp_(0, 255).byte() if is_widened else batch

    def _constant(self, values):
        return self.torch.tensor(np.asarray(values, np.float32), device=self.device)

    def _resized(self, img, shape, method):
        batch = self._batch(img)
        shrinks = shape[0] < batch.shape[2] or self.device == "cpu"
        return self.functional.interpolate(batch, shape, mode=f"bi{method}", antialias=shrinks)

    def resize(self, shape, method):
        if method == "lanczos":
            return None
        return lambda img: self._stored(self._resized(img, shape, method), img)

    def preprocess(self):
        mean, deviation = (self._constant(each)[:, None, None] for each in (MEAN, DEVIATION))

        def run(frames):
            centre = self._resized(frames, SHRUNK, "linear")[..., *CROP]
            return ((centre - mean) / deviation).half().contiguous()

        return run

    def _halving(self, taps):
        weights, radius = self._constant(np.outer(taps, taps))[None, None], len(taps) // 2
        return lambda batch: self.functional.conv2d(batch, weights, stride=2, padding=radius)

    def pyramid(self):
        halve = self._halving(np.array([1, 4, 6, 4, 1]) / 16)
        return lambda img: _levels(halve, self._batch(img))

    def blur_then_halve(self):
        halve = self._halving(common.gaussian_taps(1))
        return lambda img: halve(self._batch(img))

    def turn(self, method):
        if self.device == "cpu":
            return None
        positions = np.stack([*np.indices(UHD)[::-1], np.ones(UHD)], -1) @ TURN_XY.T
        grid = self._constant(2 * positions / (np.array(UHD[::-1]) - 1) - 1)[None]
        sample = functools.partial(self.functional.grid_sample, align_corners=True)
        return lambda img: self._stored(sample(self._batch(img), grid, f"bi{method}"), img)


class Pillow:
    def __init__(self, device):
        from PIL import Image

        self.image, self.held = Image, {}

    def resize(self, shape, method):
        """The image is converted once, outside the timing."""
        resampling = self.image.Resampling["BI" * (method != "lanczos") + method.upper()]

        def run(img):
            if self.held.get("array") is not img:
                self.held = {"array": img, "image": self.image.fromarray(img)}
            return self.held["image"].resize(shape[::-1], resampling)

        return run


class OpenCV:
    def __init__(self, device):
        import cv2

        self.cv2 = cv2

    def resize(self, shape, method):
        """Its one antialiased filter is the area's."""
        flag = self.cv2.INTER_AREA if shape[0] < UHD[0] else self.cv2.INTER_CUBIC
        return lambda img: self.cv2.resize(img, shape[::-1], interpolation=flag)

    def pyramid(self):
        return functools.partial(_levels, self.cv2.pyrDown)

    def blur_then_halve(self):
        return lambda img: self.cv2.GaussianBlur(img, (9, 9), 1)[::2, ::2].copy()

    def turn(self, method):
        flags = getattr(self.cv2, f"INTER_{method.upper()}") | self.cv2.WARP_INVERSE_MAP
        return lambda img: self.cv2.warpAffine(img, TURN_XY, UHD[::-1], flags=flags)


class CvCuda:
    def __init__(self, device):
        import cvcuda

        self.cvcuda = cvcuda

    def _tensor(self, img):
        return self.cvcuda.as_tensor(img.reshape(1, *img.shape[:2], -1), "NHWC")

    def resize(self, shape, method):
        options = {"antialias": True, "interpolation": getattr(self.cvcuda.Interp, method.upper())}
        return lambda img: self.cvcuda.hq_resize(self._tensor(img), shape, **options)

    def turn(self, method):
        flag = getattr(self.cvcuda.Interp, method.upper())
        forward = np.linalg.inv([*TURN_XY, (0, 0, 1)])[:2].astype(np.float32)
        border = {"border_mode": self.cvcuda.Border.CONSTANT, "border_value": np.zeros(3, "f4")}
        return lambda img: self.cvcuda.warp_affine(self._tensor(img), forward, flag, **border)


class Work(NamedTuple):
    shape: tuple
    dtype: str
    ours: object
    theirs: tuple = ("",)
    """The name of the peers' method, and its arguments."""


def _resizing(source, dtype, shape, method):
    return Work(source, dtype, lambda img: tw.resize(img, shape, method), ("resize", shape, method))


def _turn(method):
    ours = functools.partial(tw.warp, matrix=TURN, method=method, mode="constant")
    return Work((*UHD, 3), "u1", ours, ("turn", method))


WORK = {
    "to 1280x720, linear, uint8 RGB": _resizing((*UHD, 3), "u1", (720, 1280), "linear"),
    "to 1777x1000, cubic, uint8 RGB": _resizing((*UHD, 3), "u1", (1000, 1777), "cubic"),
    "to 1777x1000, Lanczos, uint8 RGB": _resizing((*UHD, 3), "u1", (1000, 1777), "lanczos"),
    "to 1280x720, linear, float32": _resizing(UHD, "f4", (720, 1280), "linear"),
    "1080p to 4K, cubic, uint8 RGB": _resizing((*HD, 3), "u1", UHD, "cubic"),
    "16 frames to a normalised batch": Work((16, *HD, 3), "u1", preprocess, ("preprocess",)),
    "six pyramid levels, float32": Work(UHD, "f4", pyramid, ("pyramid",)),
    "turn by 17°, linear, uint8 RGB": _turn("linear"),
    "turn by 17°, cubic, uint8 RGB": _turn("cubic"),
    "blur then halve, float32": Work(UHD, "f4", blur_then_halve, ("blur_then_halve",)),
    "64x64 crop of a computed image": Work(UHD, "f4", crop_of_a_computed_image),
    "16 frames of NV12 to a batch": Work((16, HD[0] * 3 // 2, HD[1]), "u1", nv12),
    "interpolate, 1536x2560": Work((*PHOTO, 4), "f4", interpolate),
    "local Laplacian, 1536x2560": Work((*PHOTO, 3), "u2", local_laplacian),
    "bilateral grid, 1536x2560": Work(PHOTO, "f4", bilateral_grid),
}
GENERATORS = {
    interpolate: ("interpolate", (), 520, 1e-4),
    local_laplacian: ("local_laplacian", (8, 1 / 7, 1.0), 640, 2),
    bilateral_grid: ("bilateral_grid", (0.1,), 32, 1e-4),
}
"""Halide's name, its arguments, how far its other borders reach, and the difference allowed."""


def halide_call(folder, work, device):
    """Halide's own schedule on its own planar layout, once its result has been found to agree."""
    import halide as hl

    name, arguments, margin, slack = GENERATORS[work.ours]
    target = hl.get_host_target()
    if device == "cuda":
        target = target.with_feature(hl.TargetFeature.CUDA)
        target = target.with_feature(hl.TargetFeature.CUDACapability80)
    with hl.GeneratorContext(target):
        pipeline = defined_in(folder / f"{name}_generator.py", name)().compile_to_callable()
    img = common.image(work.shape, work.dtype)
    # Halide's first cells lie half outside the image.
    shift = 4 * (work.ours is bilateral_grid)
    ours = work.ours(np.pad(img, (shift, 0), "edge"))[shift:, shift:]
    planes, expected = (np.moveaxis(e, 2, 0).copy() if e.ndim == 3 else e for e in (img, ours))
    result = np.empty_like(expected)
    source, out = hl.Buffer(planes), hl.Buffer(result)
    source.set_host_dirty()
    pipeline(source, *arguments, out)
    out.copy_to_host()
    differences = (result * 1.0 - expected)[..., margin:-margin, margin:-margin]
    # A rare pixel rounds to the next entry of a table.
    if not (worst := np.quantile(abs(differences), 0.999)) <= slack:
        sys.exit(f"{name} differs from Halide's by {worst:g}")
    return lambda: pipeline(source, *arguments, out), out.device_sync


def on_the_cpu(work, calls, halide, rounds):
    from cpu import milliseconds

    img = common.image(work.shape, work.dtype)
    bound = [functools.partial(call, img) for call in calls] + [*halide[:1]]
    return milliseconds(*bound, rounds=rounds, repeats=min(2 * rounds - 1, 6))


def _queued_microseconds(call, wait, calls=24):
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls * 1e6


def on_cuda(work, calls, halide, rounds):
    """Halide has a context of its own, so it is timed by the wall clock."""
    from gpu import inputs, microseconds

    times = [microseconds(call, inputs(work.shape, work.dtype), rounds=rounds) for call in calls]
    if halide:
        times.append(np.median([_queued_microseconds(*halide) for _ in range(rounds)]))
    return times


def peers_on(device):
    if device == "cpu":
        kinds = {"PyTorch": PyTorch, "Pillow": Pillow, "OpenCV": OpenCV}
    else:
        kinds = {"PyTorch": PyTorch} | (
            {"CV-CUDA": CvCuda} if importlib.util.find_spec("cvcuda") else {}
        )
    return {name: kind(device) for name, kind in kinds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the rows with one of these")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--halide", type=Path, metavar="FOLDER", help="of Halide's generators")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    timed, unit = (on_the_cpu, "ms") if options.device == "cpu" else (on_cuda, "µs")
    peers = {} if options.no_peers else peers_on(options.device)
    columns = ["tilewise", *peers, *["Halide"] * bool(options.halide)]
    common.heading("work", *(f"{name}, {unit}" for name in columns), "ratio to the quickest")
    for label, work in WORK.items():
        if options.only and not any(word in label for word in options.only):
            continue
        method, *arguments = work.theirs
        calls = {"tilewise": work.ours}
        for name, peer in peers.items():
            if hasattr(peer, method) and (call := getattr(peer, method)(*arguments)):
                calls[name] = call
        has_halide = options.halide and work.ours in GENERATORS
        halide = halide_call(options.halide, work, options.device) if has_halide else ()
        taken = timed(work, calls.values(), halide, options.rounds)
        times = dict(zip([*calls, "Halide"], taken, strict=False))
        cells = [
            f"{times[name]:.{1 + (unit == 'ms')}f}" if name in times else "" for name in columns
        ]
        common.row(label, *cells, f"{min(taken[1:]) / taken[0]:.2f}x" if taken[1:] else "")


if __name__ == "__main__":
    main()
