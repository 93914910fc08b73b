"""A pause and weight updates on the shared pool, which each test leaves as it found it.

transformers judges the answers. ../rl has the whole subject, on pools of its own.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.oracle import greedy_text
from tests.support.prompts import picture, user
from tests.support.routes import CHAT, DIRECT, gist
from tests.support.servers import wait_until
from tests.support.trained import write_part, write_versions
from tests.support.wire import refusal

pytestmark = pytest.mark.slow

# Long enough for the prefix cache to cover the image, so that a stale prefix would show.
MESSAGES = [user(picture(131, (128, 96)), "Look closely. " * 15)]


@pytest.fixture(scope="module")
def versions(qwen, tmp_path_factory):
    return write_versions(qwen, tmp_path_factory.mktemp("versions"))


@pytest.fixture(scope="module")
def expected(versions):
    texts = {version: greedy_text(folder, MESSAGES, 8) for version, folder in versions.items()}
    assert len({*texts.values()}) == len(texts)  # so stale weights of either part would show
    return texts


@pytest.fixture(autouse=True)
def restored(server, qwen):
    yield
    reload(server, qwen)
    server.call("/resume")


def reload(server, folder):
    server.call("/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})


def ask(server, engine):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 8, **DIRECT}
    return server.http.post(CHAT, json=body, headers={"X-data-parallel-rank": str(engine)})


def answers(server):
    return {gist(ask(server, engine))[1] for engine in (0, 1)}


def test_an_update_reaches_every_engine_and_only_a_new_tower_encodes_again(
    server, versions, expected
):
    assert answers(server) == {expected["base"]}
    for version, encoded in (("language", 0), ("both", 1), ("base", 1)):
        before = server.stats()["images_encoded"]
        reload(server, versions[version])
        assert answers(server) == {expected[version]}
        assert server.stats()["images_encoded"] == before + encoded


def test_a_pause_refuses_requests_or_keeps_them_for_the_next_weights(server, versions, expected):
    server.call("/pause")
    assert "Generation is paused" in refusal(ask(server, 0), 503)
    server.call("/resume")
    assert answers(server) == {expected["base"]}

    server.call("/pause?mode=keep")
    with ThreadPoolExecutor() as threads:
        kept = threads.submit(ask, server, 0)
        try:
            wait_until(lambda: server.stats()["engines"][0]["running"], 30)
            reload(server, versions["tower"])
            assert server.http.get("/is_paused").json() == {"is_paused": True} and not kept.done()
        finally:
            server.call("/resume")
    assert gist(kept.result())[1] == expected["tower"]


def test_an_update_that_leaves_weights_out_fails_by_name(server, qwen, tmp_path):
    part = {"weights_path": write_part(qwen, tmp_path / "part", "q_proj", "v_proj")}
    sent = server.http.post("/collective_rpc", json={"method": "reload_weights", "kwargs": part})
    assert "embed_tokens.weight" in refusal(sent, 500)
