import re
import shlex
from pathlib import Path

import pytest

from raypool import Config, ConfigError
from raypool.cli.serve import read_command_line
from raypool.vllm_ext.config.args import serve_args, serve_parser
from raypool.vllm_ext.config.options import NO_EFFECT, REFUSED
from tests.support.servers import ROOT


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
