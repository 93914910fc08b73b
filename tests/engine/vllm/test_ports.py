"""tests/gpu/test_two_engines.py has real engines on the ports for KV events."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from vllm import envs
from vllm.config import KVEventsConfig, KVTransferConfig

from raypool.engine.vllm.config import offset_ports

PORTS = [
    "VLLM_NIXL_SIDE_CHANNEL_PORT",
    "VLLM_P2P_SIDE_CHANNEL_PORT",
    "VLLM_MOONCAKE_BOOTSTRAP_PORT",
]


def addresses(index, connector, **extra):
    events = KVEventsConfig(endpoint="tcp://*:5000", replay_endpoint="tcp://*:6000")
    transfer = KVTransferConfig(
        kv_connector=connector,
        kv_role="kv_both",
        engine_id="given",
        kv_connector_extra_config=extra,
    )
    parallel = SimpleNamespace(tensor_parallel_size=2)
    config = SimpleNamespace(
        kv_events_config=events, kv_transfer_config=transfer, parallel_config=parallel
    )
    with patch.dict(os.environ, dict.fromkeys(PORTS, "7000")):
        offset_ports(config, index)
        ports = [getattr(envs, name) for name in PORTS]
    return ports, events, transfer


@pytest.mark.parametrize(("index", "expected"), [(0, [7000] * 3), (3, [7003, 7003, 7006])])
def test_ports_are_offset_by_the_engines_index(index, expected):
    ports, events, transfer = addresses(index, "NixlConnector")
    assert ports == expected and transfer.engine_id == f"given_dp{index}"
    assert events.endpoint == f"tcp://*:{5000 + index}"
    assert events.replay_endpoint == f"tcp://*:{6000 + index}"


def test_each_engine_has_its_own_socket_for_mooncakes_store():
    first, second = (addresses(index, "MooncakeStoreConnector")[2] for index in (0, 1))
    assert first.kv_connector_extra_config != second.kv_connector_extra_config


def test_the_connectors_within_a_multi_connector_get_their_own_names_too():
    children = [
        {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"},
        {"kv_connector": "NixlConnector", "kv_role": "kv_both", "engine_id": "own"},
    ]
    transfer = addresses(2, "MultiConnector", connectors=children)[2]
    store, nixl = transfer.kv_connector_extra_config["connectors"]
    assert store["kv_connector_extra_config"] == {"lookup_rpc_port": "0_dp2"}
    assert "engine_id" not in store
    assert (transfer.engine_id, nixl["engine_id"]) == ("given_dp2", "own_dp2")
