"""Writes a text, or a query and a document, with the chat template of a model that pools.

The messages and the truncation match those of sentence-transformers.
"""

from collections.abc import Sequence
from typing import Any

from camshaft.errors import InvalidRequestError, ModelError
from camshaft.frontend.model.sentence_modules import TemplateSettings
from camshaft.frontend.text.special_tokens import Truncation, common_prefix
from camshaft.frontend.text.tokenizer import Tokenizer


class PoolingTemplate:
    def __init__(
        self, tokenizer: Tokenizer, settings: TemplateSettings, roles: Sequence[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._roles = roles

    def render(self, texts: Sequence[str], prompt: str = "", task: str | None = None) -> str:
        """Write one text for each role. Control tokens that the texts spell stay text."""
        texts = self._tokenizer.chat_template.control_tokens.escape(texts)
        turns = [("system", prompt)] if prompt else []
        messages = [
            self._message(*turn) for turn in (*turns, *zip(self._roles, texts, strict=True))
        ]
        variables = ({"task": task} if task else {}) | (self._settings.variables or {})
        try:
            return self._tokenizer.chat_template.render_verbatim(messages, variables)
        except ModelError:
            raise
        except Exception as error:  # a template is a program, and can fail anyhow
            problem = f"The model's chat template refused the input: {error}"
            raise InvalidRequestError(problem, "input") from None

    def find_ending(self, prompt: str, task: str | None) -> list[int]:
        """Find the tokens that follow any text. They must survive a cut: the model pools there."""
        if not self._settings.keeps_ending:
            return []
        samples = (
            self.render([text] * len(self._roles), prompt, task) for text in ("0", "1 2 3 4")
        )
        backwards = [self._tokenizer.encode_bare(each, None)[::-1] for each in samples]
        return common_prefix(*backwards)[::-1]

    def find_problem(self, prompt: str) -> str:
        """Say why the template can't write the inputs, or return "" if it can."""
        if not self._tokenizer.chat_template.exists:
            return "there is none"
        texts = ["alpha"] * len(self._roles)
        try:
            usual = self.render(texts, prompt)
            for index, role in enumerate(self._roles):
                if self.render([*texts[:index], "bravo", *texts[index + 1 :]], prompt) == usual:
                    return f"it leaves out a message with the role {role}"
        except InvalidRequestError as error:
            return f"it fails on them ({error})"
        return ""

    def _message(self, role: str, text: str) -> dict[str, Any]:
        is_flat = self._settings.content_format == "flat"
        return {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}


def open_template(
    tokenizer: Tokenizer, settings: TemplateSettings, roles: Sequence[str], prompt: str
) -> PoolingTemplate | None:
    """Find a content format that works. Return None if none does and the template is optional."""
    stated = settings.content_format
    for content_format in ("flat", "structured") if stated == "auto" else (stated,):
        template = PoolingTemplate(
            tokenizer, settings._replace(content_format=content_format), roles
        )
        if not (problem := template.find_problem(prompt)):
            return template
    if settings.is_required:
        raise ModelError(
            f"This model's inputs go through a chat template, but {problem}. Give a "
            f"chat_template that writes messages with the role {' and '.join(roles)}."
        )
    return None


def cut_before_ending(tokens: list[int], ending: list[int], cut: Truncation) -> list[int]:
    if cut.max_tokens is None or len(tokens) <= cut.max_tokens:
        return tokens
    return cut.keep(tokens, cut.max_tokens)[: cut.max_tokens - len(ending)] + ending
