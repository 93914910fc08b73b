"""Tiny pooling models in the forms of the published ones, and what it means for them to agree."""

import json
import shutil
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium
import torch
from safetensors.torch import load_file, save_file

from raypool.media.samples import png
from tests.support.clips import b64, frames, video, video_part
from tests.support.pdfs import numbered
from tests.support.prompts import part, picture
from tests.support.servers import raypool_serve, stock_vllm

WIDE, TALL = (416, 160), (128, 352)
SCORE_TEMPLATE = (
    "<|im_start|>system\nAnswer yes or no. {{ instruction | default('Does it fit?') }}<|im_end|>\n"
    "<|im_start|>user\n{% for m in messages %}<{{ m.role }}>: {{ m.content }}\n{% endfor %}"
    "<|im_end|>\n<|im_start|>assistant\n"
)


def _changed_copy(qwen, folder, **config):
    file = Path(shutil.copytree(qwen, folder)) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return str(folder)


def embedder(qwen, parent):
    """As Qwen3-VL-Embedding: the chat model's class, and instructions for each kind of input."""
    model = _changed_copy(qwen, parent / "embedder", is_matryoshka=True)
    prompts = {"search_query": "Find the page.", "search_document": "Describe the page."}
    (Path(model) / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    return model, ["--runner=pooling"]


def reranker(qwen, parent):
    """As Qwen3-VL-Reranker: the chat model, whose score is the odds of two of its tokens."""
    # The published model of 2B has no head of its own.
    model = _changed_copy(qwen, parent / "reranker", tie_word_embeddings=True)
    weights = load_file(file := Path(model) / "model.safetensors")
    save_file({name: w.clone() for name, w in weights.items() if "lm_head" not in name}, file)
    (template := parent / "score.jinja").write_text(SCORE_TEMPLATE)
    overrides = {
        "architectures": ["Qwen3VLForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    flags = ["--runner=pooling", f"--chat-template={template}"]
    return model, [*flags, f"--hf-overrides={json.dumps(overrides)}"]


def late_interaction(qwen, parent):
    """As ColQwen3: the chat model with a projection, which gives a vector for each token."""
    model = _changed_copy(qwen, parent / "colqwen3", architectures=["ColQwen3"], embed_dim=32)
    weights = load_file(file := Path(model) / "model.safetensors")
    projection = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))
    weights = {name: weight.clone() for name, weight in weights.items()}
    save_file(weights | {"custom_text_proj.weight": projection}, file)
    return model, []


@contextmanager
def serving(model, flags, folder, **config):
    config = {"model": model, "encoder": {"graphs": "off"}} | config
    flags = [*flags, "--served-model-name=tiny", "--max-model-len=2048"]
    own = ["--trust-request-mm-kwargs", "--kv-cache-memory-bytes=256M"]
    with raypool_serve(config, folder, flags=[*flags, *own]) as server:
        yield server


@contextmanager
def beside_stock(model, flags, folder, **config):
    with (
        stock_vllm(model, folder, flags=[*flags, "--served-model-name=tiny"]) as stock,
        serving(model, flags, folder, **config) as server,
    ):
        yield server, stock


def pdf_part(file, **fields):
    return {
        "type": "file",
        "file": {"file_data": f"data:application/pdf;base64,{b64(file)}"} | fields,
    }


def pages_of(file):
    """The pages as the images that stock vLLM is sent, since it takes no PDF."""
    return [
        png(page.render(2).to_pil().convert("RGB")) for page in pdfium.PdfDocument(BytesIO(file))
    ]


def contents(seed=0):
    """Each kind of input, as the pool is sent it and as stock is. A seed changes only the media."""
    a, b = picture(2 * seed + 1, WIDE), picture(2 * seed + 2, TALL)
    clip = video_part(video(frames(range(seed, seed + 4))))
    report, pages = (report := numbered(3, seed=seed)), pages_of(report)
    alike = {
        "text": ["A red circle."],
        "an image": [a],
        "images and text": ["Compare", a, "with", b],
        "a video": [clip, "What moves?"],
    }
    pairs = {name: (parts, parts) for name, parts in alike.items()}
    pairs["a page"] = [pdf_part(report, page=2)], [pages[1]]
    pairs["a PDF"] = [pdf_part(report), "All of it."], [*pages, "All of it."]
    return {name: [[*map(part, side)] for side in pair] for name, pair in pairs.items()}


def is_close(values, expected):
    return np.shape(values) == np.shape(expected) and np.allclose(values, expected, 0, 1e-4)


def assert_parity(ask, server, stock):
    """`ask` gives a server's numbers and token count for some content parts.

    Each kind of input equals stock vLLM's, and none does with other media of the same size.
    """
    others = contents(seed=1)
    for name, (ours, theirs) in contents().items():
        expected, tokens = ask(stock, theirs)
        values, own_tokens = ask(server, ours)
        assert own_tokens == tokens and is_close(values, expected), name
        if name != "text":
            values, own_tokens = ask(server, others[name][0])
            assert own_tokens == tokens and not is_close(values, expected), name


def scores_of(body):
    """The scores of /score or of a rerank route, in the order of the documents."""
    results = sorted(body.get("data") or body["results"], key=lambda each: each["index"])
    return [each.get("score", each.get("relevance_score")) for each in results]


def score_for(query):
    def ask(server, parts):
        body = server.call("/score", queries=query, documents=[{"content": parts}])
        return scores_of(body), body["usage"]["prompt_tokens"]

    return ask


def work(server):
    stats = server.stats()
    return np.array([stats["images_decoded"], stats["images_encoded"]])
