import pickle

import torch
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

from raypool.encoders.vllm.processor.tensors import restore, shrink


def test_an_item_travels_small_and_arrives_whole():
    fields = {"pixels": torch.randint(256, (3, 128, 96)) / 255, "grid": torch.tensor([1, 8, 6])}
    elements = {k: MultiModalFieldElem(v, MultiModalBatchedField()) for k, v in fields.items()}

    sent = pickle.dumps(shrink(MultiModalKwargsItem(elements)))

    assert len(sent) < 1.2 * fields["pixels"].numel()
    torch.testing.assert_close(restore(pickle.loads(sent)).get_data(), fields, rtol=0, atol=0)
