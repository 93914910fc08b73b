from raypool.router.policy.clients import OPERATOR, Senders, sender_of

ANN, BOB = sender_of("ann's key"), sender_of("bob's key")


def test_a_client_knows_only_what_it_or_the_operator_has_sent():
    senders = Senders()
    senders.note(ANN, "hers")
    senders.note(sender_of(None), "the operator's")
    senders.preloaded.add("preloaded")
    keys = "hers", "the operator's", "preloaded", "new"
    assert [senders.knows(ANN, key) for key in keys] == [True, True, True, False]
    assert [senders.knows(BOB, key) for key in keys] == [False, True, True, False]
    assert senders.knows(OPERATOR, "hers")


def test_embeddings_that_were_made_again_are_not_the_ones_that_a_client_knows():
    senders = Senders()
    senders.note(ANN, "key")
    senders.note(ANN, "key", "first")
    senders.note(BOB, "key", "second")
    assert senders.knows(ANN, "key", "first") and not senders.knows(ANN, "key", "second")
