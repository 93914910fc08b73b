"""Writes Qwen models of any size for the benchmarks, with no download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from raypool.config import Config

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
_OMNI_TOKENS = {
    **{f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("image", "video", "audio")},
    **{f"{k}_{e}_token": f"<|{k}_{e}|>" for k in ("vision", "audio") for e in ("bos", "eos")},
}
_OMNI_TEMPLATE = (
    "{% for m in messages %}{% for p in m.content %}"
    "{% if p.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>{% else %}{{ p.text }}{% endif %}"
    "{% endfor %}{% endfor %}"
)
_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
_TEXT_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 262_144,
    "rope_parameters": _ROPE | {"mrope_section": [24, 20, 20]},
}
_VISION_8B = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}

SCREENSHOT_ROWS, ROW_BYTES = 2040, 32 << 10
_MAX_TOKENS = 180_000  # for 80 screenshots


def with_random_8b(config: Config, folder: Path) -> Config:
    """Return the config with a model of Qwen3-VL-8B's shape. vLLM fills in random weights."""
    write_qwen(folder, _TEXT_8B, _VISION_8B, 4096 * 4096, has_weights=False)
    defaults = {"dtype": "bfloat16", "max_model_len": 32768, "load_format": "dummy"}
    config = config.model_copy(update={"model": str(folder)})
    return config.with_options(defaults | config.engine.args)


def write_qwen(
    folder: Path,
    text: Mapping[str, Any],
    vision: Mapping[str, Any],
    image_pixels: int,
    video_pixels: int = 25_165_824,
    has_weights: bool = True,
) -> None:
    """Write a Qwen3-VL of these sizes, with seeded weights and a byte-level tokenizer."""
    import transformers as hf

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _byte_tokenizer(folder, _TOKENS, text.get("vocab_size", 0))
    text = {
        **{"head_dim": 64, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id},
        **{"rope_parameters": _ROPE | {"mrope_section": [12, 10, 10]}, **text},
    }
    vision = {"out_hidden_size": text["hidden_size"], "patch_size": 16, **vision}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _TOKENS.items()}
    model_class = hf.Qwen3VLForConditionalGeneration
    config = hf.Qwen3VLConfig(
        text_config=text, vision_config=vision, architectures=[model_class.__name__], **ids
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        (model_class(config) if has_weights else config).save_pretrained(folder)
    size = {"shortest_edge": 64 * 64, "longest_edge": image_pixels}
    images = hf.Qwen2VLImageProcessor(patch_size=16, size=size)
    videos = hf.Qwen3VLVideoProcessor(size=size | {"longest_edge": video_pixels})
    hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE).save_pretrained(folder)


def write_omni(folder: Path) -> None:
    """Write a tiny Qwen2.5-Omni with seeded weights. Its processor takes audio of any length."""
    import transformers as hf

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _byte_tokenizer(folder, _OMNI_TOKENS)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _OMNI_TOKENS.items()}
    text = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    text |= {"max_position_embeddings": 65_536, "eos_token_id": tokenizer.eos_token_id}
    sound = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 1, "output_dim": 64}
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 1, "out_hidden_size": 64}
    thinker = hf.Qwen2_5OmniThinkerConfig(
        audio_config=sound,
        vision_config=vision,
        text_config={**text, "rope_parameters": {"mrope_section": [12, 10, 10]}},
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("image", "video", "audio")},
        **{f"{kind}_start_token_id": ids[f"{kind}_bos_token"] for kind in ("audio", "vision")},
        **{f"{kind}_end_token_id": ids[f"{kind}_eos_token"] for kind in ("audio", "vision")},
    )
    config = hf.Qwen2_5OmniConfig(thinker_config=thinker.to_dict(), enable_audio_output=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        hf.Qwen2_5OmniForConditionalGeneration(config).save_pretrained(folder)
    size = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
    pictures = hf.Qwen2VLImageProcessor(size=size), hf.Qwen2VLVideoProcessor(size=size)
    sounds = hf.WhisperFeatureExtractor(128)
    processor = hf.Qwen2_5OmniProcessor(*pictures, sounds, tokenizer, chat_template=_OMNI_TEMPLATE)
    processor.save_pretrained(folder)


def _byte_tokenizer(folder: Path, special: Mapping[str, str], size: int = 0) -> Any:
    """A byte-level tokenizer, padded to `size` with numbers so that every token id has a text."""
    import transformers as hf
    from tokenizers import ByteLevelBPETokenizer, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    numbers = [f"{n}," for n in range(size - len(alphabet) - len(special) - 1)]
    vocabulary = {token: n for n, token in enumerate([*alphabet, *numbers])}
    ByteLevelBPETokenizer(vocabulary, []).save(str(file := folder / "tokenizer.json"))
    return hf.PreTrainedTokenizerFast(
        tokenizer_file=str(file), eos_token="<|end|>", extra_special_tokens=special
    )


def hollow_config(folder: Path, **sections: Any) -> Config:
    """Write the hollow model to the folder, and return its config.

    The hollow model is a Qwen3-VL that moves as many bytes as a production model, but does almost
    no arithmetic. A 1080p screenshot gives 2,040 embedding tokens of 32 kB each, as on Qwen3-VL-8B
    in bfloat16. So two CPU cores can show the work that a GPU leaves to its host. The weights are
    random, and take 15 MB.
    """
    text = {"hidden_size": 2048, "intermediate_size": 32, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 32, "num_heads": 1}
    text["max_position_embeddings"] = _MAX_TOKENS
    write_qwen(folder, text, vision | {"deepstack_visual_indexes": [0, 1, 2]}, 2048 * 1200)
    return Config(model=str(folder), engine={"args": {"dtype": "float32"}}, **sections)
