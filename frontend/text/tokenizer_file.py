"""Loads tokenizer.json so that it gives the ids that transformers gives, on tokenizers 0.x or 1.x.

Both are in use: transformers requires 0.x, and an install without it gets 1.x. They build and edit
a tokenizer through different classes, but read the same file. So all edits are made to the JSON.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import msgspec
import tokenizers

from camshaft.errors import ModelError
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.text.control_tokens import MARK

# Byte-level vocabularies spell a visible byte as itself, and number the others from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_OF_CHARACTER = {
    chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)
}
_SPACE_MARK = "\u2581"  # SentencePiece's spelling of a space


class LoadedTokenizer(Protocol):
    """The methods that the two versions share."""

    def decode(self, ids: Sequence[int], skip_special_tokens: bool, /) -> str: ...

    def token_to_id(self, name: str, /) -> int | None: ...

    def id_to_token(self, token_id: int, /) -> str | None: ...


class AddedToken(NamedTuple):
    id: int
    is_control: bool


def load_tokenizer(files: ModelFiles) -> tuple[LoadedTokenizer, dict[str, AddedToken]]:
    text = files.read_text("tokenizer.json")  # only dummy weights may come without one
    try:
        # Each part stays unparsed, because the vocabulary is large and needs no edit.
        parts: dict[str, Any] = _one_token_for_each_byte()
        if text is not None:
            parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            parts |= _llama_spacing(files, parts)
        parts |= {"truncation": None, "padding": None}  # some files keep those of a training run
        parts |= _taking_out_the_mark(parts)
        loaded: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(parts).decode())
        loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
        added = {
            token["content"]: AddedToken(loaded.token_to_id(token["content"]), token["special"])
            for token in parts["added_tokens"]
        }
        return loaded, added
    except ModelError:
        raise
    except Exception as error:  # tokenizers 0.x raises nothing more exact
        raise ModelError(f"tokenizer.json of {files.name} is not valid: {error}") from None


def encode_text(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    """Lets other threads run meanwhile. In 0.x only the batch methods release the GIL."""
    encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    [encoding] = encode_batch([text], add_special_tokens=add_special_tokens)
    return cast(list[int], encoding.ids)


def encode_pair(tokenizer: Any, first: str, second: str) -> tuple[list[int], list[int]]:
    """The ids with their special tokens, and each one's segment."""
    [encoding] = tokenizer.encode_batch([(first, second)], add_special_tokens=True)
    return encoding.ids, encoding.type_ids


def _taking_out_the_mark(parts: dict[str, Any]) -> dict[str, Any]:
    """See control_tokens.py. Control tokens must be looked for before the mark is gone."""
    normalizer, added = (
        msgspec.json.decode(msgspec.json.encode(parts.get(name)))
        for name in ("normalizer", "added_tokens")
    )
    steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}]
    if normalizer:
        steps += normalizer.get("normalizers", [normalizer])
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "added_tokens": [
            token | {"normalized": False} if token["special"] else token for token in added or ()
        ],
    }


def _llama_spacing(files: ModelFiles, parts: dict[str, msgspec.Raw]) -> dict[str, Any]:
    """The parts that transformers' `LlamaTokenizer` puts in place of the file's own.

    Files in the style of Llama 2 add a space after every special token. SentencePiece, which the
    models were trained with, adds one only at the start of the text.
    """
    settings, config = files.read_json("tokenizer_config.json"), files.read_json("config.json")
    class_name = str(settings.get("tokenizer_class") or config.get("tokenizer_class"))
    class_name = class_name.removesuffix("Fast")
    is_byte_level = b'"ByteLevel"' in msgspec.json.encode(parts.get("decoder"))
    if class_name not in ("LlamaTokenizer", "CodeLlamaTokenizer") or is_byte_level:
        return {}
    if config.get("model_type") == "mistral":  # transformers takes these files as they are
        return {}

    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if settings.get("add_prefix_space") is False:
        where = "never"
    else:
        where = "always" if settings.get("legacy") and class_name == "LlamaTokenizer" else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    metaspace = {"replacement": _SPACE_MARK, "prepend_scheme": where, "split": False}
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", **metaspace},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _one_token_for_each_byte() -> dict[str, Any]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": BYTE_OF_CHARACTER, "merges": []},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }
