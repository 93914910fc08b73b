"""Images that are processed one by one equal those that vLLM processes together in a prompt."""

import pickle

import pytest
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import ProcessorInputs, TimingContext

from raypool import Config
from raypool.encoders.pickling import dumps
from raypool.encoders.registry import create_backend, resolve
from raypool.encoders.vllm.processor.layouts import ProcessorSpans
from raypool.encoders.vllm.processor.tensors import restore
from raypool.media.decode import Media
from raypool.vllm_compat.args import model_config
from tests.support.crowds import deepseek_vl2, h2ovl, unlimited_ocr
from tests.support.prompts import picture

pytestmark = [pytest.mark.slow, pytest.mark.extended]

FILES = [picture(1, (1400, 500)), picture(2, (400, 900)), picture(3, (90, 60)), picture(4)]


@pytest.mark.parametrize(("family", "size"), [(h2ovl, 2), (deepseek_vl2, 3), (unlimited_ocr, 2)])
def test_each_count_of_images_equals_vllms_processor(family, size, tmp_path):
    config = Config(model=family(tmp_path), engine={"args": {"trust_remote_code": True}})
    resolved, model = resolve(config), model_config(config)
    assert resolved.crowd_size == size
    backend, stock = create_backend(resolved), MULTIMODAL_REGISTRY.create_processor(model)
    spans = ProcessorSpans(MULTIMODAL_REGISTRY.create_processor(model))

    def processed(file, among):
        result = backend.preprocess(Media(file, among=among))
        (piece,) = backend.pack_item(result.item, result.cost).pieces
        return restore(pickle.loads(dumps(piece))), result.layout

    for count in range(1, len(FILES) + 1):
        files, tokens = FILES[:count], stock.info.get_tokenizer().encode("See <image>" * count)
        images = stock.info.parse_mm_data({"image": [Media(file).image() for file in files]})
        expected = stock.apply(ProcessorInputs([*tokens], images), TimingContext(enabled=False))
        right, wrong = (size, 1) if count >= size else (1, size)

        items, layouts = zip(*(processed(file, right) for file in files), strict=True)
        prompt = spans.expand([*tokens], [(str(n), each) for n, each in enumerate(layouts)])

        assert prompt["prompt_token_ids"] == expected["prompt_token_ids"]
        assert prompt["mm_placeholders"] == expected["mm_placeholders"]
        assert [*items] == [*expected["mm_kwargs"]["image"]]
        assert processed(files[0], wrong)[0] != expected["mm_kwargs"]["image"][0]
