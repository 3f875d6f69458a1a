"""Builds chat messages for APIs that list texts, thoughts and tool calls as separate parts."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, TypeAlias

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.images.parts import MEDIA, is_image
from camshaft.frontend.text.templates.messages import refuse_part

Content: TypeAlias = str | list[Json]  # a list of parts if there are media among them


class Transcript:
    """Joins adjacent assistant parts into one message, and likewise the opening system parts."""

    def __init__(self) -> None:
        self._turns: list[dict[str, Any]] = []  # texts are lists, which `messages` joins

    def add_text(self, role: str, text: Content) -> None:
        role = "system" if role == "developer" else role
        is_opening = role == "system" and len(self._turns) == 1
        self._turn(role, may_join=role == "assistant" or is_opening)["content"].append(text)

    def add_thought(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: Content, is_error: bool = False) -> None:
        result = {"role": "tool", "tool_call_id": call_id, "content": [text]}
        self._turns.append(result | {"is_error": True} if is_error else result)

    def messages(self) -> list[Json]:
        messages = [dict(turn) for turn in self._turns]
        for message in messages:
            for name in message.keys() & {"content", "reasoning"}:
                message[name] = join_content(filter(None, message[name]), "\n\n")
        return messages

    def _turn(self, role: str, may_join: bool = True) -> dict[str, Any]:
        if not (may_join and self._turns and self._turns[-1]["role"] == role):
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def join_content(pieces: Iterable[Content], separator: str = "\n") -> Content:
    pieces = list(pieces)
    if all(isinstance(each, str) for each in pieces):
        return separator.join(map(str, pieces))
    as_lists = ([{"type": "text", "text": p}] if isinstance(p, str) else p for p in pieces)
    return list(chain.from_iterable(as_lists))


def read_media(part: Json, field: str, is_result: bool) -> Content:
    """Pass on an image, or any media in a tool's result. The model decides what becomes of it."""
    if is_image(part) or (is_result and str(part.get("type")) in MEDIA):
        return [part]
    return refuse_part(part, field)


def read_parts(
    name: str, content: Any, text_fields: dict[str, str], is_result: bool = False
) -> Content:
    """Read a string or a list of parts. `text_fields` names the text field of each part type."""
    if isinstance(content, str):
        return content
    return join_content(
        fields.text(part, field)
        if (field := text_fields.get(str(part.get("type"))))
        else read_media(part, name, is_result)
        for part in fields.objects(name, content)
    )


def text_of_parts(name: str, content: Any, text_fields: dict[str, str]) -> str:
    """Like `read_parts`, where there is no place for an image."""
    text = read_parts(name, content, text_fields)
    return text if isinstance(text, str) else refuse_part(next(filter(is_image, text)), name)
