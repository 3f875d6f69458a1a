"""Incremental detokenizing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.text.detokenizer import Detokenizer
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
