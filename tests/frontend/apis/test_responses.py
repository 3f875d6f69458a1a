"""The Responses API, through the real SDK."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.frontend.test_structured_outputs import Valve
from tests.support.agent_model import ANSWER, ARGUMENTS, LOOK, THOUGHT

TOOLS = [{"type": "function", "strict": False, **LOOK}]
both_ways = pytest.mark.parametrize("stream", [False, True])


def ask(server, stream=False, **fields):
    fields = {"model": "tiny", "temperature": 0, "tools": TOOLS} | fields
    if not stream:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as events:
        return events.get_final_response()


def count_as_chat(server, *messages):
    chat = {"messages": messages, "tools": [{"type": "function", "function": LOOK}]}
    return server.request("/tokenize", chat).json()["count"]


@both_ways
def test_a_round_trip_by_id_by_items_and_by_references(agent_server, stream):
    first = ask(agent_server, stream, input="Hi?")
    thought, message, call = first.output
    assert (thought.content[0].text, message.content[0].text) == (THOUGHT, "Sure.")
    assert (call.type, call.name, call.arguments) == ("function_call", "look", ARGUMENTS)
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", 4)

    asked = {"role": "user", "content": "Hi?"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "shut."}
    bare = [item.model_dump(exclude={"id", "status"}) for item in first.output]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    answers = [
        ask(agent_server, stream, input=[result], previous_response_id=first.id),
        ask(agent_server, stream, input=[asked, *bare, result]),
        ask(agent_server, stream, input=[asked, *references, result]),
    ]
    assert {answer.output_text for answer in answers} == {ANSWER}
    assert len({answer.usage.input_tokens for answer in answers}) == 1


@pytest.mark.parametrize("cue", "?%&")
def test_every_event_is_valid_in_order_and_adds_up(agent_server, cue):
    tools = [*TOOLS, {"type": "custom", "name": "patch"}]
    body = {"input": cue, "tools": tools, "temperature": 0, "stream": True}
    events = agent_server.request("/v1/responses", body).named_events()
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    output = events[-1]["response"]["output"]
    assert output == [e["item"] for e in events if e["type"] == "response.output_item.done"]
    for index, item in enumerate(output):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        whole = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == whole
        assert own[0]["type"] == "response.output_item.added"


@both_ways
def test_custom_tools_namespaces_and_hosted_tools(agent_server, stream):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "shop", "description": "A shop.", "tools": TOOLS},
    ]
    hosted = {"tools": [*tools, {"type": "web_search"}, {"type": "local_shell"}]}
    hosted |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    first = ask(agent_server, stream, input="%", **hosted)
    [custom] = first.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a\n"é"')
    assert first.usage.input_tokens == ask(agent_server, input="%", tools=tools).usage.input_tokens

    output = [{"type": "input_text", "text": "&"}]
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": output}
    [nested] = ask(
        agent_server, stream, input=[result], previous_response_id=first.id, **hosted
    ).output
    assert (nested.name, nested.namespace) == ("look", "shop")


def test_tools_may_come_in_the_input(agent_server):
    more = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    [call] = ask(agent_server, input=[more, {"role": "user", "content": "#"}], tools=[]).output
    assert call.arguments == ARGUMENTS


SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools."}


@pytest.mark.parametrize("execution", ["client", "server"])
def test_tools_that_a_search_found_are_shown_once(agent_server, execution):
    search = {"execution": execution, "call_id": "c"}
    found = [
        {"type": "tool_search_call", "arguments": {"query": "eyes"}, **search},
        {"type": "tool_search_output", "tools": TOOLS, **search},
    ]
    history = [{"role": "user", "content": "a"}, *found, {"role": "user", "content": "#"}]
    fresh = ask(agent_server, input=history, tools=[])
    assert [(call.name, call.arguments) for call in fresh.output] == [("look", ARGUMENTS)]
    assert ask(agent_server, input=history).usage.input_tokens == fresh.usage.input_tokens


def test_a_client_may_run_the_search_for_tools(agent_server):
    schema = {"properties": {"query": {"const": "eyes"}}, "required": ["query"]}
    tools = [SEARCH | {"parameters": schema | {"additionalProperties": False}}]
    body = {"input": ".", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    events = agent_server.request("/v1/responses", body | {"stream": True}).named_events()
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first = Response.model_validate(events[-1]["response"])
    search = first.output[-1]
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "eyes"})

    found = {"type": "tool_search_output", "execution": "client", "call_id": search.call_id}
    turn = [found | {"tools": TOOLS}, {"role": "user", "content": "#"}]
    [call] = ask(agent_server, input=turn, previous_response_id=first.id, tools=tools).output
    assert call.name == "look"


def test_truncation_drops_the_oldest_turns_and_only_if_need_be(agent_server):
    def turn(number):
        question = {"role": "user", "content": "a" * (1000 + number) + "."}
        return [question, {"role": "assistant", "content": "b"}]

    def prompt_tokens(*items, **fields):
        return ask(agent_server, input=items, instructions="A", **fields).usage.input_tokens

    rules, last = {"role": "developer", "content": "B"}, {"role": "user", "content": "."}
    fitting = prompt_tokens(rules, *turn(3), *turn(4), *turn(5), last)
    assert prompt_tokens(rules, *turn(3), *turn(4), *turn(5), last, truncation="auto") == fitting
    turns = [item for number in range(6) for item in turn(number)]
    cut = ask(agent_server, input=[rules, *turns, last], instructions="A", truncation="auto")
    assert (cut.usage.input_tokens, cut.output_text, cut.truncation) == (fitting, ANSWER, "auto")
    assert prompt_tokens(last, previous_response_id=cut.id) > fitting  # what was dropped stays so
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        prompt_tokens(*turns, {"role": "user", "content": "a" * 5000}, truncation="auto")


def test_truncating_a_tool_loop_keeps_the_task_the_tools_and_whole_rounds(agent_server):
    def rounds(numbers):
        for number in numbers:
            ids = f"a{number}", f"b{number}"
            for id in ids:
                yield {"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"}
            for id in ids:
                output = "x" * (600 + number) + "."
                yield {"type": "function_call_output", "call_id": id, "output": output}

    task = {"role": "user", "content": "Look around."}
    found = {"type": "tool_search_output", "tools": TOOLS}
    long = [{"role": "user", "content": "Earlier"}, found, task, *rounds(range(9))]
    cut = ask(agent_server, input=long, tools=[], truncation="auto")
    assert (
        cut.usage.input_tokens
        == ask(agent_server, input=[task, *rounds([7, 8])]).usage.input_tokens
    )


def test_prewarming_caches_the_prompt_and_writes_nothing(agent_server):
    fields = {
        "input": "Warm this prompt up before it is needed.",
        "extra_body": {"cache_salt": "w"},
    }
    assert ask(agent_server, **fields, prompt_cache_options={"prewarm": True}).output == []
    assert ask(agent_server, **fields).usage.input_tokens_details.cached_tokens > 0


def test_instructions_join_leading_developer_messages_and_are_not_inherited(agent_server):
    user = {"role": "user", "content": "Hi."}
    first = ask(agent_server, instructions="A", input=[{"role": "developer", "content": "B"}, user])
    system = {"role": "system", "content": "A\n\nB"}
    assert first.usage.input_tokens == count_as_chat(agent_server, system, user)
    second = ask(agent_server, input="Hi.", previous_response_id=first.id)
    history = system | {"content": "B"}, user, {"role": "assistant", "content": ANSWER}, user
    assert second.usage.input_tokens == count_as_chat(agent_server, *history)


def test_a_format_applies_after_the_thought(agent_server):
    parsed = agent_server.openai.responses.parse(
        model="tiny", input="Hi?", text_format=Valve, temperature=0
    )
    assert parsed.output[0].content[0].text == THOUGHT and isinstance(parsed.output_parsed, Valve)


def test_a_named_tool_is_called(agent_server):
    call = ask(agent_server, input=".", tool_choice={"type": "function", "name": "look"}).output[-1]
    assert call.arguments == ARGUMENTS


def test_the_output_cap(agent_server):
    body = {"input": ".", "max_output_tokens": 1, "temperature": 0, "stream": True}
    last = agent_server.request("/v1/responses", body).named_events()[-1]
    response = Response.model_validate(last["response"])
    assert (last["type"], response.output[0].status) == ("response.incomplete", "incomplete")
    assert (response.incomplete_details.reason, response.output_text) == (
        "max_output_tokens",
        "It is ",
    )


def test_retrieve_and_delete(agent_server):
    responses, made = agent_server.openai.responses, ask(agent_server, input="Hi?")
    assert responses.retrieve(made.id) == made
    responses.delete(made.id)
    for id in (made.id, ask(agent_server, input="Hi.", store=False).id):
        for use in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(id)
        with pytest.raises(openai.NotFoundError, match="store=false"):
            ask(agent_server, input="Hi.", previous_response_id=id)


def test_overflow_has_the_code_that_clients_match(agent_server):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(agent_server, input="a" * 5000)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"input": [{"type": "compaction"}]}, "compaction"),
        ({"input": []}, "empty"),
        ({"input": "a", "text": "json"}, "text must be an object"),
        ({"input": "a", "truncation": "left"}, "truncation"),
        ({"input": "a", "moderation": {"model": "m"}}, "moderation"),
        ({"input": "a", "background": True, "store": False}, "store=false"),
        ({"input": "a", "background": True, "extra_body": {"queue_timeout": 1}}, "queue_timeout"),
        ({"input": "a", "tool_choice": {"type": "function", "name": "other"}}, "other"),
    ],
)
def test_refusals_name_the_cause(agent_server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(agent_server, **fields)
