"""Runs `raypool check`, which tests whether a pool answers as stock vLLM does on this hardware."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pybase64
import ray
import torch
from ray.exceptions import RayError
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raypool.check.stock import Comparison, Stock, compare, compare_pooled, tolerance_for
from raypool.config import Config
from raypool.errors import BadRequestError, ConfigError
from raypool.media.embeddings import embeddings_file
from raypool.media.samples import frames_uri, noise, png, wav
from raypool.media.sources import FRAMES
from raypool.pool import Pool
from raypool.protocol.encoder import Audit
from raypool.protocol.media import Modality
from raypool.protocol.pool import PoolInfo
from raypool.runtime.calls import call, unwrap
from raypool.supervisor import cluster
from raypool.supervisor.launcher import Launcher
from raypool.supervisor.nodes import survey
from raypool.supervisor.policy.placement import Placement, place
from raypool.supervisor.roles import Role
from raypool.vllm_compat.names import Flag
from raypool.vllm_compat.routes import EMBED_TASKS

_GREEDY = {
    "temperature": 0,
    "max_tokens": 8,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 2,
    "return_token_ids": True,
}


@dataclass(frozen=True)
class Report:
    """The result of a check: how the answers compare with stock's, and the graphs with eager."""

    answers: dict[str, Comparison | None]
    """The comparison for each prompt. `None` where stock vLLM has no tower to compare with."""
    audits: dict[str, Audit]
    eager_reason: str | None
    graphs_failed: bool
    tolerance: float

    @property
    def passed(self) -> bool:
        agreed = all(answer.agrees for answer in self.answers.values() if answer)
        return (
            agreed and not self.graphs_failed and not any(a.mismatch for a in self.audits.values())
        )


def check(config: Config, paths: Mapping[Modality, Sequence[Path]], address: str | None) -> Report:
    """Send the same prompts to a pool and to stock vLLM, and compare the answers.

    The pool stops before stock vLLM starts, so that each has the same devices to itself.
    """
    try:
        own = {kind: {str(p): p.read_bytes() for p in each} for kind, each in paths.items() if each}
    except OSError as error:
        raise BadRequestError(f"{error.filename}: {error.strerror}") from None
    if config.engine.replicas == 0:
        raise ConfigError("engine.replicas is 0, so there is no answer to check")
    if config.router.encode_on == "auto":  # an idle engine would encode, and hide the encoders
        router = config.router.model_copy(update={"encode_on": "encoders"})
        config = config.model_copy(update={"router": router})
    say = cluster.print_progress()
    with cluster.connected(address, say):
        engine_placement = place(config, survey()).engines[0]
        with Pool(config, progress=say) as pool:
            supervisor = cluster.find(config.name)
            info: PoolInfo = ray.get(supervisor.snapshot.remote()).info
            for kind in own.keys() - info.resolved.max_items.keys():
                raise BadRequestError(f"--{kind}: this pool takes no {kind}")
            files = own or {kind: _samples(info, kind) for kind in info.resolved.max_items}
            prompts, images = _prompts(files, info), files.get("image", {})
            _wait_for_graphs(pool, say)
            say("Asking the pool")
            ours = {name: _ask_pool(pool, info, body) for name, body in prompts.items()}
            try:
                audits = {name: ray.get(supervisor.audit.remote(f)) for name, f in images.items()}
            except RayError as error:
                raise unwrap(error, "encoder") from None
            encoders = pool.stats()["encoders"]

        say("Asking stock vLLM")
        if not _stock_has_the_same_tower(info):
            prompts = {"text only": prompts["text only"]}
        stock = asyncio.run(_ask_stock(info, engine_placement, prompts))

    tolerance = tolerance_for(info.resolved.config.engine.args[Flag.DTYPE])
    judge = compare_pooled if _is_pooling(info) else compare
    answers = {n: judge(a, stock[n], tolerance) if n in stock else None for n, a in ours.items()}
    reason = next(filter(None, (encoder["eager_reason"] for encoder in encoders)), None)
    failed = any(encoder["graphs"] == "failed" for encoder in encoders)
    return Report(answers, audits, reason, failed, tolerance)


def _is_pooling(info: PoolInfo) -> bool:
    return info.engine is not None and info.engine.task != "generate"


def _ask_pool(pool: Pool, info: PoolInfo, body: Mapping[str, Any]) -> Any:
    if not _is_pooling(info):
        return pool.chat(**body).model_dump()
    is_embedder = info.engine and info.engine.task in EMBED_TASKS
    (pooled,) = (pool.embed if is_embedder else pool.classify)([body["messages"]])
    return pooled


def _samples(info: PoolInfo, modality: Modality) -> dict[str, bytes]:
    if modality == "video":
        return {"a video": frames_uri((224, 128), 6).encode()}
    if modality == "audio":
        return {"a sound": wav(2)}
    if width := info.encoder.embeddings_width:
        return {f"{rows} rows": embeddings_file(torch.randn(rows, width)) for rows in (4, 16)}
    return {f"{w}x{h}": png(noise((w, h))) for w, h in ((448, 160), (192, 384))}


def _prompts(
    files: Mapping[Modality, Mapping[str, bytes]], info: PoolInfo
) -> dict[str, dict[str, Any]]:
    def ask(*parts: dict[str, Any]) -> dict[str, Any]:
        content = [*parts, {"type": "text", "text": "Describe what you see."}]
        sampling = {} if _is_pooling(info) else _GREEDY
        return {"messages": [{"role": "user", "content": content}], **sampling}

    prompts = {"text only": ask()}
    for kind, each in files.items():
        prompts |= {name: ask(_part(kind, file)) for name, file in each.items()}
    if len(images := [*files.get("image", {}).values()]) > 1 and info.max_items("image") > 1:
        prompts["two images"] = ask(*(_part("image", file) for file in images[:2]))
    if len(files) > 1:
        prompts["one of each"] = ask(*(_part(k, next(iter(f.values()))) for k, f in files.items()))
    return prompts


def _part(modality: Modality, file: bytes) -> dict[str, Any]:
    url = f"data:{modality}/any;base64,{pybase64.b64encode_as_string(file)}"
    url = file.decode() if file.startswith(FRAMES) else url
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def _stock_has_the_same_tower(info: PoolInfo) -> bool:
    encoder = info.resolved.config.encoder
    replaced = {"model", "projector"} & encoder.options.keys()
    return info.resolved.has_tower and encoder.backend in ("vllm", "transformers") and not replaced


def _wait_for_graphs(pool: Pool, say: cluster.Progress) -> None:
    def compiling() -> bool:
        return any(encoder.get("graphs") == "compiling" for encoder in pool.stats()["encoders"])

    if compiling():
        say("Waiting for the tower to compile")
    while compiling():
        time.sleep(1)


async def _ask_stock(
    info: PoolInfo, placement: Placement, prompts: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    launcher = Launcher(config := info.resolved.config)
    try:
        stock = await launcher.launch(Role("stock", Stock), "stock vLLM", placement)
        asking = stock.actor.ask.remote(config, [*prompts.values()], _is_pooling(info))
        answers = await call(asking, stock.name)
        return dict(zip(prompts, answers, strict=True))
    finally:
        await launcher.stop()


def show(report: Report) -> None:
    answers = Table("prompt", "tokens", "gap", "", title="Against stock vLLM")
    for name, answer in report.answers.items():
        if answer is None:
            answers.add_row(Text(name), "served; stock vLLM has no such encoder")
        else:
            gap = f"{answer.gap:.1e} (limit {report.tolerance:g})"
            answers.add_row(Text(name), answer.tokens, gap, _verdict(answer.agrees))

    columns = ("image", "rows", "prepare ms", "eager ms", "graphed ms", "graph error", "")
    costs = Table(*columns, title="Cost per image, and graphs against eager")
    for name, audit in report.audits.items():
        seconds = (audit.prepare_s, audit.eager_s, audit.graphed_s)
        cells = ["-" if s is None else f"{s * 1000:.1f}" for s in seconds]
        if audit.graphed_s is not None:
            cells += [audit.mismatch or f"{audit.error:.1e}", _verdict(not audit.mismatch)]
        costs.add_row(Text(name), str(audit.cost), *cells)

    console = Console(highlight=False)
    console.print(answers, costs)
    if report.eager_reason:
        console.print(Text(f"The tower runs eagerly: {report.eager_reason}"))
    console.print("The check passed." if report.passed else "[red]The check FAILED.")


def _verdict(good: bool) -> str:
    return "[green]ok" if good else "[red]FAILED"
