"""Video, from file to file."""

import threading
from fractions import Fraction

import av
import numpy as np
import pytest

import tilewise as tw
from tests.support.samples import difference, fails, file_size_limit, noise, ramp, succeeds
from tilewise.call.streaming import PinnedCopier, run_pipeline
from tilewise.media.video.pipeline import transcode

MILLISECOND = Fraction(1, 1000)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def film(name, frames=None, times=None, pixels="yuv420p", sound=None, rotation=None, **tags):
    frames = [ramp() + 2 * place for place in range(12)] if frames is None else frames
    codec = {"webm": "libvpx-vp9", "avi": "mpeg4"}.get(name.rpartition(".")[2], "libx264")
    options = {"movflags": "+faststart"} if name.endswith(".mp4") else {}
    with av.open(f"file:{name}", "w", container_options=options) as container:
        video = container.add_stream(codec, 25, {"crf": "10"})
        video.height, video.width, video.pix_fmt = *frames[0].shape[:2], pixels
        if times:
            video.codec_context.time_base = MILLISECOND
        for tag, value in tags.items():
            setattr(video.codec_context, tag, value)
        if rotation:
            video.set_display_rotation(*rotation)
        audio = sound and container.add_stream(sound, 48000, layout="mono")
        container.metadata["title"] = "Été"
        for place, each in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(each).reformat(
                format=pixels,
                dst_colorspace=tags.get("colorspace"),
                dst_color_range=tags.get("color_range", 1),
            )
            frame.pts, frame.time_base = (
                (times[place], MILLISECOND) if times else (place, Fraction(1, 25))
            )
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if audio:
            tone = av.AudioFrame.from_ndarray(
                np.sin(np.arange(24000, dtype="f4") / 9)[None], "flt", "mono"
            )
            tone.sample_rate, tone.pts = 48000, 0
            container.mux([*audio.encode(tone), *audio.encode()])
    return name


def frames_of(name):
    with av.open(f"file:{name}") as container:
        return list(container.decode(video=0))


def rgb(name):
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames_of(name)])


def sound_of(name):
    with av.open(name) as container:
        packets = [each for each in container.demux(audio=0) if each.size]
        return [(round(float(each.pts * each.time_base), 2), bytes(each)) for each in packets]


@pytest.mark.parametrize("extension", ["mp4", "MOV", "mkv", "webm", "avi", "ts"])
def test_every_frame_is_filtered(extension):
    name = film(f"http:in %d.{extension}", [np.roll(ramp(), 5 * i, 1) for i in range(12)])
    expected, times = tw.gaussian(rgb(name), 2), [frame.time for frame in frames_of(name)]
    succeeds("blur", name, name, "--quality", 90)
    assert difference(rgb(name), expected).mean(axis=(1, 2, 3)).max() < 2.5
    if extension != "avi":  # it stores none
        assert [frame.time for frame in frames_of(name)] == pytest.approx(times, abs=1e-3)


@pytest.mark.parametrize("result", ["out.mp4", "out.mkv"])
def test_uneven_times_rotation_sound_and_title_are_kept(result, device):
    times = [0, 30, 45, 200, 210, 333, 400, 401, 450, 460, 470, 500]
    film("in.mp4", times=times, sound="aac", rotation=(90,))
    succeeds("sharpen", "in.mp4", result, "--device", device)
    shift = frames_of(result)[0].time  # Matroska starts at the sound's lead-in
    assert [round(1000 * (frame.time - shift)) for frame in frames_of(result)] == times
    assert {(f.rotation, f.width, f.height) for f in frames_of(result)} == {(90, 56, 40)}
    before, after = sound_of("in.mp4"), sound_of(result)
    assert [data for _, data in after] == [data for _, data in before]
    assert [t - shift for t, _ in after] == pytest.approx([t for t, _ in before], abs=0.011)
    with av.open(result) as container:
        assert container.metadata["title"] == "Été"


@pytest.mark.parametrize("turn", [(0,), (90,), (180,), (-90,), (0, True), (90, True)])
def test_a_step_sees_frames_upright_and_in_order(folder, turn):
    film("in.mp4", rotation=turn)
    seen = []
    step = lambda frame, seconds: seen.append((frame, seconds)) or frame  # noqa: E731
    transcode(folder / "in.mp4", folder / "out.mp4", lambda device: step, device="cpu")
    upright = np.rot90(ramp(), turn[0] // 90)
    assert difference(seen[0][0], upright[:, ::-1] if turn[1:] else upright).mean() < 2.5
    assert [seconds for _, seconds in seen] == pytest.approx(np.arange(12) / 25)
    assert difference(rgb("out.mp4"), rgb("in.mp4")).mean() < 2.5


@pytest.mark.parametrize("size", [(33, 47), (33, 48), (32, 47), (1, 1)])
def test_odd_sizes(size):
    film("in.webm", [ramp(*size)] * 3)
    for result in ("out.mp4", "out.webm"):
        succeeds("blur", "in.webm", result, "--sigma", 0, "--quality", 90)
        assert difference(rgb(result), rgb("in.webm")).mean() < 3


@pytest.mark.parametrize(
    ("pixels", "tags"),
    [
        ("yuv420p", {}),
        ("yuv420p", {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1}),
        ("yuv444p", {"colorspace": 1, "color_range": 2}),
        ("yuv420p10le", {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "color_range": 1}),
    ],
)
def test_colours_depth_and_pixel_shape_do_not_drift(pixels, tags):
    film("in.mp4", pixels=pixels, sample_aspect_ratio=Fraction(4, 3), **tags)
    succeeds("blur", "in.mp4", "out.mp4", "--sigma", 0, "--quality", 100)
    before, after = frames_of("in.mp4")[3], frames_of("out.mp4")[3]
    assert after.format.name == before.format.name
    assert {tag: getattr(after, tag) for tag in tags} == tags
    drift = after.to_ndarray().astype(float) - before.to_ndarray()
    assert abs(drift.mean()) < 0.3 and np.abs(drift).mean() < 1
    with av.open("out.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@pytest.mark.parametrize("name", ["in.mp4", "in.avi"])
def test_a_title_that_is_not_utf8_is_kept(folder, name):
    path, title = folder / film(name), "Été !".encode("latin-1")
    path.write_bytes(path.read_bytes().replace("Été".encode(), title))
    succeeds("blur", name, "out.mkv")
    assert title in (folder / "out.mkv").read_bytes()


def test_run_writes_a_mask(folder, device):
    (folder / "f.py").write_text(
        "import tilewise as tw\n@tw.stencil\ndef red(img, level):\n    return img[0, 0][0] > level"
    )
    film("in.mp4")
    succeeds("run", "f.py:red", "in.mp4", "out.mp4", "--set", "level=128", "--device", device)
    assert (rgb("out.mp4")[:, :, :16] < 8).all() and (rgb("out.mp4")[:, :, 40:] > 247).all()


def test_run_says_what_a_video_cannot_hold_and_then_spares_its_input(folder):
    (folder / "f.py").write_text("import tilewise as tw\nf = tw.fuse(lambda img: img * 2.0)")
    before = (folder / film("in.mp4", [ramp() // 2, ramp(), ramp() // 2])).read_bytes()
    assert "--range 0 255 clips" in fails("run", "f.py:f", "in.mp4", "in.mp4")
    succeeds("run", "f.py:f", "in.mp4", "out.mp4", "--range", 0, 510)
    assert difference(rgb("out.mp4"), rgb("in.mp4")).mean() < 2
    assert (folder / "in.mp4").read_bytes() == before
    succeeds("run", "f.py:f", "in.mp4", "in.mp4", "--set", "dtype=uint8")


def test_a_function_for_8_bits_asks_for_that_depth(folder):
    function = "tw.fuse(lambda img: img + 20, dtype='uint8')"
    (folder / "f.py").write_text(f"import tilewise as tw\nf = {function}")
    film("in.mp4", [ramp()] * 3, pixels="yuv420p10le")
    assert "--depth 8" in fails("run", "f.py:f", "in.mp4", "out.mp4")
    succeeds("run", "f.py:f", "in.mp4", "out.mp4", "--depth", 8)
    assert difference(rgb("out.mp4"), rgb("in.mp4") + 20).mean() < 2


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.avi"])
def test_a_cut_video_is_refused(folder, name):
    film(name, list(noise((50, 32, 32, 3))))
    with av.open(name) as container:
        between_packets = list(container.demux())[20].pos
    data = (folder / name).read_bytes()
    for size in (0, 10, len(data) // 2, between_packets):
        (folder / name).write_bytes(data[:size])
        line = fails("blur", name, "out.mp4")
        assert name in line and ("truncated" if size else "empty") in line
        assert [each.name for each in folder.iterdir()] == [name]


def test_what_cannot_be_done_leaves_the_old_file(folder):
    film("in.mp4", list(noise((30, 32, 32, 3))), sound="aac")
    succeeds("blur", "in.mp4", "out.mp4")  # compiles, before the disk fills
    tw.imwrite("in.png", ramp())
    (folder / "list.mp4").write_text("ffconcat version 1.0\nfile in.mp4\n")
    before = {each: each.read_bytes() for each in folder.iterdir()}
    assert "a video's name" in fails("blur", "in.mp4", "in.png")
    assert "an image's name" in fails("blur", "in.png", "out.mp4")
    assert "not a video" in fails("blur", "list.mp4", "out.mp4")
    assert "none.mp4: No such file" in fails("blur", "none.mp4", "out.mp4")
    assert "limit" in fails("blur", "in.mp4", "out.mp4", "--max-pixels", 100)
    for limit in (2000, len(before[folder / "out.mp4"]) - 300):  # x264's sizes vary a little
        with file_size_limit(limit):
            assert "out.mp4: File too large" in fails("blur", "in.mp4", "out.mp4")
    assert {each: each.read_bytes() for each in folder.iterdir()} == before


def test_an_unordered_stage_takes_several_items_and_the_next_sees_them_in_order():
    seen, second_is_done = [], threading.Event()

    def overtaken(item):
        assert item or second_is_done.wait(30)
        second_is_done.set()
        return item

    run_pipeline(iter(range(20)), [overtaken, seen.append], 4, unordered=[overtaken])
    assert seen == list(range(20))


def test_stages_run_at_once_on_a_bounded_number_of_items():
    made, finished, together = [], [], threading.Barrier(2, timeout=30)

    def items():
        for item in range(100):
            made.append(item)
            assert len(made) - len(finished) <= 4
            yield item

    def meeting_at(wanted):
        return lambda item: (item == wanted and together.wait(), item)[1]

    run_pipeline(items(), [meeting_at(51), meeting_at(50)], 4, finished.append)
    assert finished == list(range(100))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_stops_every_stage(error):
    def stage(item):
        if item == 5:
            raise error

    with pytest.raises(error):
        run_pipeline(iter(range(10**9)), [int, stage], 4)
    assert not [each for each in threading.enumerate() if each.name.startswith("tilewise-stage")]


def test_a_ferry_reuses_a_buffer_only_once_it_is_free(target):
    ferry = PinnedCopier(target)
    trip = lambda value: ferry.fetch(tw.asarray(ferry.send(np.full((4, 4), value)), target))  # noqa: E731
    kept = trip(1)[1:]
    addresses = {trip(value).ctypes.data for value in range(2, 9)}
    assert (kept == 1).all() and (target == "cpu" or len(addresses) == 1)


def remux(source, result, shift=0.0, **options):
    with av.open(source) as old, av.open(result, "w", container_options=options) as new:
        copies = [new.add_stream_from_template(each, opaque=True) for each in old.streams]
        for packet in filter(lambda packet: packet.size, old.demux()):
            ticks = round(shift / packet.time_base)
            packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
            packet.stream = copies[packet.stream.index]
            new.mux(packet)


@pytest.mark.parametrize(
    "how", [{"shift": -0.2}, {"shift": 3.0}, {"movflags": "frag_keyframe+empty_moov"}]
)
def test_trimmed_delayed_and_fragmented_videos(how):
    remux(film("first.mp4", sound="aac"), "in.mp4", **how)
    succeeds("blur", "in.mp4", "out.mp4")
    times = [frame.time for frame in frames_of("in.mp4")]
    assert [frame.time for frame in frames_of("out.mp4")] == pytest.approx(times, abs=1e-3)
    assert sound_of("out.mp4")[-1] == sound_of("in.mp4")[-1]


@pytest.mark.parametrize("pixels", ["bgr0", "gray", "gray16le", "yuv411p", "yuva420p", "gbrp10le"])
def test_other_pixel_formats(pixels):
    with av.open("in.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=56, height=40, pix_fmt=pixels)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(ramp())), *stream.encode()])
    succeeds(
        "blur", "in.mkv", "out.mkv", "--sigma", 0, "--quality", 100, "--codec", "h264", "--depth", 8
    )
    assert difference(rgb("out.mkv"), rgb("in.mkv")).mean() < 2.5
