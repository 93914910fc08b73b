"""`serve deploy` over a running application, under load."""

import contextlib
import itertools

import httpx
import pytest
import yaml

from tests.end_to_end.faults.conftest import load
from tests.support.backends import WIDTH, file
from tests.support.checkpoints import text_model
from tests.support.cluster import Cluster
from tests.support.prompts import data_uri
from tests.support.servers import free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_a_changed_config_serves_and_its_old_key_stops_working(tmp_path):
    config = {"model": text_model(tmp_path, WIDTH), "engine": {"replicas": 0}}
    config["encoder"] = {"backend": "tests.support.backends:Scripted"}
    port, numbers, statuses = free_port(), itertools.count(), set()

    def with_key(key):
        return config | {"server": {"api_keys": [key]}}

    def deploy(args):
        application = {"name": "raypool", "import_path": "raypool.serve:build_app", "args": args}
        serve = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": port}}
        (tmp_path / "serve.yaml").write_text(
            yaml.safe_dump(serve | {"applications": [application]})
        )
        cluster.run("serve", "deploy", "serve.yaml", "--address", cluster.dashboard)

    def status(key, timeout_s=300):
        body = {"images": [data_uri(file(next(numbers), seconds=0.2))]}
        url, headers = f"http://127.0.0.1:{port}/v1/encode", {"Authorization": f"Bearer {key}"}
        return httpx.post(url, json=body, headers=headers, timeout=timeout_s).status_code

    def is_served(key):
        """Serve holds a request back while an application has no replica."""
        with contextlib.suppress(httpx.TimeoutException):
            return status(key, 5) == 200
        return False

    def wait_until_it_takes(key):
        def serves():
            state = cluster.application("raypool")["status"]
            assert state != "DEPLOY_FAILED"
            return state == "RUNNING" and status(key) == 200

        wait_until(serves, 300)

    with Cluster(tmp_path) as cluster:
        cluster.add_head("--num-cpus=2")
        deploy(with_key("first"))
        wait_until_it_takes("first")
        in_a_file = {"config": str(path := tmp_path / "pool.yaml")}
        for old, new in (("first", "second"), ("second", "third")):  # other args, then the same
            path.write_text(yaml.safe_dump(with_key(new)))
            with load(lambda _, old=old: statuses.add(status(old))) as done:
                wait_until(lambda done=done: len(done) > 20)
                assert status(old) == 200  # an edit alone changes nothing
                deploy(in_a_file)
                wait_until_it_takes(new)
            assert status(old) == 401

        path.write_text(yaml.safe_dump(with_key("fourth") | {"sever": {}}))
        deploy(in_a_file)
        wait_until(lambda: "sever" in str(cluster.application("raypool")), 120)
        assert cluster.application("raypool")["status"] in ("UNHEALTHY", "DEPLOY_FAILED")
        wait_until(lambda: not is_served("third"), 120)
        path.write_text(yaml.safe_dump(with_key("fourth")))
        deploy(in_a_file)
        wait_until(lambda: is_served("fourth"), 300)
    assert statuses <= {200, 401, 503}
