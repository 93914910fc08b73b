"""Whole programs, each with an embedded Ray of its own."""

import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import psutil
import pyarrow.parquet as pq
import pytest
import ray
import trustme
import yaml

from raypool import Pool
from raypool.bench.paced import SHAPES
from raypool.errors import StartupError
from tests.support.checkpoints import build
from tests.support.prompts import picture, user
from tests.support.servers import BIN, ROOT, TEXT_MODEL, Server, alive, wait_until
from tests.support.wire import RENDER

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    return result.stdout


def test_check_finds_llava_next_equal_to_stock_vllm(tmp_path):
    shown = run(BIN / "raypool", "check", build("llava_next", tmp_path))
    for prompt in ("text only", "448x160", "192x384", "two images"):
        assert re.search(rf"{prompt} .* equal .* ok", shown)
    assert "eager ms" in shown and "vLLM has no graphable form" in shown
    assert "The check passed." in shown


def test_a_job_starts_its_own_pool_only_if_it_has_work_and_ends_it_quietly(qwen, tmp_path):
    def job():
        command = [BIN / "raypool", "batch", file, *flags]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

    config = {"model": qwen, "encoder": {"graphs": "off"}}
    (file := tmp_path / "pool.yaml").write_text(yaml.safe_dump(config))
    (photo := tmp_path / "a.png").write_bytes(picture(1))
    flags = "--prompt=?", "--max-tokens=8", f"--input={photo}", f"--output={tmp_path / 'out'}"
    first, second = job(), job()
    assert "Starting Ray" in first and "This run: 1 rows" in first
    assert not re.search(r"Traceback|rejecting|\(raylet\)|constructor arguments", first), first
    assert "Starting Ray" not in second and "1 of 1 rows" in second


def test_ctrl_c_ends_a_job_and_its_pool_and_says_what_was_saved(qwen, tmp_path):
    config = {"model": qwen, "encoder": {"graphs": "off"}}
    (file := tmp_path / "pool.yaml").write_text(yaml.safe_dump(config))
    (table := tmp_path / "in.csv").write_text("prompt\n" + "Hi\n" * 100_000)
    out, flags = tmp_path / "out", ("--max-tokens=8", "--rows-per-file=8")
    command = [BIN / "raypool", "batch", file, f"--input={table}", f"--output={out}", *flags]
    command = ["env", "--default-signal=INT", *command]  # which a shell's background jobs ignore
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as job:
        try:
            wait_until(lambda: any(out.glob("part*")), 300)
            family = job.children(recursive=True)
            os.killpg(job.pid, signal.SIGINT)  # as a terminal does
            shown = job.communicate(timeout=90)[0]
        finally:
            if job.poll() is None:
                job.kill()
    assert job.returncode == 130 and "run the same command again" in shown
    assert f"{len(pq.read_table(out)):,} of 100,000 rows are in" in shown
    wait_until(lambda: not alive(family), 30)


def test_bench_sends_both_servers_the_same_requests_and_gets_the_same_answers(qwen, tmp_path):
    config = {"model": qwen, "encoder": {"graphs": "off"}}
    (file := tmp_path / "pool.yaml").write_text(yaml.safe_dump(config))
    flags = "--quick", "--workload=all-new", "--workload=text-only", f"--output={tmp_path}"
    assert "10 of 10 answers equal" in run(BIN / "raypool", "bench", file, *flags)
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [row["system"] for row in rows if row["median"] > 0] == ["stock", "raypool"] * 2


def test_bench_runs_a_paced_model_and_labels_its_figures_as_simulated(tmp_path):
    flags = "--quick", "--workload=paced-text", f"--output={tmp_path}"
    assert "paced-text (simulated)" in run(BIN / "raypool", "bench", "paced-27b", *flags)
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {row["workload"] for row in rows} == {"paced-text (simulated)"}
    least_s = SHAPES["paced-27b"].step_s(2040)
    waits_s = [row["median"] for row in rows if row["figure"] == "screenshot_first_token_s"]
    assert len(waits_s) == 3 and min(waits_s) > least_s


def test_bench_measures_the_host_with_a_stream_that_goes_on_beside_a_large_body(tmp_path):
    names = "short-text", "streams", "large-body"
    flags = [f"--workload={name}" for name in names]
    run(BIN / "raypool", "bench", "--quick", *flags, f"--output={tmp_path}")
    written = json.loads((tmp_path / "results.json").read_text())
    assert written["answers_equal"] == written["answers_compared"] > 0
    measured = {(row["workload"], row["system"]) for row in written["results"] if row["median"] > 0}
    assert measured == {(name, system) for name in names for system in ("stock", "raypool")}


def test_bench_replays_a_users_requests_on_both_servers(qwen, tmp_path):
    (file := tmp_path / "pool.yaml").write_text(f"model: {qwen}\nencoder: {{graphs: off}}")
    chats = [user(f"{n}", picture(n % 2)) for n in range(4)] + [user(picture(3)[:-40])]
    lines = (
        {"body": {"model": "any", "messages": [chat], "max_tokens": 3}, "arrival_s": n / 2}
        for n, chat in enumerate(chats)
    )
    (requests := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = f"--replay={requests}", "--goodput=ttft:60000", f"--output={tmp_path}"

    assert "1 requests failed on raypool, such as line 5" in run(
        BIN / "raypool", "bench", file, *flags
    )

    written = json.loads((tmp_path / "results.json").read_text())
    figures = {(row["figure"], row["system"]): row["runs"] for row in written["results"]}
    for system in ("stock", "raypool"):
        assert figures["goodput_per_second", system] == figures["requests_per_second", system]
        assert min(figures["first_token_p95_s", system]) > 0
    assert [row.get("images_encoded") for row in written["reuse"]] == [None, 2]


def test_a_render_server_behind_https_a_root_path_and_middleware(qwen, tmp_path):
    (authority := trustme.CA()).issue_cert(
        "127.0.0.1"
    ).private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    config = {"model": qwen, "engine": {"replicas": 0}, "encoder": {"replicas": 0}}
    (tmp_path / "pool.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "raypool", "serve", "pool.yaml", "--root-path", "/vlm"]
    command += ["--ssl-keyfile", "both.pem", "--ssl-certfile", "both.pem"]
    command += ["--middleware", "starlette.middleware.gzip.GZipMiddleware"]
    silent = socket.create_server(("127.0.0.1", 0))  # the machine's proxy, which no actor may use
    proxied = os.environ | {"http_proxy": f"http://127.0.0.1:{silent.getsockname()[1]}"}
    with silent, Server(command, tmp_path, proxied) as server:
        server.http = httpx.Client(base_url=f"https://127.0.0.1:{server.port}/vlm", verify=trust)
        server.wait()
        response = server.http.post(RENDER, json={"messages": [user(picture(1))]}, timeout=60)
    assert response.json()["features"]["kwargs_data"]["image"][0]
    assert response.headers["content-encoding"] == "gzip"


def test_the_custom_encoder_example_lets_a_text_model_see_colours():
    shown = run(sys.executable, ROOT / "examples" / "custom_encoder.py")
    assert re.search("crimson: .*red", shown) and re.search("navy: .*blue", shown)


def test_a_failing_build_names_its_cause_and_leaves_nothing_running():
    def actors():
        processes = alive(psutil.Process().children(recursive=True))
        return [
            p for p in processes if re.match("ray::(?!IDLE)|VLLM", p.name()) and p not in before
        ]

    encoder = {"backend": "tests.support.backends:Configurable", "options": {"fails": "no weights"}}
    ray.init("local", include_dashboard=False)  # the caller's Ray, which outlives the pool
    try:
        before = psutil.Process().children(recursive=True)
        with pytest.raises(StartupError, match="encoder 0 failed to start: OSError: no weights"):
            Pool({"model": TEXT_MODEL, "encoder": encoder})
        wait_until(lambda: not actors(), 60, "the actors to end")
        assert not ray.util.list_named_actors(all_namespaces=True)
    finally:
        ray.shutdown()
