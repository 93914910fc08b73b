"""One sound in many forms. Each form must give the samples that were written."""

from io import BytesIO

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from raypool import BadRequestError
from raypool.config import MediaConfig
from raypool.media.sound import load_sound, plays_first_track
from tests.support.recordings import dub, packet_spans, tones, with_tracks

RATE = 48_000
WAVE = tones(0, 3, RATE)
LOSSLESS = [
    *(("wav", f"pcm_{kind}le") for kind in ("s16", "s24", "s32", "f32", "f64")),
    *((format, "pcm_s16be") for format in ("aiff", "au", "caf", "mov")),
    *((format, "flac") for format in ("flac", "ogg", "mp4", "matroska")),
    *(("matroska", "pcm_f32le"), ("w64", "pcm_s16le"), ("ipod", "alac"), ("caf", "alac")),
]
LOSSY = {
    "MP3": {"format": "mp3", "codec": "libmp3lame"},
    "MP3 from a pipe": {"format": "mp3", "codec": "libmp3lame", "write_xing": "0"},
    "MP3 with a tag at its end": {"format": "mp3", "codec": "libmp3lame", "write_id3v1": "1"},
    "MP3 without tags": {"format": "mp3", "codec": "libmp3lame", "id3v2_version": "0"},
    "Opus": {"format": "ogg", "codec": "libopus"},
    "Vorbis": {"format": "ogg", "codec": "vorbis", "layout": "stereo"},
    "a browser's WebM": {"format": "webm", "codec": "libopus", "live": "1"},
    "AAC": {"format": "adts", "codec": "aac"},
    "M4A": {"format": "ipod", "codec": "aac"},
}


def load(file, **limits):
    return load_sound(file, MediaConfig(**limits))


def pitches(samples, rate, count):
    """The loudest frequency in the middle of each of `count` equal stretches."""
    middles = (int((n + 0.5) / count * len(samples)) for n in range(count))
    windows = (samples[at - rate // 20 : at + rate // 20] for at in middles)
    return [10 * int(np.abs(np.fft.rfft(window)).argmax()) for window in windows]


def assert_sounds_like(file, wave, count=4):
    samples, rate = load(file)
    assert len(samples) / rate == pytest.approx(len(wave) / RATE, rel=0.05)
    assert samples.std() == pytest.approx(wave.std(), rel=0.1)
    assert pitches(samples, rate, count) == pytest.approx(pitches(wave, RATE, count), abs=10)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    form=st.sampled_from(LOSSLESS),
    layout=st.sampled_from(["mono", "stereo", "5.1", "7.1"]),
    rate=st.sampled_from([8000, 11_025, 16_000, 44_100]),
    seed=st.integers(0, 100),
)
def test_a_lossless_form_gives_the_very_samples(form, layout, rate, seed):
    if form[1] == "alac" and layout not in ("mono", "stereo"):  # it names its layouts otherwise
        layout = "stereo"
    samples, found_rate = load(dub(wave := tones(seed, 0.5, rate), rate, *form, layout))
    assert np.array_equal(samples, wave) and found_rate == rate


@pytest.mark.parametrize("form", LOSSY)
def test_a_lossy_form_gives_the_same_tones(form):
    assert_sounds_like(dub(WAVE, RATE, **LOSSY[form]), WAVE)


@pytest.mark.parametrize("form", ["WAV", "FLAC", *LOSSY])
def test_joined_files_are_heard_one_after_the_other(form):
    written = ({"WAV": {}, "FLAC": {"format": "flac", "codec": "flac"}} | LOSSY)[form]
    waves = [tones(seed, 3, RATE) for seed in range(3)]
    file = b"".join(dub(wave, RATE, **written) for wave in waves)
    assert_sounds_like(file, np.concatenate(waves), 12)


@pytest.mark.parametrize("form", [{}, LOSSY["MP3"], LOSSY["MP3 without tags"]], ids=str)
def test_joined_files_may_differ_in_rate_and_channels(form):
    file = dub(WAVE, RATE, **form) + dub(tones(1, 3, 32_000), 32_000, **form, layout="stereo")
    assert_sounds_like(file, np.concatenate([WAVE, tones(1, 3, RATE)]), 8)


@pytest.mark.parametrize("size", [0, 4096, 2_000_000_000, 0x7FFF_F000, 0xFFFF_FFFF])
def test_a_streamed_wav_is_read_to_its_end_whatever_length_it_states(size):
    file = bytearray(dub(WAVE, RATE))
    at = file.index(b"data") + 4
    file[4:8] = min(size + at - 4, 0xFFFF_FFFF).to_bytes(4, "little")
    file[at : at + 4] = size.to_bytes(4, "little")
    assert np.array_equal(load(bytes(file))[0], WAVE)


@pytest.mark.parametrize("samples", [16_383, 16_384])
def test_a_streamed_wav_may_end_within_a_sample(samples):
    file = dub(WAVE[:samples], RATE)
    at = file.index(b"data") + 4
    streamed = file[:4] + b"\xff" * 4 + file[8:at] + b"\xff" * 4 + file[at + 4 :] + b"\1"
    assert np.array_equal(load(streamed)[0], WAVE[:samples])


@pytest.mark.parametrize("format", ["wav", "mp3"])
def test_a_tag_after_the_sound_is_not_heard(format):
    file = dub(WAVE, RATE, **LOSSY["MP3"] if format == "mp3" else {})
    tag = b"APETAGEX" + b"A long comment. " * 200
    tagged, plain = load(file + tag)[0], load(file)[0]
    # An MP3 may keep its last frame's padding.
    assert np.array_equal(tagged[: len(plain)], plain) and len(tagged) - len(plain) < 1152
    assert format == "mp3" or len(tagged) == len(plain)


@pytest.mark.parametrize("form", ["MP3", "M4A"])
def test_a_hole_in_the_sound_is_refused(form):
    file = bytearray(dub(WAVE, RATE, **LOSSY[form]))
    for start, end in packet_spans(bytes(file))[60:65]:
        file[start:end] = bytes(end - start)
    with pytest.raises(BadRequestError, match=r"its sound does not decode at 1\.\d s"):
        load(bytes(file))


@pytest.mark.parametrize("form", [("flac", "flac"), ("ogg", "libopus"), ("webm", "libopus")])
def test_a_stretch_that_the_demuxer_would_skip_is_refused(form):
    file = bytearray(dub(np.tile(WAVE, 4), RATE, *form))
    fifth = len(file) // 5
    file[2 * fifth : 3 * fifth] = bytes(fifth)
    with pytest.raises(BadRequestError, match="the file is damaged"):
        load(bytes(file))


def test_a_big_endian_wav_gives_the_very_samples():
    soundfile.write(file := BytesIO(), WAVE, RATE, "FLOAT", format="WAV", endian="BIG")
    assert np.array_equal(load(file.getvalue())[0], WAVE)


def test_tags_and_padding_around_an_mp3_are_no_files_of_their_own():
    file = dub(WAVE, RATE, **LOSSY["MP3 without tags"])
    fields = b"\4\0\x10\0\0\0\x0c"
    tag = b"ID3" + fields + b"TIT2\0\0\0\2\0\0\0A" + b"3DI" + fields
    tagged = tag + bytes(100) + tag + file + tag + b"TAG" + bytes(125)
    assert np.array_equal(load(tagged)[0], load(file)[0])


def test_a_chunk_past_a_wavs_stated_size_is_not_heard():
    chunk = b"iXML" + (2000).to_bytes(4, "little") + b"<" * 2000
    assert np.array_equal(load(dub(WAVE, RATE) + chunk)[0], WAVE)


def test_joined_files_count_together_towards_the_limits():
    file = dub(WAVE, RATE)
    assert len(load(2 * file, max_clip_s=6)[0]) == 2 * len(WAVE)
    with pytest.raises(BadRequestError, match=r"it lasts 9 s, and media\.max_clip_s is 6"):
        load(3 * file, max_clip_s=6)


def with_a_pause(format, codec, pause_s):
    """A recorder that writes no packets for the silence after the first second."""
    return restamped(format, codec, lambda at_s: at_s + pause_s * (at_s >= 1))


def restamped(format, codec, new_time):
    with (
        av.open(BytesIO(dub(WAVE, RATE, format, codec))) as source,
        av.open(file := BytesIO(), "w", format) as target,
    ):
        track = target.add_stream_from_template(source.streams.audio[0])
        for packet in (each for each in source.demux() if each.size):
            at_s = new_time(packet.pts * packet.time_base)
            packet.pts = packet.dts = round(at_s / packet.time_base)
            packet.stream = track
            target.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("form", [("webm", "libopus"), ("matroska", "flac"), ("mp4", "aac")])
def test_a_pause_in_the_times_is_heard_as_silence(form):
    samples, rate = load(with_a_pause(*form, pause_s=2))
    assert len(samples) / rate == pytest.approx(5, abs=0.1)
    assert not samples[int(1.2 * rate) : int(2.9 * rate)].any() and samples[-rate:].std() > 0.3
    with pytest.raises(BadRequestError, match=r"media\.max_clip_s"):
        load(with_a_pause(*form, pause_s=20_000))


def test_packets_that_are_stamped_in_bursts_make_no_pause():
    file = restamped("matroska", "mp2", lambda at_s: at_s - max(0, at_s) % 0.48 * 0.95)
    assert_sounds_like(file, WAVE)


def test_a_wav_file_that_has_all_its_samples_may_overstate_its_own_size():
    file = dub(WAVE, RATE)
    assert np.array_equal(
        load(file[:4] + (2 * len(file)).to_bytes(4, "little") + file[8:])[0], WAVE
    )


def test_of_several_tracks_the_default_one_is_heard_and_no_other_is_guessed():
    files = dub(0 * WAVE, RATE), dub(WAVE, RATE)
    second = with_tracks(files, [False, True])
    assert np.array_equal(load_sound(second, MediaConfig())[0], WAVE)
    assert not plays_first_track(second) and plays_first_track(with_tracks(files, [True, False]))
    for defaults in ([True, True], [False, False]):
        with pytest.raises(BadRequestError, match="2 audio tracks, and does not mark exactly one"):
            load_sound(with_tracks(files, defaults), MediaConfig())
