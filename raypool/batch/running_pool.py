"""The pool that a job runs on, which must keep the settings and the weights that the job has."""

import os
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import ray
from ray.exceptions import RayError

from raypool.batch.identity import answers_identity, check, config_identity, embeddings_identity
from raypool.batch.output import FINGERPRINT, Output
from raypool.batch.plan import Plan
from raypool.batch.settings import Settings
from raypool.client import WAIT_S, Client
from raypool.config import Config
from raypool.data import Width
from raypool.errors import JobError
from raypool.protocol.pool import ResolvedModel
from raypool.protocol.stored import Measurement
from raypool.runtime.calls import unwrap
from raypool.storage.formats import TOKEN_VECTORS
from raypool.storage.provenance import Provenance
from raypool.supervisor import cluster
from raypool.vllm_compat.routes import EMBED_TASKS, GENERATE_TASKS, wrong_task

_TASKS = {"answers": GENERATE_TASKS, "vectors": EMBED_TASKS}
"""For each kind of job that needs engines: the tasks of the models that can run it."""
_LOG_LEVEL = "RAY_BACKEND_LOG_LEVEL"
Weights: TypeAlias = tuple[str | None, dict[str, str]]
"""The checksum of trained weights, and the digest of each adapter."""


class PoolFacts(NamedTuple):
    """What a pool tells a job about itself."""

    resolved: ResolvedModel
    width: Width
    weights: Weights
    measurement: Measurement | None = None
    """For a job of embeddings."""
    task: str | None = None


class RunningPool:
    """What a job knows of its pool. Raises if the output was made by another."""

    def __init__(self, client: Client, settings: Settings, output: Output, plan: Plan) -> None:
        self.client, self._settings, self._output = client, settings, output
        self._uses_adapters = plan.has_bodies or "model" in settings.params
        self.identity: dict[str, Any] = {}
        """The manifest's entries."""
        self._manifest = plan.manifest
        self._identify(plan.manifest)

    def check_unchanged(self) -> None:
        """Raise if a trainer or a redeploy has changed what the pool would answer."""
        if self._weights_now() != self._facts.weights:
            self._identify(self._manifest | self.identity)

    def fitted(self, schema: pa.Schema) -> pa.Schema:
        """The output's schema, now that the model is known."""
        if self._settings.kind == "vectors" and self._task == "token_embed":
            return schema.set(schema.get_field_index(TOKEN_VECTORS.name), TOKEN_VECTORS)
        return schema

    def _weights_now(self) -> Weights | None:
        """`None` if the pool has been replaced."""
        with suppress(RayError):
            return ray.get(self._supervisor.weights_now.remote())
        self.client.stats()  # which waits for the next pool
        return None

    def _ask(self) -> PoolFacts:
        supervisor = self._supervisor = cluster.find(self.client.name)
        tasks = _TASKS.get(self._settings.kind)
        try:
            asked = supervisor.snapshot, supervisor.stats, supervisor.weights_now
            snapshot, stats, weights = ray.get([each.remote() for each in asked])
            if not stats[role := "engines" if tasks else "encoders"]:
                raise JobError(f"the pool has no {role}")
            measurement = None if tasks else ray.get(supervisor.measure.remote())
        except RayError as error:
            raise JobError(str(unwrap(error, "supervisor"))) from None
        task = snapshot.info.engine and snapshot.info.engine.task
        if tasks and task not in tasks:
            raise JobError(f"the pool cannot run this job: {wrong_task(task, tasks)}")
        if task == "token_embed" and "dimensions" in self._settings.params:
            raise JobError("--params: vLLM takes no dimensions for a late-interaction model")
        # An encoder needs few items in flight, even on a GPU, and their embeddings are large.
        actors = stats[role] if tasks else [{"gpus": []} for _ in stats[role]]
        width = Width.of(actors, self._settings.concurrency)
        return PoolFacts(snapshot.info.resolved, width, weights, measurement, task)

    def _identify(self, manifest: dict[str, Any]) -> None:
        self._facts, output = self._ask(), self._output
        self.resolved, self.width, (trained, adapters), measurement, self._task = self._facts
        resolved = self.resolved
        check(output, manifest, identity := config_identity(resolved.config))
        self.stamp: dict[str, str] = {}
        if measurement:
            identity |= embeddings_identity(resolved, measurement, output)
            self.stamp["encoder"] = Provenance(resolved.identity, measurement).dump()
        else:
            adapters = adapters if self._uses_adapters else {}
            identity |= answers_identity(resolved, trained, adapters, output, manifest)
        self.identity |= identity
        self.stamp["fingerprint"] = identity[FINGERPRINT]


def open_pool(
    pool: Config | str,
    address: str | None,
    settings: Settings,
    output: Output,
    plan: Plan,
    stack: ExitStack,
) -> RunningPool:
    """Start a pool, or attach to the one of this name, until the stack is closed."""
    say = cluster.print_progress()
    # Ray logs a false alarm about lost arguments for each of Ray Data's actors, as an error.
    # Ray starts its other processes with `os.environ`, so `putenv` leaves their logs alone.
    if not ray.is_initialized() and _LOG_LEVEL not in os.environ:
        os.putenv(_LOG_LEVEL, "fatal")
    if isinstance(pool, Config):
        stack.enter_context(cluster.connected(address, say))
        stack.enter_context(cluster.running(pool, say))
        client = Client(pool.name, wait_s=0)  # nobody would start this pool again
    else:
        stack.enter_context(cluster.connected(address or "auto", say))
        client = Client(pool, wait_s=WAIT_S)
    return RunningPool(stack.enter_context(client), settings, output, plan)
