import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import mistral_common
import pytest
import transformers as hf

from raypool import Config, ConfigError
from raypool.encoders.registry import resolve
from raypool.encoders.runner import BatchRunner
from tests.support.servers import SMOLVLM, TEXT_MODEL

pytestmark = pytest.mark.slow


def assert_refused(model, reason, **args):
    with pytest.raises(ConfigError, match=f"cannot be served: .*{reason}"):
        resolve(Config(model=str(model), engine={"args": args}))


def test_a_text_only_model_needs_another_backend():
    assert_refused(TEXT_MODEL, "text-only, so set encoder.backend")


def test_a_misspelt_processor_key():
    with pytest.raises(ConfigError, match=r"processor\.do_image_spliting: .*'do_image_splitting'"):
        resolve(Config(model=SMOLVLM, processor={"do_image_spliting": False}))


def test_an_image_limit_of_0():
    assert_refused(
        SMOLVLM, "no `image`, `video` or `audio` input", limit_mm_per_prompt={"image": 0}
    )


def test_a_mistral_format_tokenizer(tmp_path):
    hf.AutoConfig.from_pretrained(TEXT_MODEL).save_pretrained(tmp_path)
    tekken = min((Path(mistral_common.__file__).parent / "data").glob("tekken*.json"))
    shutil.copy(tekken, tmp_path / "tekken.json")
    assert_refused(tmp_path, "Mistral-format tokenizer", tokenizer_mode="mistral")


@pytest.mark.extended
def test_vllms_transformers_backend():
    assert_refused(SMOLVLM, "Transformers backend .model_impl.", model_impl="transformers")


@pytest.mark.extended  # vLLM takes 10 s to inspect each new architecture
def test_cross_attention(tmp_path):
    hf.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(tmp_path)
    assert_refused(tmp_path, "cross-attention")


@pytest.mark.extended
def test_an_architecture_that_is_refused_by_name(tmp_path):
    architecture = "LlavaOnevision2ForConditionalGeneration"
    config = hf.AutoConfig.from_pretrained(TEXT_MODEL).to_dict() | {"architectures": [architecture]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(tmp_path, "each encoder would load all of it")


@pytest.mark.extended
def test_an_unknown_model_that_marks_no_language_model(qwen, monkeypatch):
    from vllm.model_executor.models.interfaces import SupportsMultiModal

    monkeypatch.setattr(SupportsMultiModal, "_mark_language_model", lambda *_: nullcontext())
    with pytest.raises(ConfigError, match="each encoder would load all of it"):
        BatchRunner(resolve(Config(model=qwen, encoder={"graphs": "off"})))
