"""A start that a GPU cannot take names the cause."""

import psutil
import pytest
from vllm.config import CacheConfig

from raypool import ConfigError
from raypool.engine.vllm.config import fit_beside_encoder
from raypool.protocol.engine import GpuShares
from tests.gpu.conftest import FLAGS, pool_on
from tests.support.servers import BIN, Server

pytestmark = pytest.mark.slow


@pytest.mark.extended
def test_a_gpu_that_admits_one_process(new_machine, model):
    machine = new_machine(is_exclusive=True)
    with Server([BIN / "raypool", "serve", model, *FLAGS], machine.folder, machine.env) as server:
        assert server.process.wait(600) == 1
    cause = server.log.rpartition("error: Several")[2]
    assert "EXCLUSIVE_PROCESS" in cause and "encoder.gpus" in cause, server.log[-3000:]


@pytest.mark.extended
def test_under_mps_such_a_gpu_is_shared_and_the_engine_goes_first(new_machine, model):
    machine = new_machine(is_exclusive=True, has_mps=True)
    config = {"model": model, "encoder": {"graphs": "off"}}
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(machine.folder)}
    with pool_on(machine, config, "--enforce-eager", env=env) as server:
        stats = server.stats()
        encoder, engine = (
            psutil.Process(stats[role][0]["pid"]).environ() for role in ("encoders", "engines")
        )
    assert "MPS is running" in server.log
    assert encoder["CUDA_MPS_CLIENT_PRIORITY"] == "1" and "CUDA_MPS_CLIENT_PRIORITY" not in engine
    assert encoder["CUDA_MPS_PIPE_DIRECTORY"] == str(machine.folder)


def test_a_share_that_the_encoder_has_used_up():
    with pytest.raises(ConfigError, match=r"is 0\.05, and the encoder .* takes 0\.08"):
        fit_beside_encoder(CacheConfig(gpu_memory_utilization=0.05), GpuShares(0.9, 0.08))
