from functools import cache
from uuid import uuid4

import pytest
import zmq
import zmq.asyncio
from vllm.v1.core.sched import scheduler

from raypool import Config
from raypool.engine import slots
from raypool.engine.vllm import connector, core_messages, rank_copies
from raypool.vllm_compat.args import engine_config
from tests.support.scheduling import Rig


@pytest.fixture(scope="module")
def config(qwen):
    config = engine_config(Config(model=qwen), ec_transfer_config=connector.transfer_config())
    budget = cache(
        lambda make=scheduler.MultiModalBudget: make(config, scheduler.MULTIMODAL_REGISTRY)
    )
    # Messages within one process arrive at once, so a seed gives one schedule.
    context = zmq.asyncio.Context.shadow(zmq.Context.instance().underlying)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "MultiModalBudget", lambda *_, **__: budget())
        patch.setattr(zmq.asyncio.Context, "instance", lambda: context)
        patch.setattr(core_messages, "get_open_zmq_ipc_path", lambda: f"inproc://{uuid4()}")
        patch.setattr(rank_copies, "die_with_parent", lambda: None)
        patch.setattr(connector, "_MAX_REST_MS", 0)
        patch.setattr(slots, "PATIENCE_S", 3600)
        yield config


@pytest.fixture
async def start(config):
    rigs = []
    yield lambda **options: rigs.append(Rig(config, **options)) or rigs[-1]
    for rig in rigs:
        await rig.close()
