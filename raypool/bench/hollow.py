"""A Qwen3-VL with a production model's bytes and almost none of its arithmetic.

A 1080p screenshot gives 2,040 rows of 32 kB, as on Qwen3-VL-8B in bfloat16. So two cores show what
a GPU leaves to its host. The weights are random, and take 15 MB.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from raypool.config import Config

SCREENSHOT_ROWS, ROW_BYTES = 2040, 32 << 10
_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif p.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_MAX_TOKENS = 180_000  # for 80 screenshots


def hollow_config(folder: Path, **sections: Any) -> Config:
    """Writes the model to the folder."""
    text = {"hidden_size": 2048, "intermediate_size": 32, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 32, "num_heads": 1}
    text["max_position_embeddings"] = _MAX_TOKENS
    write_qwen(folder, text, vision | {"deepstack_visual_indexes": [0, 1, 2]}, 2048 * 1200)
    return Config(model=str(folder), engine={"args": {"dtype": "float32"}}, **sections)


def write_qwen(
    folder: Path,
    text: Mapping[str, Any],
    vision: Mapping[str, Any],
    image_pixels: int,
    video_pixels: int = 25_165_824,
) -> None:
    """A Qwen3-VL of these sizes, with seeded weights, and a token for each byte."""
    import transformers as hf
    from tokenizers import ByteLevelBPETokenizer, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = ByteLevelBPETokenizer({letter: n for n, letter in enumerate(alphabet)}, [])
    folder.mkdir(parents=True, exist_ok=True)
    by_byte.save(str(file := folder / "tokenizer.json"))
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_file=str(file), eos_token="<|end|>", extra_special_tokens=_TOKENS
    )
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
    text = {
        **{"head_dim": 64, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id},
        **{"rope_parameters": rope | {"mrope_interleaved": True}, **text},
    }
    vision = {"out_hidden_size": text["hidden_size"], "patch_size": 16, **vision}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _TOKENS.items()}
    size = {"shortest_edge": 64 * 64, "longest_edge": image_pixels}
    images = hf.Qwen2VLImageProcessor(patch_size=16, size=size)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = hf.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
        hf.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    videos = hf.Qwen3VLVideoProcessor(size=size | {"longest_edge": video_pixels})
    hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(folder)
