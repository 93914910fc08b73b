"""The nodes of a cluster that is only described, as by `--node cpus=96,gpus=8,count=2`."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raypool.config_reading import explain
from raypool.errors import ConfigError
from raypool.supervisor.policy.placement import Node


class _Kind(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cpus: int = Field(ge=0)
    gpus: int = Field(default=0, ge=0)
    count: int = Field(default=1, ge=1, le=1000)
    labels: dict[str, str] = {}
    resources: dict[str, float] = {}


def described_nodes(descriptions: Sequence[str]) -> list[Node]:
    """The idle nodes that these texts describe. The first is the head."""
    kinds = [kind for kind in map(_kind_of, descriptions) for _ in range(kind.count)]
    return [
        Node(
            id=f"node {number}",
            address=f"node {number}",
            cpus=kind.cpus,
            gpus=kind.gpus,
            free_gpus=kind.gpus,
            is_head=number == 0,
            labels=kind.labels,
            resources={"CPU": kind.cpus, "GPU": kind.gpus, **kind.resources},
        )
        for number, kind in enumerate(kinds)
    ]


def _kind_of(description: str) -> _Kind:
    fields: dict[str, Any] = {}
    for field in description.split(","):
        key, _, value = map(str.strip, field.partition("="))
        group, _, name = key.partition(".")
        known = fields.get(group)
        fields[group] = (
            (known if isinstance(known, dict) else {}) | {name: value} if name else value
        )
    try:
        return _Kind(**fields)
    except ValidationError as error:
        raise ConfigError(f"--node {description}: {explain(error, _Kind)}") from None
