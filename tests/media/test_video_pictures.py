"""A video keeps its kind of codec, its depth, its alpha, its fields and its levels."""

from pathlib import Path

import av
import numpy as np
import pytest
from av.codec.context import Flags
from scipy import ndimage

import tilewise as tw
from tests.support.films import (
    as_rgb,
    codecs_in,
    decoded,
    function,
    interlaced,
    make,
    making,
    planes,
    random,
    smooth,
)  # fmt: skip
from tests.support.samples import difference, fails, loses, ramp, succeeds
from tilewise.media.video.pipeline import transcode
from tilewise.media.video.side_data import is_top_first

FIELDS = Flags.interlaced_dct | Flags.interlaced_me | Flags.global_header
QUIET = {"x265-params": "log-level=none"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(name):
    return [(frame.format.name, [p.tolist() for p in planes(frame)]) for frame in decoded(name)]


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "size"),
    [
        ("a.mkv", "ffv1", "yuv420p", (48, 64)),
        ("a.mkv", "ffv1", "yuv420p", (33, 47)),
        ("a.mkv", "ffv1", "yuv410p", (33, 47)),
        ("a.mkv", "ffv1", "yuv444p16le", (48, 64)),
        ("a.mkv", "ffv1", "yuva420p", (48, 64)),
        ("a.mkv", "ffv1", "gbrp12le", (48, 64)),
        ("a.avi", "ffv1", "gray16le", (48, 64)),
        ("a.avi", "utvideo", "yuv420p", (48, 64)),
        ("a.avi", "rawvideo", "yuv420p", (48, 64)),
        ("a.y4m", "rawvideo", "yuv420p", (48, 64)),
        ("a.mp4", "libx264", "yuv420p", (48, 64)),
        ("a.mp4", "libx264", "yuv422p10le", (48, 64)),
    ],
)
def test_lossless_video_keeps_every_bit_even_outside_16_to_235(name, codec, pixels, size):
    before = contents(make(name, codec, random(pixels, 2, *size), {"qp": "0"}))
    kinds = codecs_in(name)
    succeeds("blur", name, name, "--sigma", 0)
    assert contents(name) == before
    succeeds("run", function("img[0, 0]"), name, name)
    assert (contents(name), codecs_in(name)) == (before, kinds)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a.mov", "qtrle", "rgb24"),
        ("a.mov", "png", "rgb48be"),
        ("a.mkv", "ffv1", "bgr0"),
        ("a.avi", "rawvideo", "bgr24"),
        ("a.mov", "rawvideo", "uyvy422"),
        ("a.mkv", "libx264rgb", "rgb24"),
    ],
)
def test_packed_formats_keep_every_bit(name, codec, pixels):
    planar = {"rgb48be": "gbrp16le", "uyvy422": "yuv422p"}.get(pixels, "gbrp")
    make(name, codec, [each.reformat(format=pixels) for each in random(planar)], {"qp": "0"})
    before, kinds = decoded(name), codecs_in(name)
    succeeds("blur", name, name, "--sigma", 0)
    assert codecs_in(name) == kinds
    for old, new in zip(before, decoded(name), strict=True):
        assert new.format.name == old.format.name
        assert np.array_equal(*(planes(each.reformat(format=planar))[0] for each in (old, new)))


def test_what_lies_past_white_is_blurred_like_the_rest():
    frames = random("yuv420p")
    for frame in frames:
        planes(frame)[0][:] = 236 + planes(frame)[0] % 20
    succeeds("blur", make("a.mkv", "ffv1", frames), "b.mkv")
    expected = ndimage.gaussian_filter(planes(frames[0])[0].astype(float), 2)
    assert difference(planes(decoded("b.mkv")[0])[0], expected).max() < 0.6


def test_what_a_function_paints_over_leaves_no_trace():
    frames = random("yuv420p")
    for frame in frames:
        planes(frame)[0][:] |= 128
    succeeds("run", function("img[0, 0] // 256"), make("a.mkv", "ffv1", frames), "b.mkv")
    assert [set(each.flat) for each in planes(decoded("b.mkv")[0])] == [{16}, {128}, {128}]


def test_a_constant_border_is_black():
    make("a.mkv", "ffv1", smooth())
    succeeds("blur", "a.mkv", "b.mkv", "--mode", "constant")
    assert difference(as_rgb("b.mkv"), tw.gaussian(as_rgb("a.mkv"), 2, mode="constant")).mean() < 3


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "options"),
    [
        ("a.mov", "prores_ks", "yuv422p10le", {"profile": "lt"}),
        ("a.mov", "prores_ks", "yuv422p10le", {"profile": "hq"}),
        ("a.mxf", "dnxhd", "yuv422p", {"profile": "dnxhr_sq"}),
        ("a.mp4", "libx265", "yuv420p12le", QUIET),
        ("a.mp4", "libsvtav1", "yuv420p10le", {}),
        ("a.webm", "libvpx", "yuv420p", {}),
        ("a.avi", "mjpeg", "yuvj422p", {}),
        ("a.mp4", "mpeg4", "yuv420p", {}),
        ("a.mpg", "mpeg2video", "yuv420p", {}),
        ("a.wmv", "wmv2", "yuv420p", {}),
        ("a.ogv", "libvpx", "yuv420p", {}),
        *((f"a.{end}", "libx264", "yuv420p", {}) for end in ("flv", "3gp", "nut", "h264", "m2ts")),
    ],
)
def test_a_video_keeps_its_codec_profile_and_pixel_format(name, codec, pixels, options):
    def kind():
        with av.open(name) as container:
            return codecs_in(name), container.streams.video[0].profile, decoded(name)[0].format.name

    make(name, codec, smooth(pixels, 4, 128, 256), options)
    before, expected = kind(), tw.gaussian(as_rgb(name), 2)
    succeeds("blur", name, name)
    assert kind() == before
    assert difference(as_rgb(name), expected).mean() < 2.5


def test_any_video_that_pyav_opens_is_read():
    make("a.rm", "rv20", smooth())
    succeeds("blur", "a.rm", "b.mp4", "--sigma", 0)
    assert difference(as_rgb("b.mp4"), as_rgb("a.rm")).mean() < 2.5
    assert "a video's name must end in" in fails("blur", "b.mp4", "c.rm")
    Path("notes.txt").write_text("Some words.\n" * 400)
    assert "no video track" in fails("blur", "notes.txt", "b.mp4")


def test_another_container_gets_a_codec_of_the_same_kind_or_names_the_loss():
    make("a.avi", "huffyuv", random("yuv422p"))
    succeeds("blur", "a.avi", "b.mkv", "--sigma", 0)
    assert contents("b.mkv") == contents("a.avi")
    assert "becomes prores" in loses("blur", "a.avi", "b.mov")
    assert loses("blur", "a.avi", "b.mp4") == "the lossless codec, huffyuv, which becomes h264"
    succeeds("blur", "a.avi", "b.mp4", "--codec", "h264")


def test_an_encoder_that_refuses_the_size_gives_way_to_one_of_its_kind():
    make("a.mov", "dnxhd", smooth("yuv422p", 2, 128, 256), {"profile": "dnxhr_hq"})
    transcode(
        Path("a.mov"), Path("b.mov"), lambda _: lambda frame, _: frame[::2, ::2], device="cpu"
    )
    assert codecs_in("b.mov") == ["prores"]
    assert difference(as_rgb("b.mov"), as_rgb("a.mov")[:, ::2, ::2]).mean() < 3


def test_codec_and_depth_are_obeyed_or_refused():
    make("a.mkv", "ffv1", smooth("yuv420p12le"))
    assert "12 bits, which becomes 10" in loses("blur", "a.mkv", "b.mp4")
    succeeds("blur", "a.mkv", "b.mp4", "--codec", "hevc")
    assert decoded("b.mp4")[0].format.name == "yuv420p12le"
    succeeds("blur", "a.mkv", "b.mp4", "--codec", "h264", "--depth", 8, "--sigma", 0)
    assert decoded("b.mp4")[0].format.name == "yuv420p"
    assert difference(as_rgb("b.mp4"), as_rgb("a.mkv")).mean() < 2.5
    assert "--depth 16" in fails("blur", "a.mkv", "b.mp4", "--depth", 16)
    assert "--depth is at most 16" in fails("blur", "a.mkv", "b.mp4", "--depth", 32)
    assert "--codec takes h264" in fails("blur", "a.mkv", "b.mp4", "--codec", "aac")
    assert "another --codec" in fails("blur", "a.mkv", "b.webm", "--codec", "h264")
    assert "left as it was" in fails("blur", "a.mkv", "a.mkv", "--codec", "h264")


def test_full_range_is_narrowed_for_a_codec_without_it():
    succeeds("blur", make("a.avi", "mjpeg", smooth("yuvj420p")), "b.mpg", "--sigma", 0)
    assert difference(as_rgb("b.mpg"), as_rgb("a.avi")).mean() < 2.5


def test_ten_bits_reach_webm():
    succeeds("blur", make("a.mp4", "libx264", smooth("yuv420p10le")), "b.webm")
    assert decoded("b.webm")[0].format.name == "yuv420p10le"


def test_a_grey_video_that_is_given_colour_keeps_it():
    make("a.mkv", "ffv1", random("gray"))
    succeeds("run", function("[img[0, 0][0], img[0, 0][0] // 2, 0]"), "a.mkv", "b.mkv")
    grey = planes(decoded("a.mkv")[0])[0]
    assert np.array_equal(as_rgb("b.mkv")[0], np.dstack([grey, grey // 2, 0 * grey]))


def half_clear(pixels):
    """Red, beside green that cannot be seen."""
    picture = np.zeros((48, 64, 4), np.uint8)
    picture[:, :32], picture[:, 32:] = (200, 0, 0, 255), (0, 255, 0, 0)
    frame = av.VideoFrame.from_ndarray(picture, "rgba")
    return [frame.reformat(format=pixels, dst_color_range=1, interpolation="POINT") for _ in "ab"]


@pytest.mark.parametrize("codec", ["libvpx-vp9", "libvpx"])
def test_webm_keeps_its_alpha(codec, device):
    make("a.webm", codec, half_clear("yuva420p"), {"auto-alt-ref": "0", "crf": "4", "b": "1M"})
    expected = ndimage.gaussian_filter1d(as_rgb("a.webm", "rgba", codec)[..., 3] * 1.0, 2, axis=2)
    succeeds("blur", "a.webm", "a.webm", "--quality", 95, "--device", device)
    after = as_rgb("a.webm", "rgba", codec)
    assert difference(after[..., 3], expected).max() < 4
    assert difference(after[:, :, :34, :3], np.full((2, 48, 34, 3), (200, 0, 0))).max() < 16


def test_alpha_goes_to_a_codec_that_holds_it_or_is_a_loss():
    make("a.webm", "libvpx-vp9", half_clear("yuva420p"))
    succeeds("blur", "a.webm", "b.mov", "--sigma", 0)
    assert codecs_in("b.mov") == ["prores"]
    assert as_rgb("b.mov", "rgba")[0, 20, [8, 56], 3].tolist() == [255, 0]
    assert "the transparency" in loses("blur", "a.webm", "b.mp4", "--sigma", 0)
    assert as_rgb("b.mp4")[:, :, 40:].max() < 8
    succeeds("blur", make("opaque.mkv", "ffv1", smooth("yuva420p")), "b.mp4", "--codec", "hevc")


def combed(pixels, order, height=48, width=64):
    frames = [av.VideoFrame(width, height, pixels) for _ in range(8)]
    for frame in frames:
        for plane in planes(frame):
            scale = 1 << (frame.format.components[0].bits - 8)
            plane[::2], plane[1::2] = 100 * scale, 150 * scale
    return [interlaced(each, order) if order else each for each in frames]


def field_order(name):
    return {f.interlaced_frame and ("tff" if is_top_first(f) else "bff") for f in decoded(name)}


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "order", "size"),
    [
        ("a.mp4", "libx264", "yuv420p", "tff", (48, 64)),
        ("a.ts", "libx264", "yuv420p", "bff", (48, 64)),
        ("a.mpg", "mpeg2video", "yuv420p", "tff", (48, 64)),
        ("a.mov", "prores_ks", "yuv422p10le", "bff", (48, 64)),
        ("a.mkv", "ffv1", "yuv420p", "tff", (34, 64)),
        ("a.dv", "dvvideo", "yuv420p", "bff", (576, 720)),
    ],
)
def test_fields_stay_flagged_and_apart(name, codec, pixels, order, size):
    settings = (
        {"flags": FIELDS}
        if name[2:] in ("mp4", "mov", "mkv")
        else {"flags": FIELDS & ~Flags.global_header}
    )
    make(name, codec, combed(pixels, order, *size), **settings)
    before = decoded(name)
    succeeds("blur", name, name)
    assert field_order(name) == {order}
    for old, new in zip(before, decoded(name), strict=True):
        assert all(
            difference(*pair).mean() < 2 for pair in zip(planes(old), planes(new), strict=True)
        )


def test_fields_that_only_the_container_declares():
    make("a.mkv", "libvpx-vp9", combed("yuv420p", None), field_order=5)
    succeeds("blur", "a.mkv", "b.mp4", "--codec", "h264")
    assert field_order("b.mp4") == {"bff"}
    assert difference(planes(decoded("b.mp4")[0])[0], planes(decoded("a.mkv")[0])[0]).mean() < 2
    assert "the interlacing flag" in loses("blur", "a.mkv", "b.hevc", "--codec", "hevc")


def test_a_window_on_a_field_keeps_its_shape():
    frame = combed("yuv420p", None)[0]
    y, x = np.mgrid[:48, :64]
    planes(frame)[0][:] = 40 + 180 * np.exp(-((y - 24) ** 2 + (x - 32) ** 2) / 50)
    expected = ndimage.gaussian_filter(planes(frame)[0] * 1.0, 4)
    succeeds("blur", make("a.mkv", "ffv1", [interlaced(frame, "tff")]), "b.mkv", "--sigma", 4)
    assert difference(planes(decoded("b.mkv")[0])[0], expected).max() < 2.5


def hdr(name):
    sides = decoded(name)[0].side_data
    display = np.frombuffer(sides["MASTERING_DISPLAY_METADATA"], np.int32)
    light = np.frombuffer(sides["CONTENT_LIGHT_LEVEL"], np.int32)
    return [*(display[:20:2] / display[1:20:2]), *light, decoded(name)[0].color_trc]


@pytest.mark.parametrize(
    "result", [("a.mp4",), ("b.mkv",), ("b.ts",), ("b.mp4", "--codec", "h264"), ("b.webm",)]
)
def test_hdr10_keeps_its_mastering_data(result):
    display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    options = {"x265-params": f"log-level=none:master-display={display}:max-cll=900,400"}
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 16}
    before = hdr(make("a.mp4", "libx265", smooth("yuv420p10le", 4, 64, 64), options, **tags))
    succeeds("blur", "a.mp4", *result)
    assert hdr(result[0]) == pytest.approx(before, abs=1e-4)
    assert "HDR mastering data" in loses("blur", result[0], "c.mkv", "--codec", "ffv1")


def test_a_stereoscopic_layout_is_kept():
    with making("a.mkv", "libx264", smooth()) as (container, _):
        container.streams[0].metadata["stereo_mode"] = "left_right"
    succeeds("blur", "a.mkv", "a.mkv")
    assert "STEREO3D" in decoded("a.mkv")[0].side_data


def test_closed_captions_are_kept():
    make("plain.h264", "libx264", smooth(), {"g": "1"})
    payload = b"\xb5\x001GA94\x03\xc1\xff\xfcHi\xff"  # ATSC A/53, with one pair of characters
    message = b"\0\0\1\6\4" + bytes([len(payload)]) + payload + b"\x80"
    data = Path("plain.h264").read_bytes()
    Path("a.h264").write_bytes(data.replace(b"\0\0\1\x65", message + b"\0\0\1\x65"))
    succeeds("blur", "a.h264", "b.mp4")
    assert [bytes(each.side_data["A53_CC"]) for each in decoded("b.mp4")] == [b"\xfcHi"] * 4
    assert loses("blur", "a.h264", "b.webm") == "the closed captions"


def test_where_rotation_has_no_place_the_frames_are_turned():
    with making("a.mp4", "libx264", smooth(count=1), sample_aspect_ratio=2) as (container, _):
        container.streams[0].set_display_rotation(90)
    succeeds("blur", "a.mp4", "b.ts", "--sigma", 0)
    assert difference(as_rgb("b.ts")[0], np.rot90(ramp(48, 64))).mean() < 4
    with av.open("b.ts") as container:
        assert container.streams.video[0].sample_aspect_ratio == 0.5
