"""Loads tokenizer.json so that it gives the ids that transformers gives, on tokenizers 0.x or 1.x.

Both are in use: transformers requires 0.x, and an install without it gets 1.x. They build and edit
a tokenizer through different classes, but read the same file. So all edits are made to the JSON.
"""

from typing import Any, NamedTuple

import msgspec
import tokenizers

from camshaft.errors import ModelError
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.gguf.vocabulary import BYTE_LEVEL, SPACE_MARK, sentence_piece_decoder
from camshaft.frontend.model.sentence_modules import asks_for_lower_case
from camshaft.frontend.text.templates.messages import MARK

# Byte-level vocabularies spell a visible byte as itself, and number the others from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_OF_CHARACTER = {
    chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)
}
# The class that transformers takes for a model_type, if the files name none
_ENCODER_CLASSES = {
    "bert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "nomic_bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


class TokenizerFile(NamedTuple):
    tokenizer: Any  # its class differs between the versions of tokenizers
    added_tokens: dict[str, bool]  # true for a control token
    truncates_left: bool  # a text that is too long loses its start
    uses_token_type_ids: bool  # the model is told which text of a pair each token is in


def load_tokenizer(files: ModelFiles) -> TokenizerFile:
    text = files.read_text("tokenizer.json")  # only dummy weights may come without one
    settings = files.read_json("tokenizer_config.json")
    config = files.read_json("config.json")
    class_name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    class_name = str(class_name or _ENCODER_CLASSES.get(str(config.get("model_type"))))
    class_name = class_name.removesuffix("Fast")
    try:
        # Each part stays unparsed, because the vocabulary is large and needs no edit.
        parts: dict[str, Any] = _byte_tokenizer_parts()
        if text is not None:
            parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            parts |= _llama_parts(class_name, settings, config, parts)
            parts |= _encoder_parts(class_name, settings, parts)
        if asks_for_lower_case(files):
            parts |= _as_normalizer([{"type": "Lowercase"}, *_normalizer_steps(parts)])
        side = settings.get("truncation_side") or _parse_part(parts, "truncation").get("direction")
        parts |= {"truncation": None, "padding": None}  # often left over from training
        parts |= _mark_removal(parts)
        loaded: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(parts).decode())
        loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
        added = {token["content"]: token["special"] for token in parts["added_tokens"]}
        inputs = settings.get("model_input_names")
        uses_token_type_ids = (
            "token_type_ids" in inputs if inputs else class_name == "BertTokenizer"
        )
        return TokenizerFile(loaded, added, side in ("left", "Left"), uses_token_type_ids)
    except ModelError:
        raise
    except Exception as error:  # tokenizers 0.x raises nothing more exact
        raise ModelError(f"tokenizer.json of {files.name} is not valid: {error}") from None


def _parse_part(parts: dict[str, Any], name: str) -> Any:
    return msgspec.json.decode(msgspec.json.encode(parts.get(name))) or {}


def _normalizer_steps(parts: dict[str, Any]) -> list[dict[str, Any]]:
    normalizer = _parse_part(parts, "normalizer")
    return list(normalizer.get("normalizers", [normalizer])) if normalizer else []


def _as_normalizer(steps: list[dict[str, Any]]) -> dict[str, Any]:
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


def _mark_removal(parts: dict[str, Any]) -> dict[str, Any]:
    """Adds the normalizer that removes `MARK` after control tokens have been matched.

    `ControlTokens` explains the mark.
    """
    first = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
    added = [
        token | {"normalized": False} if token["special"] else token
        for token in _parse_part(parts, "added_tokens")
    ]
    return _as_normalizer([first, *_normalizer_steps(parts)]) | {"added_tokens": added}


def _encoder_parts(
    class_name: str, settings: dict[str, Any], parts: dict[str, Any]
) -> dict[str, Any]:
    """Returns the parts that transformers' encoder tokenizers build from tokenizer_config.json.

    They replace the same parts of tokenizer.json.
    """
    if class_name in ("BertTokenizer", "MPNetTokenizer"):
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        }
        return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    if class_name == "RobertaTokenizer":
        adds_space = bool(settings.get("add_prefix_space"))
        splitter = {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True}
        return {"normalizer": None, "pre_tokenizer": splitter}
    if class_name == "XLMRobertaTokenizer":
        where = "always" if settings.get("add_prefix_space", True) else "never"
        metaspace = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": where}
        splitter = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}
        kept = [step for step in _normalizer_steps(parts) if step["type"] == "Precompiled"]
        return _as_normalizer(kept) | {"pre_tokenizer": splitter}
    return {}


def _llama_parts(
    class_name: str, settings: dict[str, Any], config: dict[str, Any], parts: dict[str, Any]
) -> dict[str, Any]:
    """Returns the parts that transformers' `LlamaTokenizer` puts in place of the file's own.

    Files in the style of Llama 2 add a space after every special token. SentencePiece, which the
    models were trained with, adds one only at the start of the text.
    """
    is_byte_level = b'"ByteLevel"' in msgspec.json.encode(parts.get("decoder"))
    if class_name not in ("LlamaTokenizer", "CodeLlamaTokenizer") or is_byte_level:
        return {}
    if config.get("model_type") == "mistral":  # transformers takes these files as they are
        return {}

    if settings.get("add_prefix_space") is False:
        where = "never"
    else:
        where = "always" if settings.get("legacy") and class_name == "LlamaTokenizer" else "first"
    metaspace = {"replacement": SPACE_MARK, "prepend_scheme": where, "split": False}
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", **metaspace},
        "decoder": sentence_piece_decoder(strips_space=where != "never"),
    }


def _byte_tokenizer_parts() -> dict[str, Any]:
    return {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": BYTE_OF_CHARACTER, "merges": []},
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
    }
