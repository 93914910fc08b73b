from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from raypool.protocol.encoder import BatchLimits
from raypool.router.policy.packing import BATCHES_PER_WORKER, Packer

costs = st.integers(1, 80)


@st.composite
def batch_limits(draw):
    buckets = tuple(sorted(draw(st.sets(st.integers(1, 64), max_size=4))))
    budget = draw(st.integers(1, max(buckets, default=64)))
    return BatchLimits(buckets, budget, draw(st.none() | st.integers(1, 5)))


class Packing(RuleBasedStateMachine):
    """Any order of arrivals, withdrawals and completions, against a plain model."""

    @initialize(limits=batch_limits(), encoders=st.integers(1, 3))
    def start(self, limits, encoders):
        self.limits, self.encoders = limits, range(encoders)
        self.packer = Packer(limits, self.encoders)
        self.waiting, self.running, self.arrivals = {}, [], 0

    def batches_of(self, encoder):
        return [batch for batch in self.running if batch.worker == encoder]

    def load(self, encoder):
        return sum(batch.cost for batch in self.batches_of(encoder))

    @rule(burst=st.lists(costs, min_size=1, max_size=6))
    def arrive(self, burst):
        for cost in burst:
            self.arrivals += 1
            self.waiting[str(self.arrivals)] = cost
            self.packer.add(str(self.arrivals), cost, 0)

    @rule(data=st.data())
    def withdraw(self, data):
        key = str(data.draw(st.integers(0, self.arrivals)))
        assert self.packer.withdraw(key) == (self.waiting.pop(key, None) is not None)

    @rule()
    def dispatch(self):
        free = [e for e in self.encoders if len(self.batches_of(e)) < BATCHES_PER_WORKER]
        batch = self.packer.next_batch(0)
        assert (batch is not None) == bool(free and self.waiting), "no encoder idles beside work"
        if batch is None:
            return
        assert batch.worker in free
        assert self.load(batch.worker) == min(map(self.load, free))
        assert batch.keys[0] == next(iter(self.waiting)), "the oldest goes first"
        assert batch.cost == sum(self.waiting.pop(key) for key in batch.keys), "each goes once"
        assert batch.cost <= self.limits.max_cost or len(batch.keys) == 1
        assert len(batch.keys) <= (self.limits.max_items or len(batch.keys))
        assert batch.bucket == min(
            (r for r in self.limits.buckets if r >= batch.cost), default=None
        )
        self.running.append(batch)

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def finish(self, data):
        self.packer.finish(self.running.pop(data.draw(st.integers(0, len(self.running) - 1))))

    @invariant()
    def books_balance(self):
        assert len(self.packer) == len(self.waiting)
        assert self.packer.waiting_cost == sum(self.waiting.values())
        assert all(self.packer.outstanding_cost(e) == self.load(e) for e in self.encoders)


TestPacking = Packing.TestCase


def packer_with(queue, encoders=1, max_wait_s=0):
    packer = Packer(BatchLimits((64,), 64), range(encoders), max_wait_s)
    for key, cost in enumerate(queue):
        packer.add(str(key), cost, 0)
    return packer


@given(st.lists(costs, min_size=1, max_size=30))
def test_nothing_that_was_left_behind_would_have_fitted(queue):
    batch = packer_with(queue).next_batch(0)
    left = [cost for key, cost in enumerate(queue) if str(key) not in batch.keys]
    assert all(batch.cost + cost > 64 for cost in left)


def test_idle_encoders_share_a_burst():
    packer = packer_with([8] * 4, encoders=2)
    first, second = packer.next_batch(0), packer.next_batch(0)
    assert [(batch.worker, batch.cost) for batch in (first, second)] == [(0, 16), (1, 16)]


def test_a_batch_waits_until_it_is_due_or_full():
    packer = packer_with([8], max_wait_s=5)
    assert (packer.next_batch(4.9), packer.due_s) == (None, 5)
    assert packer.next_batch(5).keys == ("0",)
    assert packer_with([32, 32], max_wait_s=5).next_batch(0).cost == 64


def serve(packer):
    packer.finish(batch := packer.next_batch(0))
    return batch.keys


def add_request(packer, name, images):
    turn = packer.take_turn(images)
    for number in range(images):
        packer.add(f"{name} {number}", 64, 0, turn)


def test_single_images_pass_a_request_of_fifty_but_only_so_many_do():
    add_request(packer := packer_with([]), "many", 50)
    assert not packer.backlogged
    served = []
    for number in range(100):
        add_request(packer, f"one{number}", 1)
        served += serve(packer)
    assert [key.startswith("one") for key in served] == [True] * 48 + [False] * 50 + [True] * 2


def test_requests_of_one_size_are_served_whole_and_in_order():
    packer = packer_with([])
    for name in "abc":
        add_request(packer, name, 4)
    assert "".join(serve(packer)[0][0] for _ in range(12)) == "aaaabbbbcccc"


def test_a_suspect_goes_first_and_has_a_worker_to_itself():
    packer = packer_with([64, 8, 8])
    running = packer.next_batch(0)
    packer.add_suspect("suspect", 8)
    assert packer.next_batch(0) is None
    packer.finish(running)
    alone = packer.next_batch(0)
    assert (alone.keys, alone.is_suspect, packer.next_batch(0)) == (("suspect",), True, None)
    packer.finish(alone)
    assert serve(packer) == ("1", "2")


def test_a_worker_has_one_long_item_at_most_and_short_ones_go_past_the_rest():
    packer = Packer(BatchLimits((), 4), ["a", "b"])
    for key in ("film 1", "film 2", "film 3", "photo 1", "photo 2"):
        packer.add(key, 1, 0, is_long="film" in key)
    batches = [*iter(lambda: packer.next_batch(0), None)]
    assert [batch.keys for batch in batches] == [("film 1",), ("film 2",), ("photo 1", "photo 2")]
    assert {batch.worker for batch in batches[:2]} == {"a", "b"}
    packer.finish(batches[1])
    assert packer.next_batch(0).keys == ("film 3",)


def under_light_load(packer, images):
    """The worker of each image, when each is done before the next one comes."""
    chosen = []
    for number in range(images):
        packer.add(str(number), 1, 0)
        packer.finish(batch := packer.next_batch(0))
        chosen.append(batch.worker)
    return chosen


def test_an_idle_encoder_beside_the_least_busy_engine_is_chosen_and_equals_take_turns():
    packer = Packer(BatchLimits((), 8), "abcd")
    packer.hosts = {"a": 0, "b": 1, "c": 2, "d": 3}
    assert under_light_load(packer, 8) == [*"abcdabcd"]
    packer.engine_load.update({0: 5, 1: 2, 2: 3, 3: 2})
    assert under_light_load(packer, 4) == [*"bdbd"]


def test_an_image_does_not_wait_for_a_busy_encoder_to_spare_an_engine():
    packer = Packer(BatchLimits((), 8), "ab")
    packer.hosts = {"a": 0, "b": 1}
    packer.engine_load[1] = 100
    packer.add("running", 1, 0)
    assert packer.next_batch(0).worker == "a" and under_light_load(packer, 1) == ["b"]


def test_a_lower_priority_goes_first_and_takes_an_item_that_it_shares_along():
    packer = Packer(BatchLimits((), max_cost=1), ["encoder"])
    for key, priority in {"batch": 5, "shared": 5, "usual": 0, "urgent": -1}.items():
        packer.add(key, 1, 0, packer.take_turn(1, priority))
    packer.promote("shared", packer.take_turn(1, -2))
    packer.promote("urgent", packer.take_turn(1, 9))
    assert packer.would_pass(4) and not packer.would_pass(5)

    order = []
    while batch := packer.next_batch(0):
        order += batch.keys
        packer.finish(batch)
    assert order == ["shared", "urgent", "usual", "batch"]
