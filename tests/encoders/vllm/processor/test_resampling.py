import numpy as np
import pytest
import torch
from vllm.multimodal.audio import AudioResampler

from raypool import Config, Media
from raypool.config import MediaConfig
from raypool.encoders.vllm.processor.clips import ClipProcessor
from raypool.encoders.vllm.processor.resampling import ConvolutionInBlocks
from raypool.media.samples import wav
from raypool.vllm_compat.args import model_config
from tests.support.released import OMNI

pytestmark = pytest.mark.slow


def resampled(rate, seconds):
    samples = np.random.default_rng(0).random(int(seconds * rate), np.float32) - 0.5
    return AudioResampler(16_000).resample(samples, orig_sr=rate)


@pytest.mark.parametrize("seconds", [0.001, 1, 70.3])
@pytest.mark.parametrize("rate", [8_000, 22_051, 44_100, 48_000, 192_000])
def test_blocks_give_vllms_own_samples(rate, seconds):
    with ConvolutionInBlocks():
        ours = resampled(rate, seconds)
    # A CPU's matrix kernels may round a block's last bit in their own way.
    np.testing.assert_allclose(ours, resampled(rate, seconds), rtol=0, atol=2e-7)


def test_no_block_of_a_long_sound_takes_much_memory():
    processor = ClipProcessor(model_config(Config(model=str(OMNI))), MediaConfig())
    sound = Media(wav(120, 48_000), modality="audio")  # which takes 315 MB in one piece
    with torch.profiler.profile(profile_memory=True) as profile:
        processor(sound)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 100e6
