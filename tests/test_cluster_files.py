"""The files in cluster/, against Ray's own schemas and against the config that they launch."""

import shlex
import shutil
import subprocess
from dataclasses import replace

import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from typer.main import get_command

from raypool import Config, ConfigError
from raypool.cli import app
from raypool.serve import build_app
from raypool.serve.owner import Source
from raypool.supervisor.policy.placement import Node, place
from tests.support.servers import BIN, ROOT

PROMTOOL = shutil.which("promtool") or shutil.which("promtool", path=BIN)
MULTI_NODE = Config.load(ROOT / "configs" / "multi-node.yaml")


def load(name):
    return documents(name)[0]


def documents(name):
    return [*yaml.safe_load_all((ROOT / "cluster" / f"{name}.yaml").read_text())]


def in_checkout(path):
    return path.replace("/opt/raypool", str(ROOT))


def assert_roles_land_on_their_groups(groups):
    """`groups` has the labels, GPUs and number of each kind of worker."""
    nodes = [Node("head", "head", 0, is_head=True)]
    for labels, gpus, count in groups:
        name = labels["raypool/role"]
        nodes += [Node(f"{name}{n}", name, 16, gpus, gpus, labels=labels) for n in range(count)]
    whole = place(MULTI_NODE, nodes)
    assert [(placement.node.address, placement.gpus) for placement in whole.engines] == [
        ("engine", 4)
    ] * 2
    assert [(placement.node.address, placement.gpus) for placement in whole.encoders] == [
        ("encoder", 1)
    ] * 2
    assert whole.router.node.is_head


@pytest.mark.parametrize("name", ["aws", "gcp", "on-premises"])
def test_a_launcher_file_passes_rays_validation(name):
    validate_config(prepare_config(load(name)))


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_clouds_worker_groups_fit_the_config(name):
    kinds = load(name)["available_node_types"]
    assert kinds.pop("head")["resources"] == {"CPU": 0}
    assert_roles_land_on_their_groups(
        (kind["labels"], kind["resources"]["GPU"], kind["min_workers"]) for kind in kinds.values()
    )


@pytest.mark.parametrize(
    ("name", "key"), [("rayservice", "rayClusterConfig"), ("rayjob", "rayClusterSpec")]
)
def test_kuberays_worker_groups_fit_the_config(name, key):
    def gpus(group):
        (container,) = group["template"]["spec"]["containers"]
        return int(container["resources"]["limits"]["nvidia.com/gpu"])

    groups = load(name)["spec"][key]["workerGroupSpecs"]
    assert_roles_land_on_their_groups((g["labels"], gpus(g), g["replicas"]) for g in groups)


@pytest.mark.parametrize("name", ["rayservice", "rayservice-one-node", "rayjob"])
def test_every_pod_is_valid_and_has_its_weights_its_account_and_its_gpus(name):
    ours, *others = documents(name)
    cluster = ours["spec"].get("rayClusterConfig") or ours["spec"]["rayClusterSpec"]
    workers = cluster.get("workerGroupSpecs", [])
    pods = [group["template"] for group in (cluster["headGroupSpec"], *workers)]
    for manifest in (*others, *({"apiVersion": "v1", "kind": "Pod", **pod} for pod in pods)):
        kubernetes_validate.validate({"metadata": {}} | manifest, "1.33", strict=True)
    for number, spec in enumerate(pod["spec"] for pod in pods):
        (container,), (volume,) = spec["containers"], spec["volumes"]
        assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/root/.cache"}]
        assert spec["serviceAccountName"] == "raypool"
        assert ("nodeSelector" in spec) == ("nvidia.com/gpu" in container["resources"]["limits"])
        if number and name == "rayservice":
            assert container["readinessProbe"]["httpGet"]["path"] == "/api/local_raylet_healthz"


def test_one_node_of_eight_gpus_is_filled():
    serve = yaml.safe_load(load("rayservice-one-node")["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema.model_validate(serve).applications
    config = Config.load(application.args)
    assert config == Config.load(ROOT / "configs" / "qwen3-vl-eight-gpus.yaml")
    whole = place(config, [Node("head", "head", 64, 8, 8, is_head=True)])
    assert [placement.gpus for placement in (*whole.engines, *whole.encoders)] == [1] * 8


def test_the_aws_head_has_a_role_of_its_own_as_its_workers_have_one():
    kinds = load("aws")["available_node_types"].values()
    assert all("IamInstanceProfile" in kind["node_config"] for kind in kinds)


def test_a_gcp_node_with_a_gpu_waits_for_its_driver(tmp_path):
    (command,) = load("gcp")["initialization_commands"]
    (smi := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\necho >> tries; [ "$(wc -l < tries)" = 2 ]'
    )
    smi.chmod(0o755)
    (vendor := tmp_path / "device" / "vendor").parent.mkdir()
    command = command.replace("/sys/bus/pci/devices", ".").replace("sleep 5", "sleep 0")
    for id, waits in {"0x8086": False, "0x10de": True}.items():
        vendor.write_text(f"{id}\n")
        subprocess.run(["bash", "-c", f"PATH=.:$PATH; {command}"], cwd=tmp_path, check=True)
        assert (tmp_path / "tries").exists() == waits


def test_the_image_pins_its_libraries_and_the_documented_python():
    steps = (ROOT / "cluster" / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    installs = [step for step in steps if "pip install" in step]
    assert installs and all("-c constraints.txt" in step for step in installs)
    assert any("--python 3.11" in step for step in steps)
    assert "Python 3.11" in (ROOT / "README.md").read_text()


@pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed")
def test_the_alerts_fire_when_they_should():
    subprocess.run([PROMTOOL, "test", "rules", ROOT / "tests" / "alerts.yaml"], check=True)


def test_the_serve_files_pass_serves_schema_and_build():
    for config in (load("serve"), yaml.safe_load(load("rayservice")["spec"]["serveConfigV2"])):
        (application,) = ServeDeploySchema.model_validate(config).applications
        assert application.import_path == "raypool.serve:build_app"
        built = build_app({"config": in_checkout(application.args["config"])})
        assert built._bound_deployment.num_replicas == 2
    with pytest.raises(ConfigError, match="cach: unknown key"):
        build_app({"model": "m", "cach": {}})


def test_a_replica_rereads_the_file_and_keeps_the_builders_key(tmp_path, monkeypatch):
    (file := tmp_path / "pool.yaml").write_text("model: first")
    with monkeypatch.context() as builder:
        builder.chdir(tmp_path)
        builder.setenv("RAYPOOL_API_KEY", "secret")
        source = Source.of({"config": "pool.yaml"})
    file.write_text("model: second")
    edited = source.current()
    file.unlink()
    with pytest.raises(ConfigError, match="no longer exists"):
        source.current()
    on_another_host = replace(source, host="elsewhere").current()
    for model, config in {"second": edited, "first": on_another_host}.items():
        assert (config.model, config.server.api_keys[0].get_secret_value()) == (model, "secret")


def test_the_jobs_entrypoint_parses():
    _, command, *words = shlex.split(load("rayjob")["spec"]["entrypoint"])
    options = get_command(app).commands[command].make_context(command, words).params
    (config,) = options["words"]
    assert Config.load(in_checkout(config)) == MULTI_NODE
