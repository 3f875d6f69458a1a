"""Tool calls and reasoning, through the real SDK."""

import json

import openai
import pytest
import tokenizers

from tests.frontend.test_structured_outputs import Cylinder, Valve
from tests.support.models import EOS, byte_level_tokenizer, save_scripted_model, save_tokenizer
from tests.support.servers import Server

TOOLS = [openai.pydantic_function_tool(model) for model in (Cylinder, Valve)]
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}<s>{{ message.role }}: {{ message.content }}
{% if 'tool_calls' in message %}{{ message.tool_calls[0].function | tojson }}{% endif %}</s>
{% endfor %}{{ opening | default('>') }}"""
SCRIPT = [
    ">",
    "<think>",
    "hm",
    "</think>",
    "Sure. ",
    "<tool_call>",
    '{"name": "Valve", ',
    '"arguments": {}}',
    "</tool_call>",
]
ASK = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """It thinks, says a word and calls a tool."""
    folder, tokenizer = tmp_path_factory.mktemp("talker"), byte_level_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in SCRIPT[1:-1]])
    tokenizer.add_special_tokens(SCRIPT[-1:])
    save_scripted_model(folder, [[*map(tokenizer.token_to_id, SCRIPT), EOS]], vocab_size=272)
    save_tokenizer(folder, tokenizer, TEMPLATE)
    flags = (
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
        "--reasoning-parser",
        "qwen3",
    )
    with Server(folder, *flags) as running:
        yield running


def ask(server, stream, **fields):
    if not stream:
        return server.openai.chat.completions.create(**ASK | fields).choices[0]
    with server.openai.chat.completions.stream(**ASK | fields) as events:
        for _ in events:
            pass
        return events.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_trip(talker, stream):
    tools = [{"type": "function", "function": {"name": "Valve"}}]
    choice = ask(talker, stream, tools=tools)
    message, [call] = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.content, choice.finish_reason) == (
        "hm",
        "Sure.",
        "tool_calls",
    )
    assert (call.function.name, call.function.arguments) == ("Valve", "{}")

    result = {"role": "tool", "tool_call_id": call.id, "content": "shut"}
    messages = [*ASK["messages"], message.model_dump(), result]
    declined = ask(talker, stream, messages=messages, tools=tools, tool_choice="none")
    assert not declined.message.tool_calls and "<tool_call>" in declined.message.content
    tokens = talker.request("/tokenize", {"messages": messages, "tools": tools}).json()["tokens"]
    prompt = talker.request("/detokenize", {"tokens": tokens}).json()["prompt"]
    assert prompt.startswith(json.dumps(tools[0])) and '{"arguments": {}, ' in prompt


@pytest.mark.parametrize("stream", [False, True])
def test_required_and_named_calls_follow_the_tools_schema(server, stream):
    for seed in range(4):
        fields = {"tools": TOOLS, "seed": seed, "temperature": 1}
        required = ask(server, stream, tool_choice="required", **fields)
        assert required.finish_reason == "tool_calls" and not required.message.content
        for call in required.message.tool_calls:
            model = {"Cylinder": Cylinder, "Valve": Valve}[call.function.name]
            model.model_validate_json(call.function.arguments)
        named = {"type": "function", "function": {"name": "Valve"}}
        [call] = ask(server, stream, tool_choice=named, **fields).message.tool_calls
        Valve.model_validate_json(call.function.arguments)


@pytest.mark.parametrize("opening", [">", "<think>"])
def test_a_thought_may_come_before_structured_output(talker, opening):
    extra = {
        "structured_outputs": {"choice": ["yes"]},
        "chat_template_kwargs": {"opening": opening},
    }
    message = ask(talker, False, extra_body=extra).message
    assert (message.reasoning_content, message.content) == ("hm", "yes")


def test_choices_that_cannot_be_met(server):
    unknown = {"type": "function", "function": {"name": "other"}}
    for fields, cause in (
        ({"tools": TOOLS}, "--enable-auto-tool-choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": unknown}, "other"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server, False, **fields)
