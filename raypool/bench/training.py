"""The RL workload, with a frozen tower.

Each step is a weight update, the cache resets, and rollouts on the same images.
"""

import asyncio
import time
from itertools import count
from tempfile import TemporaryDirectory

from raypool.bench.client import Client, Runs, user
from raypool.bench.pictures import photo
from raypool.config import Config
from raypool.vllm_compat.stock import publish_empty_patch

_IMAGES, _ROLLOUTS, _TOKENS = 16, 8, 16
KEEPING = "encoder cache kept"
"""The name of the stock server whose trainer resets only the prefix cache."""


def training_config(config: Config) -> Config:
    """Add the `sparse_disk` transport, which runs anywhere and resets none of stock's caches."""
    return config.with_options({"weight_transfer_config": {"backend": "sparse_disk"}})


async def training(client: Client, quick: bool) -> Runs:
    """Run training steps. Each step after the first is one measured run.

    An update loads every weight again, even though its patch is empty.
    """
    images = [photo(f"training {number}") for number in range(_IMAGES)]
    caches = ["prefix"] if KEEPING in client.system else ["prefix", "mm", "encoder"]
    with TemporaryDirectory() as patches:
        await client.tell_all("init_weight_transfer_engine", init_info={"patch_dir": patches})
        for step in count(1):
            publish_empty_patch(patches, step)
            began = time.perf_counter()
            await client.tell_all("pause?mode=keep&clear_cache=false")
            await client.tell_all("start_weight_update")
            await client.tell_all("update_weights", update_info={"version": step})
            await client.tell_all("finish_weight_update")
            for cache in caches:
                await client.tell_all(f"reset_{cache}_cache")
            await client.tell_all("resume")
            updated = time.perf_counter()
            await asyncio.gather(
                *(
                    client.sample(f"{step}.{n}", [user("What next?", image)], _ROLLOUTS, _TOKENS)
                    for n, image in enumerate(images)
                )
            )
            figures = {"rollouts_s": time.perf_counter() - updated, "update_s": updated - began}
            yield figures if step > 1 else {}
