import json

from hypothesis import given
from hypothesis import strategies as st

from raypool.frontend.markers import Markers

markers = Markers(["<image>", "[IMG]"])
texts = st.lists(st.sampled_from(["<image>", "<", "im", "age", ">", "[IMG]", " "])).map("".join)


@given(st.lists(texts, max_size=4))
def test_no_marker_survives_in_joined_parts_and_nothing_else_changes(pieces):
    escaped = markers.escape([{"type": "text", "text": piece} for piece in pieces])
    joined, original = "".join(part["text"] for part in escaped), "".join(pieces)
    assert joined == original.replace("<image>", "<\u200bimage>").replace("[IMG]", "[\u200bIMG]")
    assert [part["text"].replace("\u200b", "") for part in escaped] == pieces


def test_tools_and_tool_calls_are_escaped_too():
    tool = {"function": {"description": "finds an <image>", "strict": True}}
    assert markers.escape([tool])[0]["function"] == {
        "description": "finds an <\u200bimage>",
        "strict": True,
    }
    call = markers.escape({"arguments": r'{"q": "\u003cimage>"}'})
    assert json.loads(call["arguments"]) == {"q": "<\u200bimage>"}
    assert markers.escape({"arguments": '{ "q":1 }'}) == {"arguments": '{ "q":1 }'}
