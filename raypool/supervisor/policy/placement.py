"""Where each actor runs: a pure function of the config and the cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from raypool.config import Config, RoleConfig
from raypool.errors import ConfigError, ShortfallError

_CPUS_PER_PREPROCESSOR = _CPUS_PER_LISTENER = 4
_GPU_ENCODER_THREADS = 4

Demand: TypeAlias = tuple[dict[str, float], dict[str, str]]
"""A request to the autoscaler: resources, and the labels that their node must have."""


@dataclass(frozen=True)
class Node:
    """One node of the Ray cluster, with its resources and labels."""

    id: str
    address: str
    cpus: int
    gpus: int = 0
    free_gpus: int = field(default=0, compare=False)
    is_head: bool = False
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    resources: Mapping[str, float] = field(default_factory=dict, compare=False)
    resources_free: Mapping[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Placement:
    """Where one actor runs."""

    node: Node
    gpus: float = 0
    """How many GPUs the actor reserves."""
    beside: tuple[int, int] | None = None
    """For an encoder on an engine's GPU: the engine's index, and the GPU's index in that engine."""
    threads: int | None = None
    """`None` leaves the choice to vLLM."""

    @property
    def has_gpu(self) -> bool:
        return bool(self.gpus) or self.beside is not None

    def __str__(self) -> str:
        if self.beside is not None:
            return f"{self.node.address}, on GPU {self.beside[1]} of engine {self.beside[0]}"
        if self.gpus:
            return f"{self.node.address}, {self.gpus:g} GPU{'s' * (self.gpus > 1)}"
        return f"{self.node.address}, CPU, {self.threads} thread{'s' * (self.threads != 1)}"


@dataclass(frozen=True)
class PoolPlacement:
    """Where every actor of a pool runs."""

    engines: tuple[Placement, ...]
    encoders: tuple[Placement, ...]
    preprocessors: tuple[Placement, ...]
    router: Placement
    listeners: tuple[Placement, ...] = ()

    def __str__(self) -> str:
        roles = {
            "engine": self.engines,
            "encoder": self.encoders,
            "preprocessor": self.preprocessors,
            "router": [self.router],
            "listener": self.listeners,
        }
        return "\n".join(
            f"  {f'{role} {index}':<17}{placement}"
            for role, placements in roles.items()
            for index, placement in enumerate(placements)
        )


def place(config: Config, nodes: Sequence[Node]) -> PoolPlacement:
    engines: list[Placement] = []
    encoders: list[Placement] = []
    if config.encoder.replicas != 0:
        for_encoders = select("encoder", config.encoder, nodes)
        has_engines = config.engine.replicas != 0
        for_engines = select("engine", config.engine, nodes) if has_engines else for_encoders
        on = _on_gpus if any(node.gpus for node in for_engines) else _on_cpus
        engines, encoders = on(config, for_engines, for_encoders)
    # Pixels are far larger than files, so they are made on the nodes that read them.
    hosts = list(dict.fromkeys(placement.node for placement in encoders))
    if config.preprocessor.selects_nodes or not hosts:
        hosts = _cpu_hosts(select("preprocessor", config.preprocessor, nodes))
    towers = max(len(encoders), len(engines) * config.engine.gpus * config.engines_may_encode)
    affordable = sum(node.cpus for node in hosts) // _CPUS_PER_PREPROCESSOR
    count = config.preprocessor.replicas or max(1, min(2 * towers or affordable, affordable))
    return PoolPlacement(
        _with_threads(engines, config.engine.threads),
        _with_threads(encoders, config.encoder.threads),
        tuple(Placement(hosts[index % len(hosts)], threads=1) for index in range(count)),
        # The cache dies with the router, so it sits on the node that Ray cannot run without.
        Placement(next((node for node in nodes if node.is_head), hosts[0]), threads=1),
    )


def with_listeners(config: Config, whole: PoolPlacement) -> PoolPlacement:
    """Add the listeners of `raypool serve`. They share a port, so all run on the router's node."""
    busiest = whole.engines or whole.encoders or whole.preprocessors
    affordable = whole.router.node.cpus // _CPUS_PER_LISTENER
    count = config.server.replicas or max(1, min(2 * len(busiest), affordable))
    return replace(whole, listeners=(whole.router,) * count)


def gateway_count(config: Config, head: Node, engines: int) -> int:
    """How many front ends a pool without listeners starts for its clients."""
    return config.server.replicas or max(1, min(engines // 2, head.cpus // _CPUS_PER_LISTENER))


def select(name: str, role: RoleConfig, nodes: Sequence[Node]) -> list[Node]:
    chosen = [
        node
        for node in nodes
        if role.labels.items() <= node.labels.items()
        and all(node.resources.get(kind, 0) >= amount for kind, amount in role.resources.items())
    ]
    if not chosen:
        wanted = {"labels": role.labels, "resources": role.resources}
        asked = " and ".join(f"{name}.{key} {value}" for key, value in wanted.items() if value)
        raise ShortfallError(f"no node of the cluster has {asked}")
    return chosen


def place_one(
    name: str,
    role: RoleConfig | None,
    nodes: Sequence[Node],
    like: Placement,
    peers: Sequence[Placement],
) -> Placement:
    """Place a replacement or an added actor. It gets the resources of `like`.

    `peers` are the placements of the role's other actors.
    """
    if role is None:
        return replace(like, node=next((node for node in nodes if node.is_head), like.node))
    chosen, taken = select(name, role, nodes), Counter(placement.node.id for placement in peers)
    if like.gpus:
        roomy = [node for node in chosen if node.resources_free.get("GPU", 0) >= like.gpus]
    else:
        # Threads that the config sets are a claim on cores. Otherwise actors share what there is.
        cores = getattr(role, "threads", None) or 0
        roomy = [
            n for n in _cpu_hosts(chosen) if taken[n.id] * cores + min(cores, n.cpus) <= n.cpus
        ]
    if not roomy:
        raise ShortfallError(f"no node has room for another {name}")
    node = min(
        roomy, key=lambda node: (taken[node.id] / max(1, node.cpus), node.id != like.node.id)
    )
    return replace(like, node=node, threads=like.threads and min(like.threads, max(1, node.cpus)))


def demand(config: Config) -> list[Demand]:
    """What a pool that cannot start asks an autoscaler for. It assumes GPUs."""
    engine, encoder, share = config.engine, config.encoder, _encoder_gpus(config)
    encoders = _or(encoder.replicas, 1) if share else 0
    roles = [(engine, engine.gpus)] * _or(engine.replicas, 1) + [(encoder, share)] * encoders
    return [({"GPU": gpus} | role.resources, role.labels) for role, gpus in roles]


def demand_for_one(role: RoleConfig, like: Placement, nodes: Sequence[Node]) -> Demand:
    """What to ask the autoscaler for when `place_one` finds no room.

    Actors reserve no cores, so Ray would think that the present nodes have room. A demand for CPUs
    therefore excludes them.
    """
    elsewhere = {"ray.io/node-id": f"!in({','.join(node.id for node in nodes)})"}
    claim: dict[str, float] = {"GPU": like.gpus} if like.gpus else {"CPU": like.threads or 1}
    return claim | role.resources, role.labels | ({} if like.gpus else elsewhere)


def _with_threads(placements: list[Placement], threads: int | None) -> tuple[Placement, ...]:
    return tuple(
        replace(placement, threads=threads or placement.threads) for placement in placements
    )


def _or(replicas: int | None, auto: int) -> int:
    return auto if replicas is None else replicas


def _cpu_hosts(nodes: Sequence[Node]) -> list[Node]:
    # A node that offers no CPU, usually the head, does not want work.
    hosts = sorted((node for node in nodes if node.cpus), key=lambda node: -node.cpus)
    if not hosts:
        raise ShortfallError("no node of the cluster offers a CPU or a GPU; add a worker node")
    return hosts


def _spread(nodes: Sequence[Node], count: int, start: int = 0) -> list[Placement]:
    hosts = _cpu_hosts(nodes)
    chosen = [hosts[(start + index) % len(hosts)] for index in range(count)]
    # Engines and encoders seldom peak together, so each role divides all of a node's cores.
    return [Placement(node, threads=max(1, node.cpus // chosen.count(node))) for node in chosen]


def _on_cpus(
    config: Config, for_engines: Sequence[Node], for_encoders: Sequence[Node]
) -> tuple[list[Placement], list[Placement]]:
    if config.engine.gpus > 1 and config.engine.replicas != 0:
        raise ShortfallError(
            f"engine.args asks for {config.engine.gpus} GPUs per engine, but the cluster has none"
        )
    if config.encoder.gpus:
        raise ShortfallError(f"encoder.gpus is {config.encoder.gpus:g}, but the cluster has no GPU")
    engines = _spread(for_engines, _or(config.engine.replicas, 1))
    return engines, _spread(for_encoders, _or(config.encoder.replicas, 1), len(engines))


def _encoder_gpus(config: Config) -> float:
    """The GPUs that each encoder reserves, or 0 if encoders share the engines' GPUs.

    Encoders cannot share if they select nodes of their own, or if there are no engines.
    """
    is_apart = config.engine.replicas == 0 or config.encoder.selects_nodes
    return config.encoder.gpus or float(is_apart)


def _uses_spare_gpus(config: Config) -> bool:
    """Whether encoders take the GPUs that are too few for another engine, and so share none.

    A config that counts its actors may mean to leave GPUs free. And unless the engines encode too,
    a few such GPUs could not keep up with them.
    """
    is_counted = config.engine.replicas is not None or config.encoder.replicas is not None
    return config.engines_may_encode and not is_counted


def _on_gpus(
    config: Config, for_engines: Sequence[Node], for_encoders: Sequence[Node]
) -> tuple[list[Placement], list[Placement]]:
    span, fraction = config.engine.gpus, _encoder_gpus(config)
    if config.encoder.max_replicas and not fraction:
        raise ConfigError("encoder.max_replicas needs encoder.gpus, as engines fill their own GPUs")
    dedicated = (config.encoder.replicas or 1) if fraction else 0
    per_gpu = int(1 / fraction) if fraction else 1
    encoder_gpus = -(-dedicated // per_gpu)

    free = Counter({node: node.free_gpus for node in (*for_engines, *for_encoders)})
    room = min(sum(free[n] // span for n in for_engines), (free.total() - encoder_gpus) // span)
    wanted = _or(config.engine.replicas, max(1, room))
    if wanted > room:
        raise ShortfallError(_shortfall([*free], wanted, span, encoder_gpus))

    def take(role: str, nodes: Sequence[Node], gpus: int) -> Node:
        """Take GPUs from the fullest node that has room, which keeps whole nodes free."""
        if not (roomy := [node for node in nodes if free[node] >= gpus]):
            raise ShortfallError(f"the nodes that `{role}` selects have too few free GPUs")
        # Engines go first, and leave the nodes that encoders have selected until last.
        node = min(roomy, key=lambda node: (node in for_encoders, free[node]))
        free[node] -= gpus
        return node

    engines = [Placement(take("engine", for_engines, span), gpus=span) for _ in range(wanted)]
    if fraction:
        hosts = [take("encoder", for_encoders, 1) for _ in range(encoder_gpus)]
        encoders = [Placement(hosts[index // per_gpu], gpus=fraction) for index in range(dedicated)]
    elif _uses_spare_gpus(config) and all(free[engine.node] for engine in engines):
        # Only if every node has one, as preprocessors and the cache follow the encoders.
        spare = Counter(engine.node for engine in engines) & free
        encoders = [Placement(node, gpus=1) for node in spare.elements()]
    else:
        # An encoder holds up all its engine's ranks, so an engine that can encode gets only one.
        # Otherwise each GPU gets one, which costs the KV cache no more: its smallest rank sizes it.
        per_engine = 1 if config.engines_may_encode else span
        encoders = [
            Placement(engines[index % wanted].node, beside=(index % wanted, index // wanted % span))
            for index in range(config.encoder.replicas or wanted * per_engine)
        ]
    return engines, [replace(placement, threads=_GPU_ENCODER_THREADS) for placement in encoders]


def _shortfall(nodes: Sequence[Node], engines: int, span: int, encoder_gpus: int) -> str:
    needed = engines * span + encoder_gpus
    missing = needed - sum(node.free_gpus for node in nodes)
    parts = f"{engines} engine(s) of {span}"
    if encoder_gpus:
        parts += f", and {encoder_gpus} for encoders"
    cause = f"{missing} missing" if missing > 0 else f"an engine needs its {span} on one node"
    has = ", ".join(f"{n.free_gpus} of {n.gpus} on {n.address}" for n in nodes if n.gpus)
    return f"the config needs {needed} GPU(s) ({parts}): {cause}. Free now: {has}"
