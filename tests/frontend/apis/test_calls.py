"""Tool calls as each dialect's SDK puts them together, whole and streamed."""

import json

import pytest

from tests.support.agent_model import LOOK, SCHEMA


def in_chat(server, cue, stream, limit, strict):
    tool = {"type": "function", "function": LOOK | {"strict": strict}}
    fields = {"model": "", "messages": [{"role": "user", "content": cue}], "tools": [tool]}
    fields |= {"temperature": 0, "max_tokens": limit}
    if stream:
        chunks = [
            each.choices[0] for each in server.openai.chat.completions.create(**fields, stream=True)
        ]
        parts = [chunk.delta for chunk in chunks]
    else:
        parts = [server.openai.chat.completions.create(**fields).choices[0].message]
    calls = [call.function.arguments for part in parts for call in part.tool_calls or ()]
    return "".join(part.content or "" for part in parts), list(map(json.loads, calls))


def in_responses(server, cue, stream, limit, strict):
    fields = {"model": "", "input": cue, "tools": [{"type": "function", "strict": strict, **LOOK}]}
    fields |= {"temperature": 0, "max_output_tokens": limit}
    if stream:  # as Codex does, which runs a call whatever its status
        events = server.openai.responses.create(**fields, stream=True)
        items = [event.item for event in events if event.type == "response.output_item.done"]
    else:
        items = server.openai.responses.create(**fields).output
    text = "".join(item.content[0].text for item in items if item.type == "message")
    return text, [json.loads(item.arguments) for item in items if item.type == "function_call"]


def in_messages(server, cue, stream, limit, strict):
    tool = {"name": "look", "input_schema": SCHEMA, "strict": strict}
    fields = {"model": "", "messages": [{"role": "user", "content": cue}], "tools": [tool]}
    fields |= {"max_tokens": limit, "extra_body": {"temperature": 0}}
    if stream:  # this SDK mends unfinished JSON
        with server.anthropic.messages.stream(**fields) as events:
            blocks = events.get_final_message().content
    else:
        blocks = server.anthropic.messages.create(**fields).content
    text = "".join(block.text for block in blocks if block.type == "text")
    return text, [block.input for block in blocks if block.type == "tool_use"]


every_dialect = pytest.mark.parametrize("ask", [in_chat, in_responses, in_messages])
both_ways = pytest.mark.parametrize("stream", [False, True])


@every_dialect
@both_ways
def test_a_broken_call_is_text(agent_server, ask, stream):
    cut = '<tool_call>{"name": "look", "arguments": {"at": "a '
    assert ask(agent_server, "#", stream, 2, False) == (cut, [])
    malformed = '\n<tool_call>{"name": "look", "arguments": {"at": 1, oops'
    assert ask(agent_server, "^", stream, 9, False) == (malformed, [])


@every_dialect
@both_ways
def test_a_whole_call_counts_though_the_limit_cuts_its_closer_off(agent_server, ask, stream):
    assert ask(agent_server, "#", stream, 3, False) == ("", [{"at": "a valve"}])
