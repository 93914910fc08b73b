"""Measures the tower alone, and compares it with the same weights run eagerly in transformers."""

import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText, AutoProcessor

from raypool.config import Config
from raypool.device.graph_runner import default_device
from raypool.encoders.registry import resolve
from raypool.encoders.runner import BatchRunner
from raypool.errors import RaypoolError
from raypool.media.decode import Media
from raypool.media.samples import noise, png
from raypool.protocol.encoder import BatchLimits
from raypool.vllm_compat.names import Flag

_MATRIX = 2048


def measure_tower(config: Config, runs: int) -> dict[str, list[dict[str, float]]]:
    resolved, image, device = resolve(config), noise((512, 384)), default_device()
    runner, args = BatchRunner(resolved), resolved.config.engine.args
    while runner.graph_status().graphs == "compiling":
        time.sleep(1)
    item = runner.backend.preprocess(Media(png(image)))
    bucket = BatchLimits.choose(config.router, runner.info).bucket_for(item.cost)
    dtype = getattr(torch, args[Flag.DTYPE])

    source = {"pretrained_model_name_or_path": config.model, "revision": args[Flag.REVISION]}
    try:
        model = AutoModelForImageTextToText.from_pretrained(**source, dtype=dtype).to(device)
    except OSError as error:  # such as for a model with random weights, which has no files of them
        raise RaypoolError(f"transformers cannot load the model: {error}") from None
    processor = AutoProcessor.from_pretrained(**source).image_processor
    inputs = processor([image], return_tensors="pt", **config.processor).to(device, dtype)
    model.requires_grad_(False)
    # The FLOP counter does not count the CPU's fused attention, so use the plain kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.get_image_features(**inputs)
    matrix = torch.randn(_MATRIX, _MATRIX, dtype=dtype, device=device)

    towers: dict[str, Callable[[], object]] = {
        "transformers": lambda: model.get_image_features(**inputs),
        "raypool": lambda: runner.collect(runner.run([item.item], [item.cost], bucket)),
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in towers}
    for _ in range(runs):
        peak = _per_second(lambda: matrix @ matrix) * 2 * _MATRIX**3
        for name, run in towers.items():
            rate = _per_second(run)
            share = rate * counter.get_total_flops() / peak
            results[name].append({"images_per_second": rate, "share_of_matrix_rate": share})
    runner.backend.close()
    return results


@torch.inference_mode()
def _per_second(work: Callable[[], object], at_least_s: float = 3) -> float:
    def once() -> None:
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    once()
    began, times = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < at_least_s:
        once()
        times += 1
    return times / elapsed
