from raypool.protocol.encoder import BatchLimits
from raypool.router.policy.packing import Packer
from raypool.router.work_queue import WorkQueue


async def test_a_call_that_cannot_be_made_fails_its_waiters_and_frees_the_key():
    async def work(batch, jobs):
        if jobs[0].subject == "bad":
            raise TypeError("cannot be pickled")
        return ["done"]

    queue = WorkQueue("encoder", Packer(BatchLimits((), 1), ["worker"]), work, max_tries=3)
    waiters = [queue.submit("key", "bad", 1, 1, queue.packer.take_turn(1)) for _ in range(2)]
    queue.dispatch()
    assert [str(await waiter) for waiter in waiters] == ["TypeError: cannot be pickled"] * 2
    assert (len(queue.in_flight), queue.cost) == (0, 0)

    again = queue.submit("key", "good", 1, 1, queue.packer.take_turn(1))
    queue.dispatch()
    assert await again == "done"
