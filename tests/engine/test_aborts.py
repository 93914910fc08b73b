from raypool.engine.vllm.llm import AbortLog


def test_an_abort_covers_the_requests_of_its_id_that_began_before_it():
    (aborts := AbortLog()).add(["a"], now_s=10)
    asked = [("a", 9), ("a", 11), ("b", 9)]
    assert [aborts.covers(*request) for request in asked] == [True, False, False]
    aborts.add(None, now_s=20)
    assert [aborts.covers(*request) for request in [*asked, ("b", 21)]] == [True] * 3 + [False]
