"""A sound is heard to its end, or refused."""

import pytest

from raypool import BadRequestError, Config, Media
from raypool.config import MediaConfig
from raypool.encoders.vllm.processor.clips import ClipProcessor
from raypool.vllm_compat.args import model_config
from tests.support.checkpoints import build
from tests.support.clips import sound
from tests.support.released import OMNI

pytestmark = pytest.mark.slow


def processor_of(model):
    return ClipProcessor(model_config(Config(model=str(model))), MediaConfig())


def lasting(seconds):
    return Media(sound(1, seconds), modality="audio")


def test_a_sound_that_the_processor_would_cut_is_refused_with_the_limit(tmp_path):
    processor = processor_of(build("qwen2_audio", tmp_path))
    with pytest.raises(BadRequestError, match=r"it lasts 45\.0 s, and this model hears only 30 s"):
        processor(lasting(45))
    assert processor(lasting(30))[1].cost == 2 * processor(lasting(15))[1].cost
    with pytest.raises(BadRequestError, match="hears only 30 s"):
        processor(lasting(30.5))
    assert processor.stock_reads(lasting(30)) and not processor.stock_reads(lasting(45))


@pytest.mark.extended
def test_a_sound_that_is_longer_than_the_longest_span_is_refused_with_the_limit(tmp_path):
    processor = processor_of(build("gemma4", tmp_path))
    with pytest.raises(BadRequestError, match=r"it lasts 30\.5 s, and this model hears only 30 s"):
        processor(lasting(30.5))
    (whole, layout), (padded, _) = processor(lasting(30)), processor(lasting(30.08))
    assert layout.cost == 750
    assert padded["input_features_mask"].data.shape == whole["input_features_mask"].data.shape


def test_a_model_that_hears_more_gets_all_of_it():
    processor = processor_of(OMNI)
    assert processor(lasting(48))[1].cost == 3 * processor(lasting(16))[1].cost
