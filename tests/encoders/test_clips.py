"""The `vllm` backend on clips: frames encode apart exactly, and layouts survive storage."""

from dataclasses import replace

import pytest
import torch

from raypool import BadRequestError, Config, ConfigError, Media
from raypool.encoders.registry import create_backend, resolve
from raypool.encoders.vllm.processor.frames import join_video
from raypool.encoders.vllm.processor.layouts import MediaProcessor, ProcessorSpans
from raypool.encoders.vllm.processor.tensors import restore, to_wire
from raypool.protocol.media import Tensors
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import build
from tests.support.clips import frames, sound, video_part

pytestmark = pytest.mark.slow
CASES = [("qwen3_vl", "video"), ("qwen2_audio", "audio")]
SPLIT = ("qwen2_5_vl", "internvl", "llava_onevision", "qwen2_5_omni", "qwen3_omni")
WHOLE = ("gemma4", "glm4v", "glm_ocr")
EXTENDED = [(family, "video") for family in (*SPLIT, *WHOLE)]
EXTENDED += [(family, "audio") for family in ("qwen2_5_omni", "qwen3_omni", "gemma4")]


@pytest.fixture(
    scope="module",
    params=[*CASES, *(pytest.param(case, marks=pytest.mark.extended) for case in EXTENDED)],
    ids="-".join,
)
def made(request, tmp_path_factory):
    """A backend, its spans, and one clip's item and layout."""
    family, modality = request.param
    config = Config(model=build(family, tmp_path_factory.mktemp("models")))
    backend = create_backend(resolve(config))
    file = video_part(frames(range(5)))["video_url"]["url"].encode()
    clip = backend.preprocess(Media(file if modality == "video" else sound(1), modality=modality))
    spans = ProcessorSpans(MediaProcessor(model_config(config)).processor)
    return backend, spans, clip.item, replace(clip.layout, modality=modality)


def test_a_videos_pieces_give_the_rows_of_the_whole_and_join_up_again(made):
    backend, spans, item, layout = made
    backend.buckets = ()
    backend.build(backend.model_id)
    pieces = backend.pack_item(item, layout.cost).pieces
    is_split = layout.modality == "video" and not backend.model_id.endswith(WHOLE)
    assert len(pieces) >= 3 if is_split else len(pieces) == 1
    (whole,) = backend.forward_batch([item], None)
    rows = backend.forward_batch(backend.unpack_items(pieces), None)
    assert whole.shape == (layout.cost, backend.width)
    torch.testing.assert_close(torch.cat(rows), whole, atol=1e-4, rtol=1e-4)
    if is_split:
        assert join_video([*map(restore, pieces)], spans.metadata(layout)) == item


def test_a_stored_layout_renders_as_it_did(made):
    backend, spans, _, layout = made
    restored = backend.restore_layout(spans.describe(layout))
    assert (restored.modality, spans.describe(restored)) == (
        layout.modality,
        spans.describe(layout),
    )


def test_supplied_tensors_must_render_to_their_span(made):
    backend, spans, item, layout = made
    tensors = Tensors(to_wire(item), span := tuple(spans.tokens(layout)), None, layout.modality)
    given, claimed = backend.preprocess_tensors(tensors)
    assert given.get_data().keys() == item.get_data().keys()
    assert spans.describe(claimed) == spans.describe(layout)
    with pytest.raises(BadRequestError, match="do not render to this span"):
        backend.preprocess_tensors(replace(tensors, span=span[1:]))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"engine": {"args": {"video_pruning_rate": 0.5}}}, "video_pruning_rate"),
        ({"processor": {"use_audio_in_video": True}}, "use_audio_in_video"),
    ],
)
def test_what_would_differ_from_stock_is_refused_by_name(qwen, settings, name):
    with pytest.raises(ConfigError, match=name):
        resolve(Config(model=qwen, **settings))


def test_the_pools_sampling_is_in_the_keys_of_clips_alone(qwen):
    args = {"media_io_kwargs": {"video": {"fps": 1}}}
    usual, slower = resolve(Config(model=qwen)), resolve(Config(model=qwen, engine={"args": args}))
    assert usual.fingerprint_for("image") == slower.fingerprint_for("image")
    assert usual.fingerprint_for("video") != slower.fingerprint_for("video")


def test_other_backends_take_only_images(qwen):
    config = Config(model=qwen, encoder={"backend": "tests.support.backends:QwenTower"})
    assert [*resolve(config).max_items] == ["image"]
