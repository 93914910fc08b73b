"""Input that is nearly right, for property tests."""

import base64

from hypothesis import strategies as st

# It cannot spell a URL that would be fetched, and does include halves of surrogate pairs.
TEXT = st.text(st.characters(exclude_characters="h", exclude_categories=()), max_size=12)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
).filter(lambda value: "://" not in str(value))


@st.composite
def damaged(draw, file):
    """With a few bytes changed, mostly near the ends where formats keep their structure."""
    file = bytearray(file)
    places = st.integers(-min(len(file), 120), min(len(file), 120) - 1)
    for place, byte in draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3)):
        file[place] = byte
    return bytes(file[: draw(st.none() | st.none() | st.integers(0, len(file)))])


@st.composite
def data_uris(draw, file):
    header = draw(st.sampled_from(["image/png;base64,", ";base64,", ",", ""]) | TEXT)
    payload = base64.b64encode(draw(damaged(file))).decode()
    cut = draw(st.integers(0, len(payload)))
    return f"data:{header}{payload[:cut]}{draw(st.just('') | TEXT)}{payload[cut:]}"
