"""Frames that are resized as they are decoded, against those that the processor resizes itself."""

import tracemalloc
from functools import partial

import pytest
from PIL import Image

from raypool import BadRequestError, Config, Media
from raypool.config import MediaConfig
from raypool.encoders.vllm.processor.clips import ClipProcessor
from raypool.encoders.vllm.processor.decoders import Decoders
from raypool.encoders.vllm.processor.layouts import MediaProcessor, ProcessorSpans
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import build
from tests.support.clips import frames, listed, video

pytestmark = pytest.mark.slow
LARGE = (1000, 600)
FRAME_BYTES = 3 * LARGE[0] * LARGE[1]
H264 = {"format": "mov", "codec": "h264"}
OTHERS = ("qwen2_5_vl", "internvl", "llava_onevision", "qwen2_5_omni")


@pytest.fixture(
    scope="module",
    params=["qwen3_vl", *(pytest.param(each, marks=pytest.mark.extended) for each in OTHERS)],
)
def model(request, tmp_path_factory):
    return model_config(Config(model=build(request.param, tmp_path_factory.mktemp("models"))))


@pytest.fixture(scope="module")
def qwen3(qwen):
    return model_config(Config(model=qwen))


def media(file, pixels=None, sampling=(), **settings):
    size = {"size": {"shortest_edge": 4096, "longest_edge": pixels}} if pixels else {}
    return Media(file, modality="video", sampling=dict(sampling), processor_kwargs=size | settings)


def assert_as_from_whole_frames(model, clip):
    """Under a limit that those would pass."""
    whole = Decoders(MediaProcessor(model).processor.info, MediaConfig())(clip)
    processor = ClipProcessor(model, MediaConfig(max_decoded_size=whole.media[0].nbytes - 1))
    item, layout = processor(clip)
    expected, expected_layout = processor.processor(whole, clip.processor_kwargs, "video")
    describe = ProcessorSpans(processor.processor.processor).describe
    assert item == expected and describe(layout) == describe(expected_layout)
    return whole.media[0]


@pytest.mark.parametrize(
    "kind", [{}, {"fps": 6}, {"rotation": 90}], ids=["every frame", "sampled", "rotated"]
)
def test_the_pixels_and_the_layout_are_the_same_bit_for_bit(model, kind):
    file = video(frames(range(13), LARGE), **H264, **kind)
    assert_as_from_whole_frames(model, media(file, 100_000 * ("Qwen" in model.architecture)))


@pytest.mark.parametrize("settings", [{"resample": 1}, {"videos_kwargs": None}], ids=str)
def test_a_requests_own_settings_hold(qwen3, settings):
    assert_as_from_whole_frames(
        qwen3, media(video(frames(range(4), LARGE), **H264), 100_000, **settings)
    )


def test_a_file_of_one_frame_is_served(model):
    processor = ClipProcessor(model, MediaConfig())
    lone, layout = processor(media(video(frames([1]))))
    still, _ = processor(media(video(frames([1, 1]))))
    pixels = lone["pixel_values_videos"].data
    assert layout.cost and pixels.equal(still["pixel_values_videos"].data[: len(pixels)])


def test_frames_that_the_processor_would_enlarge_past_the_limit_are_refused(qwen3):
    processor = ClipProcessor(qwen3, MediaConfig(max_decoded_size=1_000_000))
    for file in (
        video(frames(range(4))),
        listed(frames(range(4))),
    ):
        assert processor(media(file))[1].cost
        with pytest.raises(BadRequestError, match=r"media\.max_decoded_size"):
            processor(media(file, size={"shortest_edge": 10**6, "longest_edge": 10**7}))


def test_a_header_that_counts_too_many_frames_does_not_leave_the_others_too_small(qwen3):
    file = video(frames(range(13), LARGE), format="avi", codec="mjpeg")
    count_at = file.index(b"vidsMJPG") + 32
    file = file[:count_at] + (14).to_bytes(4, "little") + file[count_at + 4 :]
    assert len(assert_as_from_whole_frames(qwen3, media(file, 1_200_000))) == 13


def test_listed_frames_shrink_to_the_same_pixels(qwen3):
    assert_as_from_whole_frames(qwen3, media(listed(frames(range(5), LARGE)), 100_000))


@pytest.mark.parametrize("form", [partial(video, **H264), listed], ids=["a file", "a list"])
def test_a_long_clip_holds_one_frame_at_its_full_size(qwen3, form):
    processor = ClipProcessor(qwen3, MediaConfig())
    clip = media(form([Image.new("RGB", LARGE, "teal")] * 100), 500_000)
    processor(clip)  # which loads what it needs
    tracemalloc.start()
    try:
        processor(clip)
        assert FRAME_BYTES < tracemalloc.get_traced_memory()[1] < 5 * FRAME_BYTES
    finally:
        tracemalloc.stop()


def test_frames_that_stay_too_large_are_refused_before_one_is_read(qwen3, monkeypatch):
    monkeypatch.setattr("raypool.media.display.Display.__call__", None)
    processor = ClipProcessor(qwen3, MediaConfig(max_decoded_size=100_000))
    with pytest.raises(BadRequestError, match=r"4 sampled frames exceed media\.max_decoded_size"):
        processor(media(video(frames(range(4), LARGE), **H264), 500_000))
