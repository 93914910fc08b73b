"""Index a folder of PDFs, find the pages for a question, rerank them, and answer from the best.

    python examples/search_pdfs.py papers/ "What was the revenue?" \\
        --embedder embedder.yaml --reranker reranker.yaml --answerer Qwen/Qwen3-VL-2B-Instruct

docs/retrieval.md has configs for the first two. Run it again with another question: only new or
changed pages are indexed. The three pools run one after another, so that one GPU is enough. A
service would keep all three running, each under a name of its own.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import ray

from raypool import Pool

CANDIDATES, SOURCES = 10, 2
# How Qwen3-VL-Embedding expects its prompts to end. Pages and queries must get the same.
PARAMS = {"add_generation_prompt": True}
Page = dict[str, Any]


def index(pdfs: Path, folder: Path) -> list[Page]:
    """Bring the index up to date on the running pool, and return the pages of its documents."""
    command = [str(Path(sys.executable).with_name("raypool")), "index", "--attach", "default"]
    command += ["--input", str(pdfs), "--output", str(folder), "--no-cache"]
    command += ["--params", json.dumps(PARAMS), "--address", ray.get_runtime_context().gcs_address]
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)
    pages = pq.read_table(folder, filters=[("in_input", "=", True)]).to_pylist()
    for page in pages:
        if page["error"]:
            print(f"{page['id']}: {page['error']}", file=sys.stderr)
    return [page for page in pages if page.get("page") and not page["error"]]


def retrieve(embedder: Pool, question: str, pages: list[Page]) -> list[Page]:
    """A vector store would do this search. A late-interaction model has many vectors for each."""
    (query,) = embedder.embed([[question]], **PARAMS)  # a list of parts gets the chat template

    def similarity(page: Page) -> float:
        products = np.atleast_2d(query.data) @ np.atleast_2d(page["vector"]).T
        return products.max(axis=1).sum()

    return sorted(pages, key=similarity, reverse=True)[:CANDIDATES]


def part_of(page: Page, pdfs: Path) -> dict[str, Any]:
    file = {"file_data": pdfs / page["source_file"], "page": page["page"]}
    return {"type": "file", "file": file}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pdfs", type=Path)
    parser.add_argument("question")
    for name in ("embedder", "reranker", "answerer"):
        parser.add_argument(f"--{name}", required=True, help="a config file or a model")
    args = parser.parse_args()

    with Pool(args.embedder) as embedder:
        found = retrieve(embedder, args.question, index(args.pdfs, args.pdfs / ".index"))

    with Pool(args.reranker) as reranker:
        parts = [part_of(page, args.pdfs) for page in found]
        ranking = reranker.rerank(args.question, parts, top_n=SOURCES)
    for position, score in zip(ranking.indices, ranking.scores, strict=True):
        print(f"{score:.4f} {found[position]['id']}")

    with Pool(args.answerer) as answerer:
        content = [*(parts[n] for n in ranking.indices), {"type": "text", "text": args.question}]
        answer = answerer.chat(
            [{"role": "user", "content": content}], temperature=0, max_tokens=256
        )
    print(answer.choices[0].message.content)


if __name__ == "__main__":
    main()
