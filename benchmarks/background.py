"""MOG2 on a real video, scaled to 1080p: python benchmarks/background.py VIDEO [DEVICE]

On the CPU it runs beside OpenCV. On CUDA it gives device time, with the frames already there.
"""

import itertools
import sys

import av
import common
import cv2
import numpy as np

import tilewise as tw

FRAMES, SETTLING = 300, 100


def frames_of(path):
    with av.open(path) as container:
        for frame in itertools.islice(container.decode(video=0), FRAMES):
            yield frame.reformat(1920, 1080).to_ndarray(format="rgb24")


def on_the_cpu(path):
    models = tw.MOG2(), cv2.createBackgroundSubtractorMOG2()
    times = [
        [common.seconds_once(lambda m=model, f=frame: m.apply(f)) * 1e3 for model in models]
        for frame in frames_of(path)
    ]
    mine, peer = np.median(times[SETTLING:], axis=0)
    common.heading("1920x1080", "tilewise, ms", "OpenCV, ms", "ratio")
    common.row("MOG2, a frame", f"{mine:.1f}", f"{peer:.1f}", f"{peer / mine:.1f}x")


def on_cuda(path):
    import cupy
    from gpu import microseconds

    model, frames = tw.MOG2(), [cupy.asarray(each) for each in frames_of(path)]
    for frame in frames[:SETTLING]:
        model.apply(frame)
    following = itertools.cycle(frames[SETTLING:])
    taken = microseconds(lambda _: model.apply(next(following)), frames)
    common.heading("1920x1080", "tilewise, µs")
    common.row("MOG2, a frame", f"{taken:.1f}")


if __name__ == "__main__":
    (on_cuda if sys.argv[2:] == ["cuda"] else on_the_cpu)(sys.argv[1])
