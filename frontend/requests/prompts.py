"""A prompt as text, chat messages or token ids, and the parsing of what callers pass as one."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from camshaft.frontend.requests import checks
from camshaft.protocol.messages import Picture

PromptLike: TypeAlias = str | Mapping[str, Any] | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
# Where a prompt's end leaves the model's thought: it may start one, is inside one, or is past it.
ThoughtState: TypeAlias = Literal["may_begin", "open", "over"]


class Markup(Struct, frozen=True):
    """The syntaxes in which to parse an answer's thought and tool calls, by name.

    `text/answers/syntaxes.py` defines them. None leaves that part in the text.
    """

    thoughts: str | None = None
    calls: str | None = None


class TextPrompt(Struct, tag=True):
    text: str
    add_special_tokens: bool = True
    suffix: str = ""  # with one, the model fills in what lies between the text and this
    images: list[Any] = []  # one for each of the model's placeholders in the text


class ChatPrompt(Struct, tag=True):
    messages: Any
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Any = None
    tools: Any = None


class TokenPrompt(Struct, tag=True):
    token_ids: list[int]
    text: str | None = None  # the text that was tokenized, if known
    thought_state: ThoughtState | None = None  # known for chats
    end_tokens: list[int] = []  # besides EOS, for an answer that fills in the middle
    pictures: list[Picture] = []

    @property
    def pixel_bytes(self) -> int:
        return sum(len(each.pixels) for each in self.pictures)


Prompt: TypeAlias = TextPrompt | ChatPrompt | TokenPrompt


def parse_prompt(given: Any) -> Prompt:
    """Parse a prompt in any of vLLM's forms, or a list of chat messages."""
    if isinstance(given, str):
        return TextPrompt(checks.text("prompt", given))
    if isinstance(given, Mapping):
        if given.keys() - {"multi_modal_data"} == {"prompt"}:
            images = _parse_images(given.get("multi_modal_data") or {})
            return TextPrompt(checks.text("prompt", given["prompt"]), images=images)
        if given.keys() - {"prompt"} == {"prompt_token_ids"}:
            tokens = checks.items("prompt_token_ids", given["prompt_token_ids"])
            text = None if given.get("prompt") is None else checks.text("prompt", given["prompt"])
            return TokenPrompt(checks.token_ids("prompt", tokens), text)
    elif isinstance(given, list | tuple) or hasattr(given, "tolist"):
        listed = checks.items("prompt", given)
        if listed and isinstance(listed[0], Mapping):
            return ChatPrompt(listed)
        return TokenPrompt(checks.token_ids("prompt", listed))
    wanted = 'a string, {"prompt_token_ids": [...]} or a list of messages'
    return checks.refuse("prompt", given, wanted)


def _parse_images(data: Any) -> list[Any]:
    if not isinstance(data, Mapping):
        checks.refuse("multi_modal_data", data, '{"image": ...}')
    for kind in data:
        checks.one_of("multi_modal_data", kind, ("image",))
    images = data.get("image", [])
    return list(images) if isinstance(images, list | tuple) else [images]


def parse_texts(name: str, given: Any) -> list[str]:
    """Parse one text, or a list of them."""
    listed = [given] if isinstance(given, str) else checks.items(name, given)
    return [checks.text(name, each) for each in listed]


def parse_inputs(name: str, given: Any) -> list[str | list[int]]:
    """Parse the inputs to embed: a text or token ids, or a list of either."""
    listed = [given] if isinstance(given, str | Mapping) else checks.items(name, given)
    if listed and isinstance(listed[0], Integral):
        listed = [listed]
    return [_parse_input(name, each) for each in listed]


def _parse_input(name: str, given: Any) -> str | list[int]:
    if isinstance(given, Mapping) and given.keys() in ({"prompt"}, {"prompt_token_ids"}):
        [given] = given.values()
    if isinstance(given, str):
        return checks.text(name, given)
    if isinstance(given, list | tuple) or hasattr(given, "tolist"):
        return checks.token_ids(name, checks.items(name, given))
    return checks.refuse(name, given, "made of strings, or of lists of token ids")
