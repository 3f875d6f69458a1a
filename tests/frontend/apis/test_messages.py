"""Anthropic's Messages API, through the real SDK."""

import json
import re
import uuid

import anthropic
import pytest
from anthropic.types import ModelInfo
from openai.types import Model

from tests.support.agent_model import ANSWER, ARGUMENTS, LOOK, SCHEMA, THOUGHT

TOOLS = [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}]
CAMS = {"type": "text", "text": "Cams turn."}
PLAIN_TEXT = {"type": "text", "media_type": "text/plain", "data": "Cams turn."}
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
    assert sum(full["usage"].values()) == 4096
    assert full["stop_reason"] == "model_context_window_exceeded"
    assert (
        server.request("/v1/messages", body | {"max_tokens": 2}).json()["stop_reason"]
        == "max_tokens"
    )
    assert ask(agent_server, True, user("^")).stop_reason == "end_turn"  # its call is broken


def test_thinking_settings_prefill_and_forced_answers(agent_server):
    def blocks(*messages, **fields):
        return ask(agent_server, False, *messages, **fields).content

    assert blocks(user("?"), thinking={"type": "disabled"})[0].type == "text"
    limited = blocks(user("?"), thinking={"type": "enabled", "budget_tokens": 1})
    assert limited[0].thinking == "An Observation"
    assert blocks(user("?"), thinking={"type": "enabled", "budget_tokens": 1.0})[0] == limited[0]
    assert blocks(user("?"), {"role": "assistant", "content": "It is "})[0].text == ANSWER[6:]
    assert blocks(user("."), tool_choice={"type": "tool", "name": "look"})[-1].type == "tool_use"
    shape = {"format": {"type": "json_schema", "schema": SCHEMA}}
    assert blocks(user("."), output_config=shape)[-1].text == ARGUMENTS


def count_as_chat(server, *messages, tools=()):
    tools = [{"type": "function", "function": tool} for tool in tools]
    return server.request("/tokenize", {"messages": messages, "tools": tools}).json()["count"]


@pytest.mark.parametrize(
    ("block", "text"),
    [
        (
            {"type": "search_result", "source": "wiki", "title": "Cams", "content": [CAMS]},
            "<search_result>\nTitle: Cams\nSource: wiki\nCams turn.\n</search_result>",
        ),
        (
            {"type": "document", "source": PLAIN_TEXT, "title": "Cams", "context": "Old."},
            "<document>\nTitle: Cams\nContext: Old.\nCams turn.\n</document>",
        ),
        (
            {"type": "document", "source": {"type": "content", "content": [CAMS]}, "title": None},
            "<document>\nCams turn.\n</document>",
        ),
    ],
    ids=["search result", "plain text", "blocks"],
)
def test_documents_and_search_results_are_text_in_the_prompt(agent_server, block, text):
    assert count(agent_server, user([block])) == count(agent_server, user(text))
    results = [{"type": "tool_result", "tool_use_id": "a", "content": c} for c in ([block], text)]
    assert count(agent_server, user(results[:1])) == count(agent_server, user(results[1:]))


def test_tools_are_added_and_removed_in_mid_conversation(agent_server):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    def notice(text):
        return {"role": "system", "content": f"The tool look is {text} available."}

    defined = change("tool_addition", type="tool_definition", definition=TOOLS[0])
    added = change("tool_addition", type="tool_reference", name="look")
    removed = change("tool_removal", type="tool_reference", name="look")
    [call] = ask(agent_server, False, user("a"), defined, user("#"), tools=[]).content
    assert (call.name, call.input) == ("look", json.loads(ARGUMENTS))

    offered = count_as_chat(agent_server, user("a"), notice("now"), tools=[LOOK])
    assert count(agent_server, user("a"), defined) == offered
    assert count(agent_server, user("a"), added, tools=TOOLS) == offered
    withdrawn = count_as_chat(agent_server, user("a"), notice("no longer"))
    assert count(agent_server, user("a"), removed, tools=TOOLS) == withdrawn
    again = count_as_chat(agent_server, user("a"), notice("no longer"), notice("now"), tools=[LOOK])
    assert count(agent_server, user("a"), removed, added, tools=TOOLS) == again


def test_a_system_message_may_be_cleared_or_hold_only_settings(agent_server):
    reminder = {"role": "system", "content": "Be brief."}
    passing = reminder | {"clear_at": "next_user_message"}
    settings = {"role": "system", "output_config": {"effort": "low"}}
    assert count(agent_server, user("a"), passing) == count(agent_server, user("a"), reminder)
    plain = count(agent_server, user("a"), user("b"))
    assert count(agent_server, user("a"), passing, settings, user("b")) == plain


def test_a_tools_examples_are_shown(agent_server):
    described = LOOK | {"description": 'Looks.\n\nExamples of input: [{"at": "a valve"}]'}
    tools = [TOOLS[0] | {"input_examples": [{"at": "a valve"}]}]
    expected = count_as_chat(agent_server, user("a"), tools=[described])
    assert count(agent_server, user("a"), tools=tools) == expected


def test_models_have_the_fields_of_both_sdks(agent_server):
    [listed] = agent_server.anthropic.models.list()
    assert listed == agent_server.anthropic.models.retrieve("claude-any-1")
    [raw] = agent_server.request("/v1/models").json()["data"]
    assert ModelInfo.model_validate(raw).max_input_tokens == 4096
    assert Model.model_validate(raw).id == listed.display_name == "tiny"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("thread", {"type": "continue", "previous_message_id": "msg_1"}),
        ("compaction", {"type": "summarize"}),
        ("resumption", {"type": "enabled", "token": "t"}),
    ],
)
def test_fields_that_need_anthropics_servers_are_refused(agent_server, name, value):
    answer = agent_server.request("/v1/messages", {"messages": [user(".")], name: value})
    assert answer.status == 400 and answer.json()["error"]["message"].startswith(name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a" * 5000, r"^prompt is too long: 5\d+ tokens > 4095 maximum"),
        ([{"type": "image", "source": {}}], "'image'"),
        ([{"type": "document", "source": {"type": "base64", "data": "AA=="}}], "'document'"),
    ],
    ids=["long", "image", "PDF"],
)
def test_refusals_have_anthropics_shape(agent_server, content, cause):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(agent_server, True, user(content))
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(cause, body["error"]["message"])
