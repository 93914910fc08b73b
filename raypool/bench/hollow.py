"""A Qwen3-VL with a production model's bytes and almost none of its arithmetic.

A 1080p screenshot gives 2,040 rows of 32 kB, as on Qwen3-VL-8B in bfloat16. So two cores show what
a GPU leaves to its host. The weights are random, and take 15 MB.
"""

from pathlib import Path
from typing import Any

from raypool.bench.qwen import write_qwen
from raypool.config import Config

SCREENSHOT_ROWS, ROW_BYTES = 2040, 32 << 10
_MAX_TOKENS = 180_000  # for 80 screenshots


def hollow_config(folder: Path, **sections: Any) -> Config:
    """Writes the model to the folder."""
    text = {"hidden_size": 2048, "intermediate_size": 32, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 32, "num_heads": 1}
    text["max_position_embeddings"] = _MAX_TOKENS
    write_qwen(folder, text, vision | {"deepstack_visual_indexes": [0, 1, 2]}, 2048 * 1200)
    return Config(model=str(folder), engine={"args": {"dtype": "float32"}}, **sections)
