"""A pool whose model costs next to nothing, so that what a benchmark sees is raypool itself."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from raypool import EncoderBackend, Media, Preprocessed

WIDTH = 128


class Cheap(EncoderBackend):
    """Any bytes are an image, unless they begin with `bad`."""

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


def cheap_config(folder: Path, **options: Any) -> dict[str, Any]:
    """With a language model of one layer and random weights, which it writes to the folder."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    model = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    for part in (AutoModelForCausalLM.from_config(model), tokenizer):
        part.save_pretrained(folder / "model")
    return {
        "model": str(folder / "model"),
        "encoder": {"backend": "raypool.bench.cheap:Cheap", "options": options},
        "engine": {"args": {"max_model_len": 1024, "kv_cache_memory_bytes": "64M"}},
    }


def memory_bytes(process: psutil.Process) -> int:
    """Its share of each page that it maps, so that shared memory is counted once."""
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0
