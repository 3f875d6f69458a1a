"""Prepares a conversation for a chat template, in three steps.

1. `read_messages` checks the messages, and gives each the form that templates expect.
2. `fit_to_template` rewrites what this template can't show, such as a role that it doesn't know.
   It changes no earlier turn, so a growing conversation keeps its cached prefix.
3. `ControlTokens.escape` keeps the messages' text from being read as control tokens.
"""

import re
import reprlib
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple, NoReturn, TypeAlias

import msgspec

from camshaft.errors import InvalidRequestError
from camshaft.frontend.images.parts import MEDIA
from camshaft.frontend.requests import checks
from camshaft.frontend.text.answers.syntaxes import (
    CALL_SYNTAXES,
    HARMONY_CALLS,
    PLAIN_JSON,
    CallSyntax,
    JsonCalls,
    NamedCall,
    PythonCalls,
    XmlCall,
)
from camshaft.frontend.text.answers.values import to_json

Message: TypeAlias = dict[str, Any]

MAX_MESSAGES = 4096
MAX_TOOL_CALLS = 16384  # in a whole conversation
_THOUGHT_FIELDS = "reasoning", "reasoning_content", "thinking"  # each template reads one of them
# Random, so that no message can contain it. Digits pass unchanged through a template's filters.
MARK = str(10**24 + secrets.randbelow(10**24))
# Stands for an image in a message's text, with its number in the conversation
IMAGE_MARK = re.compile(f"{MARK}i([0-9]+)i")


def read_messages(given: Any, no_images_because: str | None) -> list[Message]:
    """`no_images_because` is None for a model that takes them."""
    messages = checks.items("messages", given, MAX_MESSAGES)
    if not messages:
        raise InvalidRequestError("messages is empty. Give at least one.", "messages")
    lists = (message.get("tool_calls") for message in messages if isinstance(message, Mapping))
    if (total := sum(len(calls) for calls in lists if isinstance(calls, Sized))) > MAX_TOOL_CALLS:
        problem = f"The messages hold {total} tool calls; the limit is {MAX_TOOL_CALLS}."
        raise InvalidRequestError(problem, "messages")
    numbers = count()
    return [read_message(each, no_images_because or numbers) for each in messages]


def read_message(given: Any, images: Iterator[int] | str = "It has no place here.") -> Message:
    """Checks a message, and returns a copy whose content is one string.

    `images` numbers its images, or else is the reason why it may have none.
    """
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        checks.refuse("messages", given, 'a list of {"role": ..., "content": ...}')
    # SDKs send back a message with its unused fields as nulls, and templates ask `in message`.
    message = {name: value for name, value in given.items() if value is not None}
    content = message.get("content")
    if isinstance(content, list):
        content = _join_parts(content, message["role"] == "tool", images)
    if message["role"] == "tool" and checks.boolean("is_error", message.pop("is_error", False)):
        content = f"Error: {checks.text('content', content)}"  # templates show no such field
    if message["role"] == "assistant":
        content = message.get("refusal", "") if content in (None, "") else content
        if "function_call" in message and not message.get("tool_calls"):
            problem = "An earlier message's function_call is not supported. Use tool_calls."
            raise InvalidRequestError(problem, "messages")
        if thought := next(filter(None, map(message.get, _THOUGHT_FIELDS)), None):
            message |= dict.fromkeys(_THOUGHT_FIELDS, thought)
    if calls := checks.items("tool_calls", message.pop("tool_calls", [])):
        message["tool_calls"] = list(map(_parse_arguments, calls))
    return message | {"content": checks.text("content", content)}


def refuse_part(part: Any, field: str) -> NoReturn:
    if not isinstance(part, Mapping) or "type" not in part:
        checks.refuse(field, part, 'made of parts of type "text"')
    raise InvalidRequestError(
        f"{field} has a part of type {reprlib.repr(part['type'])}, which is not supported. This "
        "server reads text and, with a vision model, images. It reads no audio, video or files.",
        field,
    )


def _join_parts(parts: list[Any], is_result: bool, images: Iterator[int] | str) -> str:
    """Puts a line break between two texts, and none beside an image."""
    pieces = []
    gap = ""
    for part in parts:
        kind = MEDIA.get(str(part.get("type"))) if isinstance(part, Mapping) else None
        if kind == "image" and not isinstance(images, str):
            pieces.append(f"{MARK}i{next(images)}i")
            gap = ""
            continue
        if kind and is_result:
            # The client can't choose what a tool returns, and a refusal would block later turns.
            reads = "only text" if isinstance(images, str) else "only text and images"
            text = f"[{kind} omitted: this model reads {reads}]"
        elif kind == "image":
            problem = f"messages has a part of type {part['type']!r}, which is not supported."
            raise InvalidRequestError(f"{problem} {images}", "messages")
        elif isinstance(part, Mapping) and part.get("type") in ("text", "refusal"):
            text = checks.text("content", part.get(part["type"]))
        else:
            refuse_part(part, "messages")
        pieces += [gap, text]
        gap = "\n"
    return "".join(pieces)


def as_parts(message: Message) -> Message:
    """Gives a message's content as the list of parts that a vision model's template takes."""
    parts: list[Message] = []
    for index, text in enumerate(IMAGE_MARK.split(message["content"])):
        if index % 2:
            parts.append({"type": "image"})
        elif text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def _parse_arguments(call: Any) -> Any:
    """Parses a call's arguments, which OpenAI's API has as JSON text and templates as an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(call, Mapping) and call.get("type") == "custom":
        checks.refuse("tool_calls", "custom", "of type function")
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = msgspec.json.decode(function["arguments"] or "{}")
    except (msgspec.DecodeError, ValueError, RecursionError):
        # A streamed call may have broken off. Refusing it would block every later turn.
        arguments = {"invalid_json": function["arguments"]}
    return {**call, "function": {**function, "arguments": arguments}}


class Traits(NamedTuple):
    """What a chat template can show. `find_traits` detects it."""

    knows_developer: bool = False
    # The roles after which a system message is shown, in its place. None stands for the start.
    system_may_follow: frozenset[str | None] = frozenset()
    takes_repeated_user: bool = False  # others want the user and the assistant to alternate
    takes_user_after_result: bool = False
    shows_tools: bool = False
    shows_calls: bool = False
    takes_several_calls: bool = False  # in one message
    shows_results: bool = False
    needs_short_ids: bool = False  # nine letters or digits, as Mistral's do
    call_syntax: str | None = None


def fit_to_template(messages: list[Message], traits: Traits) -> list[Message]:
    """Rewrites what the template can't show. It edits the messages, so they must be copies."""
    for message in messages:
        if message["role"] == "developer" and not traits.knows_developer:
            message["role"] = "system"
        if traits.needs_short_ids:
            _shorten_ids(message)
        if traits.call_syntax == HARMONY_CALLS and {"tool_calls", "thinking"} <= message.keys():
            # Its template takes either beside a call, shows it as a thought, and refuses both.
            texts = filter(None, [message["thinking"], message["content"]])
            message |= {"thinking": "\n\n".join(texts), "content": ""}
        if "tool_calls" in message and not traits.shows_calls:
            syntax = CALL_SYNTAXES[traits.call_syntax or PLAIN_JSON]
            calls = (_write_call(call, syntax) for call in message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    if not traits.takes_several_calls:
        messages = list(_one_call_at_a_time(messages))
    return _fold_missing_roles(messages, traits)


def move_system_to_last_user(messages: list[Message]) -> list[Message] | None:
    """Prepends an opening system message to the last user message, as Mistral's models expect.

    Returns None if the conversation lacks either.
    """
    first, *rest = messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if first["role"] not in ("system", "developer") or not users:
        return None
    user = rest[users[-1]]
    rest[users[-1]] = user | {"content": f"{first['content']}\n\n{user['content']}"}
    return rest


def _shorten_ids(message: Message) -> None:
    def shorten(id: Any) -> str:
        is_short = isinstance(id, str) and len(id) == 9 and id.isalnum()
        return id if is_short else sha256(ascii(id).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        message["tool_call_id"] = shorten(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [
            {**call, "id": shorten(call.get("id"))} for call in message["tool_calls"]
        ]


def _write_call(call: Mapping[str, Any], syntax: CallSyntax) -> str:
    """Writes a tool call as the model would, for a template that doesn't show calls."""
    function = call.get("function", call)
    name = function.get("name")
    arguments = function.get("arguments") or {}
    opener = "".join(syntax.openers[:1])
    closer = "".join(syntax.closers[:1])
    match syntax.spellings[0]:
        case JsonCalls(arguments_key):
            body = to_json({"name": name, arguments_key: arguments})
            body = f"\n{body}\n" if closer else f"[{body}]" if opener else body
        case NamedCall(before_name, _, before_arguments, _):
            body = f"{before_name}{name}{before_arguments}{to_json(arguments)}"
        case XmlCall():
            texts = {k: v if isinstance(v, str) else to_json(v) for k, v in arguments.items()}
            body = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in texts.items())
            body = f"\n<function={name}>\n{body}</function>\n"
        case PythonCalls():
            listed = ", ".join(f"{key}={to_json(value)}" for key, value in arguments.items())
            body = f"[{name}({listed})]"
    return opener + body + closer


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, followed by its result."""
    unread = messages[::-1]
    while unread:
        message = unread.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while unread and unread[-1]["role"] == "tool":
            results.setdefault(str(unread[-1].get("tool_call_id")), []).append(unread.pop())
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield from results.pop(str(call.get("id")), ())
            message = {"role": "assistant", "content": ""}
        for unmatched in results.values():
            yield from unmatched


def _fold_missing_roles(messages: list[Message], traits: Traits) -> list[Message]:
    """Merges each message whose role can't stand there into its neighbour, or a user message.

    Merging comes first, because many templates want roles to alternate.
    """
    turns: list[list[Message]] = []
    is_open = False  # the last turn consists of folded messages, so a user's message may join it
    for message in messages:
        role = message["role"]
        last_role = turns[-1][0]["role"] if turns else None
        last_role = "system" if last_role == "developer" else last_role
        if role in ("system", "developer"):
            # Where roles must alternate, a template may count a later system message as a turn.
            has_place = last_role in traits.system_may_follow and (
                traits.takes_repeated_user or not turns
            )
        elif role == "user" and last_role == "user":
            has_place = traits.takes_repeated_user and not is_open
        elif role == "user" and last_role == "tool":
            has_place = traits.takes_user_after_result
        else:
            has_place = role != "tool" or traits.shows_results
        if has_place:
            turns.append([message])
        elif last_role in ("user", "tool") or (role != "tool" and last_role == "system"):
            turns[-1].append(message)
        else:
            turns.append([message | {"role": "user"}])
        is_open = role != "user" and not has_place and turns[-1][0]["role"] == "user"
    return [
        turn[0] | {"content": "\n\n".join(message["content"] for message in turn)} for turn in turns
    ]


class ControlTokens:
    """Escapes the control tokens that a message spells, so that only the template writes any.

    A tokenizer looks for control tokens first, and normalizes the rest of the text afterwards. So
    `MARK` is put inside each control token, and the tokenizer is given a normalizer that takes it
    out again. The text is then tokenized like any other.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = {text for text in texts if len(text) > 1}
        self._lengths = sorted({len(text) for text in self._texts})
        # Some vocabularies have thousands, but with few distinct prefixes, so search for those.
        starts = sorted({text[:2] for text in self._texts})
        self._start = re.compile(f"(?={'|'.join(map(re.escape, starts)) or '(?!)'})")

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Copies a JSON-like value, with `MARK` put in every control token except `keep`."""
        if isinstance(value, str):
            return self._escape_text(value, keep)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each, keep) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(each, keep) for each in value]
        return value

    def _escape_text(self, text: str, keep: Collection[str]) -> str:
        pieces, end = [], 0
        for match in self._start.finditer(text):
            start = match.start()
            found = self._texts.intersection(text[start : start + n] for n in self._lengths)
            if found.difference(keep):
                pieces += [text[end : start + 1], MARK]
                end = start + 1
        return "".join([*pieces, text[end:]]) if pieces else text
