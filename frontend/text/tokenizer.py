"""Turns prompts into token ids, and token ids into text."""

import re
from collections.abc import Sequence
from typing import Any, cast

from msgspec.structs import replace

from camshaft.errors import InvalidRequestError
from camshaft.frontend.images.layouts import TEXT_ONLY, Layout
from camshaft.frontend.images.reader import Expansion
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import (
    ChatPrompt,
    Markup,
    Prompt,
    TextPrompt,
    ThoughtState,
    TokenPrompt,
)
from camshaft.frontend.text.answers.syntaxes import markers_of
from camshaft.frontend.text.special_tokens import PairSpecialTokens, SpecialTokens
from camshaft.frontend.text.templates.chat_template import MAX_PROMPT_CHARACTERS, ChatTemplate
from camshaft.frontend.text.templates.infill import find_infill_format
from camshaft.frontend.text.templates.messages import MARK, ControlTokens, read_message
from camshaft.frontend.text.tokenizer_file import BYTE_OF_CHARACTER, load_tokenizer

_TAIL_TOKENS = 24  # enough to hold the start of a thought, even spelt byte by byte
# A text with more characters than this for each allowed token is counted in pieces first.
_SUSPICIOUS_CHARACTERS_PER_TOKEN = 6  # prose has about 4
_PIECE_CHARACTERS = 1 << 14
_TOKENS_ADDED_BY_A_CUT = 64  # at most. Cutting through a word adds one or two


class Tokenizer:
    """A model's tokenizer together with its chat template."""

    def __init__(
        self,
        files: ModelFiles,
        chat_template: str | None,
        template_variables: dict[str, Any] | None = None,
        chosen_syntaxes: Markup | None = None,
        system_prompt: str | None = None,
        images: Layout | str = TEXT_ONLY,
    ) -> None:
        self._inner, added, self.truncates_left, self.uses_token_type_ids = load_tokenizer(files)
        self.control_token_ids: frozenset[int] = frozenset(
            map(self._inner.token_to_id, filter(added.get, added))
        )
        self.chat_template = ChatTemplate(
            files, chat_template, template_variables, added, chosen_syntaxes, system_prompt, images
        )
        self.infill = find_infill_format(added)
        # Qwen's markers are added tokens, but aren't listed as control tokens.
        markers = [*self.infill[:3], *self.infill.ends] if self.infill else []
        self._infill_tokens = ControlTokens([*filter(added.get, added), *markers])
        bos_token = self.chat_template.special_tokens.get("bos_token")
        bos = [self.token_id(bos_token)] if bos_token else None
        # The BOS that the tokenizer puts before every text, as a list, or else None
        self._added_bos = bos if encode_text(self._inner, "", True)[:1] == bos else None
        eos_token = self.chat_template.special_tokens.get("eos_token")
        self.eos_token_id = self.token_id(eos_token) if eos_token else None
        # Some decoders drop the space at the start of a text. So `token_text` decodes a token
        # behind this lead-in, and then cuts the lead-in off.
        self._lead_in = encode_text(self._inner, "a")[-1:]
        self._token_texts: dict[int, str] = {}  # logprobs ask for the same tokens over and over
        self._lead_in_length = len(self.decode(self._lead_in))

    def encode(
        self, prompt: Prompt, limit: int | None = None, images: Sequence[Expansion] = ()
    ) -> TokenPrompt:
        """Tokenizes a prompt. One that is far over `limit` tokens is refused without finishing.

        `images` are its images, as an `ImageReader` has read them.
        """
        if isinstance(prompt, TokenPrompt):
            return prompt
        if isinstance(prompt, ChatPrompt):
            return self._encode_chat(prompt, limit, images)
        if prompt.images:
            return self._encode_with_images(prompt, limit, images)
        if prompt.suffix:
            return self._encode_infill(prompt, limit)
        token_ids = self._encode_text(prompt, limit)
        if prompt.add_special_tokens and token_ids[1:2] == self._added_bos:
            del token_ids[0]  # the text began with a BOS of its own
        return TokenPrompt(token_ids, prompt.text)

    def _encode_chat(
        self, chat: ChatPrompt, limit: int | None, images: Sequence[Expansion]
    ) -> TokenPrompt:
        marked, order = self.chat_template.render_with_images(chat)
        if images:
            bare = TextPrompt(marked, add_special_tokens=False)  # the template writes those
            prompt = self._encode_with_images(bare, limit, [images[index] for index in order])
        else:
            prompt = TokenPrompt(self.encode_bare(marked, limit))
        prompt.text = marked.replace(MARK, "")
        begun = ""
        if chat.continue_final_message:
            begun = read_message(chat.messages[-1])["content"]
        prompt.thought_state = self.chat_template.thought_syntax.state_after(prompt.text, begun)
        return prompt

    def _encode_with_images(
        self, prompt: TextPrompt, limit: int | None, images: Sequence[Expansion]
    ) -> TokenPrompt:
        """Puts each image in place of a placeholder, and tokenizes the texts between pictures."""
        if not (layout := self.chat_template.layout):
            problem = f"The prompt has an image. {self.chat_template.no_images_because}"
            raise InvalidRequestError(problem, "prompt")
        first, *others = prompt.text.split(layout.placeholder)
        if len(others) != len(images) or prompt.suffix:
            raise InvalidRequestError(
                f"There are {len(images)} images, but the prompt has {layout.placeholder} "
                f"{len(others)} times. It, or the chat template, must write {layout.marker} once "
                "for each. It can have no suffix.",
                "prompt",
            )
        result = TokenPrompt([], prompt.text)
        tokens = result.token_ids
        if prompt.add_special_tokens and self._added_bos:
            has_own = self.encode_bare(first, limit)[:1] == self._added_bos
            tokens += [] if has_own else cast(list[int], self._added_bos)
        filler = self.token_id(layout.picture_token) or 0  # GGUF files of Gemma 3 lack it
        text = first
        for image, following in zip(images, others, strict=True):
            for piece in (*image, following):
                if isinstance(piece, str):
                    text += piece
                    continue
                tokens += self.encode_bare(text, limit)
                result.pictures.append(replace(piece, start=len(tokens)))
                tokens += [filler] * piece.end
                text = ""
        if not (last := self.encode_bare(text, limit)):
            raise InvalidRequestError(f"An image must be written as {layout.marker}.", "prompt")
        tokens += last
        return result

    def _encode_infill(self, prompt: TextPrompt, limit: int | None) -> TokenPrompt:
        if not self.infill:
            problem = "This model has no tokens for filling in the middle. Leave suffix out."
            raise InvalidRequestError(problem, "suffix")
        escape = self._infill_tokens.escape
        marked = self.infill.write(escape(prompt.text), escape(prompt.suffix))
        bos = self._added_bos if prompt.add_special_tokens and self._added_bos else []
        token_ids = [*cast(list[int], bos), *self.encode_bare(marked, limit)]
        ends = [token for token in map(self.token_id, self.infill.ends) if token is not None]
        return TokenPrompt(token_ids, prompt.text, "over", ends)

    def _encode_text(self, prompt: TextPrompt, limit: int | None) -> list[int]:
        if len(prompt.text) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequestError(
                f"The prompt has {len(prompt.text)} characters; the limit is "
                f"{MAX_PROMPT_CHARACTERS}. Shorten it.",
                "prompt",
            )
        text = checks.text("prompt", prompt.text)
        if limit and len(text) > max(_SUSPICIOUS_CHARACTERS_PER_TOKEN * limit, _PIECE_CHARACTERS):
            self._refuse_if_far_over(text, limit)
        return encode_text(self._inner, text, prompt.add_special_tokens)

    def encode_bare(self, text: str, limit: int | None) -> list[int]:
        """Tokenizes text without adding special tokens. `limit` is as in `encode`."""
        return self._encode_text(TextPrompt(text, add_special_tokens=False), limit)

    def find_special_tokens(self) -> tuple[SpecialTokens, PairSpecialTokens]:
        """Finds the special tokens that the tokenizer puts around one text, and around a pair."""
        first, second = (encode_text(self._inner, text) for text in ("a", "b"))
        [pair] = self._inner.encode_batch([("a", "b")], add_special_tokens=True)
        single = SpecialTokens.of(encode_text(self._inner, "a", True), first)
        return single, PairSpecialTokens.of(pair.ids, pair.type_ids, first, second)

    def encode_piece(self, text: str) -> list[int]:
        """Tokenizes a short text as it would appear in mid-answer, with no space put before it."""
        lead_in, both = (encode_text(self._inner, each) for each in ("\n", "\n" + text))
        if both[: len(lead_in)] == lead_in:
            return both[len(lead_in) :]
        return encode_text(self._inner, text)

    def decode(self, token_ids: Sequence[int]) -> str:
        return cast(str, self._inner.decode(token_ids, False))  # special tokens are kept

    def token_text(self, token_id: int) -> str:
        """Returns a token's text as it reads in mid-text, with any leading space."""
        if token_id not in self._token_texts:
            text = self.decode([*self._lead_in, token_id])[self._lead_in_length :]
            self._token_texts[token_id] = text
        return self._token_texts[token_id]

    def token_id(self, name: str) -> int | None:
        return cast(int | None, self._inner.token_to_id(name))

    def thought_state(self, prompt: TokenPrompt) -> ThoughtState:
        """Returns whether the prompt leaves the model before, inside or after its thought."""
        if prompt.thought_state:
            return prompt.thought_state
        tail = self.decode(prompt.token_ids[-_TAIL_TOKENS:])
        return self.chat_template.thought_syntax.state_after(tail)

    def marker_token_ids(self, markup: Markup) -> frozenset[int]:
        """Returns the control tokens that must stay in the text for this markup to be parsed."""
        return self.control_token_ids.intersection(map(self.token_id, markers_of(markup)))

    def token_names(self, token_ids: Sequence[int]) -> list[str]:
        """Returns the tokens as the vocabulary spells them."""
        return [self._inner.id_to_token(token) or "" for token in token_ids]

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes, which are exact even if it is only part of a character."""
        text = self.token_text(token_id)
        [name] = self.token_names([token_id])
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
            at_least += len(encode_text(self._inner, piece)) - _TOKENS_ADDED_BY_A_CUT
            if at_least >= limit:
                checks.refuse_long_prompt(at_least, limit, is_exact=False)


def encode_text(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    """Tokenizes with the GIL released, which in tokenizers 0.x only the batch methods do."""
    encode_batch = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    [encoding] = encode_batch([text], add_special_tokens=add_special_tokens)
    return cast(list[int], encoding.ids)
