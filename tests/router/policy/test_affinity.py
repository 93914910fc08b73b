from raypool.router.policy.affinity import BLOCK, PREFIX_WORTH, Affinity, PromptOutline

BOTH = [0, 1]


def conversation(number, turns=1, image=None, salt=None):
    """After a system prompt that all share."""
    tokens = [0] * BLOCK + [number] * 4 * BLOCK * turns
    return PromptOutline.of(tokens, {BLOCK + 3: image or f"image {number}"}, salt)


def choose(affinity, engines, prompt):
    return affinity.choose(engines, prompt).engine


def test_a_conversation_returns_to_the_engine_that_holds_its_prefix():
    affinity, homes = Affinity(), {}
    for number in range(1, 7):
        homes[number] = choose(affinity, BOTH, conversation(number))
        affinity.load[homes[number]] += 1
    assert sorted(homes.values()) == [0, 0, 0, 1, 1, 1]
    for number in (2, 2, 5, 1, 6):
        assert choose(affinity, BOTH, conversation(number, turns=2)) == homes[number]


def test_it_leaves_an_engine_that_is_much_the_busier_or_gone():
    affinity = Affinity()
    choose(affinity, [0], conversation(1))
    affinity.load[0] = PREFIX_WORTH - 1
    assert choose(affinity, BOTH, conversation(1)) == 0
    affinity.load[0] = PREFIX_WORTH + 2
    assert choose(affinity, BOTH, conversation(1)) == 1
    assert choose(affinity, [0], conversation(1)) == 0


def test_another_question_goes_where_its_image_has_been():
    affinity = Affinity()
    choose(affinity, [1], PromptOutline.of([1] * BLOCK, {9: "a"}, None))
    assert choose(affinity, BOTH, PromptOutline.of([2] * BLOCK, {9: "a"}, None)) == 1
    assert choose(affinity, BOTH, PromptOutline.of([3] * BLOCK, {9: "b"}, None)) == 0


def test_equal_tokens_with_another_image_or_salt_are_another_prefix():
    first = conversation(1).stretches
    assert set(first) & set(conversation(1, image="b").stretches) == {first[0]}
    assert not set(first) & set(conversation(1, salt="mine").stretches)


def test_a_long_prompt_has_a_short_outline_that_begins_with_that_of_its_prefix():
    short, long = (conversation(1, turns).stretches for turns in (500, 1000))
    assert long[: len(short)] == short and len(long) < 120
    assert sum(length for _, length in long) > 0.93 * 4000 * BLOCK


def test_a_request_is_load_until_it_ends_and_without_a_prefix_engines_take_turns():
    affinity = Affinity()
    assert [choose(affinity, [0, 1, 2], PromptOutline()) for _ in range(6)] == [0, 1, 2] * 2
    with affinity.assigned(BOTH, PromptOutline()) as busy:
        assert busy.engine not in {choose(affinity, BOTH, PromptOutline()) for _ in range(3)}
    assert affinity.load.total() == 0


def test_one_long_prompt_outweighs_several_short_requests_until_its_engine_has_prefilled_it():
    affinity, long = Affinity(), PromptOutline.of([1] * 8000, {}, None)
    affinity.load[1] = 5
    with affinity.assigned([0], long) as assignment:
        assert assignment.tokens == affinity.backlog(0) > 7000
        assert choose(affinity, BOTH, PromptOutline()) == 1
        affinity.note_backlog(0, 4000)
        assert choose(affinity, BOTH, PromptOutline()) == 1
        affinity.note_backlog(0, 0)
        assert choose(affinity, BOTH, PromptOutline()) == 0


def test_a_prompt_that_never_reaches_its_engine_leaves_no_backlog():
    affinity = Affinity()
    with affinity.assigned([0], PromptOutline.of([1] * 8000, {}, None)):
        pass
    assert affinity.backlog(0) == 0


def test_an_item_is_missing_unless_the_engine_has_had_its_prefix_or_has_had_it_lately():
    affinity = Affinity()
    assert affinity.choose([0], conversation(1)).missing == ("image 1",)
    assert affinity.choose([0], conversation(2, image="image 1")).missing == ()
    for number in range(3, 100):
        affinity.choose([0], conversation(number))
    assert affinity.choose([0], conversation(3, turns=2)).missing == ()
    assert affinity.choose([0], conversation(100, image="image 4")).missing == ("image 4",)
    affinity.forget()
    assert affinity.choose([0], conversation(99)).missing == ("image 99",)
