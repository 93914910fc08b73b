"""Metrics, headers, logs, the page and `raypool status`."""

import json
import re
import shutil
import subprocess

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from raypool.cli import app
from raypool.supervisor.overview import sections, status_page
from tests.end_to_end.faults.conftest import new_image
from tests.support.prompts import user
from tests.support.servers import ROOT, free_port, wait_until

pytestmark = pytest.mark.slow


def scrape(server):
    families = [*text_string_to_metric_families(server.http.get("/metrics").text)]
    assert len({family.name for family in families}) == len(families)
    samples = (sample for family in families for sample in family.samples)
    return {
        (s.name, *(v for k, v in sorted(s.labels.items()) if k != "model_name")): s.value
        for s in samples
    }


def test_metrics_count_what_happened_and_include_each_engines_own(server, check):
    before = scrape(server)
    for image in [new_image(0)] * 2:
        check(0, image)
    after = scrape(server)

    def grown(*series):
        return after[series] - before[series]

    counts = ("cache_hits", "cache_misses", "rows_encoded", "padding_rows", "batches")
    assert [grown(f"raypool_{name}_total") for name in counts] == [1, 1, 4, 4, 1]
    stages = ("fetch", "preprocess", "queue", "encode", "first_token")
    assert [grown("raypool_stage_seconds_count", stage) for stage in stages] == [2, 1, 1, 1, 2]
    assert grown("raypool_batch_fill_sum") == pytest.approx(4 / 32)
    assert grown("raypool_responses_total", "200") == 2
    assert sum(grown("raypool_encoder_runs_total", n, "graph") for n in "01") == 1
    assert sum(grown("vllm:generation_tokens_total", n) for n in "01") == 6
    assert after["raypool_cache_bytes",] == server.stats()["cache"]["bytes"] > 0
    restarts = sum(actor["restarts"] for actor in server.stats()["encoders"])
    assert after["raypool_restarts_total", "encoder"] >= restarts


def test_what_an_engine_covered_is_kept_apart_from_what_only_the_pool_saved(server):
    def ask(engine):
        messages = [user(image, "What is it?")]
        server.call(f"/engines/{engine}/v1/chat/completions", messages=messages, max_tokens=1)

    image, before = new_image(0), scrape(server)
    for engine in (0, 0, 0, 0, 1):
        ask(engine)
    after = scrape(server)
    names = "cache_misses", "cache_hits", "cache_covered", "rows_saved"
    counters = [(f"raypool_{name}_total",) for name in names]
    assert [after[each] - before[each] for each in counters] == [1, 4, 3, 4]
    expected_s = after["raypool_rows_saved_total",] / server.stats()["router"]["rows_per_encoder_s"]
    assert after["raypool_tower_seconds_saved",] == pytest.approx(expected_s, rel=0.05, abs=1e-3)
    for name, count in {"queries": 4, "hits": 3}.items():
        series = f"vllm:mm_cache_{name}_total", "0"
        assert after[series] - before[series] == count

    stats = server.stats()
    (shown,) = (each for each in sections(stats) if "came from" in each.title)
    covered, saved = stats["cache"]["covered"], stats["cache"]["hits"] - stats["cache"]["covered"]
    assert shown.rows[0][:2] == (f"{covered:,}", f"{saved:,}") and min(covered, saved) > 0
    wait_until(lambda: server.stats()["throughput"]["requests_per_s"] > 0, 10)


def test_stocks_http_and_process_metrics_and_its_log_lines(server, check):
    check(0)
    series = "http_requests_total", "/v1/chat/completions", "POST", "2xx"
    before = scrape(server)
    check(0)
    server.http.get("/no/such/route")
    after = scrape(server)
    assert after[series] == before[series] + 1
    assert after["http_requests_total", "none", "GET", "4xx"] >= 1
    assert after["http_request_duration_seconds_count", "/v1/chat/completions", "POST"] >= 2
    assert not any("/metrics" in each for each in after)
    for actor in ("listener 0", "engine 1", "router 0"):
        assert after["process_resident_memory_bytes", actor] > 10**7
    for line in ('"POST /v1/chat/completions HTTP/1.1" 200', "Avg generation throughput"):
        wait_until(lambda line=line: line in server.log, 30, line)


def test_the_dashboard_and_the_alerts_name_only_metrics_that_exist(server):
    dashboard = json.loads((ROOT / "cluster" / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += ((ROOT / name).read_text() for name in ("docs/operations.md", "cluster/alerts.yaml"))
    named = {name for query in queries for name in re.findall(r"(?:raypool_|vllm:)\w+", query)}
    assert len(named) > 20 and named <= {name for name, *_ in scrape(server)}


def test_a_status_has_a_series_before_its_first_response(server):
    statuses = {series[-1] for series in scrape(server) if series[0] == "raypool_responses_total"}
    assert {"429", "500", "502", "503", "504"} <= statuses


def test_a_response_has_an_id_and_timings_and_a_failure_is_logged_under_the_id(server):
    response = server.post([user(new_image(0))], max_tokens=1)
    timings = dict(each.split(";dur=") for each in response.headers["server-timing"].split(", "))
    assert [*timings] == ["read", "prepare", "render", "encode", "generate", "total"]
    assert 0 < float(timings["encode"]) < float(timings["total"])
    assert response.json()["id"] == f"chatcmpl-{response.headers['x-request-id']}"

    failed = server.post([user(new_image(0, raises="boom"))])
    line = f"Request '{failed.headers['x-request-id']}' to '/v1/chat/completions' failed with 500"
    wait_until(lambda: line in server.log, 30)
    latest = server.stats()["recent"][0]
    assert latest["what"] == "status 500" and failed.headers["x-request-id"] in latest["detail"]
    assert "x-raypool-images" not in response.headers  # which would tell of other clients


def test_status_shows_actors_queue_cache_and_latency(server, cluster):
    shown = CliRunner().invoke(app, ["status", "--url", server.url], env={"COLUMNS": "160"})
    assert shown.exit_code == 0 and "healthy" in shown.output
    for text in (
        "encoder 1",
        "engine 0",
        "Queue",
        "hit rate",
        "first token",
        "listener 0",
        "MiB",
        "KV cache",
    ):
        assert text in shown.output
    stats = json.loads(cluster.run("raypool", "status", "--address", cluster.address, "--json"))
    assert stats["router"]["pid"] == server.stats()["router"]["pid"]
    nothing = CliRunner().invoke(app, ["status", "--url", f"127.0.0.1:{free_port()}"])
    assert nothing.exit_code == 1 and "cannot read http://127.0.0.1" in nothing.output


def test_the_page_keeps_text_as_text_and_loads_nothing(server):
    page = status_page(server.stats() | {"served_model_name": "<script>alert(1)</script>"})
    assert "&lt;script&gt;" in page
    assert not re.search("<script|src=|url\\(|@import|https?:", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(server, tmp_path):
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-quic"]
    command += ["--no-first-run", "--disable-background-networking", "--disable-component-update"]
    command += [
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=1100,900",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    command += ["--dump-dom", f"--screenshot={tmp_path / 'page.png'}", server.url]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>raypool: healthy</title>" in dom and dom.count('<td class="ready">') == 8
    assert re.findall("<h2>(.*?)</h2>", dom) == [
        "Actors",
        "Queue",
        "Throughput",
        "Embeddings came from",
        "Cache",
        "Latency",
        "Recent failures",
    ]
    colours = {
        colour for _, colour in Image.open(tmp_path / "page.png").convert("RGB").getcolors(10**6)
    }
    assert (0x13, 0x73, 0x33) in colours  # the style sheet's green
