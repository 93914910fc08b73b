"""One video in many forms. Each form must give the frames and times that a player shows."""

import random
import struct
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from raypool import BadRequestError, Media
from raypool.config import MediaConfig
from raypool.media.animation import Animation, needs_pillow
from raypool.media.video import VideoFile
from tests.support.recordings import animation, packet_spans, record, scene, with_tracks

SCENES = [scene(number) for number in range(30)]
EVEN = [*range(0, 3000, 100)], 3000
FORMS = {
    "MP4": partial(record, encoder={"bf": "0"}),
    "MP4 in fragments": partial(
        record, muxer={"movflags": "frag_keyframe"}, encoder={"g": "4", "bf": "0"}
    ),
    "HEVC in MKV": partial(record, format="matroska", codec="libx265"),
    "MKV that states a wrong rate": partial(record, format="matroska", stated_rate=1000),
    "a browser's WebM": partial(record, format="webm", codec="libvpx", muxer={"live": "1"}),
    "VP9": partial(record, format="webm", codec="libvpx-vp9"),
    "GIF": partial(animation, format="GIF"),
    "APNG": partial(animation, format="PNG"),
    "WebP": partial(animation, format="WEBP"),
}
# These do not record how long the last frame lasts, or when B-frames are shown.
EVEN_FORMS = {
    "MP4 with B-frames": record,
    "MPEG-TS": partial(record, format="mpegts", encoder={"g": "5"}),
    "FLV": partial(record, format="flv"),
    "H.264 in AVI": partial(record, format="avi"),
    "MPEG-4 in AVI": partial(record, format="avi", codec="mpeg4", encoder={"bf": "2"}),
}


def open_video(file, **sampling):
    media = Media(file, modality="video", sampling=sampling)
    return (Animation if needs_pillow(file) else VideoFile)(media, MediaConfig())


def all_frames(file, **sampling):
    video = open_video(file, **sampling)
    return [*video.frames(range(len(video.timeline.first_ticks)))]


def is_like(frame, image):
    """Closer than any two scenes are. The edges of lossy colours may be off."""
    difference = np.abs(frame.astype(int) - np.asarray(image))
    return np.median(difference) <= 5 and difference.mean() < 8


def assert_shows(file, images, times_ms, end_ms, tolerance_s=0.005):
    timeline, found = open_video(file).timeline, all_frames(file)
    assert len(found) == len(images) and all(map(is_like, found, images))
    times_s = (np.array(times_ms) - times_ms[0]) / 1000
    assert timeline.first_ticks / timeline.rate == pytest.approx(times_s, abs=tolerance_s)
    assert timeline.seconds == pytest.approx((end_ms - times_ms[0]) / 1000, abs=tolerance_s)


def test_the_check_tells_scenes_apart():
    assert not is_like(np.asarray(SCENES[3]), SCENES[4])
    assert not is_like(np.asarray(SCENES[3]), ImageOps.mirror(SCENES[3]))


@pytest.mark.parametrize("form", FORMS | EVEN_FORMS)
def test_an_even_video_has_one_tick_for_each_frame(form):
    file = (FORMS | EVEN_FORMS)[form](SCENES, *EVEN)
    assert_shows(file, SCENES, *EVEN)
    assert open_video(file).timeline.is_even


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    form=st.sampled_from(sorted(FORMS)),
    step_ms=st.sampled_from([20, 40, 100, 500]),
    steps=st.lists(st.sampled_from([1, 1, 1, 2, 3, 25]), min_size=2, max_size=12),
)
def test_every_form_gives_each_frame_at_its_time(form, step_ms, steps):
    *times_ms, end_ms = np.cumsum([0, *steps, 1]).dot(step_ms).tolist()
    images = SCENES[: len(times_ms)]
    file = FORMS[form](images, times_ms, end_ms)
    timeline = open_video(file).timeline
    assert all(map(is_like, all_frames(file), images))
    assert timeline.first_ticks / timeline.rate * 1000 == pytest.approx(times_ms, abs=50.001)
    assert timeline.frames_at([0, timeline.length - 1]) == [0, len(images) - 1]


@pytest.mark.parametrize("form", ["MP4", "VP9", "GIF", "APNG", "WebP"])
def test_pauses_are_held_even_at_the_end(form):
    times_ms, end_ms = [0, 6000, 6100, 6200, 7000], 10_000
    assert_shows(FORMS[form](SCENES[:5], times_ms, end_ms), SCENES[:5], times_ms, end_ms)


def test_a_browsers_recording_states_no_rate_and_has_uneven_times():
    jitter = random.Random(0)
    times_ms = [0, *(33 * n + jitter.randint(-12, 12) for n in range(1, 30))]
    file = FORMS["a browser's WebM"](SCENES, times_ms, 1000, stated_rate=1000)
    assert_shows(file, SCENES, times_ms, 1000, tolerance_s=0.05)


@pytest.mark.parametrize("form", ["MPEG-TS", "a browser's WebM"])
def test_joined_recordings_play_one_after_the_other(form):
    write, half = (FORMS | EVEN_FORMS)[form], (EVEN[0][:15], 1500)
    assert_shows(write(SCENES[:15], *half) + write(SCENES[15:], *half), SCENES, *EVEN)


def test_joined_mp4_files_are_refused():
    with pytest.raises(BadRequestError, match="2 files put end to end"):
        open_video(2 * record(SCENES, *EVEN))


def test_a_piece_of_a_broadcast_begins_at_its_first_keyframe():
    file = record(SCENES, *EVEN, "mpegts", encoder={"g": "10", "sc_threshold": "0"})
    piece = file[len(file) // 6 // 188 * 188 :]
    assert_shows(piece, SCENES[10:], EVEN[0][10:], 3000)


def test_frames_that_an_edit_list_hides_are_not_shown():
    times_ms = [at - 500 for at in EVEN[0]]
    assert_shows(record(SCENES, times_ms, 2500), SCENES[5:], times_ms[5:], 2500)


def test_a_middle_that_an_edit_list_leaves_out_is_no_pause():
    muxer = {"video_track_timescale": "1000", "movie_timescale": "1000"}
    file = bytearray(
        record(SCENES, *EVEN, muxer=muxer, encoder={"g": "15", "bf": "0", "sc_threshold": "0"})
    )
    at = file.rindex(b"elst") + 8  # the number of edits, and then each one's length, start and rate
    file[at : at + 16] = struct.pack(">7I", 2, 500, 0, 1 << 16, 500, 2400, 1 << 16)
    for box in (b"moov", b"trak", b"edts", b"elst"):
        start = file.rindex(box) - 4
        struct.pack_into(">I", file, start, struct.unpack_from(">I", file, start)[0] + 12)
    for box, offset in ((b"mvhd", 20), (b"tkhd", 24)):  # their lengths
        struct.pack_into(">I", file, file.rindex(box) + offset, 1000)
    assert_shows(bytes(file), SCENES[:5] + SCENES[24:29], EVEN[0][:10], 1000)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_is_turned_and_mirrored_as_a_player_does(format, degrees, is_mirrored):
    file = record(SCENES[:1], [0], 100, format, display=(degrees, is_mirrored))
    turned = SCENES[0].rotate(degrees, expand=True)
    assert is_like(all_frames(file)[0], ImageOps.mirror(turned) if is_mirrored else turned)


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("stored_width", [48, 128])
def test_pixels_that_are_not_square_are_stretched(stored_width, degrees):
    stored, ratio = SCENES[0].resize((stored_width, 64)), Fraction(96, stored_width)
    file = record([stored], [0], 100, pixel_ratio=ratio, display=(degrees, False))
    assert is_like(all_frames(file)[0], SCENES[0].rotate(degrees, expand=True))


def test_a_frame_of_another_size_is_fitted_and_not_squeezed():
    write = partial(EVEN_FORMS["MPEG-TS"], times_ms=[0, 100], end_ms=200)
    narrow = scene(5, (32, 32))
    found = all_frames(write(SCENES[:2]) + write([narrow, narrow]))
    assert len(found) == 4 and is_like(found[3], ImageOps.pad(narrow, (96, 64)))


@pytest.mark.parametrize(
    "write",
    [
        partial(record, format="webm", codec="libvpx-vp9", pixels="yuva420p"),
        partial(record, format="webm", codec="libvpx", pixels="yuva420p"),
        partial(record, format="mov", codec="prores_ks", pixels="yuva444p10le"),
        partial(record, format="mov", codec="qtrle", pixels="argb"),
        *(FORMS[form] for form in ("GIF", "APNG", "WebP")),
        partial(animation, format="AVIF"),
    ],
    ids=["VP9", "VP8", "ProRes", "QuickTime RLE", "GIF", "APNG", "WebP", "AVIF"],
)
def test_what_is_transparent_is_white(write):
    def box(ground, width):
        image = Image.new("RGBA", (96, 64), ground)
        image.paste("black", (16, 16, 16 + width, 48))
        return image

    found = all_frames(write([box((0, 0, 0, 0), width) for width in (16, 48)], [0, 100], 200))
    assert is_like(found[0], box("white", 16).convert("RGB"))
    assert is_like(found[1], box("white", 48).convert("RGB"))


def test_the_unused_fourth_byte_of_an_avi_file_is_no_transparency():
    (image := SCENES[0].copy()).putalpha(0)
    file = record([image], [0], 100, "avi", "rawvideo", "bgra")
    assert is_like(all_frames(file)[0], SCENES[0])


@pytest.mark.parametrize("spoil", [bytes, random.Random(0).randbytes], ids=["zeros", "noise"])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"codec": "libx265"},
        {"format": "webm", "codec": "libvpx-vp9"},
        {"format": "avi", "codec": "mpeg4"},
        {"format": "avi", "codec": "mjpeg", "pixels": "yuvj420p"},
    ],
    ids=["H.264", "HEVC", "VP9", "MPEG-4", "MJPEG"],
)
def test_broken_frames_are_refused_unless_recovery_is_asked_for(form, spoil):
    file = bytearray(record(SCENES, *EVEN, **form, encoder={"g": "10"}))
    for start, end in packet_spans(bytes(file))[12:18]:
        file[start:end] = spoil(end - start)
    with pytest.raises(BadRequestError, match=r"damaged: frames near [01]\.\d s do not decode"):
        all_frames(bytes(file))
    found = all_frames(bytes(file), frame_recovery=True)
    assert len(found) == 30 and is_like(found[0], SCENES[0]) and is_like(found[25], SCENES[25])


@pytest.mark.parametrize("form", [("webm", "libvpx"), ("mpegts", "libx264")], ids=str)
def test_a_stretch_that_the_demuxer_would_skip_is_no_pause(form):
    muxer = {"cluster_time_limit": "300"} if "webm" in form else {}
    whole = record(SCENES, *EVEN, *form, muxer=muxer, encoder={"g": "5"})
    fifth = len(whole) // 5
    file = whole[: 2 * fifth] + bytes(fifth) + whole[3 * fifth :]
    with pytest.raises(BadRequestError, match="a stretch of it is lost"):
        open_video(file)
    assert is_like(all_frames(file, frame_recovery=True)[-1], SCENES[-1])
    assert_shows(whole + bytes(fifth), SCENES, *EVEN)


@pytest.mark.parametrize("format", ["matroska", "mp4"])
def test_of_several_tracks_the_default_one_is_shown_and_no_other_is_guessed(format):
    files = [FORMS["MP4"](scenes, *EVEN) for scenes in (SCENES[::-1], SCENES)]
    assert_shows(second := with_tracks(files, [False, True], format), SCENES, *EVEN)
    assert not open_video(second).is_plain  # so what older releases stored for it is not served
    assert open_video(with_tracks(files, [True, False], format)).is_plain
    with pytest.raises(BadRequestError, match="2 video tracks, and does not mark exactly one"):
        open_video(with_tracks(files, [True, True], format))


def test_an_avif_sequence_is_more_than_its_still():
    assert_shows(animation(SCENES, *EVEN, "AVIF"), SCENES, *EVEN)


def test_an_avif_sequence_with_an_alpha_track_keeps_its_times():
    images = [each.convert("RGBA") for each in SCENES[:3]]
    for image in images:
        image.putpixel((0, 0), (0, 0, 0, 0))
    times = [0, 10, 700], 1000
    file = animation(images, *times, "AVIF")
    assert needs_pillow(file) and all(map(is_like, all_frames(file), SCENES))
    ours, opaque = (
        open_video(file).timeline,
        open_video(animation(SCENES[:3], *times, "AVIF")).timeline,
    )
    assert ours.seconds == pytest.approx(opaque.seconds) == pytest.approx(1, abs=0.02)
    assert [*ours.first_ticks] == [*opaque.first_ticks]


def test_a_webp_past_a_limit_is_refused_after_its_first_frame():
    decoded = []
    media = Media(
        FORMS["WebP"](SCENES, *EVEN), modality="video", on_frame=lambda: decoded.append(1)
    )
    with pytest.raises(BadRequestError, match=r"it lasts 3 s, and media\.max_clip_s is 2"):
        Animation(media, MediaConfig(max_clip_s=2))
    assert not decoded
