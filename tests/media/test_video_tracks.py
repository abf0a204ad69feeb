"""What a video holds beside its pictures is carried over, or named as lost."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.stream import Disposition

from tests.media.test_video import film
from tests.support.films import TICK, as_rgb, codecs_in, decoded, make, making, random, smooth, tone
from tests.support.samples import encoded, fails, loses, ramp, succeeds, tilewise


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_sound(name, codec, *arguments, count=25):
    with making(name, "libx264", smooth(count=count), {"g": "10"}) as (container, packets):
        packets += tone(container, codec, *arguments, seconds=count / 25)
    return name


def heard(name):
    """The pitch, the seconds and the channels."""
    with av.open(name) as container:
        frames = list(container.decode(audio=0))
        planar = av.AudioResampler("fltp")
        wave = np.hstack([f.to_ndarray()[0] for each in frames for f in planar.resample(each)])
    seconds = len(wave) / frames[0].rate
    return np.abs(np.fft.rfft(wave)).argmax() / seconds, seconds, frames[0].layout.nb_channels


@pytest.mark.parametrize(
    ("source", "sound", "result", "becomes"),
    [
        ("a.mp4", ("aac", "stereo", 44100), "b.webm", "opus"),
        ("a.mkv", ("ac3", "5.1(side)"), "b.webm", "opus"),
        ("a.mov", ("pcm_s16le", "mono"), "b.ts", "aac"),
        ("a.mp4", ("aac", "stereo"), "b.mpg", "ac3"),
        ("a.mkv", ("libopus", "stereo"), "b.mov", "aac"),
    ],
)
def test_sound_that_cannot_be_copied_is_converted(source, sound, result, becomes):
    assert f"encoded again as {becomes}" in loses("blur", with_sound(source, *sound), result)
    assert heard(result) == pytest.approx(heard(source), rel=0.05)


@pytest.mark.parametrize("end", ["mp4", "mov", "mkv", "avi", "flv", "nut", "wmv", "mxf", "m2ts"])
def test_sound_from_a_broadcast_reaches_each_container(end):
    succeeds("blur", with_sound("a.ts", "aac"), "a.ts")
    status, _, errors = tilewise("blur", "a.ts", f"b.{end}")
    assert status == 0, errors
    assert heard(f"b.{end}") == pytest.approx(heard("a.ts"), rel=0.06)
    assert len(decoded(f"b.{end}")) == 25


def test_pcm_without_a_layout_reaches_mp4():
    succeeds("blur", with_sound("a.avi", "pcm_s16le"), "b.mp4")
    assert heard("b.mp4") == heard("a.avi")


def test_no_audio_is_no_loss():
    succeeds("blur", with_sound("a.mp4", "aac"), "a.mp4", "--no-audio")
    assert codecs_in("a.mp4") == ["h264"]


@pytest.mark.parametrize("name", ["a.mov", "a.mp4"])
def test_a_phones_location_and_other_tags_are_kept(name):
    tags = {
        "com.apple.quicktime.location.ISO6709": "+48.8577+002.2950+035.000/",
        "com.apple.quicktime.model": "Phone 1",
        "creation_time": "2024-05-06T07:08:09.000000Z",
        "title": "Été",
    }
    with making(name, "libx264", smooth(), muxing={"movflags": "use_metadata_tags"}) as (made, _):
        made.metadata.update(tags)
    for _ in range(2):
        succeeds("blur", name, name)
    with av.open(name) as container:
        assert {key: container.metadata[key].partition(";")[0] for key in tags} == tags
    assert "com.apple.quicktime.location.iso6709" in loses("blur", name, "b.ts")


def test_tags_that_have_a_standard_place_stay_there():
    with making("a.mp4", "libx264", smooth()) as (container, _):
        container.metadata.update(title="A title", location="+48.8577+002.2950/")
    succeeds("blur", "a.mp4", "a.mp4")
    data = Path("a.mp4").read_bytes()
    assert b"\xa9nam" in data and b"loci" in data and b"mdta" not in data


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_chapters_and_timecode_are_kept(name):
    with making(name, "libx264", smooth()) as (container, _):
        container.streams[0].metadata["timecode"] = "01:00:00:00"
        container.set_chapters(
            [
                {
                    "id": i + 1,
                    "start": 2 * i,
                    "end": 2 * i + 2,
                    "time_base": TICK,
                    "metadata": {"title": t},
                }
                for i, t in enumerate(("One", "Two"))
            ]
        )
    succeeds("blur", name, name)
    with av.open(name) as container:
        starts = {c["metadata"]["title"]: c["start"] * c["time_base"] for c in container.chapters()}
        assert starts == {"One": 0, "Two": 2 * TICK}
        assert "01:00:00:00" in container.streams[0].metadata.values()
    assert "the chapters" in loses("blur", name, "b.ts")


def cues(name):
    with av.open(name) as container:
        (stream,) = container.streams.subtitles
        shown = [
            (float(packet.pts * packet.time_base), float(packet.duration * packet.time_base), text)
            for packet in container.demux(stream)
            if packet.size
            for cue in stream.decode(packet)
            if (text := cue.dialogue.decode())
        ]
        return stream.language, shown


def test_subtitles_are_copied_or_converted():
    with making("a.mkv", "libx264", smooth(count=25)) as (container, packets):
        stream = container.add_mux_stream("subrip", time_base=Fraction(1, 1000))
        stream.metadata["language"] = "fra"
        packet = av.Packet("Déjà vu".encode())
        packet.stream, packet.time_base = stream, Fraction(1, 1000)
        packet.pts, packet.dts, packet.duration = 200, 200, 500
        packets.append(packet)
    for source, result in (
        ("a.mkv",) * 2,
        ("a.mkv", "b.mp4"),
        ("b.mp4", "c.mkv"),
        ("a.mkv", "d.webm"),
    ):
        succeeds("blur", source, result)
        assert cues(result) == ("fra", [(0.2, 0.5, "Déjà vu")])
    assert loses("blur", "a.mkv", "b.avi") == "the subrip subtitle track 1"


def test_cover_art_and_attachments():
    def others(name):
        with av.open(name) as container:
            covers = [s for s in container.streams if s.disposition & Disposition.attached_pic]
            files = [each.data for each in container.streams.attachments]
            return [bytes(each) for each in container.demux(covers) if each.size], files

    cover = encoded(ramp(), "JPEG")
    with making("a.mkv", "libx264", smooth()) as (container, _):
        container.add_attachment("cover.jpg", "image/jpeg", cover)
        container.add_attachment("notes.txt", "text/plain", b"notes")
    succeeds("blur", "a.mkv", "a.mkv")
    assert others("a.mkv") == ([cover], [b"notes"])
    assert loses("blur", "a.mkv", "b.mp4") == "the attachment notes.txt"
    succeeds("blur", "b.mp4", "c.mkv")
    assert others("b.mp4") == others("c.mkv") == ([cover], [])
    assert loses("blur", "b.mp4", "d.ts") == "the cover art"


def test_a_second_video_track_is_named_and_its_file_is_spared():
    with making("a.mkv", "libx264", smooth()) as (container, packets):
        small = container.add_stream("mpeg4", 25, width=16, height=16)
        packets += [*small.encode(av.VideoFrame(16, 16)), *small.encode()]
    before = Path("a.mkv").read_bytes()
    assert loses("blur", "a.mkv", "b.mkv") == "the mpeg4 video track 1"
    assert as_rgb("b.mkv").shape == (4, 48, 64, 3)
    assert "the mpeg4 video track 1" in fails("blur", "a.mkv", "a.mkv")
    assert Path("a.mkv").read_bytes() == before


def test_a_track_of_data_is_copied():
    with making("a.ts", "libx264", smooth()) as (container, packets):
        packet = av.Packet(b"\x06\x0e\x2b\x34 position")
        packet.stream, packet.time_base = container.add_data_stream("klv"), TICK
        packet.pts = packet.dts = 0
        packets.append(packet)
    succeeds("blur", "a.ts", "a.ts")
    assert b"\x34 position" in Path("a.ts").read_bytes()
    assert "the klv data track 1" in loses("blur", "a.ts", "b.mkv")


def test_uneven_times_are_a_loss_where_there_is_no_place_for_them():
    film("a.mkv", times=[0, 30, 45, 200, 210, 333, 400, 401, 450, 460, 470, 500])
    assert "uneven times" in loses("blur", "a.mkv", "b.avi")
    assert len(decoded("b.avi")) == 12


def without_a_packet(**track):
    with making("a.ts", "libx264", random("yuv420p", 30), {"g": "10"}) as (container, packets):
        packets += tone(container, "aac", seconds=1.2)
    with av.open("a.ts") as container:
        cut = [each.pos for each in container.demux(**track) if each.pos][4] + 188
    data = Path("a.ts").read_bytes()
    Path("a.ts").write_bytes(data[:cut] + data[cut + 188 :])


@pytest.mark.parametrize("track", ["video", "audio"])
def test_a_missing_packet_spares_the_rest_of_a_recording(track):
    without_a_packet(**{track: 0})
    assert "damaged in the source" in loses("blur", "a.ts", "b.mp4")
    assert len(decoded("b.mp4")) == 30
    assert tilewise("motion", "a.ts")[0] == 0


def test_a_damaged_recording_is_not_replaced():
    without_a_packet(video=0)
    assert "left as it was" in fails("blur", "a.ts", "a.ts")


def test_a_frame_that_cannot_be_decoded_leaves_a_gap():
    make("a.mp4", "libx264", random("yuv420p", 30), {"g": "1"})
    with av.open("a.mp4") as container:
        start = list(container.demux())[10].pos
    data = bytearray(Path("a.mp4").read_bytes())
    data[start : start + 8] = b"\x7f" * 8
    Path("a.mp4").write_bytes(data)
    assert "first at 0.4 s" in loses("blur", "a.mp4", "b.mp4")
    assert [round(f.time * 25) for f in decoded("b.mp4")] == [*range(10), *range(11, 30)]


def test_recordings_joined_end_to_end():
    data = Path(with_sound("one.ts", "mp2")).read_bytes()
    Path("two.ts").write_bytes(data * 2)
    assert tilewise("blur", "two.ts", "b.mkv")[0] == 0
    times = np.array([each.time for each in decoded("b.mkv")])
    assert len(times) == 50 and np.diff(times).max() < 0.2
    with av.open("b.mkv") as container:
        *_, last = container.decode(audio=0)
    assert last.time == pytest.approx(times[-1], abs=0.06)


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv", "b.webm"])
def test_a_broadcast_starts_at_zero_in_another_container(name):
    with making("a.ts", "libx264", smooth(), muxing={"output_ts_offset": "50000"}) as (ts, packets):
        packets += tone(ts, "aac")
    assert tilewise("blur", "a.ts", name)[0] == 0
    with av.open(name) as container:
        assert all(abs(each.start_time * each.time_base) < 0.1 for each in container.streams)
    assert len(decoded(name)) == 4


def box(kind, data):
    return (8 + len(data)).to_bytes(4) + kind + data


def test_quicktimes_xmp_is_carried_where_editors_look_for_it():
    own = box(b"uuid", bytes.fromhex("be7acfcb97a942e89c71999491e3afac") + "<x>Zoë</x>".encode())
    path = Path(make("a.mp4", "libx264", smooth()))
    path.write_bytes(path.read_bytes() + own)
    succeeds("blur", "a.mp4", "a.mp4")
    assert path.read_bytes().count(b"<x>") == path.read_bytes().count(own) == 1
    assert "xmp" in loses("blur", "a.mp4", "b.avi")


def test_a_cameras_own_user_data_is_named():
    data = Path(make("a.mp4", "libx264", smooth())).read_bytes()
    start = data.rindex(b"moov") - 4
    for kind, status in ((b"WLOC", 0), (b"GPMF", 1)):
        added = box(b"udta", box(kind, b"\0\0\0\1\0\0\0\7"))
        Path("a.mp4").write_bytes(data[:start] + box(b"moov", data[start + 8 :] + added))
        outcome = tilewise("blur", "a.mp4", "a.mp4", "--overwrite")
        assert outcome[0] == status and ("user data GPMF" in outcome[2]) == status


def test_vp9s_alpha_is_kept_or_named_where_a_container_has_no_place_for_it():
    make("a.webm", "libvpx-vp9", random("yuva420p"))
    assert "transparency" in loses("blur", "a.webm", "b.ogv")
    assert "transparency" in loses("blur", "a.webm", "b.mp4", "--codec", "vp9")
    succeeds("blur", "a.webm", "b.nut")
    assert decoded("b.nut")[0].format.name == "yuva420p"
