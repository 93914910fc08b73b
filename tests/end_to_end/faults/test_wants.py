"""A request is in its engine before its rows exist."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.faults.conftest import new_image
from tests.support.prompts import user
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

LONG_TEXT = " word" * 200


def total(server, counter):
    return sum(engine[counter] for engine in server.stats()["engines"])


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_that_fails_after_its_request_began_keeps_its_status_and_fails_alone(
    server, check, tmp_path, stream
):
    gate, restarts = tmp_path / "gate", total(server, "restarts")
    bad = new_image(1, gate=str(gate), raises="boom")
    check(0, good := new_image(0))
    with ThreadPoolExecutor() as threads:
        failing = threads.submit(server.post, [user(LONG_TEXT, good, bad)], stream=stream)
        wait_until(lambda: total(server, "running"), 30)
        check(2)  # on the other encoder
        gate.touch()
    assert failing.result().status_code == 500
    assert "image 2: the encoder failed: RuntimeError: boom" in failing.result().text
    wait_until(lambda: not total(server, "running"), 30)
    check(3)
    assert total(server, "restarts") == restarts


def test_a_client_that_leaves_while_rows_are_wanted_frees_everything(server, check, tmp_path):
    gate = tmp_path / "gate"
    images = [new_image(n % 4, cost=32, gate=str(gate)) for n in range(12)]  # each fills a batch
    before = server.stats()["images_encoded"]
    with server.unanswered("/v1/chat/completions", messages=[user(LONG_TEXT, *images)]):
        wait_until(lambda: total(server, "running") and server.stats()["router"]["queued_cost"], 30)
    wait_until(lambda: not total(server, "running") + server.stats()["router"]["queued_cost"], 30)
    gate.touch()
    wait_until(lambda: not server.stats()["router"]["encoding"], 30)
    assert server.stats()["images_encoded"] - before < 12
    assert server.stats()["router"]["ahead_bytes"] == 0
    check(1)
