"""Jobs on the running pool."""

import json
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from moto.server import ThreadedMotoServer
from vllm.entrypoints.launchers.run_batch import BatchRequestOutput

from raypool import ConfigError, Pool
from raypool.storage import files
from raypool.storage.formats import ANSWERS, embedding_files
from tests.end_to_end.qwen.conftest import ON_BLUE
from tests.support.jobs import job_runner
from tests.support.prompts import GREEDY, assert_same, data_uri, picture, user
from tests.support.servers import BIN, alive, wait_until

pytestmark = pytest.mark.slow

A, B = picture(61, (96, 64)), picture(62, (96, 64))
ASK = "What is this?"
MARKS = ("source_file", pa.string()), ("in_input", pa.bool_())
# Random weights never end their thoughts, and only what follows those is the text.
BRIEF = ["--max-tokens", "4", "--params", '{"chat_template_kwargs": {"enable_thinking": false}}']


@pytest.fixture
def run(pool, monkeypatch, tmp_path):
    run_job = job_runner(monkeypatch)

    def run(input, *flags, command="batch", output=tmp_path / "out", status=0):
        brief = BRIEF if command == "batch" else ()
        return run_job(command, input, output, *brief, *flags, status=status)

    monkeypatch.setattr(files, "RETRY_WAITS_S", (0, 0))
    return run


@pytest.fixture(scope="module")
def answer(stock_qwen):
    def answer(*contents):
        params = {"temperature": 0, "max_tokens": 4, **json.loads(BRIEF[-1])}
        return stock_qwen.remembered([user(*contents)], **params)["choices"][0]["message"][
            "content"
        ]

    assert answer(A, ASK) != answer(B, ASK)
    return answer


def results(folder, **options):
    rows = pq.read_table(folder, **options).to_pylist()
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


def texts(folder, **options):
    return {id: row["error"] or row["text"] for id, row in results(folder, **options).items()}


def lines(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.fixture
def site():
    """/flaky fails twice and then serves A. /down fails until `site.up` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.visits.append(self.path)
            works = site.visits.count("/flaky") > 2 if self.path == "/flaky" else site.up
            self.send_response(200 if works else 503)
            self.end_headers()
            self.wfile.write(A)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.visits, site.up, site.url = [], False, f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


def test_every_kind_of_image_cell_gives_stocks_answer(run, answer, tmp_path, site):
    (data := tmp_path / "data" / "pictures").mkdir(parents=True)
    (data / "b.png").write_bytes(B)
    columns = {
        "binary": {"image": [A]},
        "path": {"image": ["pictures/b.png"]},
        "url": {"image": [f"{site.url}/flaky"]},
        "list": {"images": [[data_uri(A), str(data / "b.png")]]},
        "struct": {"image": [{"bytes": A, "path": "gone.png"}]},
        "structs": {"images": [[{"bytes": None, "path": "pictures\\b.png"}, {"bytes": A}]]},
    }
    for name, cells in columns.items():
        table = pa.table({"prompt": [ASK], "Score": [0.5], **cells})
        pq.write_table(table, data.parent / f"{name}.parquet")

    shown = run(data.parent, "--keep", "Score")

    images = {"path": [B], "list": [A, B], "structs": [B, A]}
    expected = {f"{name}.parquet:1": answer(*images.get(name, [A]), ASK) for name in columns}
    assert texts(tmp_path / "out") == expected
    table = pq.read_table(tmp_path / "out")
    assert table.schema.equals(pa.schema([*ANSWERS, ("Score", pa.float64()), *MARKS]))
    assert table.schema.metadata[b"raypool.format_version"] == b"4"
    assert set(table["Score"].to_pylist()) == {0.5} and min(table["prompt_tokens"].to_pylist()) > 6
    assert "6/6 rows" in shown and "rows/s" in shown and "left" in shown
    assert "0 errors; 8 images, 6 cache hits" in shown


def test_openais_batch_format_and_a_folder_of_images(run, answer, tmp_path):
    body = {"model": "theirs", "messages": [user(A, ASK)]}
    rows = [
        {"custom_id": "007", "body": body},
        {"custom_id": "b", "body": body | {"max_tokens": 1}},
    ]
    run(lines(tmp_path / "in.jsonl", *({"url": "/v1/chat/completions", **row} for row in rows)))
    first, second = results(tmp_path / "out").values()
    assert (first["id"], first["text"], second["completion_tokens"]) == ("007", answer(A, ASK), 1)

    (folder := tmp_path / "photos" / "2024").mkdir(parents=True)
    (folder / "b.png").write_bytes(B)
    run(folder.parent, "--prompt", ASK, output=folder.parent / "answers")
    assert texts(folder.parent / "answers") == {"2024/b.png": answer(B, ASK)}


def test_a_job_can_keep_its_images_out_of_the_cache(run, answer, tmp_path, server):
    (folder := tmp_path / "new").mkdir()
    (folder / "c.png").write_bytes(image := picture(6301, (96, 64)))
    before = server.stats()["cache"]
    run(folder, "--prompt", ASK, "--no-cache")
    assert texts(tmp_path / "out") == {"c.png": answer(image, ASK)}
    after = server.stats()["cache"]
    assert (after["misses"], after["entries"]) == (before["misses"] + 1, before["entries"])


def test_an_openai_batch_file_gets_each_whole_response(run, stock_qwen, tmp_path):
    body = {"messages": [user(A, ASK)], "max_tokens": 4, **json.loads(BRIEF[-1])}
    bodies = {
        "logprobs": body | GREEDY | {"max_tokens": 4},
        "three": body | {"n": 3, "seed": 1},
        "streamed": body | {"stream": True, "stream_options": {"include_usage": True}},
        "bad": body | {"messages": [user(A[:-40])]},
    }
    path = lines(tmp_path / "in.jsonl", *({"custom_id": k, "body": v} for k, v in bodies.items()))

    shown = run(path, "--output-format", "openai", output=(out := tmp_path / "answers.jsonl"))

    written = [*map(json.loads, out.read_text().splitlines())]
    assert [BatchRequestOutput.model_validate(line).custom_id for line in written] == [*bodies]
    logprobs, three, streamed, bad = (line["response"] for line in written)
    assert_same(logprobs["body"], stock_qwen.chat(**bodies["logprobs"]))
    assert (
        len(three["body"]["choices"]) == 3 and streamed["body"]["usage"]["completion_tokens"] == 4
    )
    assert (bad["status_code"], bad["body"]) == (400, None)
    assert "cannot be decoded" in written[-1]["error"]["error"]["message"]
    assert "1 with errors" in shown and "3 answers were cut" in shown
    assert "this job did not write it" in run(
        path, "--output-format", "openai", output=path, status=1
    )


def test_bad_rows_fail_alone_in_a_later_file_and_can_be_retried(run, answer, tmp_path, site, pool):
    bad = {
        "long": ({"prompt": " word" * 300}, "maximum context length"),
        "broken": ({"image": data_uri(A[:-40])}, "image 1: cannot be decoded"),
        "missing": ({"image": "gone.png"}, "gone.png does not exist"),
        "down": ({"image": f"{site.url}/down"}, "status 503"),
        "surrogate": ({"prompt": None, "messages": [{"role": "user", "content": "\ud800"}]}, ""),
    }
    rows = {str(n): {"image": data_uri(B)} for n in range(3)} | {k: v[0] for k, v in bad.items()}
    path = lines(tmp_path / "in.jsonl", *({"id": k, "prompt": ASK, **v} for k, v in rows.items()))

    assert "8 of 8 rows" in run(path, "--rows-per-file", 2)

    out = results(tmp_path / "out")
    assert [out[id]["text"] for id in "012"] == [answer(B, ASK)] * 3
    for id, (_, cause) in bad.items():
        assert cause in out[id]["error"] and out[id]["text"] is None
    schema = pa.schema([*ANSWERS, *MARKS])
    assert all(pq.read_schema(file).equals(schema) for file in tmp_path.glob("out/*.parquet"))

    site.up, before = True, sum(engine["requests"] for engine in pool.stats()["engines"])
    assert "This run: 0 rows" in run(path, "--rows-per-file", 2)
    run(path, "--rows-per-file", 2, "--retry-errors")
    assert results(tmp_path / "out") == out | {"down": results(tmp_path / "out")["down"]}
    assert texts(tmp_path / "out")["down"] == answer(A, ASK)
    assert sum(engine["requests"] for engine in pool.stats()["engines"]) == before + 1
    assert "--max-error-rate" in run(path, "--rows-per-file", 2, "--max-error-rate", 0.25, status=1)


def test_a_job_whose_rows_mostly_fail_stops_early(run, tmp_path):
    path = lines(tmp_path / "in.jsonl", *[{"prompt": ASK, "image": "gone.png"}] * 400)
    assert "The job stopped" in run(path, status=1)
    assert 50 <= (failed := len(results(tmp_path / "out"))) < 100
    run(path, "--retry-errors", status=1)  # which must get past the rows that fail again
    assert len(results(tmp_path / "out")) == 2 * failed


def test_a_folder_of_other_input_or_settings_is_refused_and_left_as_it_is(run, tmp_path):
    run(path := lines(tmp_path / "in.jsonl", {"prompt": "One"}))
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert "the sampling parameters changed" in run(path, "--seed", 1, status=1)
    (elsewhere := tmp_path.with_name(f"{tmp_path.name} other")).mkdir()
    assert "the input changed" in run(lines(elsewhere / "in.jsonl", {"prompt": "Two"}), status=1)
    assert "which no job wrote" in run(path, output=tmp_path, status=1)
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before
    assert "did you mean 'stop'" in run(path, "--params", '{"stpo": "a"}', status=1)


def test_input_images_and_output_in_a_bucket(run, answer, monkeypatch):
    (s3 := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    variables = {"ENDPOINT_URL": "http://{}:{}".format(*s3.get_host_and_port())}
    variables |= {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1"}
    for name, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    try:
        (client := boto3.client("s3")).create_bucket(Bucket="data")
        table = f"id,prompt,image\n1,{ASK},a b.png\n2,{ASK},s3://data/b.png\n3,{ASK},../gone.png\n"
        for key, body in {"in/t.csv": table, "in/a b.png": A, "b.png": B}.items():
            client.put_object(Bucket="data", Key=key, Body=body)

        run("s3://data/in/t.csv", output="s3://data/answers")
        assert "This run: 0 rows" in run("s3://data/in/t.csv", output="s3://data/answers")
        run("s3://data/in/", "--prompt", ASK, output="s3://data/of-folder")

        system = files.Location.of("s3://data").system
        assert texts("data/answers", filesystem=system) == {
            "1": answer(A, ASK),
            "2": answer(B, ASK),
            "3": "image 1: s3://data/gone.png does not exist",
        }
        assert texts("data/of-folder", filesystem=system) == {"a b.png": answer(A, ASK)}
    finally:
        s3.stop()


@pytest.mark.extended
def test_a_job_killed_midway_and_run_again_gives_each_id_once(server, answer, tmp_path):
    rows = [{"id": n, "prompt": ASK, "image": data_uri((A, B)[n % 2])} for n in range(120)]
    command = [BIN / "raypool", "batch", "--attach", "default", *BRIEF, "--concurrency", "8"]
    command += ["--input", lines(tmp_path / "in.jsonl", *rows), "--output", out := tmp_path / "out"]
    command += ["--address", ray.get_runtime_context().gcs_address]
    with subprocess.Popen(command) as first:
        wait_until(lambda: first.poll() is not None or len([*out.glob("*.parquet")]) >= 3)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    wait_until(lambda: not any(engine["running"] for engine in server.stats()["engines"]))
    kept, *_ = done = sorted(out.glob("*.parquet"))
    assert len(done) < 15 and len(results(out)) == 8 * len(done)
    written = kept.stat().st_mtime_ns

    second = subprocess.run(command, capture_output=True, text=True, check=False)

    assert second.returncode == 0 and "Resuming after" in second.stderr, second.stderr
    assert texts(out) == {str(n): answer((A, B)[n % 2], ASK) for n in range(120)}
    assert kept.stat().st_mtime_ns == written
    assert not re.search("(?i)error |warning|deprecat", second.stderr.replace(" errors", ""))


@pytest.mark.extended
def test_a_job_outlives_its_worker(server, answer, tmp_path):
    rows = [{"id": n, "prompt": ASK, "image": data_uri((A, B)[n % 2])} for n in range(120)]
    command = [BIN / "raypool", "batch", "--attach", "default", *BRIEF, "--concurrency", "8"]
    command += ["--input", lines(tmp_path / "in.jsonl", *rows), "--output", out := tmp_path / "out"]
    with subprocess.Popen([*command, "--address", ray.get_runtime_context().gcs_address]) as job:
        wait_until(lambda: job.poll() is not None or any(out.glob("*.parquet")))
        ours = psutil.Process().children(recursive=True)
        (worker,) = (each for each in alive(ours) if each.name().startswith("ray::MapWorker"))
        worker.kill()
    assert job.returncode == 0
    assert texts(out) == {str(n): answer((A, B)[n % 2], ASK) for n in range(120)}


@pytest.fixture
def embedded(run, tmp_path):
    rows = [{"id": "two", "images": [data_uri(A), data_uri(B)]}, {"id": "late", "image": "a.png"}]
    run(path := lines(tmp_path / "in.jsonl", *rows), command="embed")
    assert "does not exist" in pq.read_table(tmp_path / "out")["error"][2].as_py()
    (tmp_path / "a.png").write_bytes(A)
    run(path, "--retry-errors", command="embed")
    return tmp_path / "out"


def test_embed_refuses_a_row_whose_document_it_would_leave_out(run, tmp_path):
    message = user(A, ASK)
    message["content"].append({"type": "file", "file": {"file_data": "data:;base64,"}})
    run(lines(tmp_path / "in.jsonl", {"messages": [message]}), command="embed")
    assert "hold a document" in pq.read_table(tmp_path / "out")["error"][0].as_py()


def test_embed_writes_keys_layouts_and_rows_that_pyarrow_reads(embedded, pool):
    stored = pq.read_table(embedded).to_pylist()
    assert [(row["id"], row["index"]) for row in stored] == [("two", 0), ("two", 1), ("late", 0)]
    for row, image in zip(stored, pool.encode([A, B, A], return_rows=True), strict=True):
        assert (row["key"], row["layout"]["grid"], row["error"]) == (image.key, [1, 4, 6], None)
        assert np.array_equal(np.array(row["rows"], np.float32), image.rows.numpy())
    for file in embedding_files(str(embedded)).values():
        assert file.modalities == ("image",) and file.provenance.measurement.tower
        assert {*file.provenance.measurement.probes} == {"image", "video"}


@pytest.mark.extended
def test_a_pool_without_engines_preloads_and_encodes(embedded, pool, qwen):
    config = {"model": qwen, "name": "encode", "engine": {"replicas": 0, "args": ON_BLUE}}
    with Pool(config | {"cache": {"preload": embedded}}) as encoder:
        images = [A, picture(63, (64, 128))]
        ours, theirs = (each.encode(images, return_rows=True) for each in (encoder, pool))
        assert encoder.stats()["healthy"] and encoder.stats()["engines"] == []
    assert [image.source for image in ours] == ["hit", "miss"]
    for image, expected in zip(ours, theirs, strict=True):
        assert (image.key, image.layout) == (expected.key, expected.layout)
        np.testing.assert_allclose(image.rows, expected.rows, atol=1e-3, rtol=1e-3)


@pytest.mark.extended
def test_a_preloaded_pool_answers_as_stock_without_encoding(embedded, qwen, stock_qwen):
    config = {"model": qwen, "name": "warm", "cache": {"preload": embedded}}
    config["engine"] = {"args": ON_BLUE}
    with pytest.raises(ConfigError, match=r"cache\.preload: .* another encoder: processor was"):
        Pool(
            config | {"processor": {"max_pixels": 8192}, "engine": {"replicas": 0, "args": ON_BLUE}}
        )
    with Pool(config) as warm:
        answer = warm.chat([user(B, A, ASK)], **GREEDY)
        stats = warm.stats()
    assert_same(answer, stock_qwen.chat([user(B, A, ASK)], **GREEDY))
    assert (stats["images_decoded"], stats["images_encoded"], stats["cache"]["entries"]) == (
        0,
        0,
        2,
    )
