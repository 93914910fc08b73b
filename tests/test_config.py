import re

import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

from raypool import Config, ConfigError
from raypool.cli import app
from tests.support.servers import ROOT


def load(tmp_path, text):
    (path := tmp_path / "pool.yaml").write_text(text)
    return Config.load(path)


def test_a_model_name_or_folder_is_a_whole_config(tmp_path):
    assert Config.load("org/model-2.5") == Config(model="org/model-2.5")
    assert Config.load(tmp_path).model == str(tmp_path)


def test_yaml_as_people_write_it(tmp_path):
    config = load(
        tmp_path,
        "\ufeffmodel: m\r\ncache: {max_size: 1.5GiB}\r\nrouter:\r\n"
        "encoder: {gpus: auto, graphs: off}\r\nengine: {args: {tensor-parallel-size: 2}}\r\n",
    )
    assert config.cache.max_size == 3 << 29
    assert (config.encoder.gpus, config.encoder.graphs, config.engine.gpus) == (None, "off", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("encoders: {}", "encoders: unknown key; did you mean 'encoder'?"),
        ("cache: {max_sise: 1}", "cache.max_sise: unknown key; did you mean 'max_size'?"),
        ("router: {zzz: 1}", "router.zzz: unknown key; the keys here are encode_on,"),
        ("encoder: {backend: vlm}", "did you mean 'vllm'?"),
        ("encoder: {graphs: of}", "encoder.graphs: Input should be 'auto' or 'off', got 'of'; did"),
        ("encoder: {gpus: atuo}", "got 'atuo'; did you mean 'auto'?"),
        ("encoder: {gpus: 2}", "encoder.gpus: Input should be less than or equal to 1, got 2"),
        ("engine: {replicas: -1}", "engine.replicas: Input should be greater than or equal to"),
        ("engine: {replicas: true}", "engine.replicas: Input should be a valid integer, got True"),
        ("engine: {args: {tensor_parallel_size: x}}", "tensor_parallel_size must be a positive"),
        (
            "engine: {args: {enable_tower_connector_lora: true}}\nrouter: {encode_on: encoders}",
            "only an engine's own tower takes adapters",
        ),
        ("engine: 2", "engine: expected keys and values, got 2"),
        ("cache: {max_size: lots}", "cache.max_size: could not parse"),
        ("router: {buckets: [64, 0]}", "router.buckets.1: Input should be greater than or equal"),
        ("model: again", "line 2: 'model' is set twice"),
        ("cache: [", "while parsing"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_right_word(tmp_path, text, message):
    with pytest.raises(ConfigError, match=rf"(?s)pool\.yaml: .*{re.escape(message)}"):
        load(tmp_path, f"model: m\n{text}")


def test_a_missing_file_or_model_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml: No such file"):
        Config.load(tmp_path / "gone.yaml")
    with pytest.raises(ConfigError, match="model: this key is required"):
        load(tmp_path, "name: x")


def test_the_command_prints_a_mistake_without_a_traceback(tmp_path):
    (path := tmp_path / "pool.yaml").write_text("model: m\ncach: {}")
    result = CliRunner().invoke(app, ["serve", str(path)])
    assert result.exit_code == 1
    assert result.stderr == f"error: {path}: cach: unknown key; did you mean 'cache'?\n"


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_shipped_configs_load(path):
    assert "/" in Config.load(path).model


def test_every_key_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    for name, field in Config.model_fields.items():
        section = field.default
        keys = type(section).model_fields if isinstance(section, BaseModel) else ()
        for key in [f"{name}.{key}" for key in keys] or [name]:
            assert f"`{key}`" in manual
