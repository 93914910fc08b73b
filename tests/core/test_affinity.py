from raypool.core.affinity import BLOCK, PREFIX_WORTH, Affinity, prefix_blocks

BOTH = [0, 1]


def conversation(number, turns=1, image="a", salt=None):
    """After a system prompt that all share."""
    return prefix_blocks([0] * BLOCK + [number] * 4 * BLOCK * turns, {BLOCK + 3: image}, salt)


def test_a_conversation_returns_to_the_engine_that_holds_its_prefix():
    affinity, homes = Affinity(2), {}
    for number in range(1, 7):
        homes[number] = affinity.choose(BOTH, conversation(number))
        affinity.load[homes[number]] += 1
    assert sorted(homes.values()) == [0, 0, 0, 1, 1, 1]
    for number in (2, 2, 5, 1, 6):
        assert affinity.choose(BOTH, conversation(number, turns=2)) == homes[number]


def test_it_leaves_an_engine_that_is_much_the_busier_or_gone():
    affinity = Affinity(2)
    affinity.choose([0], conversation(1))
    affinity.load[0] = PREFIX_WORTH - 1
    assert affinity.choose(BOTH, conversation(1)) == 0
    affinity.load[0] = PREFIX_WORTH + 1
    assert affinity.choose(BOTH, conversation(1)) == 1
    assert affinity.choose([0], conversation(1)) == 0


def test_equal_tokens_with_another_image_or_salt_are_another_prefix():
    first = conversation(1)
    assert [a == b for a, b in zip(first, conversation(1, image="b"), strict=True)][:2] == [
        True,
        False,
    ]
    assert not set(first) & set(conversation(1, salt="mine"))


def test_without_a_prefix_engines_take_turns():
    affinity = Affinity(3)
    assert [affinity.choose([0, 1, 2], []) for _ in range(6)] == [0, 1, 2] * 2
