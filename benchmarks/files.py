"""The command from start to finish, in a new process each time, with a filled cache.

python benchmarks/files.py [DEVICE] [--large]

`--large` times the tiled TIFFs instead. They are compared with libvips, if `vips` is installed.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import tifffile
from common import heading, image, row

import tilewise as tw
from tilewise.media.video import best_device, yuv

FRAMES, ROUNDS, LOOPS = 240, 3, 8
LARGE, TILE = (14400, 18000, 3), 256

# A child's peak memory includes its parent's, so a small process starts it.
MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, used = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, megabytes)
sys.exit(os.waitstatus_to_exitcode(status))
"""

# Both use the encoder's settings that the command uses.
TRANSCODE = """
import sys, av
{imports}
with av.open(sys.argv[1]) as source, av.open(sys.argv[2], "w") as target:
    source.streams.video[0].thread_type = "AUTO"
    stream = target.add_stream("libx264", 30, {{"preset": "veryfast", "crf": "18"}})
    stream.width, stream.height, stream.thread_type = 1920, 1080, "AUTO"
    for frame in source.decode(video=0):
        {step}
        frame.pict_type = 0
        target.mux(stream.encode(frame))
    target.mux(stream.encode())
"""
CODECS_ALONE = TRANSCODE.format(imports="", step="")
WITH_OPENCV = TRANSCODE.format(
    imports="import cv2",
    step="frame = av.VideoFrame.from_numpy_buffer("
    'cv2.GaussianBlur(frame.to_ndarray(format="rgb24"), (17, 17), 2))',
)
MOTION_WITH_OPENCV = TRANSCODE.format(
    imports="import cv2; model = cv2.createBackgroundSubtractorMOG2()",
    step="frame = av.VideoFrame.from_numpy_buffer("
    'model.apply(frame.to_ndarray(format="rgb24")), "gray")',
)
# Masks take longer to encode than the video. These were found beforehand.
MASKS_ALONE = TRANSCODE.format(
    imports="import itertools, numpy\n"
    'masks = itertools.cycle(numpy.load(sys.argv[1] + ".npy", "r"))',
    step="time, frame = (frame.pts, frame.time_base), "
    'av.VideoFrame.from_numpy_buffer(next(masks), "yuv420p"); frame.pts, frame.time_base = time',
)


def scene(height, width):
    """Detail at several sizes, and grain, so that it compresses about as a photograph does."""
    noise = image((height, width, 3), "f4") - 0.5
    layers = sum(tw.gaussian(noise, sigma) * sigma * 200 for sigma in (1.5, 6, 24))
    return np.clip(128 + layers + 8 * noise, 0, 255).astype(np.uint8)


def film(path, pictures):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.width, stream.height = 1920, 1080
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode())


def pan():
    wide = scene(1080, 1920 + 2 * FRAMES)
    return (wide[:, left : left + 1920].copy() for left in range(0, 2 * FRAMES, 2))


def passers_by():
    """A still camera, with fresh grain in each frame, and three things that cross its view."""
    still, thing, grain = (
        scene(1080, 1920),
        scene(300, 120) // 2,
        image((1200, 1920, 3), "u1") // 32,
    )
    for time_step in range(FRAMES):
        picture = np.minimum(still, 248) + grain[time_step * 37 % 120 :][:1080]
        for lane in range(3):
            left = time_step * (3 + 2 * lane) % 1800
            picture[50 + 340 * lane :][:300, left : left + 120] = thing
        yield picture


def looped(path):
    """The same packets, `LOOPS` times over."""
    longer = path.with_stem("longer")
    with av.open(longer, "w") as target:
        stream = None
        for loop in range(LOOPS):
            with av.open(path) as source:
                (own,) = source.streams.video
                stream = stream or target.add_stream_from_template(own)
                for packet in (each for each in source.demux(own) if each.size):
                    packet.pts, packet.dts = (
                        t + loop * own.duration for t in (packet.pts, packet.dts)
                    )
                    packet.stream = stream
                    target.mux(packet)
    return longer


def masks_of(path):
    """As the command finds them, in planes for the encoder."""
    model, planes = tw.MOG2(var_min=10), np.full((FRAMES, 1620, 1920), 128, np.uint8)
    levels = np.rint(np.linspace(16, 235, 256)).astype(np.uint8)
    with av.open(path) as source:
        for frame, room in zip(source.decode(video=0), planes, strict=True):
            mask = model.apply(yuv.to_pixels(yuv.samples_of(frame), planes.dtype))
            room[:1080] = tw.lookup(levels, tw.dilate(tw.erode(mask, 5), 5))
    return planes


def seconds(*words, rounds=ROUNDS):
    """The median, after a run that fills the caches unless there is only one."""
    times = []
    for _ in range(rounds + (rounds > 1)):
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, words)], check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times[-rounds:])


def cost(*words):
    """The medians of the seconds, the CPU's seconds and the peak megabytes."""
    command = [sys.executable, "-S", "-c", MEASURE, *map(str, words)]
    runs = [subprocess.check_output(command).split() for _ in range(ROUNDS)]
    wall, cpu, megabytes = np.median(np.array(runs, float), axis=0)
    return f"{wall:.1f}", f"{cpu:.1f}", f"{megabytes:.0f}"


def large_tiffs(blur):
    """libvips is given the same output's form, and keeps its own, shorter, Gaussian."""
    patch = scene(4 * TILE, 4 * TILE)
    heading("259-megapixel tiled TIFF", "seconds", "CPU seconds", "MB")
    with tempfile.TemporaryDirectory() as name:
        source, target = Path(name, "in.tif"), Path(name, "out.tif")
        for compression in ("none", "deflate"):
            corners = np.ndindex(-(-LARGE[0] // TILE), -(-LARGE[1] // TILE))
            tiles = (patch[y % 4 * TILE :, x % 4 * TILE :][:TILE, :TILE] for y, x in corners)
            packing = {"compression": "zlib", "predictor": True} if compression != "none" else {}
            tifffile.imwrite(source, tiles, shape=LARGE, dtype="u1", tile=(TILE, TILE), **packing)
            row(f"blur, compression {compression}", *cost(sys.executable, *blur, source, target))
            if shutil.which("vips"):
                form = (
                    f"[tile,tile-width={TILE},tile-height={TILE},compression={compression},level=1]"
                )
                row("vips gaussblur", *cost("vips", "gaussblur", source, f"{target}{form}", 2))


def main():
    device = next((each for each in sys.argv[1:] if each != "--large"), "auto")
    blur = "-m", "tilewise", "blur", "--overwrite", "--device", device
    if "--large" in sys.argv:
        large_tiffs(blur)
        return
    with tempfile.TemporaryDirectory() as name:
        photo, clip = Path(name, "in.jpg"), Path(name, "in.mp4")
        tw.imwrite(photo, scene(3000, 4000), quality=90)
        street = clip.with_stem("street")
        film(clip, pan())
        film(street, passers_by())
        heading("work", "seconds")
        row(
            f"blur of a 12-megapixel JPEG of {photo.stat().st_size / 1e6:.1f} MB",
            f"{seconds(*blur, photo, photo.with_stem('out')):.2f}",
        )
        for label, words in (
            ("decoding and encoding alone", ("-c", CODECS_ALONE)),
            ("blur --sigma 0, which encodes the same pictures", (*blur, "--sigma", 0)),
            ("blur", blur),
            ("the same loop with OpenCV's blur", ("-c", WITH_OPENCV)),
        ):
            taken = seconds(*words, clip, clip.with_stem("out"))
            row(f"{FRAMES} frames of 1080p: {label}", f"{taken:.2f}")
        events = street.with_suffix(".csv")
        motion = "-m", "tilewise", "motion", "--overwrite", "--events", events, "--device"
        longer, masks = looped(street), masks_of(street)
        result = street.with_stem("masks")
        seconds(*motion, best_device(), street, result, rounds=1)  # compiles
        for video, frames, rounds in ((street, FRAMES, ROUNDS), (longer, FRAMES * LOOPS, 1)):
            np.save(f"{video}.npy", masks)
            for label, words in (
                ("decoding and encoding alone", ("-c", CODECS_ALONE)),
                ("decoding it and encoding its masks", ("-c", MASKS_ALONE)),
                ("motion", (*motion, device)),
                ("the same loop with OpenCV's MOG2", ("-c", MOTION_WITH_OPENCV)),
            ):
                result.unlink()  # or motion would take another's video for a recording
                taken = seconds(*words, video, result, rounds=rounds)
                row(f"{frames} frames of 1080p from a still camera: {label}", f"{taken:.2f}")


if __name__ == "__main__":
    main()
