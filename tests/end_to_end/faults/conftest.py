"""`raypool serve` on two nodes, each with an engine and an encoder, around a scripted backend.

The tests share the server. Each begins with it whole, and starts it again if it was stopped.
"""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.backends import WIDTH, file
from tests.support.checkpoints import text_model
from tests.support.cluster import Cluster
from tests.support.prompts import GREEDY, assert_same, assert_same_check_fails, user
from tests.support.servers import raypool_serve, wait_until

STUCK_AFTER_S, MAX_QUEUED_COST = 12, 1000
ROLES = ("preprocessors", "encoders", "engines")
_salts = itertools.count()


def new_image(number, **behaviour):
    """A file that no cache has seen, with the rows of this number."""
    return file(number, salt=next(_salts), **behaviour)


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("faults")) as cluster:
        cluster.head = cluster.add_head("--num-cpus=2", "--include-dashboard=false")
        cluster.worker = cluster.add_worker("--num-cpus=2")
        yield cluster


@pytest.fixture(scope="package")
def server(cluster):
    encoder = {"backend": "tests.support.backends:Patterned", "replicas": 2, "max_replicas": 3}
    encoder["scaling"] = {"target_wait_s": 1, "up_after_s": 3, "down_after_s": 5}
    config = {
        "model": text_model(cluster.folder, WIDTH),
        "encoder": encoder,
        "preprocessor": {"replicas": 2},
        "engine": {"replicas": 2, "threads": 1, "args": {"kv_cache_memory_bytes": "64M"}},
        "router": {"max_queued_cost": MAX_QUEUED_COST},
        "cache": {"max_size": "256MiB"},
        "media": {"allow_private_hosts": True},
        "server": {"max_pending_size": "2MiB", "max_response_size": "4MiB"},
        "recovery": {"stuck_after_s": STUCK_AFTER_S},
    }
    flags = ["--address", cluster.address]
    with raypool_serve(config, cluster.folder, env=cluster.env, flags=flags) as server:
        yield server


@pytest.fixture(scope="package")
def check(server):
    """Asks about an image, and compares with what the pool answered before any fault."""
    expected = {}

    def ask(image):
        return server.chat([user(image, "What is it?")], **GREEDY | {"max_tokens": 3})

    def check(number, image=None, cost=4, **behaviour):
        assert_same(ask(image or new_image(number, cost=cost, **behaviour)), expected[number, cost])

    # 128 rows are too large to travel inside a message, so they lie in a node's object store.
    expected |= {(n, cost): ask(new_image(n, cost=cost)) for n in range(4) for cost in (4, 128)}
    assert_same_check_fails(expected[0, 4], expected[1, 4])
    return check


def actors(stats):
    return [stats["router"], *(actor for role in ROLES for actor in stats[role])]


def wait_until_whole(server):
    def whole():
        stats = server.stats()
        is_settled = all(actor["state"] == "ready" for actor in actors(stats))
        return is_settled and len(stats["encoders"]) == 2 and stats

    return wait_until(whole, what="every actor to be ready")


@pytest.fixture(autouse=True)
def whole(server, check):
    server.revive()
    wait_until_whole(server)


@contextmanager
def load(request, clients=3, pause_s=0.2):
    """Clients repeat the request until the block ends. Any failure of theirs fails the test."""
    stop, done = threading.Event(), []

    def client():
        while not stop.wait(pause_s):
            request(len(done))
            done.append(1)

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield done
        finally:
            stop.set()
    for each in running:
        each.result()
    assert done
