"""Each family's tower on vLLM's CUDA graphs, against its eager form."""

from contextlib import closing

import pytest
import torch

from raypool import Config, Media
from raypool.encoders.registry import resolve
from raypool.encoders.runner import BatchRunner
from raypool.media.rows import compare, relative_error
from tests.gpu.conftest import tiny
from tests.support.checkpoints import FAMILIES, WITH_SOUND
from tests.support.clips import sound
from tests.support.prompts import picture
from tests.support.servers import ONE_TILE, SMOLVLM

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

GRAPHED = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm4v"]
GRAPHED += ["qwen2_5_vl", "gemma3", "gemma4", "mistral3", "lighton_ocr", SMOLVLM]
SMALL, WIDE, TALL = (96, 64), (416, 160), (128, 352)


def built(family, folder):
    args = {"dtype": "bfloat16", "max_model_len": 2048, "max_num_batched_tokens": 2048}
    if family == SMOLVLM:
        config = {"model": family, "processor": ONE_TILE, "router": {"buckets": [64, 128]}}
        args["hf_overrides"] = {"vision_config": {"num_hidden_layers": 1}}  # the demo runs all 12
    else:
        config = {"model": tiny(family, folder), "router": {"buckets": [80, 336]}}
    return closing(BatchRunner(resolve(Config(**config, engine={"args": args}))).backend)


def items_of(backend, *sizes):
    """As they reach the tower, and their costs."""
    return prepared(backend, [Media(picture(n, size)) for n, size in enumerate(sizes)])


def sounds_of(backend, *lengths_s):
    files = [sound(n, seconds) for n, seconds in enumerate(lengths_s)]
    return prepared(backend, [Media(file, modality="audio") for file in files])


def prepared(backend, media):
    images = [*map(backend.preprocess, media)]
    pieces = [backend.pack_item(image.item, image.cost).pieces for image in images]
    return backend.unpack_items([piece for own in pieces for piece in own]), images


def assert_equals_eager(backend, items, images):
    rows = backend.forward_batch(items, max(backend.buckets))
    eager = [backend.forward_batch([item], None)[0] for item in items]
    compare(rows, eager)
    assert sum(map(len, rows)) == sum(image.cost for image in images)
    torch.cuda.synchronize()  # as an encoder does before it lets its items go
    return rows


@pytest.mark.parametrize("family", GRAPHED)
def test_graphs_give_the_eager_towers_rows(family, tmp_path):
    with built(family, tmp_path) as backend:
        assert backend.graph_status().graphs == "ready", backend.graph_status().eager_reason
        pair = items_of(backend, WIDE, TALL)
        backend.forward_batch(pair[0], max(backend.buckets))  # which eager may answer, as a check
        small = items_of(backend, SMALL)
        backend.forward_batch(small[0], max(backend.buckets))
        before = backend.graph_status().graph_runs

        (first,) = assert_equals_eager(backend, *small)
        wide, _ = assert_equals_eager(backend, *pair)
        (again,) = assert_equals_eager(backend, *small)

        status = backend.graph_status()
        assert (status.graphs, status.graph_runs) == ("ready", before + 3), status.eager_reason
        assert again.equal(first) and relative_error(wide[:4], first[:4]) > 0.05


def test_qwen3_omni_has_graphs_for_its_audio_and_runs_its_images_eagerly(tmp_path):
    with built("qwen3_omni", tmp_path) as backend:
        assert backend.graph_status().graphs == "ready", backend.graph_status().eager_reason
        pair, short = sounds_of(backend, 10.5, 2), sounds_of(backend, 1.5)
        for items, _ in (pair, short):  # which eager may answer, as a check
            backend.forward_batch(items, max(backend.buckets))
        before = backend.graph_status().graph_runs

        (first,) = assert_equals_eager(backend, *short)
        _, other = assert_equals_eager(backend, *pair)
        (image,) = assert_equals_eager(backend, *items_of(backend, SMALL))
        (again,) = assert_equals_eager(backend, *short)

        status = backend.graph_status()
        assert (status.graphs, status.graph_runs) == ("ready", before + 3), status.eager_reason
        assert again.equal(first) and relative_error(other[:4], first[:4]) > 0.05
        assert first.shape[1] == image.shape[1] == backend.width


def test_padded_images_that_fit_no_graph_keep_their_own_rows(tmp_path):
    """Their own 325 rows would fit the top bucket. With Gemma 4's padding, they do not."""
    with built("gemma4", tmp_path) as backend:
        items, images = items_of(backend, *[WIDE] * 5)
        assert sum(image.cost for image in images) <= max(backend.buckets)
        assert_equals_eager(backend, items, images)
        assert (backend.graph_status().graphs, backend.graph_status().graph_runs) == ("ready", 0)


@pytest.mark.parametrize("family", sorted({*FAMILIES, *WITH_SOUND} - {*GRAPHED, "qwen3_omni"}))
def test_any_other_family_says_why_it_runs_eagerly(family, tmp_path):
    with built(family, tmp_path) as backend:
        status = backend.graph_status()
    assert status.graphs == "off" and "graph" in status.eager_reason, status
