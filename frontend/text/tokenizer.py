"""Text to token ids and back."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from camshaft.frontend.text.chat_template import ChatTemplate
from camshaft.frontend.text.tokenizer_file import BYTE_OF_CHARACTER, encode_text, load_tokenizer

MAX_PROMPT_CHARACTERS = 8 << 20
THINK_START, THINK_END = "<think>", "</think>"
_QUICK_CHARACTERS = 2048  # under a millisecond: not worth a thread
_QUICK_MESSAGES = 16


class Tokenizer:
    def __init__(
        self,
        files: ModelFiles,
        chat_template: str | None,
        template_variables: dict[str, Any] | None = None,
    ) -> None:
        self._inner = load_tokenizer(files)
        self.chat_template = ChatTemplate(files, chat_template, template_variables)
        eos_token = self.chat_template.special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._inner.token_to_id(eos_token) if eos_token else None
        # Some decoders drop the space at the start of a text. So `token_text` decodes a token
        # behind this lead-in, and then cuts the lead-in off.
        self._lead_in = encode_text(self._inner, "a", add_special_tokens=False)[-1:]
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
        return self._inner.decode(token_ids, skip_special_tokens)

    def token_text(self, token_id: int) -> str:
        """One token as it reads in mid-text."""
        return self.decode([*self._lead_in, token_id])[self._lead_in_length :]

    def token_id(self, name: str) -> int | None:
        return self._inner.token_to_id(name)

    def ends_in_thought(self, token_ids: Sequence[int]) -> bool:
        """Whether a prompt ends with `<think>`, as it does with some chat templates."""
        return self.decode(token_ids[-len(THINK_START) - 4 :]).rstrip().endswith(THINK_START)

    def token_names(self, token_ids: Sequence[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._inner.id_to_token(token) or "" for token in token_ids]

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes.

        Unlike its text, they are exact even if it is only part of a character.
        """
        text, [name] = self.token_text(token_id), self.token_names([token_id])
        if "\ufffd" in text:
            if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                return bytes.fromhex(name[3:5])
            if all(character in BYTE_OF_CHARACTER for character in name):
                return bytes(BYTE_OF_CHARACTER[character] for character in name)
        return text.encode()

    def _encode_text(self, prompt: TextPrompt) -> TokenPrompt:
        if len(prompt.text) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequestError(
                f"The prompt has {len(prompt.text)} characters; the limit is "
                f"{MAX_PROMPT_CHARACTERS}. Shorten it.",
                "prompt",
            )
        text = checks.text("prompt", prompt.text)
        return TokenPrompt(encode_text(self._inner, text, prompt.add_special_tokens), text)
