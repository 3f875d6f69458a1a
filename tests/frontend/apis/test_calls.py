"""Tool calls as each dialect's SDK puts them together, whole and streamed."""

import json
import re

import psutil
import pytest

from camshaft import SamplingParams, connect
from tests.support.agent_model import LOOK, SCHEMA, save_agent_model
from tests.support.servers import Server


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
def test_a_strict_call_follows_its_schema(agent_server, ask, stream):
    """Left to itself, the model gives this tool a number, and then breaks off."""
    assert ask(agent_server, "~", stream, 60, False)[1] == []
    assert ask(agent_server, "~", stream, 60, True)[1] == [{"at": "a valve"}]


def test_strict_tools_in_python(agent_server):
    tools = [{"type": "function", "function": LOOK | {"strict": True}}]
    messages, params = (
        [{"role": "user", "content": "~"}],
        SamplingParams(temperature=0, max_tokens=60),
    )
    with connect(agent_server.name) as llm:
        [answer] = llm.chat(messages, params, tools=tools, parse=True)[0].outputs
    assert [call.arguments for call in answer.tool_calls] == ['{"at": "a valve"}']


def test_a_strict_tool_that_cannot_be_enforced_is_refused(agent_server):
    odd = {"name": "odd", "parameters": {"properties": {"p": {"uniqueItems": True}}}}
    body = {"messages": [{"role": "user", "content": "#"}], "max_tokens": 1}
    for strict, status in ((False, 200), (True, 400)):
        tools = [
            {"type": "function", "function": each | {"strict": strict}} for each in (LOOK, odd)
        ]
        answer = agent_server.request("/v1/chat/completions", body | {"tools": tools})
        assert answer.status == status
    error = answer.json()["error"]
    assert error["param"] == "tools" and re.search(
        'tool "odd" .* \\["uniqueItems"\\]', error["message"]
    )


@every_dialect
@both_ways
def test_a_call_that_ends_an_unclosed_thought_is_made(agent_server, ask, stream):
    for strict in (False, True):
        assert ask(agent_server, "$", stream, 9, strict)[1] == [{"at": "a valve"}]


@every_dialect
@both_ways
def test_a_whole_call_counts_though_the_limit_cuts_its_closer_off(agent_server, ask, stream):
    assert ask(agent_server, "#", stream, 3, False) == ("", [{"at": "a valve"}])


@pytest.mark.long
def test_strict_calls_are_the_same_with_drafts_and_after_a_crash(tmp_path):
    """The model thinks, opens a call in XML, and then says whatever the masks allow."""
    opening = ["<think>", "Hm", "</think>", "<tool_call>", "\n<function=look>\n<parameter=at>\n"]
    model = save_agent_model(tmp_path, {"?": opening})
    properties = {"at": {"type": "string", "pattern": "^[ab]{2000}$"}, "n": {"enum": [7]}}
    function = {"name": "look", "parameters": {"properties": properties, "required": ["at", "n"]}}
    fields = {"model": "", "messages": [{"role": "user", "content": "?"}], "stream": True}
    fields |= {"tools": [{"type": "function", "function": function | {"strict": True}}]}
    fields |= {"temperature": 0.2, "seed": 1, "n": 2, "max_tokens": 2200}
    flags = "--tool-call-parser", "qwen3_xml", "--reasoning-parser", "qwen3"

    def ask(server, crashes=False):
        arguments = {}
        for count, chunk in enumerate(server.openai.chat.completions.create(**fields)):
            if crashes and count == 20:
                psutil.Process(server.process.pid).children(recursive=True)[-1].kill()
            for call in chunk.choices[0].delta.tool_calls or ():
                arguments[chunk.choices[0].index] = json.loads(call.function.arguments)
        return arguments

    with Server(model, *flags) as plain:
        expected = ask(plain)
    assert expected[0] != expected[1]
    assert all(
        re.fullmatch("[ab]{2000}", each["at"]) and each["n"] == 7 for each in expected.values()
    )
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
    with Server(model, *flags, "--speculative-config", drafts) as drafting:
        assert ask(drafting, crashes=True) == expected
        assert drafting.metric("camshaft:engine_restarts_total") == 1
        assert drafting.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
