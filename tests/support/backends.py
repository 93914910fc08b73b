"""A backend that costs nothing, whose "images" are JSON that tells it how to behave."""

import json
import time
from pathlib import Path

import torch

from raypool import EncoderBackend, Preprocessed

WIDTH = 256  # a row is 1 KiB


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

    def preprocess(self, media):
        spec = json.loads(media.data)
        if "prepare_gate" in spec:
            wait_for(spec["prepare_gate"])
        return Preprocessed(spec, spec["cost"])

    def build(self, model_id):
        pass

    def forward_batch(self, items, target_bucket):
        if log := self.options.get("log"):
            with Path(log).open("a") as lines:
                print(json.dumps([[item["number"] for item in items], target_bucket]), file=lines)
        for item in items:
            if "gate" in item:
                wait_for(item["gate"])
            if "raises" in item:
                raise RuntimeError(item["raises"])
        sizes = [item.get("rows", item["cost"]) for item in items]
        values = torch.tensor([float(item.get("value", item["number"])) for item in items])
        batch = values.repeat_interleave(torch.tensor(sizes))[:, None].repeat(1, WIDTH)
        return batch.split(sizes)  # views of one tensor, as a real tower returns
