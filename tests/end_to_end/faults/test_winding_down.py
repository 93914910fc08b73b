import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.end_to_end.faults.conftest import new_image
from tests.support.prompts import user
from tests.support.servers import wait_until
from tests.support.wire import events

pytestmark = pytest.mark.slow


def test_sigterm_drains(server, check, tmp_path):
    gate = tmp_path / "gate"
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(check, 1, gate=str(gate))
        streaming = threads.submit(
            server.post, [user("Hi")], stream=True, max_tokens=300, ignore_eos=True
        )
        wait_until(lambda: server.stats()["router"]["encoding"])
        wait_until(lambda: any(engine["running"] for engine in server.stats()["engines"]))

        server.terminate()

        wait_until(lambda: server.http.get("/health").status_code == 503, 10)
        refused = server.post([user("Hi")], max_tokens=1)
        gate.touch()
    assert refused.status_code == 503 and "shutting down" in refused.text
    waiting.result()
    assert events(streaming.result())[-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(60) == 0


@pytest.mark.extended
def test_what_outlasts_the_drain_gets_a_503_and_a_stream_an_error_event(server, tmp_path):
    stuck = [user(new_image(1, gate=str(tmp_path / "gate")))]
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(server.post, stuck, stream=stream) for stream in (False, True)]
        wait_until(lambda: server.stats()["router"]["waiters"])
        tokens = sum(engine["tokens"] for engine in server.stats()["engines"])
        streaming = threads.submit(
            server.post, [user("Hi")], stream=True, max_tokens=4000, ignore_eos=True
        )
        engines = wait_until(
            lambda: (
                sum(e["tokens"] for e in server.stats()["engines"]) > tokens + 1
                and server.stats()["engines"]
            )
        )
        cores = [core for e in engines for core in psutil.Process(e["pid"]).children()]

        server.terminate()

        while not streaming.done():  # too slow to end, and too lively to be replaced
            for step, pause_s in ((psutil.Process.suspend, 0.5), (psutil.Process.resume, 0.05)):
                for core in cores:
                    with suppress(psutil.NoSuchProcess):
                        step(core)
                time.sleep(pause_s)
    for error in (*(each.result().json() for each in waiting), events(streaming.result())[-1]):
        assert error["error"]["code"] == 503 and "drain_timeout_s" in error["error"]["message"]
    assert [each.result().status_code for each in (*waiting, streaming)] == [503, 503, 200]
    assert server.process.wait(60) == 0
