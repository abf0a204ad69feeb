"""Generated videos, made and read with PyAV alone."""

import contextlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.filter import Graph

from tests.support.samples import ramp

TICK = Fraction(1, 25)


def planes(frame):
    """Views, for a planar format."""
    dtype = "u1" if frame.format.components[0].bits == 8 else "<u2"
    return [np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width] for p in frame.planes]


def smooth(pixels="yuv420p", count=4, height=48, width=64):
    return [
        av.VideoFrame.from_ndarray(np.roll(ramp(height, width), 2 * index, 1)).reformat(
            format=pixels, dst_color_range=None if pixels[0] != "y" else 1
        )
        for index in range(count)
    ]


def random(pixels, count=2, height=48, width=64):
    """Every value that the format has, legal or not. Alpha is never 0."""
    frames, rng = (
        [av.VideoFrame(width, height, pixels) for _ in range(count)],
        np.random.default_rng(1),
    )
    for frame in frames:
        for index, plane in enumerate(planes(frame)):
            plane[:] = rng.integers(index == 3, 1 << frame.format.components[0].bits, plane.shape)
    return frames


def interlaced(frame, order):
    graph = Graph()
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=TICK)
    graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


@contextlib.contextmanager
def making(name, codec, frames, options=None, muxing=None, muxer=None, **settings):
    """Gives the container and a list, for the caller's further streams and their packets."""
    with av.open(name, "w", muxer, container_options=muxing) as container:
        video = container.add_stream(codec, 25, options)
        video.width, video.height = frames[0].width, frames[0].height
        video.pix_fmt = frames[0].format.name
        for key, value in settings.items():
            setattr(video.codec_context, key, value)
        packets = []
        yield container, packets
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = index, TICK
            packets += video.encode(frame)
        packets += video.encode()
        container.mux(sorted(packets, key=lambda each: (each.dts or 0) * (each.time_base or 0)))


def make(name, *arguments, **keywords):
    with making(name, *arguments, **keywords):
        return name


def tone(container, codec, layout="stereo", rate=48000, seconds=0.16):
    """The packets of a new track of 440 Hz."""
    stream = container.add_stream(codec, rate, layout=layout)
    stream.bit_rate = 192000
    wave = np.sin(np.arange(round(rate * seconds)) * (2 * np.pi * 440 / rate)).astype("f4") / 2
    frame = av.AudioFrame.from_ndarray(np.tile(wave, (stream.channels, 1)), "fltp", layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    return [*stream.encode(frame), *stream.encode()]


def decoded(name, decoder=None):
    with av.open(name) as container:
        stream = container.streams.video[0]
        context = av.CodecContext.create(decoder, "r") if decoder else stream.codec_context
        return [frame for packet in container.demux(stream) for frame in context.decode(packet)]


def as_rgb(name, pixels="rgb24", decoder=None):
    return np.stack([frame.to_ndarray(format=pixels) for frame in decoded(name, decoder)])


def codecs_in(name):
    with av.open(name) as container:
        return [s.codec_context.codec.canonical_name for s in container.streams if s.codec_context]


def function(body):
    """A stencil of `img`, for `tilewise run`."""
    Path("f.py").write_text(f"import tilewise as tw\n@tw.stencil\ndef f(img):\n    return {body}\n")
    return "f.py:f"
