"""What every actor can do."""

import psutil
import pytest
import ray

from raypool.runtime.actor import Actor

MAPPED_BYTES = 64 << 20


async def test_an_actor_faults_in_the_store_and_changes_no_object(local_ray):
    actor, stored = ray.remote(Actor).remote(), ray.put(b"7" * (1 << 20))
    process = psutil.Process((await actor.process.remote()).pid)
    before = process.memory_info().shared
    await actor.map_store.remote(MAPPED_BYTES)
    assert process.memory_info().shared - before >= MAPPED_BYTES
    assert await stored == b"7" * (1 << 20)


async def test_work_that_raises_stop_iteration_fails_and_does_not_hang(local_ray):
    with pytest.raises(RuntimeError, match="an iterator was empty"):
        await ray.remote(Actor).remote()._on_thread.remote(next, iter(()))
