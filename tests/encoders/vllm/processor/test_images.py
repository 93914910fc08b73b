"""Images that are very large or very narrow."""

import pytest
import torch
from PIL import Image

from raypool import BadRequestError, Config, Media
from raypool.encoders.vllm.processor import images
from raypool.encoders.vllm.processor.layouts import MediaProcessor, ProcessorSpans
from raypool.media.samples import noise, png
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import FAMILIES, build

pytestmark = pytest.mark.slow
OTHERS = [pytest.param(each, marks=pytest.mark.extended) for each in FAMILIES if each != "qwen3_vl"]


def processor_of(family, folder):
    return MediaProcessor(model_config(Config(model=build(family, folder))))


@pytest.mark.parametrize("family", ["qwen3_vl", *OTHERS])
def test_a_large_image_goes_as_a_tensor_and_gives_the_same_input(family, tmp_path, monkeypatch):
    processor, image, given = processor_of(family, tmp_path), noise((1203, 701)), []
    monkeypatch.setattr(images, "_LARGE_PIXELS", 500_000)
    monkeypatch.setattr("raypool.media.strips._STRIP_PIXELS", 100_000)

    def watched(image, settings, **options):
        given.append(image)
        return processor(image, settings, **options)

    item, layout = images.process_image(watched, Media(png(image)))

    expected, expected_layout = processor(image)
    describe = ProcessorSpans(processor.processor).describe
    assert item == expected and describe(layout) == describe(expected_layout)
    assert isinstance(given[-1], torch.Tensor)


def test_a_narrow_image_is_refused_before_it_is_enlarged_past_the_limit(tmp_path):
    processor = processor_of("llava", tmp_path)  # which scales the shorter side to 112

    def process(width):
        return images.process_image(processor, Media(png(Image.new("RGB", (width, 8))), 10**6))

    assert process(600)[1].cost
    with pytest.raises(BadRequestError, match="would enlarge it to 9,800 x 112 pixels"):
        process(700)
