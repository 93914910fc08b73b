"""One config as a Ray job on one node, and as a Serve application on two. They run in order."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.cluster import Cluster
from tests.support.oracle import greedy_text
from tests.support.prompts import picture, user
from tests.support.servers import ROOT, alive, free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]

ASK, IMAGES = "What is this?", {f"{n}.png": picture(70 + n, (96, 64)) for n in range(4)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.head = cluster.add_head("--num-cpus=2", "--labels=raypool/role=encoder")
        (cluster.folder / "job" / "images").mkdir(parents=True)
        for name, file in IMAGES.items():
            (cluster.folder / "job" / "images" / name).write_bytes(file)
        yield cluster


@pytest.fixture(scope="module")
def config(qwen):
    return {"model": qwen, "encoder": {"graphs": "off"}, "engine": {"args": {"max_model_len": 256}}}


def submit(cluster, pool, output):
    """Returns the job's log and its answers."""
    log = cluster.run(
        *("ray", "job", "submit", "--address", cluster.dashboard, "--working-dir", "job", "--"),
        *("raypool", "batch", *pool, "--input", "images", "--prompt", ASK, "--max-tokens", 6),
        *("--output", cluster.folder / output),
    )
    return log, {r["id"]: r["text"] for r in pq.read_table(cluster.folder / output).to_pylist()}


@pytest.fixture(scope="module")
def on_one_node(cluster, config):
    (cluster.folder / "job" / "pool.yaml").write_text(yaml.safe_dump(config))
    return submit(cluster, ["pool.yaml"], "one-node")


def test_a_submitted_job_gives_the_answers_of_transformers(on_one_node, qwen):
    log, answers = on_one_node
    assert "4 of 4 rows" in log
    assert answers == {name: greedy_text(qwen, [user(f, ASK)], 6) for name, f in IMAGES.items()}
    assert len(set(answers.values())) > 1


@pytest.fixture(scope="module")
def http(cluster, config, on_one_node):
    """The application is deployed before the engines' node exists, and waits for it."""
    serve = yaml.safe_load((ROOT / "cluster" / "serve.yaml").read_text())
    serve["http_options"]["port"] = port = free_port()
    serve["applications"][0]["args"] = config | {
        "encoder": config["encoder"] | {"labels": {"raypool/role": "encoder"}},
        "engine": config["engine"] | {"resources": {"engine_node": 1}},
        "server": {"replicas": 2},
        "wait_for_nodes_s": 300,
    }
    (cluster.folder / "serve.yaml").write_text(yaml.safe_dump(serve))
    cluster.run("serve", "deploy", "serve.yaml", "--address", cluster.dashboard)
    wait_until(lambda: any("Supervisor" in p.name() for p in cluster.processes(cluster.head)))
    cluster.worker = cluster.add_worker(
        "--num-cpus=2", f"--resources={json.dumps({'engine_node': 1})}"
    )

    def running():
        application = cluster.application("raypool")
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING"

    wait_until(running)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
        yield http


def test_two_nodes_and_two_ingress_replicas_give_one_nodes_answers(cluster, http, on_one_node):
    def ask(name):
        body = {"messages": [user(IMAGES[name], ASK)], "temperature": 0, "max_tokens": 6}
        return http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"][
            "content"
        ]

    with ThreadPoolExecutor(8) as threads:
        assert [*threads.map(ask, [*IMAGES] * 6)] == [on_one_node[1][name] for name in IMAGES] * 6

    stats = http.get("/v1/pool").json()
    assert stats["images_encoded"] == len(IMAGES)  # both replicas share one pool
    assert len(cluster.application("raypool")["deployments"]["Ingress"]["replicas"]) == 2
    for role, node in (("encoders", cluster.head), ("engines", cluster.worker)):
        assert stats[role][0]["pid"] in [process.pid for process in cluster.processes(node)]


def test_a_job_attaches_to_the_deployed_pool_and_shares_its_cache(cluster, http, on_one_node):
    log, answers = submit(cluster, ["--attach", "default"], "attached")
    assert answers == on_one_node[1] and "4 images, 4 cache hits" in log


def test_serves_controller_restarts_and_keeps_the_front_ends(cluster, http):
    def named(title):
        return [each for each in cluster.processes(cluster.head) if title in each.cmdline()[0]]

    (controller,), front_ends = named("ServeController"), named("ServeReplica")
    controller.kill()
    wait_until(lambda: not alive([controller]) and named("ServeController"), 60)
    assert http.get("/health").status_code == 200
    wait_until(lambda: cluster.application("raypool")["status"] == "RUNNING", 90)
    assert front_ends and named("ServeReplica") == front_ends


def test_deleting_the_application_frees_every_actor(cluster, http):
    def actors():
        processes = (p for node in (cluster.head, cluster.worker) for p in cluster.processes(node))
        ours = "ray::(Supervisor|Router|Encoder|Preprocessor|Engine|ServeReplica)|VLLM"
        return [process for process in processes if re.match(ours, process.name())]

    assert len(actors()) >= 9
    (cluster.folder / "none.yaml").write_text("applications: []")
    cluster.run("serve", "deploy", "none.yaml", "--address", cluster.dashboard)
    wait_until(lambda: not actors(), 120, "the actors to end")
