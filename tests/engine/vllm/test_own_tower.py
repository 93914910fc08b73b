"""Items that an engine encodes itself, under vLLM's real schedulers."""

import asyncio
from functools import partial

import pytest
import torch

from raypool.engine.vllm import own_tower
from tests.support.scheduling import adapted, image, rows_of

pytestmark = pytest.mark.slow

A, B, C = image(1, 40), image(2, 40), image(3, 40)


def claims(*keys):
    return {key: f"claim on {key}" for key in keys}


def is_done(rig):
    return all(request.is_finished() for request in rig.requests.values())


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_claimed_item_is_encoded_in_the_first_step_and_leaves_for_the_cache(
    start, is_async
):
    rig = start(outbox=80, ranks=2, async_scheduling=is_async)
    rig.add("request", 5, A, 5, B, 5, claims=claims(A))
    await rig.run()
    assert (rig.encoded, rig.shared, rig.asked) == ([A], [A], [B])

    rig.add("alone", 6, C, 5, claims=claims(C))
    await rig.step()
    assert rig.step_tokens[-1] == {"alone": 51}
    await rig.run()
    rig.assert_nothing_is_left()


async def test_an_adapted_item_is_encoded_whenever_it_is_missing_and_never_leaves(start):
    rig = start(outbox=80, encoder_cache=40)
    for name, item in enumerate((adapted(A), adapted(A), A, adapted(A))):
        rig.add(str(name), 5 + name, item, 5)
        await rig.run()
    assert (rig.encoded, rig.shared, rig.asked) == ([adapted(A)] * 2, [], [A]) and is_done(rig)
    rig.assert_nothing_is_left()


async def test_requests_with_one_claim_encode_once_even_if_one_comes_after_an_eviction(start):
    rig = start(outbox=80, encoder_cache=40)
    for name in range(3):
        rig.add(str(name), 5 + name, A, 5, claims=claims(A))
    await rig.run()
    rig.add("evicts", 9, B, 5)
    await rig.run()
    rig.add("late", 10, A, 5, claims=claims(A))
    await rig.run()
    assert (rig.encoded, rig.asked) == ([A], [B, A]) and is_done(rig)


@pytest.mark.parametrize("is_early", [False, True])
async def test_an_item_that_has_moved_to_an_encoder_is_asked_for(start, is_early):
    rig = start(outbox=80)
    if is_early:  # the router's word overtakes the request
        rig.own_tower.withdraw(A, claims(A)[A])
        rig.add("other", 5, B, 5)
        await rig.run()
    rig.add("request", 5, A, 5, claims=claims(A))
    if not is_early:
        rig.own_tower.withdraw(A, claims(A)[A])
    await rig.run()
    assert not rig.encoded and rig.asked[-1] == A and is_done(rig)


async def test_a_request_never_waits_for_the_turn_of_one_that_has_the_pixels(start):
    rig = start(outbox=80, max_num_seqs=2)
    rig.add("streams", 5, max_tokens=50)
    rig.add("lacks the pixels", 200, A, 5)
    rig.add("has no room", 6, A, 5, claims=claims(A))
    await rig.run(20)
    assert rig.requests["lacks the pixels"].is_finished()
    assert (rig.encoded, rig.asked) == ([], [A])


async def test_after_a_preemption_the_embeddings_come_from_the_pool(start):
    rig = start(outbox=80)
    rig.add("request", 5, A, 5, max_tokens=10, claims=claims(A))
    await rig.run(3)
    rig.reset()
    await rig.run()
    assert (rig.encoded, rig.asked) == ([A], [A]) and is_done(rig)


async def test_a_full_outbox_waits_for_the_router_but_not_for_ever(start, monkeypatch):
    monkeypatch.setattr(own_tower, "_KEPT_S", 0.2)
    rig = start(outbox=40)
    rig.add("request", 5, A, 5, B, 5, claims=claims(A, B))
    for _ in range(3):
        await rig.step()
    assert rig.encoded == [A]

    await asyncio.sleep(0.3)
    await rig.run()
    assert (rig.encoded, rig.shared) == ([A, B], [B]) and is_done(rig)


async def test_bytes_of_the_outbox_are_not_reused_while_ray_still_reads_them(start):
    rig = start(outbox=40)
    rig.add("request", 5, A, 5, B, 5, claims=claims(A, B))
    await rig.step()
    rows = await rig.own_tower.take(rig.begun.pop()[0])
    await rig.run(10)
    assert rig.encoded == [A]

    del rows
    await rig.run()
    assert rig.encoded == [A, B]


async def test_embeddings_that_are_not_finite_stay_out_of_the_cache(start):
    rig = start(outbox=40)
    rig.tower = lambda key: rows_of(key) * (torch.nan if key == A else 1)
    rig.add("request", 5, A, 5, B, 5, claims=claims(A, B))
    await rig.run()
    assert (rig.encoded, rig.shared) == ([A, B], [B])


async def test_every_request_with_a_spoiled_item_is_told_until_vllms_caches_are_cleared(start):
    rig = start(outbox=80)
    rig.tower = lambda key: rows_of(key) * (torch.nan if key == A else 1)
    rig.add("has the claim", 5, A, 5, claims=claims(A))
    rig.add("shares it", 6, A, 5, claims=claims(A))
    rig.add("has another", 7, B, 5, claims=claims(B))
    await rig.run()
    rig.add("covered by the prefix cache", 5, A, 5)
    await rig.run()
    assert rig.spoiled == {"has the claim": A, "shares it": A, "covered by the prefix cache": A}

    rig.reset()
    rig.tower, rig.updates = rows_of, 1
    rig.add("after an update", 5, A, 5)
    await rig.run()
    assert "after an update" not in rig.spoiled and is_done(rig)


async def test_a_first_output_waits_for_the_verdict_on_its_own_items_alone(start):
    rig, checks = start(outbox=80), []
    rig.saves._thread.submit = lambda *check: checks.append(partial(*check))
    rig.add("request", 5, A, 5, claims=claims(A))
    await rig.step()
    waiting = asyncio.create_task(rig.verdicts.wait_for([B, A]))
    await rig.verdicts.wait_for([B])
    await rig.step()
    assert not waiting.done()

    checks.pop()()
    await asyncio.wait_for(waiting, 10)


async def test_embeddings_from_around_a_weight_update_stay_out_of_the_cache(start):
    rig = start(outbox=80)
    rig.add("request", 5, A, 5, claims=claims(A))
    await rig.step()
    rig.updates += 1
    await rig.run()
    assert (rig.encoded, rig.shared) == ([A], [])


async def test_an_aborted_request_leaves_no_claim(start):
    rig = start(outbox=80)
    rig.add("leaves", 5, A, 5, claims=claims(A))
    rig.abort("leaves")
    rig.add("stays", 6, A, 5)
    await rig.run()
    assert (rig.encoded, rig.asked) == ([], [A])
    rig.assert_nothing_is_left()
