"""Each family's tensors and spans, on its real processor."""

import pytest
import torch
from transformers import AutoProcessor

from raypool import Config
from raypool.encoders.vllm.processor.layouts import MediaProcessor, ProcessorSpans
from raypool.encoders.vllm.processor.supplied import SuppliedTensors
from raypool.encoders.vllm.processor.tensors import joined, to_wire
from raypool.media.samples import noise
from raypool.protocol.media import Tensors
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import FAMILIES, build

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_survive_the_wire_and_equal_the_processors_in_transformers(family, tmp_path):
    model = model_config(Config(model=build(family, tmp_path)))
    processor, image = MediaProcessor(model), noise((300, 130))
    item, layout = processor(image)
    spans = ProcessorSpans(processor.processor)

    taken, claimed = SuppliedTensors(processor)(Tensors(to_wire(item), spans.tokens(layout)))

    assert taken == item
    assert spans.describe(claimed) == spans.describe(layout)
    assert sum(spans.describe(layout).mask) == layout.cost
    marker = processor.processor.dummy_inputs.get_dummy_text({"image": 1})
    theirs = AutoProcessor.from_pretrained(model.model)([image], marker, return_tensors="pt")
    torch.testing.assert_close(
        joined({"image": [item]}, model)["pixel_values"], theirs["pixel_values"]
    )
