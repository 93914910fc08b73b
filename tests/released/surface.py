"""Reads what raypool offers its users, as plain data.

surface.json is this file's output on the release. Add to it for a new release; never take away.
"""

import dataclasses
import inspect
import json
from pathlib import Path
from pkgutil import resolve_name

import typer
from pydantic import BaseModel

import raypool
from raypool.cli import app

PATHS = [
    *(f"raypool:{name}" for name in raypool.__all__),
    "raypool.serve:build_app",
]
# Users get these from a `Pool`, and never import them.
RESULTS = ["results:Placeholder", "results:Sample", "results:ImageLayout", "results:Trace"]
RESULTS += ["protocol.status:GraphStatus"]


def released():
    return json.loads(Path(__file__).with_suffix(".json").read_text())


def parameters(function):
    """Each as `name`, `name=default`, `*name` or `**name`. A bare `*` is as in Python."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature([p.replace(default=p.empty) for p in bare]))[1:-1]
    defaults = {p.name: f"={p.default!r}" for p in bare if p.default is not p.empty}
    return [word + defaults.get(word, "") for word in text.split(", ") if word]


def members(value):
    if not isinstance(value, type):
        return {"()": parameters(value)}
    found = {"bases": [base.__name__ for base in value.__mro__[1:-1] if base.__name__[0] != "_"]}
    owners = [owner for owner in value.__mro__ if owner.__module__.startswith("raypool")]
    for name in {name for owner in owners for name in vars(owner)} - {"model_config"}:
        if name[0] != "_" or name in ("__init__", "__enter__", "__exit__"):
            member = getattr(value, name)
            found[name] = parameters(member) if inspect.isroutine(member) else []
    if dataclasses.is_dataclass(value):
        found |= {field.name: [] for field in dataclasses.fields(value)}
    if inspect.isabstract(value):
        found["must be defined"] = sorted(value.__abstractmethods__)
    return found


def python():
    paths = [*PATHS, *(f"raypool.{path}" for path in RESULTS)]
    return {path: members(resolve_name(path)) for path in paths}


def config_keys(section=None, prefix=""):
    """Each key with its default."""
    section, keys = section or raypool.Config(model="a model"), {}
    for name, value in section:
        if isinstance(value, BaseModel):
            keys |= config_keys(value, f"{prefix}{name}.")
        else:
            keys[prefix + name] = section.model_dump(mode="json")[name]
    return keys


def flags():
    """Each command's flags, with their defaults."""
    return {
        f"{name} {flag}": str(option.default)
        for name, command in typer.main.get_command(app).commands.items()
        for option in command.params
        for flag in option.opts
        if flag.startswith("--")
    }
