import json
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from camshaft import SamplingParams
from camshaft.config import CallSyntaxName
from camshaft.frontend.requests.prompts import Markup, TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.events import Call, Text, Thought
from camshaft.frontend.text.answers.reader import AnswerReader, join_neighbours
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, PLAIN_JSON, THOUGHT_SYNTAXES

PROPERTIES = {
    "a": {"type": "string"},
    "n": {"type": "integer"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"Code": {"enum": ["1", "2"]}}}, "g": None}
CALL, F, G = '{"name": "f", "arguments": {"a": "é"}}', ("f", {"a": "é"}), ("g", {})


def new_reader(calls, thoughts=None, state=None, **options):
    job = Job("", TokenPrompt([], None, state), SamplingParams(), markup=Markup(thoughts, calls))
    return AnswerReader(job, SCHEMAS, **options)


def read(chunks, *syntaxes, **options):
    reader = new_reader(*syntaxes, **options)
    fed = (reader.feed(chunk, index == len(chunks) - 1) for index, chunk in enumerate(chunks))
    return join_neighbours(event for events in fed for event in events)


def summary(text, *syntaxes, **options):
    """Texts as they are, thoughts as events, and calls as pairs."""
    events = read([text], *syntaxes, **options)
    assert events == read([*text, ""], *syntaxes, **options)
    found = []
    for event in events:
        match event:
            case Text(text):
                found.append(text)
            case Call(name, arguments):
                found.append((name, json.loads(arguments)))
                assert arguments == json.dumps(found[-1][1], ensure_ascii=False)
            case Thought():
                found.append(event)
    return found


def xml(name, **values):
    parameters = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


EXAMPLES = [
    ("hermes", f"Hm.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", ["Hm.", F, F]),
    ("hermes", f"Write <tool_call> first: <tool_call>{CALL}", ["Write <tool_call> first:", F]),
    ("hermes", f"<tool_call>{CALL}</tool_call> Done. ", [F, "Done. "]),
    ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call>", [F]),
    ("hermes", "a < b <tool_call>{oops</tool_call> ", None),
    ("hermes", 'So <tool_call>{"name": "f", "arguments": {"a": oops}}</tool_call>', None),
    ("hermes", f"<tool_call>{CALL[:-4]}", None),
    ("hermes", '<tool_call>{"name": "unknown"}</tool_call>', [("unknown", {})]),
    ("hermes", '<tool_call>{"arguments": {"a": "é"}, "name": "f"}', [F]),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": \\"\\u00e9\\"}"}', [F]),
    (
        "hermes",
        '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>\n\\d\\ud83d\\ude00\\ud83d",}}',
        [("f", {"a": "</tool_call>\n\\d😀\ufffd"})],
    ),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 500, None),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}', None),
    ("llama3_json", f"<|python_tag|>{CALL}; {CALL.replace('arguments', 'parameters')}", [F, F]),
    ("llama3_json", ' {"type": "function", "name": "g", "parameters": {}}', [G]),
    ("llama3_json", '{"name": "Ada"}', None),
    ("llama3_json", '{"name": "f", "age": 36}', None),
    ("llama3_json", f"Use {CALL}", None),
    ("granite", f'<|tool_call|>[{CALL}, {{"name": "g", "arguments": {{}}}}]', [F, G]),
    ("granite", "[1, 2]", None),
    ("mistral", f'Hm[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}]', ["Hm", F]),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a": "é"}[TOOL_CALLS]g[ARGS]{}', [F, G]),
    ("mistral", "[TOOL_CALLS] begins a call.", None),
    (
        "gemma4",
        '<|tool_call>call:f{a:<|"|>"x", \\n}<|"|>,o:{k:[true,None,-1.5]}}<tool_call|>',
        [("f", {"a": '"x", \\n}', "o": {"k": [True, None, -1.5]}})],
    ),
    ("pythonic", "[f(a='é'), g()]", [F, G]),
    (
        "pythonic",
        "So <|tool_call_start|>[f(a=\"it's\", t=(1, False), d={'k': None})]<|tool_call_end|>",
        ["So", ("f", {"a": "it's", "t": [1, False], "d": {"k": None}})],
    ),
    ("pythonic", "[see(this)] link", None),
    ("qwen3_xml", f"Hm.\n\n{xml('f', a='é')}\n{xml('g')}", ["Hm.", F, G]),
    (
        "qwen3_xml",
        xml("f", a="  12\n", n="12", maybe="1", other="{'k': True}", word="hi"),
        [("f", {"a": "  12\n", "n": 12, "maybe": "1", "other": {"k": True}, "word": "hi"})],
    ),
    ("qwen3_xml", xml("f", maybe="null", n="many"), [("f", {"maybe": None, "n": "many"})]),
    ("qwen3_xml", xml("f", a="<b></parameter>"), [("f", {"a": "<b></parameter>"})]),
]


@pytest.mark.parametrize(("syntax", "text", "expected"), EXAMPLES)
def test_calls(syntax, text, expected):
    assert summary(text, syntax) == (expected or [text])


@pytest.mark.parametrize(
    ("syntax", "state", "text", "expected"),
    [
        ("qwen3", None, "<think>\nso\n</think>\n\nYes.", [Thought("\nso\n"), "Yes."]),
        ("qwen3", None, " No <think> here.", None),
        ("qwen3", None, "<think>cut short</th", [Thought("cut short</th")]),
        ("qwen3", "open", f"{CALL}</think>\n{CALL}", [Thought(CALL), F]),
        ("qwen3", "over", "<think>", None),
        ("gemma4", None, "<|channel>thought\na\nb\n<channel|>c", [Thought("a\nb"), "c"]),
        ("mistral", None, "[THINK]a[/THINK]b", [Thought("a"), "b"]),
    ],
)
def test_thoughts(syntax, state, text, expected):
    assert summary(text, PLAIN_JSON, syntax, state) == (expected or [text])


@pytest.mark.parametrize(
    ("before", "begun", "state"),
    [
        ("user: <think> is a tag. assistant:", "", "may_begin"),
        ("assistant: <think>\n", "", "open"),
        ("assistant: ", "<think>A long thought. " * 9, "open"),
        ("assistant: <think>\n", "So far", "open"),
        ("assistant: ", "<think>So</think>", "over"),
        ("assistant: <think></think>", "The answer is ", "over"),
    ],
)
def test_where_a_prompt_leaves_the_thought(before, begun, state):
    assert THOUGHT_SYNTAXES["qwen3"].state_after(before + begun, begun) == state


@pytest.mark.parametrize(
    ("syntax", "start"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "so far'),
        ("llama3_json", '{"name": "f", "parameters": {"a": "so far'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "so far'),
        ("qwen3_xml", "<tool_call>\n<function=f>\n<parameter=a>\nso far"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>so far'),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"a": "so far'),
        ("pythonic", "[f(a='so far"),
    ],
)
def test_nothing_of_a_call_comes_before_it_is_whole(syntax, start):
    reader = new_reader(syntax)
    assert reader.feed(start, is_last=False) == []
    assert reader.feed("", is_last=True) == [Text(start)]


@pytest.mark.parametrize(
    ("syntax", "prose"), [("hermes", "A <tool_call> tag is"), ("llama3_json", '{"age": 3')]
)
def test_prose_is_not_held_back(syntax, prose):
    assert new_reader(syntax).feed(prose, is_last=False) == [Text(prose)]


def test_a_number_may_be_anything_that_fits_a_float():
    call = '<tool_call>{"name": "f", "arguments": {"n": %s}}</tool_call>'
    assert summary(call % "1e+100", "hermes") == [("f", {"n": 1e100})]
    assert summary(call % "1e999", "hermes") == [call % "1e999"]


def test_calls_that_the_request_rules_out():
    text = f"<tool_call>{CALL}</tool_call>"
    assert summary(text * 2, "hermes", allows_several_calls=False) == [F]
    assert summary(text, "hermes", forbidden={"f"}) == [text]


@settings(max_examples=max(1000, settings.default.max_examples))
@given(st.sampled_from([each for each in EXAMPLES if len(each[1]) < 400]), st.data())
def test_however_text_is_damaged_and_cut_a_finished_call_is_json(example, data):
    syntax, text, _ = example
    pieces = [*CALL_SYNTAXES[syntax].markers, "<think>", "</think>", "", *"<{}[]\"'\\ ;,\na"]
    for piece in data.draw(st.lists(st.sampled_from(pieces), max_size=4)):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + piece + text[at + data.draw(st.integers(0, 2)) :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    events = read([text], syntax, "qwen3")
    assert read(chunks, syntax, "qwen3") == read([*text, ""], syntax, "qwen3") == events
    for event in events:
        assert not isinstance(event, Call) or isinstance(json.loads(event.arguments), dict)


def test_the_setting_offers_every_syntax():
    assert {*get_args(CallSyntaxName), PLAIN_JSON} == CALL_SYNTAXES.keys()
