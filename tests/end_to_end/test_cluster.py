"""One config as a Serve application on two nodes, and Ray jobs beside it and without it."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.cluster import Cluster
from tests.support.oracle import greedy_text
from tests.support.prompts import picture, user
from tests.support.servers import ROOT, alive, free_port, one_of_the_largest, wait_until
from tests.support.trained import write_adapter, write_merged

pytestmark = pytest.mark.slow

ASK = "What is this?"
ACTORS = "ray::(Supervisor|Router|Encoder|Preprocessor|Engine|ServeReplica)|VLLM"


def images(first_seed):
    """By their file names. Each test has its own, so that none finds another's in the cache."""
    return {f"{n}.png": picture(first_seed + n, (96, 64)) for n in range(4)}


def judged(model, files):
    """transformers' answers. They differ, so an answer to the wrong image would show."""
    answers = {name: greedy_text(model, [user(file, ASK)], 6) for name, file in files.items()}
    assert len({*answers.values()}) > 1
    return answers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with (
        one_of_the_largest(tmp_path_factory),
        Cluster(tmp_path_factory.mktemp("cluster")) as cluster,
    ):
        cluster.env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        cluster.head = cluster.add_head("--num-cpus=2", "--labels=raypool/role=encoder")
        cluster.worker, cluster.port = None, free_port()
        yield cluster


@pytest.fixture(scope="module")
def config(qwen):
    args = {"max_model_len": 256, "kv_cache_memory_bytes": "64M", "enable_lora": True}
    return {
        "model": qwen,
        "preprocessor": {"replicas": 1},
        "encoder": {"graphs": "off"},
        "engine": {"args": args},
    }


def deploy(cluster, config):
    """The first time, the application is deployed before the engines' node exists, and waits."""
    serve = yaml.safe_load((ROOT / "cluster" / "serve.yaml").read_text())
    serve["http_options"]["port"] = cluster.port
    serve["applications"][0]["args"] = config | {
        "encoder": config["encoder"] | {"labels": {"raypool/role": "encoder"}},
        "engine": config["engine"] | {"resources": {"engine_node": 1}},
        "server": {"replicas": 2},
        "wait_for_nodes_s": 300,
    }
    (cluster.folder / "serve.yaml").write_text(yaml.safe_dump(serve))
    cluster.run("serve", "deploy", "serve.yaml", "--address", cluster.dashboard)
    wait_until(lambda: any("Supervisor" in process.name() for process in actors(cluster)))
    if cluster.worker is None:
        resources = f"--resources={json.dumps({'engine_node': 1})}"
        cluster.worker = cluster.add_worker("--num-cpus=2", resources, own_folder=True)

    def running():
        application = cluster.application("raypool")
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING"

    wait_until(running)


def delete(cluster):
    (cluster.folder / "none.yaml").write_text("applications: []")
    cluster.run("serve", "deploy", "none.yaml", "--address", cluster.dashboard)
    wait_until(lambda: not actors(cluster), 120, "the actors to end")


def actors(cluster):
    nodes = filter(None, (cluster.head, cluster.worker))
    processes = (process for node in nodes for process in cluster.processes(node))
    return [process for process in processes if re.match(ACTORS, process.name())]


@pytest.fixture
def http(cluster, config):
    """A client of the application, which stays deployed until a test deletes it."""
    if not actors(cluster):
        deploy(cluster, config)
    with httpx.Client(base_url=f"http://127.0.0.1:{cluster.port}", timeout=120) as http:
        yield http


def ask(http, file, **fields):
    body = {"messages": [user(file, ASK)], "temperature": 0, "max_tokens": 6, **fields}
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def submit(cluster, folder, files, *pool):
    """Runs `raypool batch` by `ray job submit`, from this folder. Returns its log and answers."""
    (folder / "images").mkdir()
    for name, file in files.items():
        (folder / "images" / name).write_bytes(file)
    log = cluster.run(
        *("ray", "job", "submit", "--address", cluster.dashboard, "--working-dir", folder, "--"),
        *("raypool", "batch", *pool, "--input", "images", "--prompt", ASK, "--max-tokens", 6),
        *("--output", folder / "output"),
    )
    return log, {row["id"]: row["text"] for row in pq.read_table(folder / "output").to_pylist()}


@pytest.mark.extended
def test_a_submitted_job_starts_a_pool_of_its_own(cluster, config, qwen, tmp_path):
    if actors(cluster):
        delete(cluster)
    (tmp_path / "pool.yaml").write_text(yaml.safe_dump(config))
    log, answers = submit(cluster, tmp_path, images(70), "pool.yaml")
    assert answers == judged(qwen, images(70)) and "4 of 4 rows" in log
    wait_until(lambda: not actors(cluster), 120, "the job's actors to end")


def test_two_nodes_and_two_ingress_replicas_give_the_answers_of_transformers(cluster, http, qwen):
    files, before = images(70), http.get("/v1/pool").json()["images_encoded"]
    with ThreadPoolExecutor(8) as threads:
        answers = [*threads.map(lambda file: ask(http, file), [*files.values()] * 6)]
    assert answers == [*judged(qwen, files).values()] * 6

    stats = http.get("/v1/pool").json()
    assert stats["images_encoded"] == before + len(files)  # both replicas share one pool
    assert len(cluster.application("raypool")["deployments"]["Ingress"]["replicas"]) == 2
    for role, node in (("encoders", cluster.head), ("engines", cluster.worker)):
        assert stats[role][0]["pid"] in [process.pid for process in cluster.processes(node)]


def test_a_submitted_job_attaches_to_the_deployed_pool_and_shares_its_cache(
    cluster, http, qwen, tmp_path
):
    files = images(80)
    ask(http, files["0.png"])
    log, answers = submit(cluster, tmp_path, files, "--attach", "default")
    assert answers == judged(qwen, files) and "4 images, 1 cache hit" in log


def test_an_adapter_answers_as_the_merged_model_until_it_is_unloaded(http, qwen, tmp_path):
    files, adapter = images(90), write_adapter(tmp_path / "adapter", 0)
    base, merged = (
        judged(each, files) for each in (qwen, write_merged(qwen, adapter, tmp_path / "merged"))
    )
    assert base != merged

    body = {"lora_name": "red", "lora_path": adapter}
    http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    # The engine has room for one adapter, so it must read the first again, though that is gone.
    shutil.rmtree(adapter)
    body = {"lora_name": "blue", "lora_path": write_adapter(tmp_path / "other", 1)}
    http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    astray = write_adapter(tmp_path / "astray", 0, ["base_model.model.layers.0.self_attn.q_proj"])
    refused = http.post("/v1/load_lora_adapter", json={"lora_name": "idle", "lora_path": astray})
    assert refused.status_code == 400 and "layers.0.self_attn.q_proj" in refused.text
    assert {name: ask(http, file, model="red") for name, file in files.items()} == merged
    assert {name: ask(http, file) for name, file in files.items()} == base

    for name in ("red", "blue"):
        http.post("/v1/unload_lora_adapter", json={"lora_name": name}).raise_for_status()
    refused = http.post("/v1/chat/completions", json={"model": "red", "messages": [user(ASK)]})
    assert refused.status_code == 404 and "`red` does not exist" in refused.text


@pytest.mark.extended
def test_serves_controller_restarts_and_keeps_the_front_ends(cluster, http):
    def named(title):
        return [each for each in cluster.processes(cluster.head) if title in each.cmdline()[0]]

    (controller,), front_ends = named("ServeController"), named("ServeReplica")
    controller.kill()
    wait_until(lambda: not alive([controller]) and named("ServeController"), 60)
    assert http.get("/health").status_code == 200
    wait_until(lambda: cluster.application("raypool")["status"] == "RUNNING", 90)
    assert front_ends and named("ServeReplica") == front_ends


@pytest.mark.extended
def test_deleting_the_application_frees_every_actor(cluster, http):
    running = actors(cluster)
    assert len(running) >= 8  # the pool's five, the engine's core, two ingresses
    delete(cluster)
    # A process whose parent ended first is no longer among its node's.
    wait_until(lambda: not alive(running), 30, "the actors' children to end")
