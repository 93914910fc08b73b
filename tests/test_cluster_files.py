"""The files in cluster/, against Ray's own schemas and against the config that they launch."""

import shlex

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from typer.main import get_command

from raypool import Config, ConfigError
from raypool.cli import app
from raypool.core.placement import Node, place
from raypool.serve import build_app
from tests.support.servers import ROOT

MULTI_NODE = Config.load(ROOT / "configs" / "multi-node.yaml")


def load(name):
    return yaml.safe_load((ROOT / "cluster" / f"{name}.yaml").read_text())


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


def test_the_serve_files_pass_serves_schema_and_build():
    for config in (load("serve"), yaml.safe_load(load("rayservice")["spec"]["serveConfigV2"])):
        (application,) = ServeDeploySchema.model_validate(config).applications
        assert application.import_path == "raypool.serve:build_app"
        built = build_app({"config": in_checkout(application.args["config"])})
        assert built._bound_deployment.num_replicas == 2
    with pytest.raises(ConfigError, match="cach: unknown key"):
        build_app({"model": "m", "cach": {}})


def test_the_jobs_entrypoint_parses():
    _, command, *words = shlex.split(load("rayjob")["spec"]["entrypoint"])
    options = get_command(app).commands[command].make_context(command, words).params
    (config,) = options["words"]
    assert Config.load(in_checkout(config)) == MULTI_NODE
