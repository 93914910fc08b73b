"""The Ray Data pipeline: readers cut the input into parts, and workers turn parts into files."""

import logging
import pickle
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Datasource, ExecutionResources, ReadTask
from ray.data.block import BlockMetadata
from ray.exceptions import RayActorError

from raypool.batch.parts import ImageParts, TableParts
from raypool.batch.plan import Plan
from raypool.batch.worker import Done, Work, Worker
from raypool.runtime.environment import actor_env, runtime_env
from raypool.runtime.private import block_refs
from raypool.storage.files import Location, adopt_credentials
from raypool.supervisor import cluster

_READERS = 4
_READ_AHEAD_BYTES = 256 << 20


@dataclass(frozen=True)
class Width:
    """How much of a job runs at once: its number of workers, and the parts in flight on each."""

    workers: int
    parts_in_flight: int
    """Per worker."""


class _Parts(Datasource):
    def __init__(self, sources: list[TableParts | ImageParts], work: Work) -> None:
        super().__init__()
        self._sources, self._work = sources, work

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        shares = (self._sources[first::_READERS] for first in range(_READERS))
        unknown = BlockMetadata(None, None, None, None)
        return [ReadTask(partial(_read, share, self._work), unknown) for share in shares if share]


def _read(sources: list[TableParts | ImageParts], work: Work) -> Iterator[pa.Table]:
    adopt_credentials(work.environment)
    for source in sources:
        for part in source.parts(work.settings):
            # Pickled, as cells of any type and rows that are broken have no Arrow schema.
            yield pa.table({"part": pa.array([pickle.dumps(part)], pa.large_binary())})


def run_parts(plan: Plan, work: Work, width: Width) -> Generator[Done, None, None]:
    """Yields once for each part, when its file is written.

    After a worker's death or a failed read, the parts that are left get a new pipeline. Ray Data
    could restart the worker itself, but then Ray prints an error at the start of every job.
    """
    left, failures = set(plan.todo), 0
    while left:
        rest = (_only(left, source) for source in plan.sources)
        try:
            for done in _pipeline([source for source in rest if source.todo], work, width):
                left.discard(done.name)
                failures = 0
                yield done
            return
        except (RayActorError, OSError):
            if (failures := failures + 1) >= work.resolved.config.recovery.max_tries:
                raise


def _only(names: set[str], source: Any) -> TableParts | ImageParts:
    return replace(source, todo={name: each for name, each in source.todo.items() if name in names})


def _pipeline(sources: list[TableParts | ImageParts], work: Work, width: Width) -> Iterator[Done]:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = context.target_min_block_size = 1  # so a block is one part
    limits = ExecutionResources.for_limits(object_store_memory=_READ_AHEAD_BYTES)
    context.execution_options.resource_limits = limits
    # As with the pool's actors, reserved CPUs would keep the job off a small machine.
    where: dict[str, Any] = {"num_cpus": 0}
    if not all(at.scheme for at in (work.output.folder, Location.of(work.settings.input))):
        where["label_selector"] = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    workers = ActorPoolStrategy(
        size=width.workers,
        max_tasks_in_flight_per_actor=width.parts_in_flight,
        max_concurrent_calls_per_actor=width.parts_in_flight,
        enable_true_multi_threading=True,
    )
    # Ray Data has no other way yet to take `max_restarts`.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated", module=__name__)
    with DataContext.current(context):
        readers = min(len(sources), _READERS)
        parts = ray.data.read_datasource(
            _Parts(sources, work),
            override_num_blocks=readers,
            **where,
        )
        tallies = parts.map_batches(
            Worker,
            fn_constructor_args=[work],
            batch_size=None,
            batch_format="pyarrow",
            compute=workers,
            max_restarts=0,
            runtime_env=runtime_env(actor_env(), cluster.forks()),
            **where,
        )
        for refs in block_refs(tallies):
            for block in ray.get(refs):
                yield from map(pickle.loads, block["done"].to_pylist())
