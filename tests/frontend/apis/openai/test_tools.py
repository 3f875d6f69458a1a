"""Tool calls and reasoning in chat completions, through the real SDK."""

import json

import openai
import pytest

from tests.frontend.test_structured_outputs import Cylinder, Valve
from tests.support.agent_model import ANSWER, ARGUMENTS, LOOK, THOUGHT
from tests.support.servers import Server

TOOLS = [openai.pydantic_function_tool(model) for model in (Cylinder, Valve)]
LOOKING = [{"type": "function", "function": LOOK}]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def thinker(agent_model):
    flags = (
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
        "--reasoning-parser",
        "qwen3",
    )
    with Server(agent_model, *flags) as running:
        yield running


def user(text):
    return {"role": "user", "content": text}


def ask(server, stream, question="Hi?", **fields):
    fields = {"model": "", "messages": [user(question)], "temperature": 0} | fields
    if not stream:
        return server.openai.chat.completions.create(**fields).choices[0]
    with server.openai.chat.completions.stream(**fields) as events:
        for _ in events:
            pass
        return events.current_completion_snapshot.choices[0]


def parts(choice):
    calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning", None), choice.message.content or "", calls


@both_ways
def test_a_round_trip(thinker, stream):
    choice = ask(thinker, stream, tools=LOOKING)
    assert parts(choice) == (THOUGHT, "Sure.", [("look", ARGUMENTS)])
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "shut."}
    messages = [user("Hi?"), choice.message.model_dump(), result]
    answer = ask(thinker, stream, messages=messages, tools=LOOKING)
    assert (parts(answer), answer.finish_reason) == ((None, ANSWER, []), "stop")
    tokens = thinker.request("/tokenize", {"messages": messages, "tools": LOOKING}).json()["tokens"]
    prompt = thinker.request("/detokenize", {"tokens": tokens}).json()["prompt"]
    assert json.dumps(LOOKING[0]) in prompt and THOUGHT in prompt and ARGUMENTS in prompt


@both_ways
def test_with_no_flags_calls_are_found_and_thoughts_stay_in_the_content(agent_server, stream):
    expected = None, f"<think>{THOUGHT}</think>Sure.", [("look", ARGUMENTS)]
    assert parts(ask(agent_server, stream, tools=LOOKING)) == expected
    hidden = ask(agent_server, stream, tools=LOOKING, extra_body={"include_reasoning": False})
    assert parts(hidden) == (None, "Sure.", [("look", ARGUMENTS)])


def test_a_call_that_is_cut_short(agent_server):
    whole, streamed = (ask(agent_server, s, "#", tools=LOOKING, max_tokens=2) for s in (0, 1))
    text = '<tool_call>{"name": "look", "arguments": {"at": "a '
    assert parts(whole) == parts(streamed) == (None, text, [])
    assert whole.finish_reason == streamed.finish_reason == "length"
    broken = ask(agent_server, True, "^", tools=LOOKING)
    assert broken.finish_reason == "stop"
    unfinished = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{"}}
    history = [user("^"), {"role": "assistant", "tool_calls": [unfinished]}, user("Again.")]
    assert ask(agent_server, False, messages=history, tools=LOOKING).message.content == ANSWER


def test_tools_that_may_not_be_called(agent_server):
    def allowing(mode, name):
        tools = [{"type": "function", "function": {"name": name}}]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return parts(ask(agent_server, False, "#", tools=LOOKING + TOOLS, tool_choice=choice))[2]

    assert allowing("auto", "look") == [("look", ARGUMENTS)] and allowing("auto", "Valve") == []
    assert {name for name, _ in allowing("required", "Valve")} == {"Valve"}
    assert not ask(agent_server, False, "#", tools=LOOKING, tool_choice="none").message.tool_calls


@both_ways
def test_required_and_named_calls_follow_the_tools_schema(server, stream):
    for seed in range(4):
        fields = {"tools": TOOLS, "seed": seed, "temperature": 1}
        required = ask(server, stream, "Hi", tool_choice="required", **fields)
        assert required.finish_reason == "tool_calls" and not required.message.content
        for call in required.message.tool_calls:
            model = {"Cylinder": Cylinder, "Valve": Valve}[call.function.name]
            model.model_validate_json(call.function.arguments)
        named = {"type": "function", "function": {"name": "Valve"}}
        [call] = ask(server, stream, "Hi", tool_choice=named, **fields).message.tool_calls
        Valve.model_validate_json(call.function.arguments)


def test_with_tools_and_a_format_the_model_may_use_either(agent_server):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": {"n": 1}}}}
    called, answered = (
        parts(ask(agent_server, False, cue, tools=LOOKING, response_format=shape)) for cue in "#."
    )
    assert called == (None, "", [("look", ARGUMENTS)]) and answered == (None, '{"n": 1}', [])


@pytest.mark.parametrize("opening", ["?", "<think>"])
def test_a_thought_may_come_before_structured_output(thinker, opening):
    extra = {
        "structured_outputs": {"choice": ["yes"]},
        "chat_template_kwargs": {"opening": opening},
    }
    message = ask(thinker, False, extra_body=extra).message
    assert (message.reasoning_content, message.content) == (THOUGHT, "yes")


@both_ways
def test_stop_strings_are_for_the_answer_only(thinker, stream):
    stop = ["Observation", "<th", "ure"]
    assert parts(ask(thinker, stream, stop=stop)) == (THOUGHT, "S", [])
    assert parts(ask(thinker, stream, "Hi.", stop=stop)) == (None, "It is shut. ", [])


def test_control_tokens_are_hidden_while_a_parser_is_on(thinker):
    assert ask(thinker, False, ".", tools=LOOKING).message.content == ANSWER
    shown = ask(thinker, False, ".", tools=LOOKING, extra_body={"skip_special_tokens": False})
    assert "<|pause|>" in shown.message.content


@pytest.mark.parametrize(
    ("begun", "expected"),
    [
        ("<think>" + "So. " * 20 + "An Observation", (" helps", "Sure.")),
        ("<think>So</think>", (None, "Sure.")),
        ("I quote: An Observation", (None, " helps</think>Sure.")),
    ],
)
def test_what_follows_a_continued_message_is_labelled_rightly(thinker, begun, expected):
    messages = [user("Hi"), {"role": "assistant", "content": begun}]
    extra = {"continue_final_message": True}
    choice = ask(thinker, False, messages=messages, tools=LOOKING, extra_body=extra)
    assert parts(choice)[:2] == expected


def test_a_thought_can_be_limited(thinker):
    limited = ask(thinker, False, tools=LOOKING, extra_body={"thinking_token_budget": 1})
    assert parts(limited)[:2] == ("An Observation", "Sure.")
    assert parts(ask(thinker, False, tools=LOOKING, reasoning_effort="none"))[:2] == (None, "Sure.")


def test_a_budget_lets_no_thought_into_a_format(agent_server):
    extra = {"structured_outputs": {"choice": ["yes"]}, "thinking_token_budget": 5}
    assert ask(agent_server, False, extra_body=extra).message.content == "yes"


@pytest.mark.parametrize("text", ["<think>x", "a<|pause|>", "</s><tool_call>"])
def test_a_grammar_may_spell_an_added_token(agent_server, text):
    regex = text.replace("|", r"\|")
    for shape, expected in (({"regex": regex}, text), ({"json": {"const": text}}, f'"{text}"')):
        extra = {"structured_outputs": shape}
        assert ask(agent_server, False, extra_body=extra).message.content == expected


def test_choices_that_cannot_be_met(server):
    unknown = {"type": "function", "function": {"name": "other"}}
    for fields, cause in (
        ({"tools": TOOLS}, "no place for tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": unknown}, "other"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server, False, **fields)
