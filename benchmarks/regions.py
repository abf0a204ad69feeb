"""Labels, holes, edges, measures and the cell example, beside their peers at 3840x2160.

python benchmarks/regions.py [words to match]; the word `cuda` runs it on an NVIDIA GPU.
"""

import functools
import importlib
import runpy
import sys
import time
from pathlib import Path

import common
import numpy as np
from common import UHD

import tilewise as tw

CELLS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "count_cells.py"))
PROPERTIES = "area", "centroid", "bbox", "intensity_mean", "intensity_min", "intensity_max"


def blobs():
    noise = tw.gaussian(np.random.default_rng(0).random(UHD, np.float32), 10.5)
    return noise > np.quantile(noise, 0.7)


def spiral():
    """One region, whose arms are a pixel wide."""
    y, x = np.indices(UHD, sparse=True)
    ring = np.minimum(np.minimum(y, UHD[0] - 1 - y), np.minimum(x, UHD[1] - 1 - x))
    return (ring % 2 == 0) ^ ((y == ring + 1) & (x == ring))


MASKS = {
    "blobs": blobs,
    "a spiral": spiral,
    "a chequerboard": lambda: np.indices(UHD).sum(0) % 2 == 0,
    "flat": lambda: np.ones(UHD, bool),
}


class Peer:
    """SciPy and scikit-image, or CuPy and cuCIM, which have the same functions."""

    def __init__(self, xp, ndimage, skimage):
        self.xp, self.ndimage = map(importlib.import_module, (xp, ndimage))
        self.filters, self.measure, self.feature = (
            importlib.import_module(f"{skimage}.{each}")
            for each in ("filters", "measure", "feature")
        )

    def markers(self, photo):
        """The example's steps, up to the watershed."""
        xp, ndimage, sigma = self.xp, self.ndimage, CELLS["SIGMA"]
        smooth = ndimage.gaussian_filter(photo.astype(np.float32), sigma)
        black, white = xp.percentile(smooth, CELLS["PERCENTILES"]).astype(np.float32)
        stretched = xp.clip((smooth - black) / (white - black), 0, 1)
        mask = ndimage.binary_fill_holes(stretched > self.filters.threshold_otsu(stretched))
        narrow = {} if xp is np else {"float64_distances": False}
        distance = ndimage.distance_transform_edt(mask, **narrow).astype(np.float32, copy=False)
        depth = ndimage.gaussian_filter(distance, sigma)
        peaks = mask & (depth == ndimage.maximum_filter(depth, CELLS["SPACING"]))
        return -depth, self.measure.label(peaks, connectivity=2), mask

    def find_cells(self, photo):
        """cuCIM has no watershed, so its users take that step on the host."""
        from skimage.segmentation import watershed

        depth, markers, mask = (a if self.xp is np else a.get() for a in self.markers(photo))
        return self.xp.asarray(watershed(depth, markers, mask=mask))

    def count_cells(self, photo):
        return self.measure.regionprops_table(self.find_cells(photo), photo, PROPERTIES)

    def count_unsplit(self, photo):
        """Every other step, with the mask's own regions in place of the watershed's."""
        labels = self.measure.label(self.markers(photo)[2], connectivity=1)
        return self.measure.regionprops_table(labels, photo, PROPERTIES)


@tw.fuse
def _unsplit(photo):
    depth, markers, mask, _ = CELLS["find_markers"](photo)
    return *tw.label(mask), depth, markers  # what is not returned would not be computed


def count_unsplit(photo):
    labels, count, *_ = _unsplit(photo)
    return tw.regions(labels, photo, count=count)


def cases(peer):
    """By name, what makes the inputs, and the calls by who has them."""
    xp, ndimage = peer.xp, peer.ndimage
    arrays, pictures = ("SciPy", "scikit-image") if xp is np else ("CuPy", "cuCIM")

    def labelled(mask):
        labels, count = tw.label(mask())
        return labels, common.image(UHD, "f4"), np.arange(1, count + 1)

    def means(labels, img, index):
        return tw.regions(labels, img, count=len(index), measures="mean")

    found = {}
    for name, mask in MASKS.items():
        calls = {"": tw.label, arrays: ndimage.label, pictures: peer.measure.label}
        calls[pictures] = functools.partial(calls[pictures], connectivity=1)
        found[f"label, {name}"] = (lambda mask=mask: [mask()]), calls
    calls = {"": tw.fill_holes, arrays: ndimage.binary_fill_holes}
    found["fill holes, blobs"] = (lambda: [blobs()]), calls
    calls = {"": lambda img: tw.canny(img, 20, 60)}
    calls[pictures] = lambda img: peer.feature.canny(img, 0, 20, 60)
    found["Canny"] = (lambda: [common.photograph()[..., 1].copy()]), calls
    for name in "blobs", "a chequerboard", "flat":
        calls = {"": means, arrays: lambda labels, img, index: ndimage.mean(img, labels, index)}
        found[f"the mean of each region, {name}"] = functools.partial(labelled, MASKS[name]), calls
    calls = {"": tw.argwhere, "NumPy" if xp is np else "CuPy": xp.argwhere}
    found["argwhere, blobs"] = (lambda: [blobs()]), calls
    for name, ours, theirs in (
        ("cells", CELLS["count_cells"], peer.count_cells),
        ("cells, without the watershed", count_unsplit, peer.count_unsplit),
    ):
        found[name] = (lambda: [CELLS["dish"](*UHD)]), {"": ours, pictures: theirs}
    return found


def with_opencv(name, calls):
    import cv2

    if name.startswith("label"):
        return {**calls, "OpenCV": lambda m: cv2.connectedComponents(m.view(np.uint8), None, 4)}
    if name == "Canny":
        return {**calls, "OpenCV": lambda img: cv2.Canny(img, 20, 60, L2gradient=True)}
    return calls


def least_seconds(calls, inputs, wait, rounds=7):
    """From the call until its results are ready. The calls take turns; slow ones take fewer."""
    times = {who: [] for who in calls}
    for call in calls.values():
        call(*inputs)
    for _ in range(rounds):
        for who, call in calls.items():
            for _ in range(3 if sum(times[who]) < 1 else 0):
                wait()
                start = time.perf_counter()
                call(*inputs)
                wait()
                times[who].append(time.perf_counter() - start)
                if times[who][-1] > 1:
                    break
    return {who: min(each) for who, each in times.items()}


def main(is_cuda):
    if is_cuda:
        peer = Peer("cupy", "cupyx.scipy.ndimage", "cucim.skimage")
        wait, unit, scale = peer.xp.cuda.runtime.deviceSynchronize, "µs", 1e6
    else:
        peer, wait, unit, scale = Peer("numpy", "scipy.ndimage", "skimage"), lambda: 0, "ms", 1e3
    common.heading("3840x2160", f"tilewise, {unit}", f"peers, {unit}")
    every = cases(peer)
    for name in common.chosen(every):
        make, calls = every[name]
        inputs = [*map(peer.xp.asarray, make())]
        times = least_seconds(calls if is_cuda else with_opencv(name, calls), inputs, wait)
        ours = times.pop("")
        peers = (f"{who} {t * scale:,.1f} ({t / ours:.1f}x)" for who, t in times.items())
        common.row(name, f"{ours * scale:,.1f}", "; ".join(peers))
        if name == "cells":
            labels = CELLS["find_cells"](*inputs)[0], peer.find_cells(*inputs)
            counts, differ = [int(each.max()) for each in labels], labels[0] != labels[1]
            common.row(
                "its answers", f"{counts[0]} cells", f"{counts[1]}; {differ.sum()} pixels differ"
            )


if __name__ == "__main__":
    is_cuda = "cuda" in sys.argv
    sys.argv[1:] = [word for word in sys.argv[1:] if word != "cuda"]
    main(is_cuda)
