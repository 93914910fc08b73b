"""A stage for Ray Data, in which a running pool answers a chat request for each row."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset

from raypool.client import Client
from raypool.errors import (
    BadRequestError,
    ConfigError,
    DeadlineError,
    DiedError,
    PausedError,
    UnavailableError,
    describe,
)
from raypool.frontend.remote_calls import Messages
from raypool.runtime.calls import background_loop, gather_or_cancel
from raypool.runtime.garbage import collect_garbage_less

if TYPE_CHECKING:
    from raypool.chat_results import Answer

T = TypeVar("T")
Row: TypeAlias = dict[str, Any]
Handler: TypeAlias = Callable[[Client, Row], Awaitable[Row]]

POOL_FAILURES = UnavailableError, DeadlineError, PausedError
"""The errors that are no fault of a row's. They stop the pipeline."""
_ANSWERS = pa.schema(
    {
        "generated_text": pa.large_string(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int64(),
        "completion_tokens": pa.int64(),
        "error": pa.string(),
    }
)
# Twice what an engine runs at once by default, so that as many again are being read and encoded.
_ROWS_PER_GPU, _ROWS_PER_CPU_ACTOR = 512, 32
_ROWS_PER_WORKER = 1024
_BLOCKS_PER_WORKER, _MIN_BLOCK_ROWS = 64, 4
_SPARE = 4
"""A worker holds this many times the rows that it runs, as a block waits for its slowest row."""
_MAX_TRIES = 3
_PAUSE_WAIT_S, _PAUSE_POLL_S = 3600, 1


def build_processor(
    pool: Client | str = "default",
    *,
    preprocess: Callable[[Row], Mapping[str, Any]],
    postprocess: Callable[[Row], Row] | None = None,
    concurrency: int | None = None,
) -> Callable[[Dataset], Dataset]:
    """Build a function that adds the pool's answer to each row of a dataset.

    `preprocess` turns a row into `messages` and any other fields of a chat request. The answer goes
    into the columns `generated_text`, `finish_reason`, `prompt_tokens` and `completion_tokens`. A
    row that fails has the cause in `error`. `postprocess` then maps each row that has no error.
    `concurrency` is the most rows in flight, and by default follows from the size of the pool.
    """
    if concurrency is not None and concurrency < 1:
        raise ConfigError(f"concurrency must be at least 1, got {concurrency}")

    def process(dataset: Dataset) -> Dataset:
        client = Client(pool) if isinstance(pool, str) else pool
        width = Width.of(client.stats()["engines"], concurrency)
        answered = map_rows(dataset, client, partial(_answer, preprocess), _ANSWERS, width)
        if postprocess is None:
            return answered
        return answered.map(partial(_postprocess, postprocess), num_cpus=0)

    return process


@dataclass(frozen=True)
class Width:
    """How much of a stage runs at once."""

    workers: int
    rows: int
    """In flight on each worker."""

    @classmethod
    def of(cls, actors: list[dict[str, Any]], concurrency: int | None) -> "Width":
        """The width that keeps these actors of /v1/pool busy."""
        if not actors:
            raise ConfigError("the pool has no engines")
        each = _ROWS_PER_GPU if actors[0]["gpus"] else _ROWS_PER_CPU_ACTOR
        rows = concurrency or len(actors) * each
        workers = -(-rows // _ROWS_PER_WORKER)
        return cls(workers, rows // workers)

    @property
    def block_rows(self) -> int:
        return max(_MIN_BLOCK_ROWS, _SPARE * self.rows // _BLOCKS_PER_WORKER)


def map_rows(
    dataset: Dataset,
    client: Client,
    handle: Handler,
    columns: pa.Schema,
    width: Width,
    keeps_input: bool = True,
    **options: Any,
) -> Dataset:
    """Run `handle` on each row, and add these `columns` of its result. `options` are Ray's."""
    blocks = max(2, _SPARE * width.rows // width.block_rows)
    workers = ActorPoolStrategy(
        size=width.workers,
        max_tasks_in_flight_per_actor=blocks,
        max_concurrent_calls_per_actor=blocks,
        enable_true_multi_threading=True,
    )
    return dataset.repartition(target_num_rows_per_block=width.block_rows).map_batches(
        PoolStage,
        fn_constructor_args=[client, handle, columns, width.rows, keeps_input],
        batch_size=None,
        batch_format="pyarrow",
        compute=workers,
        num_cpus=0,  # as for the pool's actors, or the stage would not fit on a small machine
        **options,
    )


class PoolStage:
    """A worker of the stage. Ray Data calls it on several threads, whose rows share one limit."""

    def __init__(
        self, client: Client, handle: Handler, columns: pa.Schema, rows: int, keeps_input: bool
    ) -> None:
        collect_garbage_less()
        self._handle, self._columns = partial(handle, client), columns
        self._keeps_input, self._room = keeps_input, asyncio.Semaphore(rows)
        self._stack = ExitStack()
        self._loop = self._stack.enter_context(background_loop())

    def __call__(self, block: pa.Table) -> pa.Table:
        work = gather_or_cancel(map(self._one, block.to_pylist()))
        results = asyncio.run_coroutine_threadsafe(work, self._loop).result()
        added = pa.Table.from_pylist(results, self._columns)
        kept = [n for n in block.column_names if self._keeps_input and n not in added.column_names]
        return pa.table({n: block[n] for n in kept} | {n: added[n] for n in added.column_names})

    async def _one(self, row: Row) -> Row:
        async with self._room:
            return await self._handle(row)


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Wait out a trainer's pause. The pool itself waits and retries, and gets a few more tries."""
    tries, deadline_s = 0, time.monotonic() + _PAUSE_WAIT_S
    while True:
        try:
            return await attempt()
        except PausedError:
            if time.monotonic() > deadline_s:
                raise
            await asyncio.sleep(_PAUSE_POLL_S)
        except (DiedError, DeadlineError):
            if (tries := tries + 1) == _MAX_TRIES:
                raise


async def whole_answer(client: Client, messages: Messages, params: Mapping[str, Any]) -> "Answer":
    """Ask until there is an answer that no pause or abort has ended."""

    async def attempt() -> "Answer":
        answer = await client.chat_async(messages, **params)
        if any(str(choice.finish_reason) == "abort" for choice in answer.choices):
            raise PausedError("the pool keeps aborting this request")
        return answer

    return await patiently(attempt)


async def _answer(preprocess: Callable[[Row], Mapping[str, Any]], client: Client, row: Row) -> Row:
    try:
        params = {**await asyncio.to_thread(preprocess, row)}
        if "messages" not in params:
            raise BadRequestError(f"preprocess must return `messages`, and returned {[*params]}")
        answer = await whole_answer(client, params.pop("messages"), params)
    except POOL_FAILURES:
        raise
    except Exception as error:
        return {"error": describe(error).encode(errors="backslashreplace").decode()}
    return {"generated_text": answer.text, **answer.counts}


def _postprocess(postprocess: Callable[[Row], Row], row: Row) -> Row:
    """A row that failed is left as it is, so that it can be found and tried again."""
    return row if row["error"] is not None else {**postprocess(row), "error": None}
