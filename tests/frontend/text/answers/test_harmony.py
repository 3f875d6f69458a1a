"""gpt-oss's format: read however it is cut, and through a random model in every dialect."""

import json
import random

import jsonschema
import ollama
import pytest

from camshaft import LLM, SamplingParams
from camshaft.frontend.requests.prompts import Markup, TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.events import Call, Text, Thought
from camshaft.frontend.text.answers.reader import AnswerReader, join_neighbours
from camshaft.frontend.text.answers.syntaxes import HARMONY_MARKERS
from tests.support.agent_model import LOOK, SCHEMA
from tests.support.models import (
    EOS,
    FAMILIES,
    byte_level_tokenizer,
    save_scripted_model,
    save_tiny_model,
    save_tokenizer,
)
from tests.support.servers import Server

THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ARGUMENTS = '{"at": "a valve"}'
CALL = Call("look", ARGUMENTS)
TEMPLATE = """\
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
    {%- for call in message.tool_calls or [] %}
        {{- '<|start|>assistant to=functions.' + call.function.name }}
        {{- '<|channel|>commentary json<|message|>' + call.function.arguments | tojson }}<|call|>
    {%- else %}
        {{- '<|start|>' + message.role + '<|message|>' + message.content + '<|end|>' }}
    {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""


@pytest.mark.parametrize(
    ("text", "events"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Hi to=you", [Thought("Hm."), Text("Hi to=you")]),
        ("<|channel|>final<|message|>Hi", [Text("Hi")]),
        ("Hi", [Text("Hi")]),
        ("<|channel|>analysis<|message|>Cut sh", [Thought("Cut sh")]),
        (f"{THOUGHT}<|channel|>fin", [Thought("Hm.")]),
        (f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>Hi", [Thought("Hm.Hm."), Text("Hi")]),
        (f" to=functions.look<|channel|>commentary json<|message|>{ARGUMENTS}", [CALL]),
        (f"<|channel|>analysis to=functions.look code<|message|>{ARGUMENTS}", [CALL]),
        (
            f"{THOUGHT}<|channel|>commentary<|message|>I'll look.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.look <|constrain|>json<|message|>{ARGUMENTS}",
            [Thought("Hm."), Text("I'll look."), CALL],
        ),
        (f"<|channel|>analysis to=functions.exact<|message|>{ARGUMENTS}", [Text(ARGUMENTS)]),
        (
            '<|channel|>commentary to=functions.look<|message|>{"at": "a v',
            [Text('to=look {"at": "a v')],
        ),
    ],
)
def test_any_cut_gives_the_same_events(text, events):
    job = Job("", TokenPrompt([1], thought_state="may_begin"), SamplingParams())
    job.markup = Markup("openai_gptoss", "openai")
    rng = random.Random(0)
    for cuts in (0, 3, len(text)):
        reader = AnswerReader(job, {"look": SCHEMA, "exact": SCHEMA}, strict={"exact"})
        ends = sorted(rng.choices(range(len(text)), k=cuts))
        pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
        found = [event for piece in pieces for event in reader.feed(piece, is_last=False)]
        assert join_neighbours([*found, *reader.feed("", is_last=True, is_cut=True)]) == events


def harmony_tokenizer(*words):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([*HARMONY_MARKERS, "<|call|>"])
    tokenizer.add_tokens(list(words))
    return tokenizer


def test_every_dialect_gets_the_thought_and_the_call(tmp_path):
    """A scripted model writes no token twice, so some of its tokens spell several."""
    rest = "<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.look "
    script = [
        "<|channel|>",
        "analysis",
        rest,
        "<|constrain|>",
        "json",
        "<|message|>",
        ARGUMENTS,
        "<|call|>",
    ]
    tokenizer = harmony_tokenizer("assistant", "analysis", rest, "json", ARGUMENTS)
    chain = [tokenizer.token_to_id(each) for each in ("assistant", *script)]
    save_scripted_model(tmp_path, [chain], vocab_size=tokenizer.get_vocab_size())
    save_tokenizer(tmp_path, tokenizer, TEMPLATE)
    chat = {"model": "m", "messages": [{"role": "user", "content": "Look."}]}
    tools = [{"type": "function", "function": LOOK}]
    with Server(tmp_path, "--served-model-name", "m") as server:
        message = (
            server.openai.chat.completions.create(**chat, tools=tools, temperature=0)
            .choices[0]
            .message
        )
        assert (message.reasoning, message.content) == ("Hm.", None)
        assert message.tool_calls[0].function.arguments == ARGUMENTS

        response = server.openai.responses.create(
            model="m", input="Look.", tools=[{"type": "function", **LOOK}], temperature=0
        )
        assert [item.type for item in response.output] == ["reasoning", "function_call"]

        thinking = {"thinking": {"type": "adaptive"}, "max_tokens": 2000}
        answer = server.anthropic.messages.create(
            **chat,
            **thinking,
            tools=[{"name": "look", "input_schema": SCHEMA}],
            extra_body={"temperature": 0},
        )
        assert (answer.content[0].thinking, answer.content[1].input) == ("Hm.", {"at": "a valve"})

        message = (
            ollama.Client(server.url)
            .chat(**chat, tools=tools, think=True, options={"temperature": 0})
            .message
        )
        assert (message.thinking, message.tool_calls[0].function.name) == ("Hm.", "look")


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    tokenizer = harmony_tokenizer()
    sizes = FAMILIES["gpt_oss"] | {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": EOS}
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), "gpt_oss", **sizes)
    save_tokenizer(folder, tokenizer, TEMPLATE)
    return folder


def test_a_format_begins_after_the_headers_and_a_strict_call_may_take_its_place(random_model):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, 2]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    options = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 150}
    options |= {
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    }
    options |= {
        "tools": [{"type": "function", "function": LOOK | {"strict": True}}],
        "n": 24,
        "seed": 0,
    }
    with Server(random_model) as server:
        choices = server.openai.chat.completions.create(
            **options, extra_body={"thinking_token_budget": 1}
        ).choices
    calls = [call for each in choices for call in each.message.tool_calls or ()]
    texts = [
        each.message.content
        for each in choices
        if not each.message.tool_calls and each.finish_reason == "stop"
    ]
    assert calls and texts
    for call in calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


def test_the_library_parses_and_a_stop_string_misses_the_headers(random_model):
    params = SamplingParams(
        seed=0, max_tokens=40, thinking_token_budget=0, stop=["final"], ignore_eos=True
    )
    with LLM(random_model) as llm:
        [result] = llm.chat([{"role": "user", "content": "Hi"}], params)
    assert result.outputs[0].finish_reason == "length" and "final" not in result.outputs[0].text
