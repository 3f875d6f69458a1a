"""Text to token ids and back."""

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
_SUSPICIOUS_CHARACTERS_PER_TOKEN = 6  # prose has about 4. A shorter text is simply tokenized
_PIECE_CHARACTERS = 1 << 14
_TOKENS_ADDED_BY_A_CUT = 64  # at most. Cutting through a word adds one or two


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
        self._token_texts: dict[int, str] = {}  # logprobs ask for the same tokens over and over
        self._lead_in_length = len(self.decode(self._lead_in))

    def encode(self, prompt: Prompt, limit: int | None = None) -> TokenPrompt:
        """A text that is far over `limit` tokens is refused before all of it is tokenized."""
        if isinstance(prompt, TokenPrompt):
            return prompt
        if isinstance(prompt, ChatPrompt):  # the template writes the special tokens
            prompt = TextPrompt(self.chat_template.render(prompt), add_special_tokens=False)
        if len(prompt.text) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequestError(
                f"The prompt has {len(prompt.text)} characters; the limit is "
                f"{MAX_PROMPT_CHARACTERS}. Shorten it.",
                "prompt",
            )
        text = checks.text("prompt", prompt.text)
        if limit and len(text) > max(_SUSPICIOUS_CHARACTERS_PER_TOKEN * limit, _PIECE_CHARACTERS):
            self._refuse_if_far_over(text, limit)
        return TokenPrompt(encode_text(self._inner, text, prompt.add_special_tokens), text)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._inner.decode(token_ids, skip_special_tokens)

    def token_text(self, token_id: int) -> str:
        """One token as it reads in mid-text."""
        if token_id not in self._token_texts:
            text = self.decode([*self._lead_in, token_id])[self._lead_in_length :]
            self._token_texts[token_id] = text
        return self._token_texts[token_id]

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

    def _refuse_if_far_over(self, text: str, limit: int) -> None:
        """Counts tokens piece by piece, and stops as soon as there are certainly too many."""
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            at_least += len(encode_text(self._inner, piece, False)) - _TOKENS_ADDED_BY_A_CUT
            if at_least >= limit:
                checks.refuse_long_prompt(f"more than {at_least}", limit)
