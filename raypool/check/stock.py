"""The reference for `raypool check`: stock vLLM in an actor, and a comparison of answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from raypool.config import Config
from raypool.results import Pooled
from raypool.runtime.actor import Actor

if TYPE_CHECKING:
    from raypool.vllm_compat.stock import StockLlm


class Stock(Actor):
    """The actor that loads stock vLLM, answers a list of requests, and shuts vLLM down."""

    async def ask(
        self, config: Config, bodies: list[Mapping[str, Any]], is_pooling: bool
    ) -> list[dict[str, Any]]:
        def load() -> "StockLlm":
            from raypool.vllm_compat.stock import StockLlm

            return StockLlm(config)

        llm = await self._on_thread(load)
        try:
            return await (llm.pool if is_pooling else llm.chat)(bodies)
        finally:
            await self._on_thread(llm.close)


@dataclass(frozen=True)
class Comparison:
    """How the pool's answer to one prompt compares with stock vLLM's."""

    agrees: bool
    tokens: str
    """How the tokens compare, in words."""
    gap: float = 0
    """The largest difference in log-probability, over the tokens that are equal. For a pooling
    model, the relative error of its output."""


def tolerance_for(dtype: str) -> float:
    """The largest accepted `Comparison.gap`.

    In 16-bit types, vLLM differs from itself by about this much from one batch to another.
    """
    return 1e-3 if dtype == "float32" else 0.15


def compare(ours: Mapping[str, Any], stock: Mapping[str, Any], tolerance: float) -> Comparison:
    """Compare two chat completions, which must have token ids and the top two log-probabilities."""
    if ours["prompt_token_ids"] != stock["prompt_token_ids"]:
        return Comparison(False, "the prompts differ")
    (mine,), (theirs,) = ours["choices"], stock["choices"]
    pairs = zip(mine["logprobs"]["content"], theirs["logprobs"]["content"], strict=True)
    gap = 0.0
    for index, (a, b) in enumerate(pairs):
        if mine["token_ids"][index] != theirs["token_ids"][index]:
            # Rounding may break a tie either way, and what follows cannot be compared.
            rivals = {top["token"]: top["logprob"] for top in b["top_logprobs"]}
            tie = b["logprob"] - rivals.get(a["token"], -float("inf")) <= tolerance
            words = f"equal until a tie at {index + 1}" if tie else f"differ at {index + 1}"
            return Comparison(tie and gap <= tolerance, words, gap)
        gap = max(gap, abs(a["logprob"] - b["logprob"]))
    return Comparison(gap <= tolerance, "equal", gap)


def compare_pooled(ours: Pooled, stock: Mapping[str, Any], tolerance: float) -> Comparison:
    """Compare a pooling model's output with stock vLLM's answer on /pooling."""
    theirs = np.array(stock["data"][0]["data"])
    if (ours.prompt_tokens, ours.data.shape) != (stock["usage"]["prompt_tokens"], theirs.shape):
        return Comparison(False, "the prompts differ")
    gap = float(np.linalg.norm(ours.data - theirs) / (np.linalg.norm(theirs) or 1))
    return Comparison(gap <= tolerance, "as many", gap)
