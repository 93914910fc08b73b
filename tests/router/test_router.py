"""The real router, preprocessor and encoder actors on Ray, around a scripted backend."""

import asyncio
import json
import os
import pickle
from contextlib import aclosing
from dataclasses import replace

import psutil
import pytest
import ray

from raypool import BadRequestError, RaypoolError
from raypool.config import RecoveryConfig
from raypool.encoders.actor import Encoder
from raypool.encoders.preprocessor import Preprocessor
from raypool.errors import DeadlineError, LostError, OverloadedError
from raypool.frontend.context import RequestContext
from raypool.frontend.item_files import ItemFiles
from raypool.frontend.media import RequestMedia
from raypool.frontend.pool_client import PoolClient
from raypool.frontend.reader import MediaReader
from raypool.frontend.uuids import Uuids
from raypool.media.rows import to_tensor
from raypool.protocol.encoder import BatchLimits
from raypool.protocol.keys import file_key
from raypool.protocol.media import SMALL_BYTES, Forecast, KeyedFile, Part, PromptMedia
from raypool.protocol.pool import PoolInfo, Roster
from raypool.router.actor import RouterActor
from raypool.router.client import RouterClient
from raypool.router.policy.budgets import Budgets
from raypool.router.policy.clients import sender_of
from raypool.router.router import Router
from raypool.runtime.calls import gather_or_cancel
from raypool.runtime.private import object_store_bytes
from tests.support.backends import WIDTH, file, resolved
from tests.support.servers import wait_until

LIMITS = BatchLimits(buckets=(8, 16, 32), max_cost=32)
ENTRY = 5 << 10  # four rows and the router's overhead


@pytest.fixture(scope="module")
def actors(local_ray):
    return [ray.remote(role).remote() for role in (RouterActor, Preprocessor, Encoder, Encoder)]


class NoSupervisor(PoolClient):
    async def sync(self, check=False):
        pass


class Rig:
    def __init__(self, actors, folder):
        self.router, self.preprocessor, *self.encoders = actors
        self.pool = NoSupervisor(None, Roster(router=self.router), RecoveryConfig(), waits=False)
        self._log, self.gate = folder / "batches", folder / "gate"

    async def start(self, encoders=1, **sections):
        backend = {"backend": "tests.support.backends:Scripted", "options": {"log": str(self._log)}}
        model = resolved(encoder=backend, **sections)
        await asyncio.gather(*(a.start.remote(model) for a in (self.preprocessor, *self.encoders)))
        budgets = Budgets.choose(model.config, 1 << 30, 4 * WIDTH)
        await self.router.start.remote(
            model.config, budgets, LIMITS, [self.preprocessor], self.encoders[:encoders]
        )

    async def prepare(self, *files, need="layout", purpose="encode", context=None, priority=0):
        files = [each if isinstance(each, KeyedFile) else keyed(each) for each in files]
        items = ItemFiles(Uuids([None] * len(files), files), {})
        images = RequestMedia(self.pool, items, priority=priority)
        await images.prepare(need, purpose, context)
        return images

    async def admit(self, *files):
        """As for a request whose engine has not asked for rows yet."""
        await (images := await self.prepare(*files)).start()
        return images

    async def encode(self, *files):
        """As for a request whose engine asks for all its rows."""
        async with aclosing(await self.admit(*files)) as images:
            rows = await gather_or_cancel(images.use(key, itself) for key in images.layouts)
        return [*zip(rows, await images.settle(), strict=True)]

    async def numbers(self, *files):
        """Which image's rows came back for each file."""
        return [await number_in(image) for image, _ in await self.encode(*files)]

    async def sources(self, *files):
        return [source for _, source in await self.encode(*files)]

    async def status(self):
        return await self.router.status.remote()

    async def until(self, condition):
        await asyncio.to_thread(
            wait_until, lambda: condition(ray.get(self.router.status.remote())), 60
        )

    async def keep_order(self):
        """Send one batch at a time, as two that an encoder holds at once may change places."""

        def change(actor):
            queue, lock = actor._workers.encoding, asyncio.Lock()
            work = queue._work

            async def in_turn(*batch):
                async with lock:
                    return await work(*batch)

            queue._work = in_turn

        await self.router.__ray_call__.remote(change)

    async def occupy_encoder(self):
        """Give the only encoder its two batches, so that what follows waits in the queue."""
        tasks = []
        for count in (1, 2):
            tasks.append(asyncio.create_task(self.numbers(file(-count, gate=str(self.gate)))))
            await self.until(lambda status, count=count: status["encoding"] == count)
        return asyncio.gather(*tasks)

    @property
    def batches(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]


def keyed(file):
    return KeyedFile(file_key("test", file), file, len(file))


async def itself(image):
    return image


async def number_in(image):
    (number,) = to_tensor(await image.rows[0]).unique().tolist()
    return number


@pytest.fixture
async def rig(actors, tmp_path):
    rig = Rig(actors, tmp_path)
    yield rig
    rig.gate.touch()
    await rig.until(lambda s: s["preparing"] == s["encoding"] == s["admitted_bytes"] == 0)
    await rig.until(lambda status: status["ahead_bytes"] == 0)
    rig.pool.close()


@pytest.mark.parametrize(("api_key", "is_open"), [(None, True), ("one", False)])
async def test_what_a_python_program_has_sent_is_open_to_every_client(rig, api_key, is_open):
    await rig.start()
    model = resolved(server={"api_keys": ["one", "two"]})
    reader = MediaReader(PoolInfo(model, None, None), rig.pool)
    media = await reader.read(PromptMedia([Part(file(1))]), RequestContext(api_key))
    await media.prepare()
    assert await rig.pool.router.unknown_to(sender_of("two"), media.keys) == (
        [] if is_open else media.keys
    )


async def test_rows_of_the_old_tower_are_never_handed_out_again(rig):
    """They are cached, held for a request, in an encoder, and queued."""

    async def set_tower(tower):
        await rig.router.set_workers.remote([rig.preprocessor], rig.encoders[:1], tower)

    await rig.start()
    await rig.encode(file(1))
    held = await rig.admit(file(2))
    await rig.until(lambda status: status["images_encoded"] == 2)
    running = [asyncio.create_task(rig.encode(file(n, gate=str(rig.gate)))) for n in (3, 4, 5)]
    await rig.until(lambda status: status["encoding"] == 3)
    decoded = (await rig.preprocessor.status.remote())["images_decoded"]

    try:
        await set_tower("new")
        rig.gate.touch()
        done, _ = await asyncio.wait(running, timeout=1)
        assert not done  # as the encoder refuses them
        await rig.encoders[0].load_tower.remote("new", "", None)

        images = [image for (each,) in await asyncio.gather(*running) for image in each[:1]]
        images += [(await rig.encode(file(1)))[0][0], await held.use(held.keys[0], itself)]
    finally:
        await rig.encoders[0].load_tower.remote("", "", None)
    assert [image.tower for image in images] == ["new"] * 5
    assert (await rig.preprocessor.status.remote())["images_decoded"] == decoded


async def test_waiting_for_encoders_that_sleep_is_no_failure(rig):
    await rig.start(recovery={"wait_timeout_s": 1.5})
    rig.pool.config = RecoveryConfig(wait_timeout_s=1.5)
    rig.pool.roster = replace(rig.pool.roster, is_asleep=True)
    await rig.router.set_workers.remote([rig.preprocessor], [], "", True)
    images = await rig.admit(file(1))
    watching = asyncio.create_task(images.watch_encoders())
    wanted = asyncio.create_task(images.use(images.keys[0], itself))

    assert not (await asyncio.wait([watching, wanted], timeout=4))[0]
    await rig.router.set_workers.remote([rig.preprocessor], rig.encoders)

    assert await number_in(await wanted) == 1 and await watching is None


async def test_waiting_images_of_different_requests_share_a_batch_on_a_bucket(rig):
    await rig.start()
    busy = await rig.occupy_encoder()
    requests = asyncio.gather(rig.numbers(file(1, 3), file(2, 5)), rig.numbers(file(3, 2)))
    await rig.until(lambda status: status["queued_cost"] == 10)
    rig.gate.touch()
    assert await requests == [[1, 2], [3]]
    await busy
    numbers, bucket = rig.batches[-1]
    assert (sorted(numbers), bucket) == ([1, 2, 3], 16)


async def test_cheap_files_share_calls_and_a_bad_one_still_fails_alone(rig):
    await rig.start()
    await rig.numbers(file(0))  # which shows how cheap they are
    files = [file(1), file(2), file(3), b"not JSON", b"{}", file(4), file(5)]
    results = await asyncio.gather(*map(rig.numbers, files), return_exceptions=True)
    assert [getattr(r, "status", r) for r in results] == [[1], [2], [3], 400, 500, [4], [5]]
    assert "KeyError" in str(results[4])


async def test_a_large_file_is_prepared_once_and_then_found_by_its_key(rig):
    await rig.start()
    large = file(1, padding=" " * SMALL_BYTES)
    assert [await rig.sources(large) for _ in range(2)] == [["miss"], ["hit"]]
    assert (await rig.status())["cache"]["hits"] == 1


async def test_the_large_files_of_concurrent_requests_each_reach_their_own(rig):
    await rig.start()
    numbers = [[1], [2, 3], [4]]
    requests = ([file(n, padding=" " * SMALL_BYTES) for n in each] for each in numbers)
    assert await asyncio.gather(*(rig.numbers(*files) for files in requests)) == numbers


async def test_an_image_over_the_budget_runs_alone_and_eagerly(rig):
    await rig.start()
    await rig.keep_order()
    assert await rig.numbers(file(1), file(2, 33), file(3)) == [1, 2, 3]
    assert rig.batches == [[[1, 3], 8], [[2], None]]


async def test_only_new_tiles_are_encoded_and_equal_tiles_once(rig):
    await rig.start()
    for tiles, new in [([1, 2, 3], [1, 2, 3]), ([1, 4, 3], [4]), ([5, 5, 5], [5])]:
        ((image, _),) = await rig.encode(file(0, 12, tiles=tiles))
        assert [to_tensor(await rows).unique().item() for rows in image.rows] == tiles
        assert rig.batches[-1][0] == new


async def test_a_busy_encoder_is_passed_over(rig):
    await rig.start(encoders=2)
    slow = asyncio.create_task(rig.numbers(file(1, 30, gate=str(rig.gate))))
    await rig.until(lambda status: status["encoding"] == 1)
    for number in (2, 3, 4):
        assert await rig.numbers(file(number)) == [number]
    assert not slow.done()
    rig.gate.touch()
    assert await slow == [1]


async def test_max_wait_gathers_a_batch_and_then_lets_go(rig):
    await rig.start(router={"max_wait_ms": 60_000})
    first = asyncio.create_task(rig.numbers(file(1, 16)))
    await rig.until(lambda status: status["queued_cost"] == 16)
    assert await rig.numbers(file(2, 16)) + await first == [2, 1]
    assert rig.batches == [[[1, 2], 32]]

    await rig.start(router={"max_wait_ms": 20})
    assert await rig.numbers(file(3)) == [3]


async def test_many_requests_for_one_image_cause_one_decode_and_one_encode(rig):
    await rig.start(encoders=2)
    decoded = (await rig.preprocessor.status.remote())["images_decoded"]
    image = file(1, gate=str(rig.gate))
    requests = asyncio.gather(*(rig.sources(image) for _ in range(16)))
    await rig.until(lambda status: status["cache"]["joined"] == 15)
    rig.gate.touch()
    assert sorted(await requests) == [["joined"]] * 15 + [["miss"]]
    assert await rig.sources(image, image) == ["hit"]
    assert len(rig.batches) == (await rig.status())["images_encoded"] == 1
    assert (await rig.preprocessor.status.remote())["images_decoded"] == decoded + 1


@pytest.mark.parametrize("stage", ["prepare", "queue", "encode"])
async def test_the_second_request_is_served_when_the_first_is_cancelled(rig, stage):
    await rig.start()
    busy = await rig.occupy_encoder() if stage == "queue" else asyncio.sleep(0)
    image = file(1, **{"prepare_gate" if stage == "prepare" else "gate": str(rig.gate)})
    first = asyncio.create_task(rig.numbers(image))
    await rig.until(lambda s: s["preparing"] or s["encoding"] == 1 + 2 * (stage == "queue"))
    second = asyncio.create_task(rig.numbers(image))
    await rig.until(lambda s: s["waiters"] == 2 if stage == "prepare" else s["cache"]["joined"])

    first.cancel()
    await asyncio.wait([first])
    await rig.pool.router.find_named([])  # a call that follows the cancellation
    rig.gate.touch()

    assert await second == [1]
    await busy
    assert [numbers for numbers, _ in rig.batches].count([1]) == 1


async def test_a_queued_image_that_nobody_waits_for_is_never_encoded(rig):
    await rig.start()
    busy = await rig.occupy_encoder()
    request = asyncio.create_task(rig.numbers(file(1), file(2)))
    await rig.until(lambda status: status["queued_cost"] == 8)
    request.cancel()
    await rig.until(lambda status: status["queued_cost"] == 0)
    rig.gate.touch()
    await busy
    assert [numbers for numbers, _ in rig.batches] == [[-1], [-2]]
    assert await rig.sources(file(1)) == ["miss"]


async def test_a_burst_waits_as_files_while_the_encoders_are_behind(rig):
    await rig.start()
    busy = await rig.occupy_encoder()
    queued = asyncio.gather(rig.numbers(file(1, 32)), rig.numbers(file(2, 32)))
    await rig.until(lambda status: status["queued_cost"] == 64)
    decoded = (await rig.preprocessor.status.remote())["images_decoded"]

    burst = asyncio.gather(*(rig.numbers(file(n), file(n + 100)) for n in range(3, 13)))
    await rig.until(lambda status: status["waiters"] == 4 + 20)
    await asyncio.sleep(1)  # in which a router that did not hold them back would prepare them all
    assert (await rig.status())["preparing"] == 20
    assert (await rig.preprocessor.status.remote())["images_decoded"] == decoded
    rig.gate.touch()
    assert await burst == [[n, n + 100] for n in range(3, 13)]
    await asyncio.gather(busy, queued)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"raises": "boom"}, "RuntimeError: boom"),
        ({"value": "nan"}, "not finite"),
        ({"rows": 5}, rf"expected shape \[4, {WIDTH}\], got \[5, {WIDTH}\]"),
    ],
)
async def test_a_bad_item_fails_only_its_own_requests_and_is_not_cached(rig, fault, cause):
    await rig.start()
    busy = await rig.occupy_encoder()
    good = asyncio.gather(rig.numbers(file(1)), rig.numbers(file(3)))
    bad = asyncio.create_task(rig.numbers(file(1), file(2, **fault)))
    await rig.until(lambda status: status["queued_cost"] == 12)
    rig.gate.touch()

    assert await good == [[1], [3]]
    with pytest.raises(RaypoolError, match=f"image 2: .*{cause}"):
        await bad
    await busy
    assert [1, 2, 3] in [sorted(numbers) for numbers, _ in rig.batches]
    assert (await rig.status())["cache"]["entries"] == 4


async def test_an_image_that_does_not_prepare_is_named(rig):
    await rig.start()
    with pytest.raises(BadRequestError, match="image 3: Expecting value"):
        await rig.prepare(file(1), file(1), b"not json")
    with pytest.raises(BadRequestError, match="image 1: it yields 0 embedding tokens"):
        await rig.prepare(file(1, cost=0))


async def test_a_key_without_a_file_holds_its_rows_or_is_told_to_resend(rig):
    await rig.start(cache={"max_size": 3 * ENTRY, "max_pixels_size": 0})
    for number in (1, 2, 3):
        await rig.encode(file(number))
    images = await rig.prepare(file(4), KeyedFile(keyed(file(1)).key, None))
    await rig.encode(file(5), file(6), file(7))  # between the request's two steps, all is evicted
    assert [await images.use(key, number_in) for key in images.keys] == [4, 1]
    with pytest.raises(BadRequestError, match="image 2: its key is not in the cache; resend"):
        await rig.prepare(file(4), KeyedFile(keyed(file(1)).key, None))


@pytest.mark.parametrize("size", [0, ENTRY])
async def test_a_request_larger_than_the_cache_is_served(rig, size):
    await rig.start(cache={"max_size": size, "max_pixels_size": 0})
    assert await rig.numbers(file(1), file(2), file(3, 200)) == [1, 2, 3]
    assert (await rig.status())["cache"]["bytes"] == size


async def test_an_endless_stream_keeps_the_object_store_within_the_budget(rig):
    budget = 2 << 20
    await rig.start(cache={"max_size": budget, "max_pixels_size": 8 << 10})
    for first in range(0, 100, 4):  # 200 KiB each, which is large enough for the store
        numbers = list(range(first, first + 4))
        assert await rig.numbers(*(file(number, 200) for number in numbers)) == numbers

    cache = (await rig.status())["cache"]
    assert (cache["entries"], cache["evictions"]) == (10, 90)
    assert 0 < cache["pixels_bytes"] <= 8 << 10
    await asyncio.to_thread(wait_until, lambda: budget / 2 < object_store_bytes() <= budget, 30)


async def test_a_batch_that_runs_out_of_memory_is_halved_until_it_fits(rig):
    await rig.start()
    busy = await rig.occupy_encoder()
    request = asyncio.create_task(rig.numbers(*(file(n, fits=2) for n in range(8))))
    await rig.until(lambda status: status["queued_cost"] == 32)
    rig.gate.touch()
    assert await request == [*range(8)]
    await busy
    assert [len(numbers) for numbers, _ in rig.batches[2:]] == [8, 4, 2, 2, 4, 2, 2]


async def test_a_request_of_fifty_images_does_not_starve_one_of_a_single_image(rig):
    await rig.start()
    await rig.keep_order()
    busy = await rig.occupy_encoder()
    many = asyncio.create_task(rig.numbers(*(file(n, 32) for n in range(50))))
    await rig.until(lambda status: status["encoding"] == 52)
    one = asyncio.create_task(rig.numbers(file(99, 32)))
    await rig.until(lambda status: status["encoding"] == 53)
    rig.gate.touch()
    await asyncio.gather(busy, many, one)
    assert [numbers for numbers, _ in rig.batches[2:4]] == [[99], [0]]


@pytest.mark.parametrize("limit", [{"max_queued_cost": 12}, {"max_queued_size": 3000}])
async def test_past_a_limit_new_images_are_refused_and_hits_and_joins_are_served(rig, limit):
    await rig.start(router=limit)
    await rig.numbers(file(1))
    busy = await rig.occupy_encoder()
    queued = asyncio.create_task(rig.numbers(large := file(2, padding="x" * 3000)))
    await rig.until(lambda status: status["encoding"] == 3)

    with pytest.raises(OverloadedError, match=next(iter(limit))):
        await rig.numbers(file(3))
    assert await rig.sources(file(1)) == ["hit"]
    joined = asyncio.create_task(rig.sources(large))
    await rig.until(lambda status: status["cache"]["joined"])

    rig.gate.touch()
    assert (await queued, await joined, await rig.numbers(file(3))) == ([2], ["joined"], [3])
    await busy


async def test_a_named_file_outlives_its_front_end_and_is_prepared_by_reference(rig):
    await rig.start()
    large, small = keyed(file(1, padding=" " * SMALL_BYTES)), keyed(file(2))

    @ray.remote(max_calls=1)  # so its process ends, and with it every object that it has put
    def front_end(router):
        asyncio.run(RouterClient(router).remember_named([("large", large), ("small", small)]))
        return os.getpid()

    pid = await front_end.remote(rig.router)
    await asyncio.to_thread(wait_until, lambda: not psutil.pid_exists(pid), 30)

    other = RouterClient(rig.router)
    *found, unknown = await other.find_named(["large", "small", large.key])

    assert isinstance(found[0].file, ray.ObjectRef) and isinstance(unknown, BadRequestError)
    assert await rig.numbers(*found) == [1, 2]
    assert (await rig.status())["cache"]["files_bytes"] > SMALL_BYTES
    await other.channel.call(Router.reset_cache)
    assert (await rig.status())["cache"]["files_bytes"] == 0


async def test_an_image_that_was_encoded_once_costs_nothing_until_its_rows_are_wanted(rig):
    await rig.start(cache={"max_size": 0, "max_pixels_size": 0})
    await rig.encode(file(1))
    decoded = (await rig.preprocessor.status.remote())["images_decoded"]

    rig.pool.roster = Roster()  # so any call to the router would wait
    remembered = await asyncio.wait_for(rig.admit(file(1)), 5)
    assert await remembered.settle() == ["hit"]
    rig.pool.roster = Roster(router=rig.router)
    rig.pool.layouts.clear()  # as in another front end
    images = await rig.admit(file(1))

    assert (await rig.preprocessor.status.remote())["images_decoded"] == decoded
    assert len(rig.batches) == 1 and images.layouts == remembered.layouts
    assert await images.use(images.keys[0], number_in) == 1
    assert await images.settle() == ["miss"]


async def test_rows_are_made_ahead_within_a_budget_and_each_image_once(rig):
    budget = 2 * 4 * 4 * WIDTH  # two images
    await rig.start(router={"max_ahead_size": budget}, cache={"max_size": 0, "max_pixels_size": 0})
    images = await rig.admit(*map(file, range(7)))
    await rig.until(lambda status: status["images_encoded"] == 2)
    status = await rig.status()
    assert (status["encoding"], status["ahead_bytes"], status["admitted_cost"]) == (0, budget, 20)

    assert await images.use(images.keys[6], number_in) == 6  # an engine's want goes past the budget
    assert await images.use(images.keys[0], number_in) == 0
    await rig.until(lambda status: status["images_encoded"] == 4)
    assert [await images.use(key, number_in) for key in images.keys[1:6]] == [1, 2, 3, 4, 5]
    assert sorted(n for numbers, _ in rig.batches for n in numbers) == [*range(7)]


async def test_a_request_that_leaves_frees_what_was_made_and_starts_nothing_more(rig):
    await rig.start(router={"max_ahead_size": 0})
    images = await rig.admit(*map(file, range(5)))
    await rig.until(lambda status: status["images_encoded"] == 1)
    await images.aclose()
    await rig.until(lambda status: status["ahead_bytes"] == status["admitted_cost"] == 0)
    assert len(rig.batches) == 1


async def test_a_want_is_never_refused_but_counts_against_new_images(rig):
    await rig.start(router={"max_queued_cost": 8}, cache={"max_size": 0, "max_pixels_size": 0})
    await rig.encode(*(evicted := [file(n, 8) for n in range(3)]))
    busy = await rig.occupy_encoder()
    wants = asyncio.create_task(rig.numbers(*evicted))
    await rig.until(lambda status: status["admitted_cost"] == 8 + 24)
    with pytest.raises(OverloadedError):
        await rig.numbers(file(9))
    rig.gate.touch()
    assert await wants == [0, 1, 2]
    await busy


async def test_an_image_that_no_engine_has_asked_for_gives_up_only_if_encoders_stand_still(rig):
    await rig.start(recovery={"wait_timeout_s": 0.5}, router={"max_ahead_size": 0})
    async with aclosing(await rig.admit(file(1), file(2))) as patient:
        await rig.until(lambda status: status["images_encoded"] == 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(patient.watch_encoders(), 1.5)
    stuck = await rig.admit(file(3, gate=str(rig.gate)), file(4))
    with pytest.raises(DeadlineError, match=r"an encoder after recovery\.wait_timeout_s"):
        await stuck.watch_encoders()


async def test_an_engines_wait_gives_up_if_the_encoders_stand_still(rig):
    await rig.start(recovery={"wait_timeout_s": 0.5})
    stuck = await rig.prepare(file(1, gate=str(rig.gate)))
    with pytest.raises(DeadlineError, match=r"an encoder after recovery\.wait_timeout_s"):
        await stuck.use(stuck.keys[0], itself)


async def test_a_wait_gives_up_if_the_preprocessors_stand_still(rig):
    await rig.start(recovery={"wait_timeout_s": 0.5})
    with pytest.raises(DeadlineError, match=r"a preprocessor after recovery\.wait_timeout_s"):
        await rig.prepare(file(1, prepare_gate=str(rig.gate)))


async def test_a_burst_that_was_admitted_on_a_wrong_guess_is_served(rig):
    await rig.start(router={"max_queued_cost": 64}, recovery={"wait_timeout_s": 2})
    await rig.numbers(*(file(n, 1) for n in range(30)))
    held = file(100, 32, prepare_gate=str(rig.gate), seconds=0.2)
    large = [held, *(file(n, 32, seconds=0.2) for n in range(101, 120))]
    burst = asyncio.gather(*map(rig.numbers, large))
    await rig.until(lambda status: status["preparing"] == 20)
    rig.gate.touch()
    assert await burst == [[n] for n in range(100, 120)]


async def test_tokenizing_is_neither_held_nor_refused_behind_the_encoders(rig):
    await rig.start(router={"max_queued_cost": 75})
    busy = await rig.occupy_encoder()
    queued = asyncio.gather(rig.numbers(file(1, 32)), rig.numbers(file(2, 32)))
    await rig.until(lambda status: status["queued_cost"] == 64)
    held = asyncio.create_task(rig.numbers(file(3), file(4), file(5)))
    await rig.until(lambda status: status["preparing"] == 3)

    described = await rig.prepare(file(3), file(6, 7), purpose="describe")

    assert [layout.cost for layout in described.layouts.values()] == [4, 7]
    await rig.until(lambda status: status["admitted_cost"] >= 75)
    with pytest.raises(OverloadedError):  # though its pixels are cached now
        await rig.numbers(file(6, 7))
    rig.gate.touch()
    assert await held == [3, 4, 5]
    await asyncio.gather(busy, queued)


async def test_only_the_image_whose_pixels_were_lost_is_prepared_again(rig, monkeypatch):
    await rig.start()
    images, losses = await rig.prepare(file(1), file(2), file(3), need="pixels"), [False, True]
    decoded = (await rig.preprocessor.status.remote())["images_decoded"]

    async def lose_the_second(ref):
        if losses and losses.pop(0):
            raise LostError("lost")
        return await ref

    monkeypatch.setattr("raypool.frontend.held_items.fetch", lose_the_second)
    pixels = await images.held.fetch_pixels(images.keys)
    assert [pickle.loads(tiles[0])["number"] for tiles in pixels] == [1, 2, 3]
    assert (await rig.preprocessor.status.remote())["images_decoded"] == decoded + 1


async def test_pixels_that_an_encoder_finds_lost_evict_none_of_their_batch(rig):
    class Owner:
        def put(self):
            return [ray.put(bytes(1 << 20))]

    await rig.start()
    files, router = [keyed(file(number)) for number in (1, 2, 3)], rig.pool.router
    *sound, last = await router.prepare(files, "pixels")
    decoded = (await rig.preprocessor.status.remote())["images_decoded"]
    (lost,) = await (owner := ray.remote(num_cpus=0)(Owner).remote()).put.remote()
    ray.kill(owner)
    with pytest.raises(ray.exceptions.OwnerDiedError):
        while True:  # until the store has heard of it
            await lost
            await asyncio.sleep(0.1)

    async with aclosing(router.start([*sound, broken := replace(last, pixels=lost)], False)) as s:
        await anext(s)
        failure, _ = await router.rows(broken.key, broken)
    assert isinstance(failure, LostError) and failure.object_id == lost.hex()

    await router.prepare(files[:2], "pixels")
    assert (await rig.preprocessor.status.remote())["images_decoded"] == decoded


async def test_a_prompt_is_refused_once_its_layouts_so_far_pass_the_context(rig):
    await rig.start()
    decoded = (await rig.preprocessor.status.remote())["images_decoded"]
    files = [file(0, prepare_gate=str(rig.gate)), *map(file, range(1, 250))]
    refused = asyncio.create_task(rig.prepare(*files, context=10))
    await rig.until(lambda status: status["preparing"])
    assert (await rig.status())["preparing"] == 16  # which is all that others' admission counts
    rig.gate.touch()
    with pytest.raises(BadRequestError, match=r"maximum context length \(10\)"):
        await refused
    await rig.until(lambda status: not status["preparing"])
    assert (await rig.preprocessor.status.remote())["images_decoded"] <= decoded + 18


async def test_a_long_prompt_that_fits_is_prepared_whole_and_stops_at_a_broken_file(rig):
    await rig.start()
    files = [*map(file, range(40))]
    images = await rig.prepare(*files, context=160)
    assert [*images.layouts] == [keyed(each).key for each in files]
    with pytest.raises(BadRequestError, match="image 2: Expecting value"):
        await rig.prepare(file(40), b"broken", *map(file, range(41, 80)), context=1000)


async def test_a_request_for_rows_holds_only_as_many_pixels_as_the_queue_may(rig):
    await rig.start(router={"max_queued_size": 1}, cache={"max_pixels_size": 0})
    images = await rig.prepare(*map(file, range(40)), need="rows", context=1e9)
    async with aclosing(images):
        await images.start(skips_seen=False)
        assert len(images.new) == 1
        assert await gather_or_cancel(images.use(key, number_in) for key in images.keys) == [
            *range(40)
        ]
    assert await images.settle() == ["miss"] * 40


def keyed_clip(file):
    return replace(keyed(file), modality="video")


async def test_a_clip_is_forecast_while_another_is_being_decoded(rig):
    await rig.start()
    decoding = asyncio.create_task(rig.prepare(keyed_clip(file(1, prepare_gate=str(rig.gate)))))
    await asyncio.to_thread(wait_until, rig.gate.with_suffix(".reached").exists, 60)
    assert await rig.pool.router.forecast(keyed_clip(file(2, cost=7))) == Forecast(7)
    assert not decoding.done()
    rig.gate.touch()
    await decoding


async def test_a_clip_whose_forecast_killed_a_preprocessor_is_not_forecast_again(rig):
    spare, rig.preprocessor = rig.preprocessor, ray.remote(Preprocessor).remote()
    await rig.start()
    clip = keyed_clip(file(1, kills="preprocessor"))
    assert isinstance(await rig.pool.router.forecast(clip), LostError)
    await rig.router.set_workers.remote([spare], rig.encoders)
    await spare.start.remote(resolved(encoder={"backend": "tests.support.backends:Scripted"}))
    assert await rig.pool.router.forecast(clip) == Forecast()
    assert await rig.pool.router.forecast(keyed_clip(file(2))) == Forecast(4)


async def test_a_request_with_a_lower_priority_passes_the_queue_and_the_files_held_back(rig):
    await rig.start()
    await rig.keep_order()
    occupied = await rig.occupy_encoder()
    usual = [asyncio.create_task(rig.numbers(file(n, cost=32))) for n in range(1, 6)]
    await rig.until(lambda s: s["queued_cost"] >= 64 and s["preparing"] + s["encoding"] == 7)

    async with aclosing(await rig.prepare(file(9, cost=32), priority=-1)) as urgent:
        await urgent.start()
        rig.gate.touch()
        await asyncio.gather(occupied, *usual)
    assert rig.batches[2] == [[9], 32]


async def test_pixels_for_an_adapted_tower_count_as_admitted_until_their_request_leaves(rig):
    await rig.start(router={"max_queued_size": 1})
    async with aclosing(await rig.prepare(file(1))) as images:
        await images.use_adapted(images.keys[0], itself)
        await rig.until(lambda status: status["admitted_bytes"] > 0)
        with pytest.raises(OverloadedError, match="max_queued_size"):
            await rig.prepare(file(2))
    await rig.until(lambda status: status["admitted_bytes"] == 0)
    assert await rig.numbers(file(2)) == [2]
