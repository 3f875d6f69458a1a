"""Rebuilds a tokenizer's files from GGUF metadata, to give the ids that llama.cpp gives."""

import base64
from typing import Any, NamedTuple

from camshaft.frontend.model.families.options import Fields, check_value

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # the types of token
SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space
_TURN_ENDS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<eos>", "</s>"),
}
_UNMARKED_TURN_ENDS = {"<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words_and(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}"


def _cased_words_and(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # applied one after another
    is_like_llama3: bool = False  # a word in the vocabulary is one token, and BOS is added


# Ollama's files of these architectures name no pre-tokenizer.
_USUAL_SPLITTINGS = {"gptoss": "gpt-4o", "mistral3": "tekken"}
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 roberta-bpe modern-bert": _Splitting((_GPT2,)),
        "smollm starcoder refact command-r": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": _Splitting((_words_and(r"\p{N}{1,3}"),), True),
        "dbrx smaug-bpe": _Splitting((_words_and(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words_and(r"\p{N}"),)),
        "qwen35": _Splitting((_words_and(r"\p{N}", r"\p{L}\p{M}"),)),
        "tekken pixtral": _Splitting((_cased_words_and(r"\p{N}", ""),), True),
        "gpt-4o": _Splitting((_cased_words_and(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata
        self._given = Fields({k.removeprefix("tokenizer.ggml."): v for k, v in metadata.items()})
        self._tokens: list[str] = self._given.get("tokens", [])
        self._types: list[int] = self._given.get("token_type", [1] * len(self._tokens))
        self._architecture = metadata.get("general.architecture", "")
        self._kind = self._given.get("model", "missing")
        if self._kind == "bert":
            self._tokens = list(map(_as_word_piece, self._tokens, self._types))
            self._given["bos_token_id"] = self._given.get(
                "cls_token_id", self._given.get("bos_token_id", 101)
            )
            self._given["eos_token_id"] = self._given.get("seperator_token_id", 102)
            self._given.setdefault("unknown_token_id", 100)

    def eos_token_ids(self) -> list[int]:
        """Returns every token that ends a turn. The metadata often names only one of them."""
        named = [*self._given.pick("eos_token_id", "eot_token_id", "eom_token_id").values()]
        named += self._given.get("eos_token_ids", [])  # in Ollama's files
        turn_ends = [
            index
            for index, (token, kind) in enumerate(zip(self._tokens, self._types, strict=False))
            # In Gemma's files `</s>` is an HTML tag, and the turn's end isn't always marked.
            if (token in _TURN_ENDS and kind == _CONTROL) or token in _UNMARKED_TURN_ENDS
        ]
        ends = dict.fromkeys([*named, *turn_ends])
        if "<|call|>" in self._tokens and "<|end|>" in self._tokens:
            ends.pop(self._tokens.index("<|end|>"), None)  # in Harmony, another message follows it
        return list(ends)

    def tokenizer_config(self) -> dict[str, Any]:
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        config: dict[str, Any] = {f"{ours}_token": self._named(its) for ours, its in roles.items()}
        templates = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        config["chat_template"] = [
            {"name": name, "template": self._metadata[key]}
            for name, key in templates.items()
            if self._metadata.get(key)
        ]
        # `load_tokenizer` gives these classes their normalizers and pre-tokenizers.
        classes = {"bert": "BertTokenizer", "t5": "XLMRobertaTokenizer"}
        return config | {
            "tokenizer_class": classes.get(self._kind, "PreTrainedTokenizerFast"),
            "do_lower_case": self._given.get("normalizer.lowercase", True),
            "strip_accents": self._given.get("normalizer.strip_accents"),
            "add_prefix_space": self._given.get("add_space_prefix", True),
        }

    def tokenizer(self) -> dict[str, Any]:
        """Returns tokenizer.json's content. Raises `Unsupported` if its kind can't be rebuilt."""
        builders = {"gpt2": self._byte_level, "bert": self._word_piece, "t5": self._unigram}
        builders |= dict.fromkeys(["llama", "gemma4"], self._sentence_piece)
        check_value("tokenizer", self._kind, builders)
        numbered = list(enumerate(zip(self._tokens, self._types, strict=True)))
        # Backwards, so that of two tokens with one spelling the first wins.
        vocab = {token: index for index, (token, kind) in numbered[::-1] if kind != _UNUSED}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = [
            {"id": index, "content": token, "special": kind != _USER_DEFINED, **flags}
            for index, (token, kind) in numbered
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token and vocab[token] == index
        ]
        if self._architecture == "phi3" and self._kind == "llama":  # as llama.cpp has it
            for token in added:
                token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
        parts, adds_bos = builders[self._kind](vocab)
        parts["model"] = {"type": "BPE", "vocab": vocab} | parts["model"]
        is_bert = "bert" in self._architecture
        before = self._added_token("bos", adds_bos or is_bert)
        after = self._added_token("eos", is_bert)
        between = before  # comes before the second text of a pair
        if is_bert:
            between = after if self._kind == "t5" or self._given.get("pre") == "roberta-bpe" else {}
        if before or after:
            parts["post_processor"] = _enclosing(before, between, after)
        return {"version": "1.0", "added_tokens": added, **parts}

    def _added_token(self, role: str, by_default: bool) -> dict[str, int]:
        """Returns the text and id of the BOS or the EOS, if it is added to every text."""
        is_added = self._given.get(f"add_{role}_token", by_default)
        token = self._named(role)
        return {token: self._given[f"{role}_token_id"]} if is_added and token else {}

    def _named(self, role: str) -> str | None:
        index = self._given.get(f"{role}_token_id", -1)
        return self._tokens[index] if 0 <= index < len(self._tokens) else None

    def _merges(self) -> list[str]:
        """Each is two tokens and a space. tokenizers reads this form faster than pairs."""
        return list(self._given.get("merges", []))

    def _merges_by_score(self, vocab: dict[str, int]) -> list[list[str]]:
        """Derives BPE merges: SentencePiece joins the pair whose result has the best score."""
        scores = self._given.get("scores", [0] * len(self._tokens))
        return [
            [token[:cut], token[cut:]]
            for token in sorted(vocab, key=lambda token: (-scores[vocab[token]], vocab[token]))
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in vocab and token[cut:] in vocab
        ]

    def _word_piece(self, vocab: dict[str, int]) -> tuple[dict[str, Any], bool]:
        model = {"type": "WordPiece", "unk_token": self._named("unknown")}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}  # type: ignore[dict-item]
        decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
        return {"model": model, "decoder": decoder}, True

    def _unigram(self, vocab: dict[str, int]) -> tuple[dict[str, Any], bool]:
        pieces = list(zip(self._tokens, self._given["scores"], strict=True))
        unknown = self._given.get("unknown_token_id", 3)
        parts: dict[str, Any] = {
            "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown},
            "decoder": {"type": "Metaspace", "replacement": SPACE_MARK},
        }
        if table := self._given.get("precompiled_charsmap"):
            # Some of Ollama's files hold the characters of its base64, and not its bytes.
            is_text = isinstance(table[0], str)
            text = "".join(table) if is_text else base64.b64encode(bytes(table)).decode()
            parts["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": text}
        return parts, True

    def _byte_level(self, vocab: dict[str, int]) -> tuple[dict[str, Any], bool]:
        if (name := self._given.get("pre", "missing")) in ("missing", "default"):
            name = _USUAL_SPLITTINGS.get(self._architecture, name)
        check_value("pre-tokenizer", name, _SPLITTINGS)
        patterns, is_like_llama3 = _SPLITTINGS[name]
        steps = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in patterns
        ]
        steps.append(BYTE_LEVEL | {"use_regex": False})
        return {
            "model": {"merges": self._merges(), "ignore_merges": is_like_llama3},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": BYTE_LEVEL,
            "normalizer": {"type": "NFC"} if name == "modern-bert" else None,
        }, is_like_llama3

    def _sentence_piece(self, vocab: dict[str, int]) -> tuple[dict[str, Any], bool]:
        # Ollama's files name Gemma 4's tokenizer only in `pre`, and don't say that Gemmas add no
        # space in front.
        is_gemma4 = "gemma4" in self._given.pick("model", "pre").values()
        is_gemma = self._architecture.startswith("gemma")
        merges = self._merges() if is_gemma4 else self._merges_by_score(vocab)
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
        adds_space = self._given.get("add_space_prefix", not is_gemma)
        if adds_space:
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
        return {
            "model": {"merges": merges, "byte_fallback": True, "unk_token": self._named("unknown")},
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": sentence_piece_decoder(strips_space=adds_space),
        }, True


def sentence_piece_decoder(strips_space: bool) -> dict[str, Any]:
    """Returns tokenizer.json's decoder for SentencePiece. It may strip a text's first space."""
    steps: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if strips_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _as_word_piece(token: str, kind: int) -> str:
    """Undoes the converter's spelling, which marks the start of a word and not the rest of it."""
    if token.startswith(SPACE_MARK):
        return token[1:]
    is_special = kind == _CONTROL or (token.startswith("[") and token.endswith("]"))
    return token if is_special else f"##{token}"


def _enclosing(
    before: dict[str, int], between: dict[str, int], after: dict[str, int]
) -> dict[str, Any]:
    def around(start: dict[str, int], text: str, segment: int) -> list[dict[str, Any]]:
        opening, closing = (
            [{"SpecialToken": {"id": token, "type_id": segment}} for token in side]
            for side in (start, after)
        )
        return [*opening, {"Sequence": {"id": text, "type_id": segment}}, *closing]

    first = around(before, "A", 0)
    second = around(between, "B", 1)
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {
            token: {"id": token, "ids": [token_id], "tokens": [token]}
            for token, token_id in (before | after).items()
        },
    }
