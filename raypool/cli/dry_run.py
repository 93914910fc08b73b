"""`--dry-run`, which checks a config as a start would, and shows where its actors would run."""

from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer
import yaml

from raypool.config import Config
from raypool.errors import ConfigError, describe
from raypool.vllm_compat.names import Flag

DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run",
        help="Check the config and the model, print the full config and where each process would "
        "run, and start nothing.",
    ),
]
Nodes = Annotated[
    list[str] | None,
    typer.Option(
        "--node",
        metavar="FIELDS",
        help="With --dry-run: place the processes on a cluster that is not running. Describe a "
        "kind of node, as in cpus=96,gpus=8,count=2. Repeat the flag for other kinds. The first "
        "node is the head.",
    ),
]
_HIDDEN = "**********"


def is_dry_run(dry_run: bool, nodes: Sequence[str] | None) -> bool:
    if nodes and not dry_run:
        raise ConfigError("--node describes a cluster for --dry-run; to use one, give --address")
    return dry_run


def show_dry_run(
    config: Config,
    address: str | None,
    described: Sequence[str] | None,
    listens: bool = False,
    reads_model: bool = True,
) -> NoReturn:
    """Print the config as a YAML file, with the actors' placement in comments, and exit."""
    from raypool.supervisor import cluster
    from raypool.supervisor.nodes import survey, survey_without_ray
    from raypool.supervisor.policy.described_nodes import described_nodes
    from raypool.supervisor.policy.placement import place, with_listeners
    from raypool.vllm_compat.args import serve_args

    serve_args(config)  # raises if vLLM refuses a value
    if described:
        nodes = described_nodes(described)
    elif address:
        with cluster.connected(address, lambda _: None):
            nodes = survey()
    else:
        nodes = survey_without_ray()
    whole = with_listeners(config, place(config, nodes)) if listens else place(config, nodes)
    if reads_model:
        _check_model(cluster.as_started(config))
    print(_as_yaml(config))
    print("# Placement:", *(f"# {line}" for line in str(whole).split("\n")), sep="\n")
    raise typer.Exit


def _check_model(config: Config) -> None:
    """Make the checks that the actors make before they load any weights."""
    from raypool.encoders.registry import backend_arguments, resolve
    from raypool.storage.formats import embedding_files
    from raypool.storage.provenance import check_settings

    try:
        backend_arguments(resolved := resolve(config))
    except ConfigError:
        raise
    except Exception as error:  # vLLM, transformers and the hub each have errors of their own
        raise ConfigError(f"cannot load {config.model}: {describe(error)}") from None
    stored = [file for name in config.cache.preload for file in embedding_files(name).values()]
    if config.engine.args.get(Flag.DTYPE, "auto") != "auto":  # else the encoders' device decides
        check_settings(stored, resolved)


def _as_yaml(config: Config) -> str:
    settings = config.model_dump(mode="json")
    if isinstance(config.engine.args.get(Flag.HF_TOKEN), str):
        settings["engine"]["args"][Flag.HF_TOKEN] = _HIDDEN
    if (proxy := config.media.proxy) and proxy.password:
        settings["media"]["proxy"] = str(proxy).replace(f":{proxy.password}@", f":{_HIDDEN}@")
    return yaml.safe_dump(settings, sort_keys=False)
