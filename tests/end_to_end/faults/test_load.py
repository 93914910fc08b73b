"""Overload and autoscaling."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import httpx
import psutil
import pytest

from raypool.runtime.processes import own_bytes
from tests.end_to_end.faults.conftest import MAX_QUEUED_COST, load, new_image
from tests.support.backends import WIDTH
from tests.support.prompts import data_uri, user
from tests.support.servers import file_server, wait_until
from tests.support.wire import refusal

pytestmark = pytest.mark.slow


def test_a_full_queue_is_a_429_while_text_and_cached_images_are_served(server, check, tmp_path):
    check(0, cached := new_image(0))
    gate = tmp_path / "gate"
    waiting = [data_uri(new_image(1, cost=MAX_QUEUED_COST // 4, gate=str(gate))) for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        admitted = threads.submit(server.call, "/v1/encode", images=waiting)
        wait_until(lambda: server.stats()["router"]["encoding"] == 4)

        refused = server.post([user(new_image(2))], stream=True)
        assert server.chat([user("Hi")], max_tokens=1)["choices"]
        assert server.call("/tokenize", messages=[user(new_image(2))])["count"] > 4
        check(0, cached)
        gate.touch()
    assert refused.status_code == 429 and int(refused.headers["retry-after"]) >= 1
    assert "router.max_queued_cost" in refused.json()["error"]["message"]
    assert len(admitted.result()["data"]) == 4
    check(2)


def test_the_bodies_being_served_are_bounded_too(server, tmp_path):
    gate = tmp_path / "gate"
    large = [data_uri(new_image(1, gate=str(gate), padding="x" * (2 << 20)))]
    with ThreadPoolExecutor() as threads:
        admitted = threads.submit(server.call, "/v1/encode", images=large)
        wait_until(lambda: server.stats()["router"]["encoding"])
        refused = server.http.post("/v1/encode", json={"images": large})
        assert server.chat([user("Hi")], max_tokens=1)["choices"]
        gate.touch()
    assert refused.status_code == 429 and "server.max_pending_size" in refused.text
    assert admitted.result() and server.call("/v1/encode", images=large)


def test_so_are_the_images_being_fetched(server, tmp_path):
    (tmp_path / "large").write_bytes(new_image(1, padding="x" * (3 << 20)))
    with file_server(tmp_path) as url:
        refused = server.http.post("/v1/encode", json={"images": [f"{url}/large"]})
    assert refused.status_code == 429 and "being fetched or served" in refused.text


@pytest.mark.parametrize("spoil", [b"", b"not an image"], ids=["served", "refused"])
def test_a_finished_request_leaves_no_files_behind_even_on_an_open_connection(server, spoil):
    def held():
        actors = [each for role in ("listeners", "preprocessors") for each in server.stats()[role]]
        return own_bytes(psutil.Process(each["pid"]) for each in actors)

    # malloc returns a block of over 32 MiB to the system as soon as it is freed.
    before, count, nbytes = held(), 12, 40 << 20
    with ExitStack() as connections:
        for _ in range(count):
            body = {"images": [data_uri(spoil + new_image(1, padding="x" * nbytes))]}
            http = connections.enter_context(httpx.Client(base_url=server.http.base_url))
            assert http.post("/v1/encode", json=body, timeout=60).is_success == (not spoil)
        wait_until(lambda: held() - before < count * nbytes * 3 / 4, timeout_s=30)


def test_encoders_scale_up_under_a_burst_and_back_down_with_no_request_lost(server, check):
    def encoders():
        return [encoder["state"] for encoder in server.stats()["encoders"]]

    # A file is admitted at the cost of recent images, and another test's were large.
    for number in range(20):
        check(number % 4)
    with load(lambda n: check(n % 4, seconds=0.1), clients=1):
        with load(lambda n: check(n % 4, seconds=0.5), clients=10, pause_s=0):
            wait_until(lambda: encoders() == ["ready"] * 3, 120)
            wait_until(lambda: server.stats()["encoders"][2]["graph_runs"])
        wait_until(lambda: encoders() == ["ready"] * 2, 120)


def test_large_responses_take_turns_and_one_that_could_never_fit_is_refused(server, tmp_path):
    gate, fitting = tmp_path / "gate", (3 << 20) // (128 * WIDTH * 4)
    first, second = data_uri(new_image(1, cost=128, gate=str(gate))), data_uri(new_image(2))
    with ThreadPoolExecutor() as threads:
        encode = partial(threads.submit, server.call, "/v1/encode", return_rows=True)
        large = encode(images=[first] * fitting)
        wait_until(lambda: server.stats()["router"]["encoding"])
        decoded, small = server.stats()["images_decoded"], encode(images=[second])
        wait_until(lambda: server.stats()["images_decoded"] > decoded)
        assert server.call("/v1/encode", images=[second]) and not small.done()
        gate.touch()
    assert [len(each.result()["data"]) for each in (large, small)] == [fitting, 1]
    body = {"images": [first] * (fitting + 1), "return_rows": True}
    assert "server.max_response_size" in refusal(server.http.post("/v1/encode", json=body))
