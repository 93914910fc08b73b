import torch
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
)

from raypool.encoders.vllm.processor.layouts import ProcessorSpans, pack
from raypool.protocol.media import Layout


def test_stored_metadata_does_not_depend_on_the_order_of_an_items_fields():
    """vLLM builds an item from a set of names, whose order follows the process's hash seed."""

    def stored(*names):
        field = MultiModalBatchedField(keep_on_cpu=True)
        item = {name: MultiModalFieldElem(torch.tensor(len(name)), field) for name in names}
        layout = Layout(1, pack(MultiModalKwargsItem(item), []))
        return ProcessorSpans(None).stored_metadata(layout)

    assert stored("num_patches", "token_id") == stored("token_id", "num_patches") != stored("a")
