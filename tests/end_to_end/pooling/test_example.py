"""examples/search_pdfs.py, with late interaction for its index."""

import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from raypool.vllm_compat.flags import parse_flags
from tests.support.pdfs import numbered
from tests.support.pooling import late_interaction, pages_of, reranker, scores_of
from tests.support.prompts import part
from tests.support.servers import ROOT, stock_vllm

pytestmark = [pytest.mark.slow, pytest.mark.extended]

QUESTION = "Which page is the second?"


def test_it_indexes_retrieves_reranks_and_answers(qwen, tmp_path):
    (pdfs := tmp_path / "pdfs").mkdir()
    pages = {}
    for seed, name in enumerate(["a.pdf", "b.pdf"]):
        (pdfs / name).write_bytes(file := numbered(3, seed))
        pages |= {f"{name}#page={n}": page for n, page in enumerate(pages_of(file), 1)}
    models = {"embedder": late_interaction(qwen, tmp_path), "reranker": reranker(qwen, tmp_path)}
    command = [sys.executable, ROOT / "examples/search_pdfs.py", pdfs, QUESTION]
    for role, (model, flags) in (models | {"answerer": (qwen, [])}).items():
        config = {"model": model, "encoder": {"graphs": "off"}}
        config["engine"] = {"args": parse_flags(flags)[0]}
        (tmp_path / f"{role}.yaml").write_text(yaml.safe_dump(config))
        command += [f"--{role}", tmp_path / f"{role}.yaml"]

    model, flags = models["reranker"]
    with stock_vllm(model, tmp_path, flags=flags) as stock:
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        documents = [{"content": [part(page)]} for page in pages.values()]
        expected = scores_of(stock.call("/rerank", query=QUESTION, documents=documents))
    assert run.returncode == 0, run.stderr

    rows = pq.read_table(pdfs / ".index").to_pylist()
    assert [row["id"] for row in rows] == [*pages]
    assert all(np.shape(row["vector"]) == (row["prompt_tokens"], 32) for row in rows)
    best = sorted(zip(expected, pages, strict=True), reverse=True)[:2]
    lines = run.stdout.splitlines()
    first = next(n for n, line in enumerate(lines) if "#page=" in line)
    printed = [(float(score), id) for score, id in map(str.split, lines[first : first + 2])]
    assert printed == [(pytest.approx(score, abs=2e-4), id) for score, id in best]
    assert "".join(lines[first + 2 :]).strip()
