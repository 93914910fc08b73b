"""Gives each engine ports of its own for KV transfer and KV events.

vLLM's data parallelism keeps its engines' ports apart by their index. A pool's engines are
independent, so vLLM takes each for index 0, and raypool offsets the ports itself.
"""

import os
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_events import ZmqEventPublisher


def offset_ports(vllm_config: VllmConfig, index: int) -> None:
    """Call it once, in the engine's actor, whose children inherit the variables that it sets."""
    if events := vllm_config.kv_events_config:
        offset = ZmqEventPublisher.offset_endpoint_port
        events.endpoint = offset(events.endpoint, index)
        events.replay_endpoint = offset(events.replay_endpoint, index)
    if transfer := vllm_config.kv_transfer_config:
        _rename(vars(transfer), f"_dp{index}")
        steps = {
            "VLLM_NIXL_SIDE_CHANNEL_PORT": 1,
            "VLLM_P2P_SIDE_CHANNEL_PORT": 1,
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": vllm_config.parallel_config.tensor_parallel_size,
        }
        for name, step in steps.items():
            os.environ[name] = str(getattr(envs, name) + index * step)


def _rename(connector: dict[str, Any], suffix: str) -> None:
    """Add the suffix to a connector's names, and to those of each connector that it holds."""
    if "engine_id" in connector:  # a child without one takes its parent's
        connector["engine_id"] = f"{connector['engine_id']}{suffix}"
    extra = connector.setdefault("kv_connector_extra_config", {})
    if connector.get("kv_connector") == "MooncakeStoreConnector":  # it names a Unix socket by this
        extra["lookup_rpc_port"] = f"{extra.get('lookup_rpc_port', 0)}{suffix}"
    for child in extra.get("connectors", ()):
        _rename(child, suffix)
