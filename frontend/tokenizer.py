"""Text to token ids and back."""

import asyncio
import re
from collections.abc import Sequence

import tokenizers

from camshaft.errors import InvalidRequestError, ModelError
from camshaft.frontend import checks
from camshaft.frontend.chat_template import ChatTemplate
from camshaft.frontend.model_files import ModelFiles
from camshaft.frontend.prompts import ChatPrompt, Prompt, TextPrompt, TokenPrompt

MAX_PROMPT_CHARACTERS = 8 << 20
THINK_START, THINK_END = "<think>", "</think>"
_QUICK_CHARACTERS = 2048  # under a millisecond: not worth a thread
_QUICK_MESSAGES = 16

# Byte-level vocabularies spell a visible byte as itself, and number the others from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {
    chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)
}


class Tokenizer:
    def __init__(self, files: ModelFiles, chat_template: str | None) -> None:
        try:
            text = files.read_text("tokenizer.json")  # only dummy weights may come without one
            self._inner = _byte_tokenizer() if text is None else tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more exact
            raise ModelError(f"tokenizer.json of {files.name} is not valid: {error}") from None
        self._inner.no_truncation()  # some files keep their training run's settings
        self._inner.no_padding()
        self.chat_template = ChatTemplate(files, chat_template)
        eos_token = self.chat_template.special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._inner.token_to_id(eos_token) if eos_token else None
        # Decoders may drop the space that starts a text, so a lone token is decoded after this one.
        self._lead_in: list[int] = self._inner.encode("a", add_special_tokens=False).ids[-1:]
        self._lead_in_length = len(self.decode(self._lead_in))

    async def encode(self, prompt: Prompt) -> TokenPrompt:
        """Long prompts are done in a thread, so that other requests keep streaming."""
        if isinstance(prompt, ChatPrompt):
            render = self.chat_template.render
            is_short = isinstance(prompt.messages, list) and len(prompt.messages) <= _QUICK_MESSAGES
            text = render(prompt) if is_short else await asyncio.to_thread(render, prompt)
            prompt = TextPrompt(text, add_special_tokens=False)  # the template has written them
        if isinstance(prompt, TokenPrompt):
            return prompt
        if len(prompt.text) <= _QUICK_CHARACTERS:
            return self._encode_text(prompt)
        return await asyncio.to_thread(self._encode_text, prompt)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._inner.decode(token_ids, skip_special_tokens)
        return text

    def token_text(self, token_id: int) -> str:
        """One token as it reads in mid-text."""
        return self.decode([*self._lead_in, token_id])[self._lead_in_length :]

    def token_id(self, name: str) -> int | None:
        return self._inner.token_to_id(name)

    def ends_in_thought(self, token_ids: Sequence[int]) -> bool:
        """Some chat templates open the thought themselves."""
        return self.decode(token_ids[-len(THINK_START) - 4 :]).rstrip().endswith(THINK_START)

    def token_names(self, token_ids: Sequence[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._inner.id_to_token(token) or "" for token in token_ids]

    def token_bytes(self, token_id: int) -> bytes:
        """Unlike its text, these are right for a token that holds part of a character."""
        text, [name] = self.token_text(token_id), self.token_names([token_id])
        if "\ufffd" in text:
            if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()

    def _encode_text(self, prompt: TextPrompt) -> TokenPrompt:
        if len(prompt.text) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequestError(
                f"The prompt has {len(prompt.text)} characters; the limit is "
                f"{MAX_PROMPT_CHARACTERS}. Shorten it.",
                "prompt",
            )
        text = checks.text("prompt", prompt.text)
        # Unlike `encode`, this lets go of the GIL.
        [encoding] = self._inner.encode_batch_fast(
            [text], add_special_tokens=prompt.add_special_tokens
        )
        return TokenPrompt(encoding.ids, text)


def _byte_tokenizer() -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(_BYTE_OF, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
