from types import SimpleNamespace

import pytest
import torch

from raypool.vllm_compat.cpu import attention, detect, sampling
from tests.support.prompts import conversations, picture, user
from tests.support.servers import ONE_TILE, SMOLVLM


@pytest.mark.parametrize("builtin", ["cuda", "rocm", "tpu", "xpu", "cpu"])
def test_the_plugin_yields_to_every_platform_of_vllms_own(monkeypatch, builtin):
    from vllm.platforms import builtin_platform_plugins

    for name in builtin_platform_plugins:
        monkeypatch.setitem(builtin_platform_plugins, name, lambda: None)
    assert detect().endswith("ReferenceCpuPlatform")
    monkeypatch.setitem(builtin_platform_plugins, builtin, lambda: "a.Platform")
    assert detect() is None


def test_the_plugin_yields_to_a_real_cpu_build(monkeypatch):
    monkeypatch.setattr("vllm.platforms.vllm_version_matches_substr", lambda text: text == "cpu")
    assert detect() is None


@pytest.mark.parametrize(("window", "softcap"), [(-1, 0), (5, 0), (-1, 2.0), (5, 2.0)])
def test_paged_attention_equals_transformers(window, softcap):
    from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

    torch.manual_seed(0)
    lengths, new = [11, 7], [4, 1]  # the last chunk of a prefill, and a decode step
    blocks = torch.tensor([[5, 0, 3], [2, 4, 0]])
    key_cache, value_cache = torch.full((2, 6, 2, 4, 8), torch.nan)
    queries, expected = [], []
    for table, length, count in zip(blocks, lengths, new, strict=True):
        query, (key, value) = torch.randn(length, 4, 8), torch.randn(2, length, 2, 8)
        position = torch.arange(length)
        slots = table[position // 4] * 4 + position % 4
        attention.cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots)

        visible = torch.ones(length, length).tril()
        visible = visible.triu(1 - window) if window > 0 else visible
        heads_first = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        layer = SimpleNamespace(num_key_value_groups=2, training=False)
        output, _ = eager_attention_forward(
            layer, *heads_first, visible.log()[None, None], scaling=0.5, softcap=softcap or None
        )
        queries.append(query[-count:])
        expected.append(output[0, -count:])

    output = torch.empty(5, 4, 8)
    attention.cpu_attention_with_kv_cache(
        *(torch.cat(queries), key_cache, value_cache, output),
        *(torch.tensor([0, 4, 5]), torch.tensor(lengths), 0.5, True, None, window, blocks, softcap),
        *(None, None, None),
    )
    torch.testing.assert_close(output, torch.cat(expected))


def test_a_long_context_takes_no_memory_for_each_pair_of_tokens():
    count, length = 2048, 16_384
    cache, (query, output) = torch.zeros(length // 128, 1, 128, 8), torch.zeros(2, count, 1, 8)
    with torch.profiler.profile(profile_memory=True) as profile:
        attention.cpu_attention_with_kv_cache(
            *(query, cache, cache, output, torch.tensor([0, count]), torch.tensor([length])),
            *(0.5, True, None, -1, torch.arange(len(cache))[None], 0, None, None, None),
        )
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < count * length


def test_attention_refuses_what_it_does_not_implement():
    arguments = [None] * 15
    arguments[8] = torch.ones(2)
    with pytest.raises(NotImplementedError, match="ALiBi"):
        attention.cpu_attention_with_kv_cache(*arguments)


def test_samples_follow_the_softmax_and_repeat_with_the_seed():
    logits, draws = torch.tensor([0.0, 1.0, 2.0, -torch.inf]), 4000

    def sample(seed):
        return sampling.gumbel_sample_cpu(
            *(logits.expand(draws, -1), torch.zeros(draws, dtype=torch.long)),
            *(torch.tensor([2.0]), torch.tensor([seed]), torch.arange(draws), True, False, False),
        )

    shares = sample(-7).bincount(minlength=4) / draws
    torch.testing.assert_close(shares, (logits / 2).softmax(0), atol=0.03, rtol=0)
    assert sample(-7).equal(sample(-7))
    assert not sample(-7).equal(sample(8))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["no image", "one image"])
def test_smolvlm_on_the_kernels_equals_transformers(stock_smolvlm, case):
    from tests.support.oracle import assert_equals_transformers

    messages = conversations(picture(1), picture(2))[case]
    assert_equals_transformers(SMOLVLM, stock_smolvlm, messages, ONE_TILE)


@pytest.mark.slow
def test_logit_bias_allowed_tokens_min_tokens_and_penalties_take_effect(stock_smolvlm):
    def tokens(**params):
        answer = stock_smolvlm.chat(
            [user("Hi")], temperature=0, max_tokens=4, return_token_ids=True, **params
        )
        return answer["choices"][0]["token_ids"]

    assert tokens(logit_bias={"500": 100}) == [500] * 4
    assert set(tokens(allowed_token_ids=[500, 600])) <= {500, 600}
    stopping = {"logit_bias": {"500": 100}, "stop_token_ids": [500]}
    assert tokens(**stopping) == [500]
    assert tokens(**stopping, min_tokens=2).index(500) == 2
    assert (
        len(set(tokens(allowed_token_ids=[500, 600], repetition_penalty=2, frequency_penalty=2)))
        == 2
    )
