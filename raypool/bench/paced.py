"""The paced model: a Qwen3-VL that does no arithmetic, and takes an H100's estimated time instead.

Everything on the host is real: decoding, processing, scheduling, and every copy between processes.
So a machine without a GPU can show what a server's design costs at a GPU's pace. The figures are
simulated, and the answers mean nothing. `vllm/paced_model.py` is the model itself.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raypool.bench.qwen import SCREENSHOT_ROWS, write_qwen
from raypool.config import Config

# What an H100 reaches in bfloat16. Its data sheet has 990e12, 3.35e12 and 64e9.
_PREFILL_FLOPS, _TOWER_FLOPS = 600e12, 375e12
_MEMORY_BYTES_PER_S, BUS_BYTES_PER_S = 2.2e12, 25e9
_PATCHES_PER_TOKEN, _MOST_PIXELS = 4, 2048 * 1200
_FILE = "pace.json"


@dataclass(frozen=True)
class Shape:
    """The sizes of a real model from which its times and its embeddings' size follow."""

    language_parameters: float
    """Without the token embeddings, which cost no arithmetic."""
    hidden_size: int
    deepstack_levels: int
    tower_parameters: float
    tower_width: int
    tower_depth: int

    def step_s(self, tokens: int) -> float:
        """The time of one step: that of its arithmetic, or of reading the weights once."""
        work = 2 * self.language_parameters
        return max(tokens * work / _PREFILL_FLOPS, work / _MEMORY_BYTES_PER_S)

    def tower_s(self, tokens: int) -> float:
        """The tower's time for an image of this many embedding tokens."""
        patches = _PATCHES_PER_TOKEN * tokens
        attention = 4 * patches**2 * self.tower_width * self.tower_depth
        return (2 * self.tower_parameters * patches + attention) / _TOWER_FLOPS


SHAPES = {
    "paced-2b": Shape(1.41e9, 2048, 3, 0.30e9, 1024, 24),  # Qwen3-VL-2B
    "paced-8b": Shape(6.95e9, 4096, 3, 0.41e9, 1152, 27),  # Qwen3-VL-8B
    "paced-27b": Shape(24.4e9, 5120, 0, 0.41e9, 1152, 27),  # Qwen3.5-27B
}
DEFAULT_SHAPE = "paced-8b"


@dataclass(frozen=True)
class Machine:
    """The simulated GPUs of one comparison. Stock gets a replica on each of them."""

    gpus: int = 1
    encoder_gpus: int = 0
    """How many of the GPUs only encode. With none, an encoder shares each engine's GPU."""
    slowdown: float = 1
    """Every simulated time is multiplied by this, so that a small host can keep the GPUs busy."""


@dataclass(frozen=True)
class Pace:
    """What the model's processes read from its folder."""

    shape: Shape
    machine: Machine

    @classmethod
    def read(cls, folder: Path) -> "Pace":
        fields = json.loads((folder / _FILE).read_text())
        return cls(Shape(**fields["shape"]), Machine(**fields["machine"]))

    @property
    def screenshots_per_s(self) -> float:
        """How many new screenshots the GPUs can encode and prefill in a second."""
        each_s = self.shape.tower_s(SCREENSHOT_ROWS) + self.shape.step_s(SCREENSHOT_ROWS)
        return self.machine.gpus / each_s / self.machine.slowdown


def paced_config(folder: Path, pace: Pace, **args: Any) -> Config:
    """Write the paced model to the folder, and return the config that a GPU pool would have."""
    shape, machine = pace.shape, pace.machine
    # The model is half as wide as the real one, as its numbers have four bytes, not two.
    text = {"hidden_size": shape.hidden_size // 2, "intermediate_size": 32, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 32768}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 32, "num_heads": 1}
    levels = {"deepstack_visual_indexes": [*range(shape.deepstack_levels)]}
    write_qwen(folder, text, vision | levels, _MOST_PIXELS, _MOST_PIXELS)
    (folder / _FILE).write_text(json.dumps(asdict(pace)))
    model = "raypool.bench.vllm.paced_model:PacedQwen"
    defaults = {
        "model_class_overrides": {"Qwen3VLForConditionalGeneration": model},
        "dtype": "float32",
        "kv_cache_memory_bytes": 128 << 20,
        "limit_mm_per_prompt": {"video": 0},
        # vLLM's default on an H100, and the smallest blocks that its CPU runner takes.
        "max_num_batched_tokens": 8192,
        "block_size": 32,
    }
    engines = machine.gpus - machine.encoder_gpus
    return Config(
        model=str(folder),
        engine={"replicas": engines, "args": defaults | args},
        encoder={"replicas": machine.encoder_gpus or engines, "graphs": "off"},
    )
