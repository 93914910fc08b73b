"""Turns a command line into a config, and implements `--dry-run`. Neither starts Ray."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NoReturn

import typer
import yaml

from raypool.config import Config
from raypool.errors import BadRequestError, ConfigError
from raypool.vllm_compat.names import Flag
from raypool.vllm_compat.options import refusal

WORDS: dict[str, Any] = {"metavar": "CONFIG [VLLM FLAGS]"}
Words = Annotated[
    list[str],
    typer.Argument(
        help="A YAML config file, or a model's Hugging Face name or folder. Any flags of "
        "`vllm serve` may follow, and override the file.",
        **WORDS,
    ),
]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run",
        help="Print the full config and where each process would run, and start nothing.",
    ),
]
_HIDDEN = "**********"


def read_command_line(
    words: Sequence[str],
    context: typer.Context | None = None,
    default: Mapping[str, Any] | None = None,
    listens: bool = True,
) -> tuple[Config, dict[str, Any]]:
    """Return the config with the flags applied, and any host and port among vLLM's flags.

    A single error lists every flag and config key that is refused or unknown.
    """
    flags: dict[str, Any] = {"model_tag": words[0]} if words else {}
    complaints: list[str] = []
    if len(words) > 1 or any(word.startswith("-") for word in words):
        from raypool.vllm_compat.flags import parse_flags

        params = context.command.params if context else ()
        flags, complaints = parse_flags(words, [flag for param in params for flag in param.opts])
    model, source = flags.pop("model", None), flags.pop("model_tag", None)
    where: dict[str, Any] = {name: flags.pop(name) for name in ("host", "port") if name in flags}
    if not listens:
        complaints += [f"only `raypool serve` takes --{name}" for name in where]
    if not (source := source or model or default):
        raise ConfigError("\n".join([*complaints, "name a model or a YAML file"]))
    config = Config.load(source).with_options(flags).with_keys_from(os.environ)
    # An option that raypool refuses is still allowed if it has vLLM's default value.
    if any(map(refusal, config.engine.args)):
        from raypool.vllm_compat.args import objections, serve_parser

        for name, why in objections(config.engine.args, serve_parser()).items():
            spelling = f"--{name.replace('_', '-')}" if name in flags else f"engine.args.{name}"
            complaints.append(f"{spelling}: {why}")
    if isinstance(config.engine.args.get(Flag.MEDIA_IO_KWARGS), dict):
        from raypool.media.decode import Decoding

        try:
            Decoding.of(config.engine.media_io("image"))
        except BadRequestError as error:
            complaints.append(str(error))
    if complaints:
        raise ConfigError("\n".join(complaints))
    return config, where


def read_config(
    words: Sequence[str], context: typer.Context, default: Mapping[str, Any] | None = None
) -> Config:
    """Return the config for a command that serves no HTTP, and so refuses --host and --port."""
    return read_command_line(words, context, default, listens=False)[0]


def show_dry_run(config: Config, address: str | None, listens: bool = False) -> NoReturn:
    """Print the config as a YAML file, with the actors' placement in comments, and exit."""
    from raypool.supervisor import cluster
    from raypool.supervisor.nodes import survey, survey_without_ray
    from raypool.supervisor.policy.placement import place, with_listeners
    from raypool.vllm_compat.args import serve_args

    serve_args(config)  # raises if vLLM refuses a value
    settings = config.model_dump(mode="json")
    if isinstance(config.engine.args.get(Flag.HF_TOKEN), str):
        settings["engine"]["args"][Flag.HF_TOKEN] = _HIDDEN
    if (proxy := config.media.proxy) and proxy.password:
        settings["media"]["proxy"] = str(proxy).replace(f":{proxy.password}@", f":{_HIDDEN}@")
    print(yaml.safe_dump(settings, sort_keys=False), flush=True)
    if address:
        with cluster.connected(address, lambda _: None):
            nodes = survey()
    else:
        nodes = survey_without_ray()
    whole = with_listeners(config, place(config, nodes)) if listens else place(config, nodes)
    print("# Placement:", *(f"# {line}" for line in str(whole).split("\n")), sep="\n")
    raise typer.Exit
