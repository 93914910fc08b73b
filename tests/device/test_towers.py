import pytest
import torch
import transformers as hf

from raypool.encoders.transformers_backend import TransformersBackend
from raypool.media.rows import compare
from tests.support.towers import FAMILIES, SIZED, TEXT, save


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("family", [*FAMILIES, "idefics3", "smolvlm"])
def test_every_tower_is_captured_in_cuda_graphs(family, dtype, tmp_path):
    if family in FAMILIES:
        save(family, tmp_path)
    else:
        text = {"model_type": "llama", **TEXT}
        config = hf.AutoConfig.for_model(family, vision_config=SIZED, text_config=text)
        hf.AutoModel.from_config(config).save_pretrained(tmp_path)
    backend = TransformersBackend(str(tmp_path), dtype=dtype)
    backend.build("")
    assert backend.graph_status().graphs == "ready", backend.graph_status().eager_reason

    images = [torch.randn(tiles, *backend.tile_shape) for tiles in (1, 2)]
    graphed = backend.forward_batch(images, 4 * backend.runner.tile_cost)
    compare(graphed, [backend.forward_batch([image], None)[0] for image in images])
    assert backend.graph_status().graph_runs == 1


@pytest.mark.cuda
def test_a_tower_that_sleeps_leaves_the_gpu_and_wakes_with_its_graphs(tmp_path):
    save("vit", tmp_path)
    (backend := TransformersBackend(str(tmp_path))).build("")
    images, bucket = [torch.randn(1, *backend.tile_shape)], backend.runner.tile_cost
    before, held = backend.forward_batch(images, bucket), torch.cuda.memory_allocated()

    backend.give_up_memory()
    assert torch.cuda.memory_allocated() <= held - backend.weight_bytes()
    backend.take_back_memory()

    compare(backend.forward_batch(images, bucket), before)
    assert backend.graph_status().graph_runs == 1
