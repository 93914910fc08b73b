"""Turns a command line into a config, without starting Ray."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from raypool.config import Config
from raypool.config_reading import read_assignment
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
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a config key, as in --set cache.max_size=16GiB. The value is YAML. Repeat the "
        "flag for several keys. It overrides the file and vLLM's flags.",
    ),
]


def read_command_line(
    words: Sequence[str],
    context: typer.Context | None = None,
    default: Mapping[str, Any] | None = None,
    listens: bool = True,
    assignments: Sequence[str] | None = None,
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
    config = Config.load(source).with_options(flags)
    try:
        config = config.with_keys(dict(map(read_assignment, assignments or ())))
    except ConfigError as error:
        complaints += [f"--set: {line}" for line in str(error).splitlines()]
    config = config.with_keys_from(os.environ)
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
    words: Sequence[str],
    context: typer.Context,
    assignments: Sequence[str] | None,
    default: Mapping[str, Any] | None = None,
) -> Config:
    """Return the config for a command that serves no HTTP, and so refuses --host and --port."""
    return read_command_line(words, context, default, False, assignments)[0]
