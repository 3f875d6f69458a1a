from hypothesis import given
from hypothesis import strategies as st

from camshaft.frontend.text.stop_strings import StopString, StopStrings


def stop_at(strings, include):
    return StopStrings(list(map(StopString, strings)), include)


def test_only_what_may_begin_a_stop_string_is_held_back():
    stops = stop_at(["END"], include=False)
    assert [stops.add(piece) for piece in ("x", "EN", "D")] == ["x", "", ""]
    assert stops.matched == "END"
    stops = stop_at(["END"], include=False)
    assert [stops.add("x"), stops.add("EN"), stops.flush()] == ["x", "", "EN"]


@given(
    chunks=st.lists(st.text("abc", max_size=4)),
    strings=st.lists(
        st.text("abc", min_size=1, max_size=4) | st.text("ab", min_size=4, max_size=9),
        min_size=1,
        max_size=5,
    ),
    include=st.booleans(),
)
def test_stop_strings_do_not_depend_on_the_chunks(chunks, strings, include):
    expected = whole = "".join(chunks)
    for end in range(len(whole) + 1):
        if ending_here := [len(string) for string in strings if whole[:end].endswith(string)]:
            expected = whole[: end if include else end - max(ending_here)]
            break
    stops, text = stop_at(strings, include), ""
    for chunk in chunks:
        if not stops.matched:
            text += stops.add(chunk)
    assert text + stops.flush() == expected


@given(st.text("ab", min_size=1, max_size=12), st.text("ab", max_size=60))
def test_the_search_always_knows_the_longest_match(string, text):
    stop, length = StopString(string), 0
    for end, character in enumerate(text, 1):
        length = stop.advance(length, character)
        assert length == max(n for n in range(len(string) + 1) if text[:end].endswith(string[:n]))
