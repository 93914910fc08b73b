"""A backend that costs nothing, whose "images" are JSON that tells it how to behave."""

import json
import os
import time
from pathlib import Path

import torch

from raypool import Config, EncoderBackend, Packed, Preprocessed
from raypool.protocol.media import Forecast
from raypool.protocol.pool import ResolvedModel

WIDTH = 256  # a row is 1 KiB


def resolved(model="none", width=WIDTH, needs_grid=False, dtype="float32", **sections):
    """What start-up would have learnt of a text-only model with 1,000 tokens."""
    config = Config(model=model, engine={"args": {"dtype": dtype}}, **sections)
    return ResolvedModel(config, "test", False, width, 1000, needs_grid)


def file(number, cost=4, **behaviour):
    return json.dumps({"number": number, "cost": cost, **behaviour}).encode()


def wait_for(gate):
    """Announce arrival, then block until the test opens the gate."""
    Path(f"{gate}.reached").touch()
    deadline = time.monotonic() + 120
    while not Path(gate).exists() and time.monotonic() < deadline:
        time.sleep(0.005)


class Scripted(EncoderBackend):
    """Every value of an image's rows is its number. The option `log` names a file of batches."""

    width = WIDTH
    buckets = (8, 16, 32)

    def preprocess(self, media):
        spec = json.loads(media.data)
        if spec.get("kills") == "preprocessor":
            os._exit(1)
        if "prepare_gate" in spec:
            wait_for(spec["prepare_gate"])
        return Preprocessed(spec, spec["cost"])

    def forecast_clip(self, media):
        spec = json.loads(media.data)
        if spec.get("kills") == "preprocessor":
            os._exit(1)
        return Forecast(spec["cost"])

    def pack_item(self, item, cost):
        """`tiles` has the number of each."""
        if not (tiles := item.get("tiles")):
            return Packed([item])
        pieces = [{"number": number, "cost": cost // len(tiles)} for number in tiles]
        return Packed(pieces, [*map(str, tiles)])

    def build(self, model_id):
        pass

    def forward_batch(self, items, target_bucket):
        if log := self.options.get("log"):
            with Path(log).open("a") as lines:
                print(json.dumps([[item["number"] for item in items], target_bucket]), file=lines)
        if len(items) > min(item.get("fits", len(items)) for item in items):
            raise torch.OutOfMemoryError("out of memory")
        for item in items:
            if item.get("kills") == "encoder":
                os._exit(1)
            if "hangs_once" in item and not Path(item["hangs_once"]).exists():
                Path(item["hangs_once"]).touch()
                time.sleep(600)
            time.sleep(item.get("seconds", 0))
            if "gate" in item:
                wait_for(item["gate"])
            if "raises" in item:
                raise RuntimeError(item["raises"])
        sizes = [item.get("rows", item["cost"]) for item in items]
        values = torch.tensor([float(item.get("value", item["number"])) for item in items])
        batch = values.repeat_interleave(torch.tensor(sizes))[:, None].repeat(1, WIDTH)
        return batch.split(sizes)  # views of one tensor, as a real tower returns


class Patterned(Scripted):
    """Each number has rows of its own, so that a model's answer tells which image it saw."""

    def forward_batch(self, items, target_bucket):
        super().forward_batch(items, target_bucket)
        seeded = (torch.Generator().manual_seed(item["number"]) for item in items)
        return [
            torch.randn(i["cost"], WIDTH, generator=g) for i, g in zip(items, seeded, strict=True)
        ]


class Configurable(EncoderBackend):
    """Takes any image, and its options become its attributes."""

    def __init__(self, model_id, **options):
        vars(self).update({"shape": (4, WIDTH), "grid": None, "fails": None, **options})

    def preprocess(self, media):
        return Preprocessed(None, 4, grid=self.grid)

    def build(self, model_id):
        if self.fails:
            raise OSError(self.fails)

    def forward_batch(self, items, target_bucket):
        return [torch.ones(self.shape) for _ in items]


class QwenTower(EncoderBackend):
    """A user's own tower for an M-RoPE model: here, Qwen2.5-VL's as transformers has it."""

    def __init__(self, model_id):
        from transformers import AutoImageProcessor

        self.processor = AutoImageProcessor.from_pretrained(model_id)

    def preprocess(self, media):
        inputs = self.processor(media.image(), return_tensors="pt")
        _, height, width = (inputs["image_grid_thw"][0] // 2).tolist()
        return Preprocessed(inputs, height * width, grid=(height, width))

    def build(self, model_id):
        from transformers import AutoModel

        self.tower = AutoModel.from_pretrained(model_id).visual

    def forward_batch(self, items, target_bucket):
        return [self.tower(i["pixel_values"], i["image_grid_thw"]).pooler_output for i in items]
