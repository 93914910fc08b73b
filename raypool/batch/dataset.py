"""The Ray Data pipeline: readers cut the input into parts, and workers turn parts into files."""

import logging
import os
import pickle
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Datasource, ExecutionResources, ReadTask
from ray.data.block import BlockMetadata

from raypool.batch.output import Tally
from raypool.batch.plan import Plan
from raypool.batch.settings import Columns
from raypool.batch.worker import Part, Work, Worker
from raypool.control.launcher import actor_env
from raypool.errors import JobError
from raypool.rpc.private import block_refs

_READERS = 4
_READ_AHEAD_BYTES = 256 << 20


@dataclass(frozen=True)
class Width:
    workers: int
    parts_in_flight: int
    """Per worker."""


def parts_of(plan: Plan, index: int, columns: Columns, todo: Mapping[str, bool]) -> Iterator[Part]:
    """`todo` names the parts that are wanted, and says which of them are retries."""
    input, rows = plan.inputs[index]
    if not (remaining := sum(name in todo for name in plan.parts(index))):
        return
    records = ((f"{input.name}:{n}", r) for n, r in enumerate(input.records(columns), 1))
    for name in plan.parts(index):
        chunk = [*islice(records, plan.rows_per_part)]
        if len(chunk) != min(rows, plan.rows_per_part):
            raise JobError(f"{input.location} has changed since the job began")
        rows -= len(chunk)
        if name in todo:
            yield Part(name, chunk, input.folder, todo[name])
            if not (remaining := remaining - 1):
                return


class _Parts(Datasource):
    def __init__(self, plan: Plan, todo: Mapping[str, bool], work: Work) -> None:
        super().__init__()
        self._plan, self._todo, self._work = plan, todo, work

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        inputs, unknown = len(self._plan.inputs), BlockMetadata(None, None, None, None)
        shares = (range(first, inputs, _READERS) for first in range(min(inputs, _READERS)))
        return [ReadTask(partial(self._read, share), unknown) for share in shares]

    def _read(self, inputs: range) -> Iterator[pa.Table]:
        os.environ.update(self._work.environment)
        for index in inputs:
            for part in parts_of(self._plan, index, self._work.settings.columns, self._todo):
                # Pickled, as cells of any type and rows that are broken have no Arrow schema.
                yield pa.table({"part": pa.array([pickle.dumps(part)], pa.large_binary())})


def run_parts(
    plan: Plan, todo: Mapping[str, bool], work: Work, width: Width
) -> Generator[tuple[str, Tally], None, None]:
    """Each part's name and tally, once its file is written."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = context.target_min_block_size = 1  # so a block is one part
    limits = ExecutionResources.for_limits(object_store_memory=_READ_AHEAD_BYTES)
    context.execution_options.resource_limits = limits
    # As with the pool's actors, reserved CPUs would keep the job off a small machine.
    where: dict[str, Any] = {"num_cpus": 0}
    if not all(at.scheme for at in (work.output.folder, plan.inputs[0][0].location)):
        where["label_selector"] = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    workers = ActorPoolStrategy(
        size=width.workers,
        max_tasks_in_flight_per_actor=width.parts_in_flight,
        max_concurrent_calls_per_actor=width.parts_in_flight,
        enable_true_multi_threading=True,
    )
    with DataContext.current(context):
        readers = min(len(plan.inputs), _READERS)
        parts = ray.data.read_datasource(
            _Parts(plan, todo, work),
            override_num_blocks=readers,
            ray_remote_args={"retry_exceptions": [OSError], "max_retries": 3},
            **where,
        )
        tallies = parts.map_batches(
            Worker,
            fn_constructor_args=[work],
            batch_size=None,
            batch_format="pyarrow",
            compute=workers,
            runtime_env={"env_vars": actor_env()},
            **where,
        )
        for refs in block_refs(tallies):
            for block in ray.get(refs):
                for row in block.to_pylist():
                    yield row.pop("name"), Tally(**row)
