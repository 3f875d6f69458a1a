import json

import pytest

from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.gguf.vocabulary import Vocabulary
from camshaft.frontend.text.tokenizer import encode_text
from camshaft.frontend.text.tokenizer_file import load_tokenizer
from tests.support.gguf_models import tokenizer_metadata
from tests.support.models import REAL_MODEL


def vocabulary(base=None, **fields):
    return Vocabulary((base or {}) | {f"tokenizer.ggml.{k}": v for k, v in fields.items()})


def load(folder, vocabulary):
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary.tokenizer()))
    return load_tokenizer(ModelFiles(str(folder), needs=None))[0]


def pieces(tokenizer, text):
    ids = encode_text(tokenizer, text, add_special_tokens=True)
    assert tokenizer.decode(ids, True) == text
    return [tokenizer.id_to_token(token) for token in ids]


def test_sentence_piece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    given = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 6, 6] + [1] * 7}
    given |= {"scores": [0] * 8 + [-3, -1, -2], "bos_token_id": 1, "unknown_token_id": 0}
    found = pieces(load(tmp_path, vocabulary(**given)), "abcé")
    assert found == ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>"]
    bare = vocabulary(**given, add_space_prefix=False, add_bos_token=False)
    assert pieces(load(tmp_path, bare), "ab ab") == ["ab", "▁a", "b"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-2", ["11", "11", "<think>"]),
        ("qwen2", ["1", "1", "1", "1", "<think>"]),
        ("llama-bpe", ["<s>", "11", "1", "1", "<think>"]),
    ],
)
def test_pre_tokenizers_differ_and_user_defined_tokens_stay_text(tmp_path, name, expected):
    base = tokenizer_metadata(260)
    base["tokenizer.ggml.tokens"] += ["11", "<think>"]
    base["tokenizer.ggml.token_type"] += [1, 4]
    tokenizer = load(tmp_path, vocabulary(base, pre=name, merges=["1 1"]))
    assert pieces(tokenizer, "1111<think>") == expected


def test_a_turns_end_stops_though_the_metadata_names_another():
    tokens = ["<eos>", "</s>", "<end_of_turn>", "<|im_end|>", "<|im_start|>"]
    given = vocabulary(tokens=tokens, token_type=[3, 4, 4, 3, 3], eos_token_id=0)
    assert given.eos_token_ids() == [0, 2, 3]


@pytest.mark.real_model
def test_a_real_vocabulary_gives_the_original_ids(tmp_path):
    from pydoc_data.topics import topics

    files = ModelFiles(REAL_MODEL)
    original = files.read_json("tokenizer.json")
    vocab, special = original["model"]["vocab"], {token["id"] for token in original["added_tokens"]}
    merges = [m if isinstance(m, str) else " ".join(m) for m in original["model"]["merges"]]
    types = [3 if token in special else 1 for token in range(len(vocab))]
    tokens = sorted(vocab, key=vocab.get)
    given = vocabulary(model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=merges)
    text = topics["formatstrings"] + "<|im_end|> it's  12345 你好 🙂\r\n\n  "
    expected = encode_text(load_tokenizer(files)[0], text, True)
    assert encode_text(load(tmp_path, given), text, True) == expected


def test_gemma_4_joins_by_its_merges_and_not_by_score(tmp_path):
    given = {
        "model": "gemma4",
        "tokens": ["▁", "a", "b", "c", "ab", "bc"],
        "merges": ["a b", "b c"],
    }
    given |= {"scores": [0, 0, 0, 0, -2, -1], "add_space_prefix": False, "add_bos_token": False}
    assert pieces(load(tmp_path, vocabulary(**given)), "abc a") == ["ab", "c", "▁", "a"]


@pytest.mark.parametrize(
    ("architecture", "pre", "expected"),
    [("gemma3", "default", ["a", "bc"]), ("gemma4", "gemma4", ["ab", "c"])],
)
def test_ollamas_gemma_files_get_no_space_in_front(tmp_path, architecture, pre, expected):
    """They don't say so, and they call Gemma 4's tokenizer `llama`."""
    given = {"model": "llama", "pre": pre, "tokens": ["▁", "a", "b", "c", "ab", "bc"]}
    given |= {"merges": ["a b", "b c"], "scores": [0, 0, 0, 0, -2, -1]}
    tokenizer = load(tmp_path, vocabulary({"general.architecture": architecture}, **given))
    assert pieces(tokenizer, "abc") == expected


def test_every_eos_in_ollamas_list_stops():
    assert vocabulary(eos_token_id=1, eos_token_ids=[1, 50]).eos_token_ids() == [1, 50]


@pytest.mark.parametrize(("adds_bos", "start"), [(True, ["<s>"]), (False, [])])
def test_a_text_ends_with_eos_if_the_file_says_so(tmp_path, adds_bos, start):
    given = vocabulary(tokenizer_metadata(260), add_eos_token=True, add_bos_token=adds_bos)
    assert pieces(load(tmp_path, given), "a") == [*start, "a", "</s>"]
