"""A pool whose model costs next to nothing, so that what a benchmark sees is raypool itself."""

import base64
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from raypool import Config, EncoderBackend, Media, Preprocessed

WIDTH = 128
CHAT = "/v1/chat/completions"


class Cheap(EncoderBackend):
    """A backend that does almost no work. Any bytes are an image, unless they begin with `bad`."""

    width = WIDTH

    def __init__(self, model_id: str, rows: int = 4, seconds_per_image: float = 0) -> None:
        self._rows, self._seconds = rows, seconds_per_image
        self.max_batch_cost = 8 * rows

    def preprocess(self, media: Media) -> Preprocessed:
        if media.data.startswith(b"bad"):
            raise ValueError("not an image")
        return Preprocessed(sum(media.data[:16]) / 4096, self._rows)

    def build(self, model_id: str) -> None:
        pass

    def forward_batch(
        self, items: Sequence[float], target_bucket: int | None
    ) -> list[torch.Tensor]:
        time.sleep(self._seconds * len(items))
        return [torch.full((self._rows, WIDTH), value) for value in items]


def cheap_config(folder: Path, options: dict[str, Any], **sections: Any) -> Config:
    """Write a one-layer language model with random weights, and return a config for it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    model = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    for part in (AutoModelForCausalLM.from_config(model), tokenizer):
        part.save_pretrained(folder / "model")
    return Config(
        model=str(folder / "model"),
        encoder={"backend": f"{__name__}:Cheap", "options": options},
        engine={"args": {"max_model_len": 1024, "kv_cache_memory_bytes": "64M"}},
        **sections,
    )


def question(file: bytes) -> dict[str, Any]:
    url = f"data:;base64,{base64.b64encode(file).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
