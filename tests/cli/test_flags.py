import re
import shlex
import socket
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from raypool import Config, ConfigError
from raypool.cli import app
from raypool.cli.settings import read_command_line
from raypool.vllm_compat.args import serve_args, serve_parser
from raypool.vllm_compat.options import NO_EFFECT, REFUSED
from tests.support.released import FORMAT_2, OMNI
from tests.support.servers import ROOT, free_port


def read(line):
    return read_command_line(shlex.split(line))[0]


def test_flags_mean_what_they_mean_to_vllm_serve():
    line = """--dtype half org/model -tp 2 --max_model_len=8k --no-enable-prefix-caching -O1
        --served-model-name a 007 --revision 1e5 --seed 0 --gpu-memory-utilization 0.80 -q fp8
        --hf-overrides '{"a": {"b": 1}}' --compilation-config.cudagraph_capture_sizes+ 1,2
        --allowed-origins '["http://a"]' --middleware a.b --middleware c.d --trust-remote-code
        --hf-token --nnodes 1
        --chat-template '{{ messages }}' --default-chat-template-kwargs.enable_thinking false"""
    config = read(line)
    ours, theirs = vars(serve_args(config)), vars(serve_parser().parse_args(shlex.split(line)))
    assert (config.model, config.engine.gpus, len(config.engine.args)) == ("org/model", 2, 19)
    for name in config.engine.args:
        assert ours[name] == theirs[name], name


def test_some_flags_become_raypools_own_keys_and_override_a_file(tmp_path):
    (file := tmp_path / "pool.yaml").write_text("model: m\nengine: {replicas: 1, args: {seed: 1}}")
    config = read(
        f"{file} -dp 4 --mm-processor-kwargs.max_pixels 100 --api-key 123 b --seed 2 "
        "--allowed-local-media-path /data --allowed-media-domains a.test b.test"
    )
    assert (config.engine.replicas, config.engine.args) == (4, {"seed": 2})
    assert config.processor == {"max_pixels": 100}
    assert [key.get_secret_value() for key in config.server.api_keys] == ["123", "b"]
    assert config.media.allowed_paths == (Path("/data"),)
    assert config.media.allowed_domains == ("a.test", "b.test")
    assert "123" not in repr(config)


def test_the_same_options_may_stand_in_engine_args():
    config = Config(model="m", engine={"args": {"data-parallel-size": 2, "api_key": "k"}})
    assert (config.engine.replicas, config.engine.args, len(config.server.api_keys)) == (2, {}, 1)
    with pytest.raises(ConfigError, match=r"data_parallel_size contradicts engine\.replicas"):
        Config(model="m", engine={"replicas": 1, "args": {"data_parallel_size": 2}})


def test_a_config_file_of_vllms(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("model: m\nport: 9000\nmax-num-seqs: 3")
    for line in (f"--config {file}", f"m --config {file}"):
        config, where = read_command_line(line.split())
        assert (config.model, config.engine.args, where) == (
            "m",
            {"max_num_seqs": 3},
            {"port": 9000},
        )


@pytest.mark.parametrize("variable", ["RAYPOOL_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_environment_counts_unless_one_is_given(variable, monkeypatch):
    monkeypatch.setenv(variable, "k")
    keys = (read(line).server.api_keys[0].get_secret_value() for line in ("m", "m --api-key own"))
    assert [*keys] == ["k", "own"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-model-lenn 5", "unrecognized arguments.*did you mean '--max-model-len'"),
        ("--seed 1", "name a model"),
        ("m --config gone.yaml", "cannot read the flags: .*gone.yaml"),
        ("m --api-key ''", "server.api_keys.0: .*at least 1"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(ConfigError, match=message):
        read(line)


def test_every_option_that_is_set_aside_is_vllms_and_is_documented():
    known = {action.dest for action in serve_parser()._actions}
    documented = set(re.findall("`--([a-z0-9-]+)`", (ROOT / "docs" / "migrating.md").read_text()))
    for name in (NO_EFFECT | REFUSED).keys() - {"model_tag"}:
        assert name in known and name.replace("_", "-") in documented, name


IMAGES, CLIPS = str(FORMAT_2 / "images"), FORMAT_2 / "embed-clips"
COMMANDS = {
    "serve": ["--port", str(free_port())],
    "batch": ["--input", IMAGES, "--output", "out", "--prompt", "?"],
    "embed": ["--input", IMAGES, "--output", "out"],
    "check": [],
    "bench": [],
}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Without Ray, which no test here may start, and in a folder that must stay empty."""
    monkeypatch.setattr("ray.init", None)
    monkeypatch.chdir(tmp_path)

    def run(command, line, status=0):
        words = [command, *COMMANDS[command], *shlex.split(line)]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    yield run
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_refused_and_unknown_flag_is_named_at_once(run, command):
    line = "m --enable-mm-embeds --max-model-lenn 5 --nnodes 2 --seed 1 --uds /s --dry-rn"
    lines = run(command, line, status=1).stderr.removeprefix("error: ").splitlines()
    assert sorted(lines) == [
        "--enable-mm-embeds: raypool does not support it",
        "--nnodes: an engine runs on one node",
        "--uds: raypool's HTTP server does not have it",
        "unrecognized arguments: --dry-rn; did you mean '--dry-run'?",
        "unrecognized arguments: --max-model-lenn; did you mean '--max-model-len'?",
    ]


def test_so_are_a_port_without_a_server_and_an_image_option_that_the_pool_lacks(run):
    line = "m --port 1 --enable-mm-embeds --media-io-kwargs.image.colour 1"
    port, lora, colour = run("batch", line, status=1).stderr.splitlines()
    assert "--port" in port and "--enable-mm-embeds" in lora and "image.colour" in colour


def test_refused_keys_of_a_file_are_named_at_once_too(run, tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "pool.yaml"
    file.write_text("model: m\nengine: {args: {enable_mm_embeds: true, nnodes: 1, grpc: true}}")
    assert re.findall(r"engine\.args\.(\w+)", run("serve", str(file), 1).stderr) == [
        "enable_mm_embeds",
        "grpc",
    ]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_dry_run_prints_a_config_that_loads_and_the_placement(run, command):
    line = f"{OMNI} -dp 2 --max-model-len 1k --api-key s3cret --hf-token hf_s3cret --dry-run"
    shown = run(command, line).stdout
    with pytest.raises(ConfigError, match=r"server\.api_keys: this is the mask"):
        Config.load(yaml.safe_load(shown))
    config = Config.load(yaml.safe_load(shown.replace("**********", "another")))
    engines = 0 if command == "embed" else 2
    assert (config.engine.replicas, config.engine.args["max_model_len"]) == (engines, "1k")
    assert shown.count("#   engine ") == engines and "#   encoder 0" in shown
    assert "s3cret" not in shown


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        ("serve", "m --dtype float31 --dry-run", "did you mean 'float32'"),
        ("serve", "m -tp 64 --dry-run", "GPU"),
        ("batch", "--attach default --max-model-len 5", "not both"),
        ("batch", "--attach default --dry-run", "--attach starts none"),
        ("serve", "/no/such/model --dry-run", "/no/such/model"),
        ("serve", f"{OMNI} --max-model-len 100m --dry-run", "max_model_len"),
        ("serve", f"{OMNI} --set encoder.options.colour=1 --dry-run", "encoder.options.colour"),
        ("serve", f"{OMNI} --set cache.preload=gone --dry-run", "holds no Parquet file"),
        ("serve", f"{OMNI} --dtype half --set cache.preload={CLIPS} --dry-run", "another encoder"),
        ("serve", "m --ssl-keyfile a --ssl-certfile b --dry-run", "cannot use .* for HTTPS"),
        ("batch", f"{OMNI} --input gone --dry-run", "gone does not exist"),
        ("embed", f"{OMNI} --output {IMAGES} --dry-run", "which no job wrote"),
        ("serve", "m --set cache.max_sise=1", "--set: cache.max_sise: .* mean 'max_size'"),
        ("serve", "m --set cache.max_size", "expected KEY=VALUE"),
        ("serve", "m --set name.first=1", "name has a value, and no keys"),
        ("serve", "m --set name=[a", "put quotes around"),
        ("serve", "m --set engine.args.nnodes=2", "an engine runs on one node"),
        ("batch", "--attach default --set name=a", "--attach starts none"),
        ("serve", "m --node cpus=8", "--node describes a cluster for --dry-run"),
        ("serve", "m --node cpus=8,gpu=1 --dry-run", "gpu: unknown key; did you mean 'gpus'"),
        ("serve", "m -tp 8 --node cpus=8,gpus=4,count=2 --dry-run", "needs its 8 on one node"),
        ("check", "m --port 1", "only `raypool serve` takes --port"),
    ],
)
def test_what_cannot_start_is_an_error_before_ray(run, command, line, message):
    assert re.search(message, run(command, line, status=1).stderr)


def test_a_dry_run_refuses_a_port_that_is_taken(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = f"m --port {taken.getsockname()[1]} --dry-run"
        assert "cannot listen on" in run("serve", line, status=1).stderr


def test_a_dry_run_places_a_pool_on_a_cluster_that_is_only_described(run):
    nodes = "--node cpus=4 --node cpus=32,gpus=4,count=2 --node cpus=8,gpus=1,labels.ray.io/kind=a"
    line = f"{OMNI} -tp 4 --set 'encoder.labels={{ray.io/kind: a}}' {nodes} --dry-run"
    placed = dict(re.findall(r"#   (\w+ \d+) +(.*)", run("serve", line).stdout))
    assert [placed[name] for name in ("engine 0", "engine 1", "encoder 0", "router 0")] == [
        *("node 1, 4 GPUs", "node 2, 4 GPUs", "node 3, 1 GPU", "node 0, CPU, 1 thread")
    ]


def test_set_overrides_a_file_and_vllms_flags(tmp_path):
    (file := tmp_path / "pool.yaml").write_text("model: m\ncache: {max_size: 1, max_files_size: 2}")
    assignments = ["cache.max_size=2GiB", "engine.args.max-num-seqs=3", "name=a=b"]
    assignments += ["media.allowed_paths=[/a, /b]", "processor.size.longest_edge=512"]
    config, _ = read_command_line([str(file), "--max-num-seqs", "9"], assignments=assignments)
    assert (config.cache.max_size, config.cache.max_files_size) == (2 << 30, 2)
    assert (config.engine.args, config.name) == ({"max_num_seqs": 3}, "a=b")
    assert config.media.allowed_paths == (Path("/a"), Path("/b"))
    assert config.processor == {"size": {"longest_edge": 512}}


def test_stored_responses_need_one_front_end(run, monkeypatch, tmp_path_factory):
    (file := tmp_path_factory.mktemp("config") / "pool.yaml").write_text(
        f"model: {OMNI}\nserver: {{replicas: 2}}"
    )
    run("serve", f"{file} --dry-run")
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
    assert "server.replicas must be 1" in run("serve", str(file), status=1).stderr


def test_adapters_are_read_in_each_of_vllms_forms():
    line = """m --enable-lora --lora-modules a=/x=y '{"name":"b","path":"/z"}'"""
    modules = read(line).engine.args["lora_modules"]
    assert [(each["name"], each["path"]) for each in modules] == [("a", "/x=y"), ("b", "/z")]
