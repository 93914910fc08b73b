from concurrent.futures import ThreadPoolExecutor

import pytest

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
