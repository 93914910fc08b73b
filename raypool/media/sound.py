"""Decodes an audio file into its samples."""

from collections.abc import Iterator
from itertools import groupby
from math import inf
from typing import TypeAlias

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from raypool.config import MediaConfig
from raypool.errors import BadRequestError
from raypool.media.containers import (
    CLOCK_JUMP_S,
    PACKETS_BETWEEN_CHECKS,
    TimeSpan,
    check_length,
    longest_pause_s,
    open_container,
    played_track,
)
from raypool.media.framing import has_broken_framing
from raypool.media.joined import split_joined

Samples: TypeAlias = NDArray[np.float32]

_BYTES_PER_SAMPLE = 4
_SPECTROGRAM_BYTES_PER_S = 1_000_000
"""What Whisper's feature extractor, which most audio models use, holds for a second of audio."""
_ROUNDING_S = 0.01
_JITTER_S = 0.2
"""A gap between two frames that is shorter than this counts as clock jitter, not as silence."""
_UNFRAMED = ("mp3", "aac")
"""These formats do not separate tags from audio, so FFmpeg hands their tags to the decoder."""
_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")


def load_sound(file: bytes, limits: MediaConfig) -> tuple[Samples, int]:
    """Decode an audio file, and return its samples and their rate.

    The samples are the mean of the channels, from -1 to 1. If the rate changes within the file,
    everything is resampled to the first rate.
    """
    pieces = split_joined(file)
    _, rate = _measure_pieces(pieces, limits)
    chunks, count = [], 0
    for piece in pieces:
        with open_container(piece) as container:
            for chunk in _as_mono(_decode(container, piece), rate, container.format.name):
                chunks.append(chunk)
                count += len(chunk)
                _check_limits(count / rate, rate, limits)  # packets may understate their length
    if not count:
        raise BadRequestError("the file's audio track has no samples")
    return np.concatenate(chunks), rate


def measure_sound(file: bytes, limits: MediaConfig) -> tuple[float, int]:
    """An audio file's length in seconds and its first rate, from its packets."""
    return _measure_pieces(split_joined(file), limits)


def _measure_pieces(pieces: list[bytes], limits: MediaConfig) -> tuple[float, int]:
    measured = [_measure(piece, limits) for piece in pieces]
    seconds, rate = sum(seconds for seconds, _ in measured), measured[0][1]
    _check_limits(seconds, rate, limits)
    return seconds, rate


def plays_first_track(file: bytes) -> bool:
    with open_container(file) as container:
        return _track(container) is container.streams.audio[0]


def _measure(file: bytes, limits: MediaConfig) -> tuple[float, int]:
    """Measure one of the files that may be put end to end. Raises if data is missing."""
    with open_container(file) as container:
        track, span, seconds = _track(container), TimeSpan(), 0.0
        unit_s = float(track.time_base or 0)
        for number, packet in enumerate(container.demux(), 1):
            span.add(packet)
            if number % PACKETS_BETWEEN_CHECKS == 0:
                _check_limits(seconds, track.codec_context.sample_rate, limits)
            if packet.stream is track and packet.duration and not packet.is_discard:
                seconds += packet.duration * unit_s
        span.check_whole(file, container)
        # FLAC has no pauses, so any time without packets means that FFmpeg has skipped frames.
        has_hole = container.format.name == "flac" and span.seconds - seconds > _ROUNDING_S
        if has_hole or has_broken_framing(file, container.format.name):
            raise BadRequestError("the file is damaged: a stretch of it is lost")
        return seconds, track.codec_context.sample_rate


def _track(container: InputContainer) -> av.AudioStream:
    track = played_track(container.streams.audio, "audio")
    if not track.codec_context.sample_rate:
        raise BadRequestError("the file is damaged: its audio track has no sample rate")
    return track


def _check_limits(seconds: float, rate: int, limits: MediaConfig) -> None:
    check_length(seconds, limits)
    # The samples are held beside the chunks that they join, and then beside their spectrogram.
    samples = _BYTES_PER_SAMPLE * rate
    bytes_per_s = samples + max(samples, _SPECTROGRAM_BYTES_PER_S)
    if seconds * bytes_per_s > (limit := limits.max_decoded_size):
        raise BadRequestError(
            f"media.max_decoded_size ({limit.human_readable()}) has room for "
            f"{limit // bytes_per_s:,} s of this sound. Send it as several parts"
        )


def _decode(container: InputContainer, file: bytes) -> Iterator[av.AudioFrame]:
    """Yield the audio's frames.

    Raises if a packet does not decode, unless the packet is a tag, or lies before or after all of
    the audio.
    """
    track, seconds, has_hole = _track(container), 0.0, False
    decoder = _decoder(track, file)
    for packet in container.demux(track):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            # PCM fails to decode only where a stream ends in the middle of a sample.
            if container.format.name not in _UNFRAMED and not decoder.name.startswith("pcm_"):
                raise _damaged(seconds) from None
            has_hole |= seconds > 0 and not bytes(packet).startswith(_TAGS)
            continue
        # The MP3 decoder skips zeros before a frame, so a packet of mostly zeros means lost audio.
        if container.format.name == "mp3" and seconds:
            has_hole |= 2 * len(bytes(packet).lstrip(b"\0")) < packet.size
        for frame in frames:
            if has_hole:
                raise _damaged(seconds)
            seconds += frame.samples / frame.sample_rate
            yield frame


def _decoder(track: av.AudioStream, file: bytes) -> av.AudioCodecContext:
    decoder = track.codec_context
    if file.startswith(b"caff") and decoder.name == "alac":
        # The last packet already states its length without the padding. FFmpeg would subtract the
        # padding a second time.
        decoder.options["flags2"] = "+skip_manual"
    if file.startswith(b"RIFX") and decoder.name.endswith("le"):  # a big-endian WAV file
        decoder = av.Codec(decoder.name.removesuffix("le") + "be").create("audio")
        decoder.sample_rate, decoder.layout = track.sample_rate, track.layout
    return decoder


def _damaged(at_s: float) -> BadRequestError:
    return BadRequestError(f"the file is damaged: its sound does not decode at {at_s:.1f} s")


def _as_mono(frames: Iterator[av.AudioFrame], rate: int, format: str) -> Iterator[Samples]:
    """Resample the frames to `rate`, average their channels, and fill pauses with silence.

    A stream may change its rate or its channels midway. A resampler takes only one kind of frame,
    so each run of frames gets its own.
    """
    # `end_s` is when the samples so far end, by the file's clock, which may stamp frames in bursts.
    end_s = inf
    for _, run in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in run:
            start_s = end_s if frame.pts is None or not frame.time_base else frame.time
            if _JITTER_S < start_s - end_s <= longest_pause_s(format):
                # A recorder may write nothing during a silence. The broadcast zeros take no memory.
                yield np.broadcast_to(np.float32(0), round((start_s - end_s) * rate))
            if not end_s - CLOCK_JUMP_S <= start_s <= end_s + _JITTER_S:
                end_s = start_s
            end_s += frame.samples / frame.sample_rate
            frame.pts = None  # the timestamps may run backwards
            yield from map(_mean_of_channels, resampler.resample(frame))
        yield from map(_mean_of_channels, resampler.resample(None))


def _mean_of_channels(frame: av.AudioFrame) -> Samples:
    return frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1, dtype=np.float32)
