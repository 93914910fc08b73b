"""transformers as the judge of vLLM on the reference kernels."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.prompts import GREEDY, outcome


def assert_equals_transformers(model_id, server, messages, processor_kwargs=None):
    extra = {"mm_processor_kwargs": processor_kwargs} if processor_kwargs else {}
    answer = server.chat(messages, **GREEDY, prompt_logprobs=0, **extra)
    prompt, tokens, logprobs = outcome(answer)

    processor = AutoProcessor.from_pretrained(model_id, **processor_kwargs or {})
    model = AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.float32)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert inputs["input_ids"][0].tolist() == prompt
    with torch.inference_mode():
        result = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(tokens),
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        last_of_prompt = model(**inputs).logits[0, -2].log_softmax(-1)[prompt[-1]]

    assert result.sequences[0, len(prompt) :].tolist() == tokens
    expected = [float(step[0].log_softmax(-1).max()) for step in result.logits]
    assert logprobs == pytest.approx(expected, abs=1e-3)
    reported = answer["prompt_logprobs"][-1][str(prompt[-1])]["logprob"]
    assert reported == pytest.approx(float(last_of_prompt), abs=1e-3)


def greedy_text(model_id, messages, max_tokens):
    processor = AutoProcessor.from_pretrained(model_id)
    model = AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.float32)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    (tokens,) = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
    return processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
