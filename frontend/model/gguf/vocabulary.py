"""Rebuilds a tokenizer's files from GGUF metadata, to give the ids that llama.cpp gives."""

from typing import Any, NamedTuple

from camshaft.frontend.model.families.options import Fields, check_value

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # the types of token
SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space
_TURN_ENDS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<eos>", "</s>"),
}
_UNMARKED_TURN_ENDS = {"<end_of_turn>", "<turn|>", "<|tool_response>"}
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


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2": _Splitting((_GPT2,)),
        "smollm starcoder refact command-r": _Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitting((_words_and(r"\p{N}{1,3}"),), True),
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
        return list(dict.fromkeys([*named, *turn_ends]))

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
        return config

    def tokenizer(self) -> dict[str, Any]:
        """Returns tokenizer.json's content. Raises `Unsupported` if its kind can't be rebuilt."""
        kind = self._given.get("model", "missing")
        check_value("tokenizer", kind, ("gpt2", "llama", "gemma4"))
        numbered = list(enumerate(zip(self._tokens, self._types, strict=True)))
        # Backwards, so that of two tokens with one spelling the first wins.
        vocab = {token: index for index, (token, kind) in numbered[::-1] if kind != _UNUSED}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = [
            {"id": index, "content": token, "special": kind != _USER_DEFINED, **flags}
            for index, (token, kind) in numbered
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token and vocab[token] == index
        ]
        parts, adds_bos = self._byte_level() if kind == "gpt2" else self._sentence_piece(vocab)
        parts["model"] |= {"type": "BPE", "vocab": vocab}
        before = self._added_token("bos", adds_bos)
        after = self._added_token("eos", False)
        if before or after:
            parts["post_processor"] = _enclosing(before, after)
        return {"version": "1.0", "added_tokens": added, **parts}

    def _added_token(self, role: str, by_default: bool) -> dict[str, int]:
        """Returns the text and id of the BOS or the EOS, if it is added to every text."""
        is_added = self._given.get(f"add_{role}_token", by_default)
        token = self._named(role)
        return {token: self._given[f"{role}_token_id"]} if is_added and token else {}

    def _named(self, role: str) -> str | None:
        index = self._given.get(f"{role}_token_id", -1)
        return self._tokens[index] if 0 <= index < len(self._tokens) else None

    def _merges(self) -> list[list[str]]:
        return [merge.split(" ") for merge in self._given.get("merges", [])]

    def _merges_by_score(self, vocab: dict[str, int]) -> list[list[str]]:
        """Derives BPE merges: SentencePiece joins the pair whose result has the best score."""
        scores = self._given.get("scores", [0] * len(self._tokens))
        return [
            [token[:cut], token[cut:]]
            for token in sorted(vocab, key=lambda token: (-scores[vocab[token]], vocab[token]))
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in vocab and token[cut:] in vocab
        ]

    def _byte_level(self) -> tuple[dict[str, Any], bool]:
        name = self._given.get("pre", "missing")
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
        }, is_like_llama3

    def _sentence_piece(self, vocab: dict[str, int]) -> tuple[dict[str, Any], bool]:
        # Ollama's files name Gemma 4's tokenizer only in `pre`, and don't say that Gemmas add no
        # space in front.
        is_gemma4 = "gemma4" in self._given.pick("model", "pre").values()
        is_gemma = self._metadata.get("general.architecture") in ("gemma3", "gemma4")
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


def _enclosing(before: dict[str, int], after: dict[str, int]) -> dict[str, Any]:
    start, end = (
        [{"SpecialToken": {"id": token, "type_id": 0}} for token in side]
        for side in (before, after)
    )
    first, second = ([*start, {"Sequence": {"id": name, "type_id": 0}}, *end] for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {
            token: {"id": token, "ids": [token_id], "tokens": [token]}
            for token, token_id in (before | after).items()
        },
    }
