from raypool import Config
from raypool.router.policy.admission import Load, counted_bytes, refusal


def test_cost_and_bytes_each_bound_the_queue_and_are_named():
    config = Config(model="m", router={"max_queued_cost": 1000})
    assert refusal(Load(999, 1023, 2, 50), config, 1024) is None
    by_cost, by_bytes = (
        refusal(Load(1000, 0, 2, 50), config, 1024),
        refusal(Load(1, 1024, 2, None), config, 1024),
    )
    assert "router.max_queued_cost (1000 embedding tokens)" in str(by_cost)
    assert "router.max_queued_size (1.0KiB)" in str(by_bytes)
    assert (by_cost.status, by_cost.retry_after_s, by_bytes.retry_after_s) == (429, 5, 1)


def test_by_default_it_admits_what_the_encoders_do_in_half_the_deadline():
    config = Config(model="m", recovery={"wait_timeout_s": 20})
    assert refusal(Load(999, 0, 2, 50), config, 1024) is None
    assert refusal(Load(1000, 0, 2, 50), config, 1024) is not None
    assert refusal(Load(10**9, 0, 2, None), config, 1024) is None


def test_one_clip_cannot_fill_the_queue():
    assert [counted_bytes(1000, kind, 100) for kind in ("image", "video")] == [1000, 25]
