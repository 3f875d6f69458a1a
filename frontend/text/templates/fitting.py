"""Rewrites a conversation so that a template with few roles still shows all of it.

`fit_to_template` changes no earlier turn, so a growing conversation keeps its cached prefix.
"""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

from camshaft.frontend.text.answers.syntaxes import (
    CALL_SYNTAXES,
    PLAIN_JSON,
    CallSyntax,
    JsonCalls,
    NamedCall,
    PythonCalls,
    XmlCall,
)
from camshaft.frontend.text.answers.values import to_json
from camshaft.frontend.text.templates.messages import Message
from camshaft.frontend.text.templates.traits import Traits


def fit_to_template(messages: list[Message], traits: Traits) -> list[Message]:
    """Edits the messages, which must be the caller's own copies."""
    for message in messages:
        if message["role"] == "developer" and not traits.knows_developer:
            message["role"] = "system"
        if traits.needs_short_ids:
            _shorten_ids(message)
        if "tool_calls" in message and not traits.shows_calls:
            syntax = CALL_SYNTAXES[traits.call_syntax or PLAIN_JSON]
            calls = (_spell(call, syntax) for call in message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    if not traits.takes_several_calls:
        messages = list(_one_call_at_a_time(messages))
    return _fold_missing_roles(messages, traits)


def move_system_to_last_user(messages: list[Message]) -> list[Message] | None:
    """Puts an opening system message before the user's last words, as Mistral's models have it.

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
        is_fit = isinstance(id, str) and len(id) == 9 and id.isalnum()
        return id if is_fit else sha256(ascii(id).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        message["tool_call_id"] = shorten(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [
            {**call, "id": shorten(call.get("id"))} for call in message["tool_calls"]
        ]


def _spell(call: Mapping[str, Any], syntax: CallSyntax) -> str:
    function = call.get("function", call)
    name, arguments = function.get("name"), function.get("arguments") or {}
    opener, closer = "".join(syntax.openers[:1]), "".join(syntax.closers[:1])
    match syntax.spellings[0]:
        case JsonCalls(arguments_key):
            body = to_json({"name": name, arguments_key: arguments})
            body = f"\n{body}\n" if closer else f"[{body}]" if opener else body
        case NamedCall(before_name, _, before_arguments):
            body = f"{before_name}{name}{before_arguments}{to_json(arguments)}"
        case XmlCall(function_tag, tag):
            texts = {k: v if isinstance(v, str) else to_json(v) for k, v in arguments.items()}
            body = "".join(f"<{tag}={key}>\n{text}\n</{tag}>\n" for key, text in texts.items())
            body = f"\n<{function_tag}={name}>\n{body}</{function_tag}>\n"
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
    """A message whose role has no place becomes part of its neighbour, or a user's message.

    It doesn't simply become a user's message, because many templates want roles to alternate.
    """
    groups: list[list[Message]] = []
    is_open = False  # the last group consists of folded messages, so a user's message may join it
    for message in messages:
        role, last_role = message["role"], groups[-1][0]["role"] if groups else None
        last_role = "system" if last_role == "developer" else last_role
        if role in ("system", "developer"):
            # Where roles must alternate, a template may count a later system message as a turn.
            has_place = last_role in traits.system_may_follow and (
                traits.takes_repeated_user or not groups
            )
        elif role == "user" and last_role == "user":
            has_place = traits.takes_repeated_user and not is_open
        elif role == "user" and last_role == "tool":
            has_place = traits.takes_user_after_result
        else:
            has_place = role != "tool" or traits.shows_results
        if has_place:
            groups.append([message])
        elif last_role in ("user", "tool") or (role != "tool" and last_role == "system"):
            groups[-1].append(message)
        else:
            groups.append([message | {"role": "user"}])
        is_open = role != "user" and not has_place and groups[-1][0]["role"] == "user"
    return [
        group[0] | {"content": "\n\n".join(message["content"] for message in group)}
        for group in groups
    ]
