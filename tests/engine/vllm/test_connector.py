"""Rows on demand, under vLLM's real `Scheduler` and `AsyncScheduler`."""

import asyncio
import random
from itertools import accumulate

import pytest
import torch
import zmq
import zmq.asyncio
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

from raypool import RaypoolError
from raypool.engine import slots
from raypool.engine.vllm import connector
from raypool.errors import StaleError
from raypool.media.rows import to_rows
from tests.support.scheduling import BLOCK, WIDTH, image

pytestmark = pytest.mark.slow

A, B, C = image(1, 40), image(2, 40), image(3, 40)


def finished(rig):
    return [name for name, request in rig.requests.items() if request.is_finished()]


@pytest.mark.parametrize("is_filled", [False, True])
async def test_after_a_reset_for_a_new_tower_the_region_holds_nothing_of_the_old(start, is_filled):
    rig, old = start(), [to_rows(torch.zeros(40, WIDTH))]
    rig.add("kept", 5, A, 5)
    await rig.run(3, answers=lambda key: False)
    ((_, want),), rig.wants = rig.wants, []
    if is_filled:
        await rig.region_writer.fill(want.ticket, old)

    rig.region_writer.tower = "new"
    rig.reset()
    if not is_filled:
        with pytest.raises(StaleError):
            await rig.region_writer.fill(want.ticket, old)
    await rig.run()

    assert rig.asked == [A, A] and finished(rig) == ["kept"]  # and each step has checked its rows
    rig.assert_nothing_is_left()


async def test_text_prefills_and_other_requests_run_while_an_image_is_missing(start):
    rig = start()
    rig.add("long text", 300, A, 5)
    rig.add("little text", 5, A, 5)
    rig.add("another image", 6, B, 5)
    rig.add("no image", 20)
    await rig.run(20, answers=lambda key: key != A)
    assert finished(rig) == ["another image", "no image"]
    assert rig.requests["long text"].num_computed_tokens == 300
    assert [request.request_id for request in rig.scheduler.running] == ["long text"]

    await rig.run()
    assert sorted(rig.asked) == [A, B]
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("text", [5, 150, 700])
async def test_waiting_for_rows_costs_a_hybrid_model_no_more_steps_than_stock_takes(start, text):
    async def steps(claims=(), is_hybrid=True):
        rig = start(is_hybrid=is_hybrid, max_num_batched_tokens=320, outbox=200, region=400)
        rig.scheduler.need_mamba_block_aligned_split = True
        rig.add("request", text, A, 7, B, 9, claims={key: key for key in claims})
        for arrived in ([], [A], [A, B]):
            await rig.run(10, answers=arrived.__contains__)
        assert finished(rig) == ["request"]
        return rig.step_tokens

    stock = await steps(claims=[A, B])  # its own tower encodes both, on vLLM's own path
    assert await steps() == stock
    assert len(await steps(is_hybrid=False)) > len(stock)


async def test_a_full_region_ends_a_hybrid_models_chunk_off_a_block_boundary(start):
    """tests/end_to_end/test_hybrid.py checks the states that such chunks leave."""
    rig = start(is_hybrid=True, max_num_batched_tokens=288, region=288, encoder_cache=1000)
    rig.add("request", 9, image(1, 156), 2, image(2, 156), 2, image(3, 156), 40)
    await rig.run()
    ends = [*accumulate(step["request"] for step in rig.step_tokens)]
    assert 9 + 156 + 2 in ends and (9 + 156 + 2) % BLOCK
    assert finished(rig) == ["request"]
    rig.assert_nothing_is_left()


async def test_a_core_that_only_waits_rests_longer_and_longer_until_a_request_wakes_it(
    start, monkeypatch
):
    rig, rests = start(), []
    monkeypatch.setattr(connector, "_MAX_REST_MS", 20)
    monkeypatch.setattr(rig.scheduler.ec_connector._socket, "poll", rests.append)
    rig.add("first", 5, A, 5)
    await rig.run(11, answers=lambda key: False)
    assert rests == [1, 4, 9, 16, 20, 20]

    rig.add("second", 6, B, 5)
    assert rig.scheduler.ec_connector._socket.get(zmq.EVENTS) & zmq.POLLIN
    await rig.run(6, answers=lambda key: False)
    assert rests[6:] == [1]
    await rig.run()
    rig.assert_nothing_is_left()


async def test_only_what_neither_cache_covers_is_asked_for(start):
    rig = start(encoder_cache=40)
    for name, parts, asked in [
        ("first", (5, A, 5, B, 2 * BLOCK), [A, B]),
        ("follow-up", (5, A, 5, B, 2 * BLOCK, 7), []),
        ("next turn", (5, A, 5, B, 2 * BLOCK, C, 1), [C]),
        ("in the encoder cache", (9, C, 1), []),
        ("another prefix", (9, A, 1), [A]),
        ("ends in the last block", (5, A, 5, B, 2 * BLOCK, C, 1), [C]),
    ]:
        rig.asked.clear()
        rig.add(name, *parts)
        await rig.run()
        assert rig.asked == asked, name


async def test_the_actor_can_learn_of_the_last_step_before_its_loop_runs_again(start):
    rig = start()
    rig.add("text", 20)
    rig.scheduler.schedule()
    (caller,) = rig.region_writer._callers
    assert not rig.region_writer.has_started(caller)
    rig.core.drain()
    assert rig.region_writer.has_started(caller)


async def test_the_actor_knows_which_requests_have_begun_their_steps(start):
    rig = start(max_num_seqs=2)
    for name, parts in {"text": (20,), "lacks its image": (5, A), "more text": (9,)}.items():
        rig.add(name, *parts, max_tokens=5)
    rig.add("no room", 7)
    await rig.run(2, answers=lambda key: False)
    assert [*map(rig.region_writer.has_started, rig.region_writer._callers)] == [
        True,
        False,
        True,
        False,
    ]


class UsersManager(EncoderCacheManager):
    pass


async def test_a_users_own_cache_manager_is_gated_too(start, config, monkeypatch):
    name = f"{__name__}.UsersManager"
    monkeypatch.setattr(config.ec_manager_config, "encoder_cache_manager_cls", name)
    (rig := start()).add("request", 200, A, 5)
    await rig.run()
    assert isinstance(rig.scheduler.encoder_cache_manager, UsersManager) and rig.asked == [A]


async def test_without_chunks_an_item_that_the_prompts_first_would_evict_is_asked_for(start):
    rig = start(encoder_cache=80, enable_chunked_prefill=False, max_num_batched_tokens=300)
    for name, parts in enumerate([(1, A), (2, B), (3, C, 1, A)]):
        rig.add(str(name), *parts, 1)
        await rig.run(50)
    assert rig.asked == [A, B, C, A] and len(finished(rig)) == 3


async def test_separators_that_end_a_span_need_no_rows(start):
    rig, sparse = start(encoder_cache=40), image(4, 8, is_sparse=True)
    for name, parts in enumerate([(1, sparse, 1), (1, A, 1), (1, sparse, 2)]):
        rig.add(str(name), *parts)
        await rig.run()
    assert rig.asked == [sparse, A]


@pytest.mark.parametrize("is_async", [False, True])
async def test_rollouts_share_one_copy_of_a_conversation_larger_than_the_region(start, is_async):
    rig = start(region=90, encoder_cache=80, max_num_batched_tokens=64, async_scheduling=is_async)
    images = [image(number, 40) for number in range(7)]
    for name in range(16):
        rig.add(str(name), *(part for each in images for part in (3, each)), 40, max_tokens=4)
    await rig.run()
    assert rig.asked == images
    rig.assert_nothing_is_left()


async def test_all_who_lack_a_key_hear_how_long_they_waited(start):
    rig = start()
    for name, parts in {"asked": (5, A), "shares": (6, A), "text": (7,)}.items():
        rig.add(name, *parts, 5, max_tokens=5)
    await rig.run(3, answers=lambda _: False)
    await asyncio.sleep(0.1)
    await rig.run()
    assert rig.asked == [A] and rig.waited_s.keys() == {"asked", "shares"}
    assert min(rig.waited_s.values()) >= 0.1


async def test_when_a_caller_leaves_another_is_asked_and_the_late_answer_is_dropped(start):
    rig = start()
    rig.add("leaves", 5, A, 5)
    rig.add("stays", 6, A, 5)
    await rig.run(3, answers=lambda _: False)
    ((name, late),) = rig.wants
    rig.abort(name)
    await rig.run(3, answers=lambda _: False)
    assert [name for name, _ in rig.wants] == ["stays"]

    await rig.region_writer.fill(late.ticket, [to_rows(torch.zeros(40, WIDTH))])
    await rig.run()
    assert rig.region_writer.images == 1
    rig.assert_nothing_is_left()


async def test_one_request_of_slow_images_leaves_room_for_another(start):
    rig = start(region=160)
    rig.add("slow", 5, *(image(number, 40) for number in range(10, 20)), 5)
    rig.add("quick", 5, A, 5)
    await rig.run(20, answers=lambda key: key == A)
    assert finished(rig) == ["quick"]


@pytest.mark.parametrize("text", [5, 200])
async def test_a_queue_for_the_encoders_holds_up_neither_cached_images_nor_text(start, text):
    rig = start(region=160, max_num_seqs=4, caches=False)
    for number in range(10, 30):
        rig.add(str(number), text, image(number, 40), 5, is_new=True)
    rig.add("cached", 5, A, 5)
    rig.add("text", 20)
    await rig.run(20, answers=lambda key: key == A)
    assert finished(rig) == ["cached", "text"]
    await rig.run()
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("evicted", [5, 20])
async def test_evicted_images_that_await_an_encoder_hold_up_no_cached_image(
    start, monkeypatch, evicted
):
    rig = start(region=160, caches=False)
    for number in range(10, 10 + evicted):
        rig.add(str(number), 5, image(number, 40), 5)
    rig.add("cached", 5, A, 5)
    await rig.run(20, answers=lambda key: key == A)
    assert len(rig.asked) == 4 and not finished(rig)

    monkeypatch.setattr(slots, "PATIENCE_S", 0)
    await rig.run(40, answers=lambda key: key == A)

    assert finished(rig) == ["cached"]
    await rig.run()
    assert len(finished(rig)) == evicted + 1
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(
    "shapes",
    [[(41, WIDTH)], [(20, 2 * WIDTH)], [(1, 40, WIDTH)], [(20, WIDTH), (19, WIDTH)], []],
    ids=["count", "width", "rank", "tiles", "absent"],
)
async def test_wrong_rows_never_reach_vllm(start, shapes):
    rig = start()
    rig.add("request", 5, A, 5)
    await rig.run(3, answers=lambda _: False)
    for pieces in ([torch.ones(shape) for shape in shapes], [torch.ones(40, WIDTH).int()]):
        with pytest.raises(
            RaypoolError, match="expected 320 bytes of float32 embeddings of width 2, got"
        ):
            await rig.region_writer.fill(rig.wants[0][1].ticket, [*map(to_rows, pieces)])
    await rig.run()
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("seed", range(56))
async def test_under_a_random_schedule_nothing_hangs_leaks_or_is_misread(
    start, monkeypatch, seed, is_async
):
    if seed % 2:  # every image that misses one step then counts as late
        monkeypatch.setattr(slots, "PATIENCE_S", 0)
    chance = random.Random(seed)
    is_chunked = chance.random() < 0.8
    encoder_cache = chance.choice([40, 60, 400]) if is_chunked else 160
    rig = start(
        region=chance.choice([40, 50, 100, 400]) if is_chunked else 160,
        encoder_cache=encoder_cache,
        blocks=chance.choice([72, 90, 400]),
        ranks=chance.choice([1, 2, 4]),
        caches=chance.random() < 0.7,
        has_ended=lambda: chance.random() < 0.5,
        async_scheduling=is_async,
        enable_chunked_prefill=is_chunked,
        max_num_batched_tokens=chance.choice([8, 48, 300]) if is_chunked else 1200,
        max_num_seqs=chance.choice([2, 8]),
        policy=chance.choice(["fcfs", "priority"]),
        scheduler_reserve_full_isl=chance.random() < 0.5,
        outbox=chance.choice([40, 100]) if is_chunked else 160,
        has_short_steps=chance.random() < 0.5,
        is_hybrid=seed >= 40,
    )
    images = [image(n, chance.randint(1, 40), chance.random() < 0.3) for n in range(8)]
    prompts, aborted, claims = [[]], set(), {}
    for step in range(250):
        if chance.random() < 0.1:
            parts = [*chance.choice(prompts)[: chance.choice([0, 2, 4])]]  # often a shared prefix
            for _ in range(chance.randint(0, 2)):
                parts += [chance.choice([0, 1, 7, 140]), chance.choice(images)]
            prompts.append(parts)
            tail, tokens, priority = (chance.randint(1, most) for most in (20, 40, 3))
            own = [part for part in parts if isinstance(part, str) and chance.random() < 0.4]
            claims |= (own := {key: f"{key} {step // 20}" for key in own})
            options = {"priority": priority, "is_new": step % 2, "streams": step % 3 == 0}
            rig.add(str(step), *parts, tail, max_tokens=tokens, claims=own, **options)
        if claims and chance.random() < 0.05:
            rig.own_tower.withdraw(*chance.choice([*claims.items()]))
        while rig.begun and chance.random() < 0.3:
            await rig.collect(chance.randrange(len(rig.begun)))
        running = sorted(rig.scheduler.requests)
        if running and chance.random() < 0.02:
            aborted.add(name := chance.choice(running))
            rig.abort(name)
        if rig.wants and chance.random() < 0.02:  # its rows are lost for good
            aborted.add(name := chance.choice(rig.wants)[0])
            rig.abort(name)
        if chance.random() < 0.01:
            rig.reset(preempts=chance.random() < 0.5)
        while rig.wants and chance.random() < 0.3:
            await rig.answer(chance.randrange(len(rig.wants)), tile=chance.choice([3, 1000]))
        await rig.step()

    await rig.run(10_000)
    rig.assert_nothing_is_left()
    for name, request in rig.requests.items():
        assert name in aborted or request.num_output_tokens == request.max_tokens
