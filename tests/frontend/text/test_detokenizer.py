"""Incremental detokenizing, and stop strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.text.detokenizer import Detokenizer, StopString, StopStrings
from camshaft.frontend.text.tokenizer import Tokenizer
from tests.support.models import byte_fallback_tokenizer, byte_level_tokenizer, save_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizers(request, tmp_path_factory):
    folder, raw = tmp_path_factory.mktemp("tokenizer"), request.param()
    save_tokenizer(folder, raw)
    return raw, Tokenizer(ModelFiles(str(folder), needs="tokenizer.json"), None)


def pieces(tokenizer, prompt, tokens, skip_special=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


TEXT = st.text(st.sampled_from("ab é日🙂\n"), min_size=1)


@given(prompt=TEXT, answer=TEXT)
def test_the_pieces_continue_the_prompt(tokenizers, prompt, answer):
    raw, tokenizer = tokenizers
    start, whole = raw.encode("b" + prompt + "b").ids, raw.encode("b" + prompt + "b" + answer).ids
    assert "".join(pieces(tokenizer, start, whole[len(start) :])) == answer


def test_an_emoji_of_four_tokens_comes_whole(tokenizers):
    raw, tokenizer = tokenizers
    tokens = raw.encode("b🙂").ids
    assert pieces(tokenizer, tokens[:-4], tokens[-4:]) == ["", "", "", "🙂", ""]
    assert set("".join(pieces(tokenizer, tokens[:-4], tokens[-4:-1]))) == {"\ufffd"}


def test_a_space_after_a_skipped_special_token_is_kept(tokenizers):
    raw, tokenizer = tokenizers
    start, whole = raw.encode("b").ids, raw.encode("b a").ids
    tokens = [1, *whole[len(start) :]]
    assert "".join(pieces(tokenizer, start, tokens)) == " a"
    assert "".join(pieces(tokenizer, start, tokens, skip_special=False)) == "<s> a"


@pytest.mark.parametrize("tokenizers", [byte_level_tokenizer], indirect=True)
@given(tokens=st.lists(st.integers(0, 260), max_size=60))
def test_any_bytes_stream_as_they_decode(tokenizers, tokens):
    raw, tokenizer = tokenizers
    assert "".join(pieces(tokenizer, [1], tokens)) == raw.decode(tokens)


def test_invalid_bytes_are_not_held_for_ever(tokenizers):
    raw, tokenizer = tokenizers
    continuation_byte = raw.encode("é").ids[-1]
    assert len(pieces(tokenizer, [1], [continuation_byte] * 100)[-1]) < 16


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
