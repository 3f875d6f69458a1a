"""Anthropic's Messages API, through the real SDK."""

import json
import re
import uuid

import anthropic
import pytest

from tests.support.agent_model import ANSWER, ARGUMENTS, SCHEMA, THOUGHT

TOOLS = [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}]
both_ways = pytest.mark.parametrize("stream", [False, True])


def user(content):
    return {"role": "user", "content": content}


def ask(server, stream, *messages, **fields):
    fields = {"model": "claude-any-1", "max_tokens": 900, "tools": TOOLS} | fields
    fields |= {"messages": messages, "extra_body": {"temperature": 0}}
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def count(server, *messages, **fields):
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=messages, **fields)
    return counted.input_tokens


@both_ways
def test_a_round_trip(agent_server, stream):
    first = ask(agent_server, stream, user("Hi?"))
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (THOUGHT, "Sure.", "tool_use")
    assert thought.signature and (call.name, call.input) == ("look", json.loads(ARGUMENTS))
    for content in ({"content": "shut."}, {"content": [{"type": "text", "text": "shut."}]}, {}):
        blocks = [{"type": "tool_result", "tool_use_id": call.id, **content}]
        blocks += [] if content else [{"type": "text", "text": "Go on."}]
        history = user("Hi?"), {"role": "assistant", "content": first.content}, user(blocks)
        answer = ask(agent_server, stream, *history)
        assert ([block.text for block in answer.content], answer.stop_reason) == (
            [ANSWER],
            "end_turn",
        )


def test_the_order_of_events(agent_server):
    body = {"messages": [user("Hi?")], "tools": TOOLS, "temperature": 0, "stream": True}
    events = agent_server.request("/v1/messages?beta=true", body).named_events()
    kinds = [event.get("delta", {}).get("type", event["type"]) for event in events]
    assert [kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@both_ways
def test_the_billing_header_is_dropped_and_cached_tokens_are_counted_apart(agent_server, stream):
    rules = {"type": "text", "text": uuid.uuid4().hex * 9}

    def usage():
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={uuid.uuid4()};"}
        return ask(agent_server, stream, user("Hi."), system=[header, rules]).usage

    first, second = usage(), usage()
    total = count(agent_server, user("Hi."), system=[rules], tools=TOOLS)
    for each in (first, second):
        assert each.input_tokens + each.cache_read_input_tokens == total
    assert 0 < second.input_tokens <= 16 < first.input_tokens


def test_a_later_system_message_stays_in_its_place(agent_server):
    question = user(uuid.uuid4().hex * 9 + ".")
    first = ask(agent_server, False, question, system="A")
    later = {"role": "assistant", "content": first.content}, {"role": "system", "content": "B"}
    assert ask(agent_server, False, question, *later, user("."), system="A").usage.input_tokens < 64


def test_endings(agent_server, server):
    stopped = ask(agent_server, True, user("."), stop_sequences=["Obs"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Obs")
    body = {"messages": [user("a" * 4000)], "max_tokens": 32000, "ignore_eos": True}
    full = server.request("/v1/messages", body).json()
    assert full["stop_reason"] == "max_tokens" and sum(full["usage"].values()) == 4096
    assert ask(agent_server, True, user("^")).stop_reason == "end_turn"  # its call is broken


def test_thinking_settings_prefill_and_forced_answers(agent_server):
    def blocks(*messages, **fields):
        return ask(agent_server, False, *messages, **fields).content

    assert blocks(user("?"), thinking={"type": "disabled"})[0].type == "text"
    limited = blocks(user("?"), thinking={"type": "enabled", "budget_tokens": 1})
    assert limited[0].thinking == "An Observation"
    assert blocks(user("?"), {"role": "assistant", "content": "It is "})[0].text == ANSWER[6:]
    assert blocks(user("."), tool_choice={"type": "tool", "name": "look"})[-1].type == "tool_use"
    shape = {"format": {"type": "json_schema", "schema": SCHEMA}}
    assert blocks(user("."), output_config=shape)[-1].text == ARGUMENTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a" * 5000, r"^prompt is too long: 5\d+ tokens > 4095 maximum"),
        ([{"type": "image", "source": {}}], "'image'"),
        ([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}], "'image'"),
    ],
    ids=["long", "image", "image in a result"],
)
def test_refusals_have_anthropics_shape(agent_server, content, cause):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(agent_server, True, user(content))
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(cause, body["error"]["message"])
