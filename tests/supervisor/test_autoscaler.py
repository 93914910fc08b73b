"""Ray's own autoscaler, on its fake provider, whose nodes are processes of this machine."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)

from tests.support.backends import file
from tests.support.checkpoints import text_model
from tests.support.cluster import Cluster
from tests.support.prompts import data_uri
from tests.support.servers import raypool_serve, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]

COMMANDS = (
    "initialization",
    "setup",
    "head_setup",
    "worker_setup",
    "head_start_ray",
    "worker_start_ray",
)
NODES = """
import ray, sys
ray.init(sys.argv[1])
print(f"nodes: {sum(node['Alive'] for node in ray.nodes())}")
"""


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        head, resources = FAKE_HEAD_NODE_ID, {"CPU": 2, "object_store_memory": 1 << 28}
        # By its module, as Ray's wheel lacks the defaults of the type `fake_multinode`.
        provider = {
            "type": "external",
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        }
        provider |= {"gcs_address": cluster.address, "head_node_id": head}
        switches = ("disable_node_updaters", "disable_launch_config_check", "launch_multiple")
        config = {
            "cluster_name": "fake",
            "provider": provider | dict.fromkeys((*switches, "use_node_id_as_ip"), True),
            "head_node_type": "ray.head.default",
            "max_workers": 2,
            "cluster_synced_files": [],
            "upscaling_speed": 1.0,
            "idle_timeout_minutes": 0.1,
            **{name: {} for name in ("auth", "docker", "file_mounts")},
            **{f"{name}_commands": [] for name in COMMANDS},
        }
        config["available_node_types"] = {
            "ray.head.default": {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "max_workers": 2},
        }
        (tmp_path / "autoscaling.json").write_text(json.dumps(config))
        users = cluster.env
        cluster.env = users | {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
        cluster.env |= {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
        cluster.env |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        flags = "--num-cpus=2", "--include-dashboard=false"
        cluster.add_head(*flags, f"--autoscaling-config={tmp_path / 'autoscaling.json'}")
        cluster.env = users
        yield cluster


def test_after_a_batch_job_a_node_is_added_for_an_encoder_and_removed_again(cluster, tmp_path):
    def nodes():
        printed = cluster.run("python", "-c", NODES, cluster.address)  # with the autoscaler's news
        return int(re.search(r"nodes: (\d+)", printed)[1])

    def ready():
        return [
            encoder["node"] for encoder in server.stats()["encoders"] if encoder["state"] == "ready"
        ]

    def keep_busy(client):
        for number in range(10_000):
            if len(ready()) == 2:
                return
            server.call("/v1/encode", images=[data_uri(file(number, 32, seconds=0.5, salt=client))])

    encoder = {"backend": "tests.support.backends:Scripted", "threads": 2, "max_replicas": 2}
    encoder["scaling"] = {"target_wait_s": 1, "up_after_s": 3, "down_after_s": 5}
    config = {"model": text_model(tmp_path, 256), "encoder": encoder, "engine": {"replicas": 0}}
    flags = ["--address", cluster.address]
    with raypool_serve(config, tmp_path, env=cluster.env, flags=flags) as server:
        (tmp_path / "in.jsonl").write_text(json.dumps({"image": data_uri(file(1))}))
        job = ["--attach", "default", "--input", "in.jsonl", "--output", "out", *flags]
        assert "1 of 1 rows" in cluster.run("raypool", "embed", *job)
        assert nodes() == 1

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(keep_busy, range(6)))

        assert len(set(ready())) == nodes() == 2
        wait_until(lambda: len(ready()) == nodes() == 1, 180, "the node to be removed")
