"""Jobs whose input and output are in buckets, on local servers."""

import os
import shutil
import subprocess
from io import BytesIO
from itertools import cycle

import boto3
import httpx
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from PIL import Image

from raypool.storage import files, lock
from tests.support.clips import document
from tests.support.servers import BIN, free_port


@pytest.fixture
def s3(monkeypatch):
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    variables = {"ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port())}
    variables |= {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1"}
    for name, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (client := boto3.client("s3")).create_bucket(Bucket="bucket")
    yield lambda key, text: client.put_object(Bucket="bucket", Key=key, Body=text)
    httpx.post(f"{variables['ENDPOINT_URL']}/moto-api/reset")
    server.stop()


@pytest.fixture
def gs(monkeypatch, tmp_path):
    """In a process of its own, as Arrow holds the GIL during some of its requests."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", url := f"http://127.0.0.1:{(port := free_port())}")
    command = [BIN / "gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    command += ["--in-memory", "--default-bucket=bucket", "--quiet"]
    http = httpx.Client(transport=httpx.HTTPTransport(retries=8), base_url=url)

    def put(key, text):
        params, kind = {"uploadType": "media", "name": key}, {"Content-Type": "image/png"}
        sent = http.post("/upload/storage/v1/b/bucket/o", params=params, content=text, headers=kind)
        sent.raise_for_status()

    with subprocess.Popen(command, cwd=tmp_path) as server, http:
        yield put
        server.kill()


@pytest.fixture(autouse=True)
def new_connections():
    yield
    files._system.cache_clear()


def stored(scheme):
    system = files.Location.of(f"{scheme}://bucket").system
    rows = pq.read_table("bucket/out", filesystem=system).to_pylist()
    return {row["id"]: row["error"] or row["text"] for row in rows}


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_bucket_without_folder_markers_is_read_whole_and_grows(echo, request, scheme):
    put, job = request.getfixturevalue(scheme), (f"{scheme}://bucket/in", f"{scheme}://bucket/out")
    for key in ("in/a.jpg", "in/sub/b.jpg", "in/sub/more/c d.jpg", "in/.x/e.jpg", "inside/f.jpg"):
        put(key, key)
    assert "Skipped 1 file, '.x/e.jpg': hidden" in echo.run(*job, "--prompt", "?")
    assert stored(scheme) == {n: f"in/{n} ?" for n in ("a.jpg", "sub/b.jpg", "sub/more/c d.jpg")}

    put("in/a.jpg", "changed")
    put("in/new/g.jpg", "new")
    echo.run(*job, "--prompt", "?")
    assert echo.asked == ["changed ?", "new ?"] and len(stored(scheme)) == 4
    assert "2 of 2 rows" in echo.run(f"{job[0]}/*/?.jpg", job[1], "--prompt", "?")


def test_a_documents_pages_are_read_from_a_bucket(echo, s3):
    for key, format in {"in/a.pdf": "PDF", "in/b.tif": "TIFF"}.items():
        s3(key, document([Image.new("L", (width, 36)) for width in (36, 72)], format))
    echo.look = lambda file: Image.open(BytesIO(file)).width
    echo.run("s3://bucket/in", "s3://bucket/out", "--prompt", "?", "--all-kinds")
    assert stored("s3") == {
        "a.pdf#page=1": "72 ?",
        "a.pdf#page=2": "144 ?",
        "b.tif#page=1": "36 ?",
        "b.tif#page=2": "72 ?",
    }


def test_a_read_of_a_document_that_times_out_is_tried_again(echo, s3, monkeypatch):
    def copy(*args, copy=shutil.copyfileobj):
        if type(args[0]).__module__.startswith("pyarrow") and next(times_out):
            raise OSError("AWS Error NETWORK_CONNECTION: curlCode: 28, Timeout was reached")
        copy(*args)

    s3("in/a.pdf", document([Image.new("L", (36, 36))]))
    echo.look, times_out = lambda file: Image.open(BytesIO(file)).width, cycle([True, False])
    monkeypatch.setattr(shutil, "copyfileobj", copy)
    echo.run("s3://bucket/in", "s3://bucket/out", "--prompt", "?")
    assert stored("s3") == {"a.pdf#page=1": "72 ?"}


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_file_that_changes_within_the_second_and_keeps_its_size(echo, request, scheme):
    put = request.getfixturevalue(scheme)
    for text in ("one", "two"):
        put("in/a.jpg", text)
        echo.run(f"{scheme}://bucket/in", f"{scheme}://bucket/out", "--prompt", "?")
        assert stored(scheme) == {"a.jpg": f"{text} ?"}


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_second_job_is_refused_and_a_dead_jobs_lease_runs_out(echo, request, scheme, monkeypatch):
    def start_another():
        echo.after_row = lambda: None
        refusals.append(echo.run(*job, status=1))

    put, refusals = request.getfixturevalue(scheme), []
    job = f"{scheme}://bucket/in", f"{scheme}://bucket/out", "--prompt", "?"
    monkeypatch.setattr(lock, "RENEW_S", 0.2)
    put("in/a.jpg", "one")
    echo.after_row = start_another
    assert "1 of 1 rows" in echo.run(*job) and "another job is writing" in refusals[0]

    monkeypatch.setattr(lock, "LEASE_S", 2)
    put("out/.lease-of-a-killed-job", "0")
    assert "Waiting up to 2 s" in echo.run(*job)


def test_a_key_with_two_slashes_is_reported(echo, s3):
    for key in ("in/a.jpg", "in/sub//b.jpg", "in//c.jpg"):
        s3(key, "one")
    assert "3 of 3 rows" in echo.run("s3://bucket/in", "s3://bucket/out", "--prompt", "?")
    rows = stored("s3")
    assert rows.pop("a.jpg") == "one ?" and [*rows] == ["/c.jpg", "sub//b.jpg"]
    assert all("Empty path component" in cause for cause in rows.values())


def test_a_worker_that_lacks_the_drivers_key_file_keeps_its_own_account(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", own := {"AWS_ROLE_ARN": "the node's"})
    (present := tmp_path / "config").touch()
    absent = {"GOOGLE_APPLICATION_CREDENTIALS": "gone", "AWS_WEB_IDENTITY_TOKEN_FILE": "gone"}
    kept = {"AWS_CONFIG_FILE": str(present), "AWS_REGION": "here"}
    files.adopt_credentials(absent | kept | {"AWS_ROLE_ARN": "the driver's"})
    assert own == kept | {"AWS_ROLE_ARN": "the node's"}


def test_a_table_in_a_bucket_follows_the_files_that_it_names_on_a_disk(echo, s3, tmp_path):
    job, image = ("s3://bucket/a.csv", "s3://bucket/out", "--prompt", "?"), tmp_path / "a 100%.png"
    image.write_text("cat")
    s3("a.csv", f"id,image\n1,{image}\n2,{tmp_path}/late.png\n")
    echo.run(*job)
    image.write_text("a dog")
    (tmp_path / "late.png").write_text("late")
    echo.run(*job)
    assert stored("s3") == {"1": "a dog ?", "2": "late ?"}


def test_a_file_that_never_opens_stops_no_later_run(echo, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LASTING_ERRORS", ())  # as for an error that is unknown
    s3("a.png", "cat")
    (table := tmp_path / "a.csv").write_text("id,image\n1,s3://bucket\n")
    echo.run(table, "s3://bucket/out", "--prompt", "?")
    table.write_text("id,image\n1,s3://bucket\n2,s3://bucket/a.png\n")
    assert "2 of 2 rows" in echo.run(table, "s3://bucket/out", "--prompt", "?")
    assert echo.asked == ["cat ?"] and "cannot read" in stored("s3")["1"]
