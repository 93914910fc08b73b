from vllm.multimodal.inputs import PlaceholderRange

from raypool.frontend.look_ahead import Positions
from raypool.protocol.engine import Generation


def generation(*parts):
    """A part is a token, or the key of an image of four tokens."""
    tokens, keys, spans = [], [], []
    for part in parts:
        if isinstance(part, str):
            keys.append(part)
            spans.append(PlaceholderRange(len(tokens), 4))
        tokens += [0] * 4 if isinstance(part, str) else [part]
    media = {"mm_hashes": {"image": keys}, "mm_placeholders": {"image": spans}}
    return Generation("id", {"prompt_token_ids": tokens, **media}, None, {})


def test_only_an_item_that_was_sent_before_behind_another_prefix_is_fetched_early():
    positions = Positions()
    assert positions.moved(generation(1, "a", 2, "b")) == []
    assert positions.moved(generation(1, "a", 2, "b", 3, "c")) == []  # a follow-up
    assert positions.moved(generation(1, "a", 9, "b", 3, "c")) == ["b", "c"]
    assert positions.moved(generation(1, "d", 9, "b")) == ["b"]
