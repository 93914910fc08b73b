from raypool.router.policy.blame import REMEMBERED_S, Abandoned, Suspects, Suspicion, share_blame


def test_the_requests_in_their_first_steps_are_suspected_first():
    others = {"old": "decoding", "next": "queued"}
    assert share_blame({"new": "prefilling"} | others) == {
        "new": "likely",
        "old": "possible",
        "next": "possible",
    }
    assert share_blame(others) == {"old": "likely", "next": "possible"}
    assert share_blame({"next": "queued"}) == {"next": "alone"}


def test_a_suspect_keeps_to_its_engine_until_a_second_crash_and_is_forgotten_in_time():
    suspects = Suspects()
    for _ in range(8):  # rollouts of one prompt
        suspects.add(Suspicion("in company", 1, "first crash", was_alone=False), now_s=0)
    suspects.add(Suspicion("alone", 0, "another crash", was_alone=True), now_s=0)
    assert suspects.engines(now_s=1) == {"in company": 1, "alone": None}

    suspects.add(Suspicion("in company", 1, "second crash", was_alone=False), now_s=100)
    assert suspects.engines(now_s=REMEMBERED_S) == {"in company": None}
    assert suspects.engines(now_s=REMEMBERED_S + 100) == {}


def test_an_abandoned_request_keeps_to_its_engine_until_it_is_answered_or_forgotten():
    abandoned = Abandoned()
    for name in ("answered", "left"):
        abandoned.add(name, 0, now_s=0)
    abandoned.discard("answered")
    assert [abandoned.engine_of(name, 1) for name in ("left", "answered", "new")] == [0, None, None]
    assert abandoned.engine_of("left", REMEMBERED_S) is None
