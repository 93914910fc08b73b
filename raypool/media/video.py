"""Reads a video file with FFmpeg. Frame times come from the packets, and not from the header."""

from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from math import inf

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from raypool.config import MediaConfig
from raypool.errors import BadRequestError
from raypool.media.containers import (
    BROADCAST_FORMATS,
    PACKETS_BETWEEN_CHECKS,
    TimeSpan,
    check_length,
    longest_pause_s,
    open_container,
    played_track,
)
from raypool.media.decode import Media
from raypool.media.display import Display, has_alpha
from raypool.media.framing import has_broken_framing
from raypool.media.joined import split_joined
from raypool.media.timeline import Frame, Timeline, check_frame_size

_UNTIMED_FORMATS = ("avi", "asf")
"""These formats record when a packet is decoded, and not when its frame is shown."""
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own decoders ignore the alpha channel of a WebM file."""
_CONCEALING_CODECS = ("h264", "mpeg1video", "mpeg2video", "mpeg4")
"""These codecs conceal errors, and flag the frame as corrupt. Other codecs must be told to
raise."""
_MAX_SILENT_PACKETS = 2
"""Even an intact file may have packets that give no frame, such as second fields and hidden
reference frames."""
_LOOKED_AT = 32
_MAX_PACKETS = 1 << 22
_REMEDY = "To use the rest, set `frame_recovery` in media_io_kwargs.video"
_HIDDEN, _SKIPPED = -1, -2
"""The frame numbers given to packets that are not shown. A hidden packet is still decoded, because
later frames need it."""


class VideoFile:
    """A `VideoSource` for the video track that a player shows."""

    def __init__(self, media: Media, limits: MediaConfig) -> None:
        """Raises if the file is cut short or exceeds a limit. Only the first frame is decoded."""
        self._media, self._limits = media, limits
        self._recovers = bool(media.sampling.get("frame_recovery"))
        if (count := len(split_joined(media.data))) > 1:
            raise BadRequestError(f"it is {count} files put end to end; send each as a video")
        with open_container(media.data) as container:
            track = _track(container)
            self._is_first_track = track is container.streams.video[0]
            check_frame_size(track.codec_context.width, track.codec_context.height, limits)
            self._format, pixel_ratio = container.format.name, track.sample_aspect_ratio
            self.timeline, self._numbers = _read_times(media, container, track, limits)
        if not self._recovers and has_broken_framing(media.data, self._format):
            raise BadRequestError(f"the file is damaged: a stretch of it is lost. {_REMEDY}")
        check_length(self.timeline.seconds, limits)
        with closing(self._decode()) as decoded:
            _, first = next(decoded, (0, None))
        if first is None:
            raise BadRequestError("the file is damaged: none of its frames decodes")
        # Screen recorders write 32-bit AVI files, and leave the fourth byte of each pixel at 0.
        is_padding = self._format == "avi" and not first.to_ndarray(format="rgba")[..., 3].any()
        self._display = Display(first, pixel_ratio, None if is_padding else media.decoding.in_rgb())
        self.size = self._display.size
        self.has_alpha = has_alpha(first)
        check_frame_size(*self.size, limits)

    @property
    def is_plain(self) -> bool:
        """Whether a simple decoder, which seeks and counts frames, would give the same pictures.

        The answer covers only the frames that have been decoded so far.
        """
        can_seek = self._format not in BROADCAST_FORMATS
        finds_frames = self._is_first_track and can_seek and self.timeline.is_even
        return finds_frames and self._display.is_plain

    def look_through(self) -> None:
        """Decode every frame and convert a sample of them, to reveal damage or transparency."""
        last = len(self.timeline.first_ticks) - 1
        for _ in self.frames([*range(0, last, 1 + last // _LOOKED_AT), last]):
            pass

    def frames(self, numbers: Sequence[int]) -> Iterator[Frame]:
        with closing(self._decode()) as decoded:
            shown, ahead = next(decoded), None
            for wanted in numbers:
                while shown[0] < wanted and (ahead := ahead or next(decoded, None)):
                    if ahead[0] > wanted:
                        break
                    shown, ahead = ahead, None
                if abs(wanted - shown[0]) > _MAX_SILENT_PACKETS:
                    self._on_damage(wanted)
                yield self._display(shown[1])

    def _decode(self) -> Generator[tuple[int, av.VideoFrame], None, None]:
        """Every frame that decodes, with its number, in the order in which they are shown."""
        with open_container(self._media.data) as container:
            track = _track(container)
            decoder = _decoder(track, self._limits)
            is_counted = self._format in _UNTIMED_FORMATS and track.codec_context.has_b_frames
            number = -1
            for packet in self._numbered(container, track):
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    self._on_damage(number + 1)
                    continue
                for frame in frames:
                    self._media.on_frame()
                    if frame.pts == _HIDDEN:
                        continue
                    number = number + 1 if is_counted or frame.pts is None else frame.pts
                    if frame.is_corrupt:
                        self._on_damage(number)
                    yield number, frame

    def _numbered(
        self, container: InputContainer, track: av.VideoStream
    ) -> Iterator[av.Packet | None]:
        """Yield each packet with its frame's number as `pts`, and then `None` to flush."""
        packets = (packet for packet in container.demux(track) if packet.size)
        for packet, number in zip(packets, self._numbers, strict=False):
            if number != _SKIPPED:
                packet.pts = int(number)
                yield packet
        yield None

    def _on_damage(self, number: int) -> None:
        if not self._recovers:
            ticks = self.timeline.first_ticks
            at_s = ticks[min(number, len(ticks) - 1)] / self.timeline.rate
            cause = f"frames near {at_s:.1f} s do not decode"
            raise BadRequestError(f"the file is damaged: {cause}. {_REMEDY}")


def _track(container: InputContainer) -> av.VideoStream:
    cover = av.stream.Disposition.attached_pic  # an album's cover is a video track too
    tracks = [track for track in container.streams.video if not track.disposition & cover]
    moving = [track for track in tracks if track.frames != 1]  # an AVIF sequence also has a still
    return played_track(moving or tracks, "video")


def _decoder(track: av.VideoStream, limits: MediaConfig) -> av.VideoCodecContext:
    decoder, name = track.codec_context, track.codec_context.name
    tags = {key.lower(): value for key, value in track.metadata.items()}
    if tags.get("alpha_mode") == "1" and name in _ALPHA_DECODERS:
        decoder = av.Codec(_ALPHA_DECODERS[name]).create("video")
    decoder.thread_type = "AUTO"
    # The frame size may grow midway, so the decoder needs a limit too. The limit is doubled because
    # FFmpeg also counts the padding of a frame's rows.
    max_pixels = 2 * min(limits.max_image_pixels, limits.max_frame_pixels)
    decoder.options["max_pixels"] = str(min(max_pixels, 2**31 - 1))
    if name not in _CONCEALING_CODECS:
        decoder.options["err_detect"] = "crccheck+explode"
    return decoder


def _read_times(
    media: Media, container: InputContainer, track: av.VideoStream, limits: MediaConfig
) -> tuple[Timeline, NDArray[np.int64]]:
    """The track's timeline, and the number of each packet's frame. This decodes nothing."""
    span, unit_s = TimeSpan(), float(track.time_base or 0)
    max_pause_s = longest_pause_s(container.format.name)
    times, keyframes, hidden = array("d"), array("q"), array("q")
    shift_s, latest_s, end_s = 0.0, -inf, -inf
    for packet in container.demux():
        span.add(packet)
        if packet.stream is not track or not packet.size:
            continue
        stamp = packet.dts if packet.pts is None else packet.pts
        at_s = max(0, end_s) if stamp is None else stamp * unit_s + shift_s
        # Where recordings were joined, the clock starts again at a keyframe.
        has_jumped = latest_s > -inf and not latest_s <= at_s <= end_s + max_pause_s
        if has_jumped and packet.is_keyframe and not packet.is_discard:
            mean_gap_s = (latest_s - times[0]) / max(1, len(times) - 1)
            resumes_s = max(end_s, latest_s + mean_gap_s)  # a packet may not say how long it lasts
            shift_s += resumes_s - at_s
            at_s = resumes_s
        if packet.is_keyframe:
            keyframes.append(len(times))
        if packet.is_discard:  # an edit list hides the frame, as after a cut without re-encoding
            hidden.append(len(times))
        elif at_s >= latest_s:
            latest_s, end_s = at_s, at_s + (packet.duration or 0) * unit_s
        times.append(at_s)
        if len(times) % PACKETS_BETWEEN_CHECKS == 0:
            media.on_frame()
            check_length(at_s - times[0], limits)
            if len(times) > _MAX_PACKETS:
                raise BadRequestError(f"the file has more than {_MAX_PACKETS:,} frames")
    span.check_whole(media.data, container)

    # A piece of a stream may begin with frames that refer to what came before it.
    seconds, numbers = np.array(times), np.zeros(len(times), np.int64)
    numbers[np.array(hidden)] = _HIDDEN
    if keyframes:
        first, second = (*keyframes[:2], len(times))[:2]
        numbers[:first] = _SKIPPED
        numbers[:second][seconds[:second] < seconds[first]] = _SKIPPED
    (shown,) = np.nonzero(numbers == 0)
    if not len(shown):
        raise BadRequestError("the file's video track has no frames")
    shown = shown[np.argsort(seconds[shown], kind="stable")]
    numbers[shown] = np.arange(len(shown))
    stated_rate = float(track.average_rate or track.guessed_rate or 0)
    return Timeline.fit(seconds[shown], end_s, stated_rate), numbers
