"""The cluster's nodes: those that it has, and those that the pool asks its autoscaler for."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import closing

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from raypool.config import Config
from raypool.errors import ShortfallError
from raypool.runtime import private
from raypool.supervisor.policy.placement import Demand, Node, PoolPlacement, demand, place

_SETTLE_S = 3
"""How long Ray's counts of free resources take to reflect a release."""


def survey() -> list[Node]:
    """The cluster's living nodes."""
    free = private.free_resources_by_node()
    return [
        _node(n["NodeID"], n["NodeManagerAddress"], n["Resources"], n.get("Labels", {}), free)
        for n in ray.nodes()
        if n["Alive"]
    ]


def survey_without_ray() -> list[Node]:
    """This machine, as `survey` would find it under an embedded Ray."""
    resources, labels = private.local_node()
    return [_node("local", "127.0.0.1", resources, labels, {"local": resources})]


def _node(
    id: str,
    address: str,
    resources: dict[str, float],
    labels: dict[str, str],
    free_by_node: dict[str, dict[str, float]],
) -> Node:
    free = free_by_node.get(id, {})
    return Node(
        id=id,
        address=address,
        cpus=int(resources.get("CPU", 0)),
        gpus=int(resources.get("GPU", 0)),
        free_gpus=int(free.get("GPU", 0)),
        is_head=private.HEAD_RESOURCE in resources,
        labels=labels,
        resources=resources,
        resources_free=free,
    )


class NodeRequest:
    """Asks Ray's autoscaler for nodes, for as long as the pool finds no room.

    The request is a pending placement group. Ray's `request_resources` would count busy GPUs as
    free, and a cluster has only one such request, which Ray Data overwrites.
    """

    def __init__(self) -> None:
        self._group: PlacementGroup | None = None
        self._not_before_s = 0.0

    def renew(self, wanted: Sequence[Demand]) -> None:
        """Ask for these resources. Call this after each failed attempt at placement.

        Once the nodes have arrived, this releases them for the next attempt.
        """
        if self._group is None:
            if wanted and time.monotonic() >= self._not_before_s:
                bundles, labels = zip(*wanted, strict=True)
                self._group = placement_group([*bundles], bundle_label_selector=[*labels])
        elif placement_group_table(self._group)["state"] == "CREATED":
            self.close()

    def close(self) -> None:
        if self._group is not None:
            remove_placement_group(self._group)
            self._group, self._not_before_s = None, time.monotonic() + _SETTLE_S


async def place_when_possible(config: Config, say: Callable[[str], None]) -> PoolPlacement:
    """Place the pool. If nodes are lacking, wait up to `wait_for_nodes_s` for the autoscaler."""
    deadline, said = time.monotonic() + config.wait_for_nodes_s, None
    with closing(NodeRequest()) as request:
        while True:
            try:
                return place(config, survey())
            except ShortfallError as error:
                if time.monotonic() >= deadline:
                    raise
                request.renew(demand(config))
                if said != str(error):
                    say(f"Waiting for nodes: {(said := str(error))}")
            await asyncio.sleep(1)
