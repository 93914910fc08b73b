"""Tiny checkpoints with random weights: a family's real classes, a few layers deep."""

import torch
import transformers as hf

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Large enough that the image changes the tokens.
INIT = {"initializer_range": 0.1}
TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    **INIT,
}


def chat_template(marker):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{% if p.type == 'image' %}" + marker + "{% else %}{{ p.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer_with(**special):
    """SmolLM2's tokenizer and the family's special tokens; their ids; and the text config."""
    tokenizer = hf.AutoTokenizer.from_pretrained(TEXT_MODEL, extra_special_tokens=special)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in special.items()}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return tokenizer, ids, {**TEXT, **ends, "vocab_size": len(tokenizer)}


def qwen3_vl():
    tokenizer, ids, text = tokenizer_with(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    config = hf.Qwen3VLConfig(
        text_config={**text, "rope_parameters": {**rope, "mrope_interleaved": True}},
        vision_config={
            "depth": 3,
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_heads": 2,
            "out_hidden_size": 128,
            "num_position_embeddings": 256,
            "deepstack_visual_indexes": [0, 1],
            **INIT,
        },
        **{f"{name}_id": value for name, value in ids.items()},
    )
    size = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(patch_size=16, size=size),
        tokenizer,
        hf.Qwen3VLVideoProcessor(),
        chat_template=chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    return hf.Qwen3VLForConditionalGeneration(config), processor


FAMILIES = {"qwen3_vl": qwen3_vl}


def build(family, parent):
    torch.manual_seed(0)
    folder = parent / family
    for component in FAMILIES[family]():
        component.save_pretrained(folder)
    return str(folder)
