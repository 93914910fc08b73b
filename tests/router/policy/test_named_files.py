from raypool.protocol.media import KeyedFile
from raypool.router.policy.clients import NamedFiles

A, B = KeyedFile("a", b"a", 2000), KeyedFile("b", b"b", 2000)


def named(max_bytes=10_000, **files):
    names = NamedFiles(max_bytes)
    for name, file in files.items():
        names.note(name, file.key)
        if names.wants(file.key, file.nbytes):
            names.keep(file)
    return names


def test_names_that_share_a_file_share_its_bytes():
    names = named(one=A, two=A, three=B)
    assert [names.find(name) for name in ("one", "two", "three")] == [A, A, B]
    assert (len(names.files), names.wants("a", 2000)) == (2, False)


def test_a_key_is_no_name():
    assert "no file under its uuid; send the content" in str(named(one=A).find("a"))


def test_a_name_with_two_contents_stands_for_neither_even_if_one_comes_again():
    names = named(one=A, two=B)
    for key in ("b", "a"):
        names.note("one", key)
        assert "two different files; send the content" in str(names.find("one"))
    assert names.find("two") == B


def test_the_oldest_file_makes_way_and_one_that_cannot_fit_is_not_asked_for():
    names = named(4000, one=A, two=B)
    assert "send the content" in str(names.find("one")) and names.find("two") == B
    assert names.files.bytes <= 4000 and not names.wants("huge", 4000)
