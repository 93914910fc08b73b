"""A job's Ray Data pipeline: tasks read the rows that are left, and the pool's stage does them."""

import logging
import pickle
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ExecutionResources, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from raypool.batch.ledger import Ticket
from raypool.batch.plan import Plan
from raypool.batch.settings import Settings
from raypool.batch.sources import Source
from raypool.batch.tally import in_batches
from raypool.batch.worker import Result, Work
from raypool.client import Client
from raypool.data import Width, map_rows
from raypool.runtime.environment import actor_env
from raypool.storage.files import Location, adopt_credentials, credentials

_SOURCES_PER_TASK, _BLOCK_ROWS, _BLOCK_BYTES = 10_000, 1024, 4 << 20
_STORE_BYTES = {"answers": 256 << 20, "vectors": 256 << 20, "embeddings": 1 << 30}
"""How much of the object store the pipeline may fill. The rest is for the pool's cache."""
_RESULTS = pa.schema({"result": pa.large_binary()})


@dataclass(frozen=True)
class Share:
    """The rows of one source that are left to do."""

    index: int
    source: Source
    is_left: bytearray
    """A flag for each of the source's rows."""


def shares_of(plan: Plan) -> list[Share]:
    shares: list[Share] = []
    for index, number in plan.ledger.tickets():
        if not shares or shares[-1].index != index:
            shares.append(Share(index, source := plan.sources[index], bytearray(source.count)))
        shares[-1].is_left[number] = True
    return shares


def read_rows(shares: list[Share], settings: Settings) -> Iterator[list[bytes]]:
    """Yield blocks of rows. They are pickled, as cells of any type have no Arrow schema."""
    block, nbytes = list[bytes](), 0
    for share in shares:
        for number, row in compress(enumerate(share.source.rows(settings)), share.is_left):
            block.append(pickle.dumps((Ticket(share.index, number), row)))
            nbytes += len(block[-1])
            if len(block) == _BLOCK_ROWS or nbytes > _BLOCK_BYTES:
                share.source.check_unchanged()
                yield block
                block, nbytes = [], 0
        share.source.check_unchanged()
    if block:
        yield block


def run_rows(
    plan: Plan, work: Work, client: Client, width: Width
) -> Generator[list[tuple[Ticket, Result]], None, None]:
    """Yield the results of the rows that are left, a few at a time, as they finish."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = _BLOCK_BYTES
    limits = ExecutionResources.for_limits(object_store_memory=_STORE_BYTES[work.settings.kind])
    context.execution_options.resource_limits = limits
    where: dict[str, Any] = {}
    if not Location.of(work.settings.input).scheme:
        where["label_selector"] = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    with DataContext.current(context):
        source = _Rows(shares_of(plan), work.settings)
        rows = ray.data.read_datasource(
            source, compute=TaskPoolStrategy(1), override_num_blocks=1, num_cpus=0, **where
        )
        handle = partial(_do, work, credentials())
        where["runtime_env"] = {"env_vars": actor_env()}
        results = map_rows(rows, client, handle, _RESULTS, width, keeps_input=False, **where)
        for block in results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            yield [pickle.loads(cell.as_buffer()) for cell in block["result"]]


class _Rows(Datasource):
    def __init__(self, shares: list[Share], settings: Settings) -> None:
        super().__init__()
        self._shares, self._read = shares, partial(_read, settings, credentials())

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        unknown = BlockMetadata(None, None, None, None)
        groups = in_batches(self._shares, _SOURCES_PER_TASK)
        return [ReadTask(partial(self._read, shares), unknown) for shares in groups]


def _read(settings: Settings, variables: dict[str, str], shares: list[Share]) -> Iterator[pa.Table]:
    adopt_credentials(variables)
    for block in read_rows(shares, settings):
        yield pa.table({"row": pa.array(block, pa.large_binary())})


async def _do(
    work: Work, variables: dict[str, str], client: Client, cells: dict[str, Any]
) -> dict[str, Any]:
    adopt_credentials(variables)
    ticket, row = pickle.loads(cells["row"])
    return {"result": pickle.dumps((ticket, await work.do(client, row)))}
