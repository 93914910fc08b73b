from hypothesis import given
from hypothesis import strategies as st

from raypool.lru import LruCache

KEYS = "abcdef"
steps = st.tuples(
    st.sampled_from(["put", "use", "discard"]), st.sampled_from(KEYS), st.integers(1, 12)
)


@given(st.integers(0, 30), st.lists(steps, max_size=60))
def test_it_holds_the_most_recently_used_entries_that_fit(max_bytes, steps):
    lru, model = LruCache(max_bytes), []  # (key, value, size), oldest first
    for value, (action, key, size) in enumerate(steps):
        held = [entry for entry in model if entry[0] == key]
        model = [entry for entry in model if entry[0] != key]
        if action == "use":
            assert lru.use(key) == (held[0][1] if held else None)
            model += held
        elif action == "discard":
            lru.discard(key)
        else:
            lru.put(key, value, size)
            model += [(key, value, size)] * (size <= max_bytes)
            while sum(entry[2] for entry in model) > max_bytes:
                model.pop(0)

        assert {key for key in KEYS if key in lru} == {entry[0] for entry in model}
        assert lru.bytes == sum(entry[2] for entry in model) <= max_bytes
