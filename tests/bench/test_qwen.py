import pytest
import torch
import transformers as hf

from raypool import Config
from raypool.bench.qwen import with_random_8b

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    given = Config(model="random-8b", engine={"args": {"max_model_len": 4096}})
    return with_random_8b(given, tmp_path_factory.mktemp("8b"))


def test_the_random_model_has_as_many_parameters_as_qwen3_vl_8b(config):
    with torch.device("meta"):
        model = hf.Qwen3VLForConditionalGeneration(hf.AutoConfig.from_pretrained(config.model))
    assert model.num_parameters() == 8_767_123_696


def test_every_token_that_it_can_write_has_a_text(config):
    size = hf.AutoConfig.from_pretrained(config.model).text_config.vocab_size
    assert len(hf.AutoTokenizer.from_pretrained(config.model)) == size


def test_the_users_flags_come_before_its_own(config):
    assert config.engine.args["max_model_len"] == 4096
    assert config.engine.args["load_format"] == "dummy"
