"""The workloads of retrieval: reranking pages that have been seen, and reading new ones."""

import random
from functools import partial
from itertools import count
from pathlib import Path

from raypool.bench.client import Client, Runs, in_turns
from raypool.bench.pictures import jpeg_screenshots
from raypool.config import Config

CORPUS_PAGES, CACHED_PAGES, _CANDIDATES = 60, 12, 10
SMOLVLM_PAGE_ROWS = 64
_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUERY_CLIENTS, _PAGE_CLIENTS, _NEW_PAGES, _OCR_TOKENS = 4, 16, 96, 256
RERANKER_ARGS = {
    "runner": "pooling",
    "convert": "classify",
    "chat_template": "{{ messages[0].content }}\n{{ messages[1].content }}",
}
"""The query comes first, so that the prefix cache cannot cover a page."""


async def rerank(client: Client, quick: bool, queries: int = 24) -> Runs:
    """For each new query, rerank a few pages that are drawn at random from one corpus."""
    pages = await jpeg_screenshots("corpus", CORPUS_PAGES)
    for start in range(0, CORPUS_PAGES, _CANDIDATES):  # the first pass is not measured
        await client.rerank(
            f"{start}: Which page is the first?", pages[start : start + _CANDIDATES]
        )
    yield {}
    for run in count():
        chance = random.Random(run)
        requests = [
            partial(
                client.rerank, f"{run}.{n}: Where is the sum?", chance.sample(pages, _CANDIDATES)
            )
            for n in range(2 if quick else queries)
        ]
        yield {"queries_per_second": await in_turns(requests, _QUERY_CLIENTS)}


async def index(client: Client, quick: bool, keeps: bool = True) -> Runs:
    """Embed new pages. Stock ignores the field with which raypool leaves them out of its cache."""
    yield {}
    for run in count():
        pages = await jpeg_screenshots(
            f"index {keeps} {run}", _PAGE_CLIENTS if quick else _NEW_PAGES
        )
        requests = [partial(client.embed, page, keep_in_cache=keeps) for page in pages]
        yield {"pages_per_second": await in_turns(requests, _PAGE_CLIENTS)}


async def ocr(client: Client, quick: bool) -> Runs:
    yield {}
    for run in count():
        pages = await jpeg_screenshots(f"ocr {run}", _PAGE_CLIENTS if quick else _NEW_PAGES)
        requests = [partial(client.read, page, _OCR_TOKENS) for page in pages]
        yield {"pages_per_second": await in_turns(requests, _PAGE_CLIENTS)}


def smolvlm_reranker(folder: Path) -> Config:
    """Write SmolVLM with a classifier for its odds of yes against no, and return its config."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(_SMOLVLM)
    processor = AutoProcessor.from_pretrained(_SMOLVLM)
    no, yes = model.lm_head.weight[processor.tokenizer.convert_tokens_to_ids(["no", "yes"])]
    model.config.num_labels = 1
    model.save_pretrained(
        folder, state_dict=model.state_dict() | {"score.weight": (yes - no)[None]}
    )
    processor.save_pretrained(folder)
    args = {"max_model_len": 2048, "encoder_cache_size": CACHED_PAGES * SMOLVLM_PAGE_ROWS}
    return Config(
        model=str(folder),
        processor={"size": {"longest_edge": 512}},
        engine={"args": RERANKER_ARGS | args},
    )
