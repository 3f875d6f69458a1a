import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from camshaft.frontend.cli.options import TOOL_OPTIONS
from camshaft.frontend.text.parsers import (
    TOOL_PARSERS,
    HermesParser,
    JsonParser,
    ThinkingParser,
)

CALL, FOUND = '{"name": "f", "arguments": {"a": "é"}}', ("f", '{"a": "é"}')
PARSERS = {
    "hermes": HermesParser,
    "json": JsonParser,
    "thinking": lambda: ThinkingParser(HermesParser(), has_begun=False),
    "begun": lambda: ThinkingParser(JsonParser(), has_begun=True),
}
PIECES = [
    CALL,
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<|python_tag|>",
    *'<{}" ;\na',
]


def parse(name, chunks):
    parser = PARSERS[name]()
    parts = [parser.feed(chunk, index == len(chunks) - 1) for index, chunk in enumerate(chunks)]
    texts = ("".join(getattr(part, field) for part in parts) for field in ("content", "reasoning"))
    return *texts, [call for part in parts for call in part.calls]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "hermes",
            f"Hm.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}",
            ("Hm.", "", [FOUND] * 2),
        ),
        ("hermes", "a < b <tool_call>{oops</tool_call> ", None),
        (
            "hermes",
            '<tool_call>{"name": "</tool_call>"}</tool_call>',
            ("", "", [("</tool_call>", "{}")]),
        ),
        (
            "json",
            f"<|python_tag|>{CALL}; {CALL.replace('arguments', 'parameters')}",
            ("", "", [FOUND] * 2),
        ),
        ("json", '{"name": "Ada", "age": 36}', None),
        ("json", f"Use {CALL}", None),
        ("json", CALL[:-1], None),
        ("thinking", "<think>\nso\n</think>\n\nYes.", ("Yes.", "\nso\n", [])),
        ("thinking", "No <think> here.", None),
        ("thinking", "<think>cut short</th", ("", "cut short</th", [])),
        ("begun", f"so</think>\n{CALL}", ("", "so", [FOUND])),
    ],
)
def test_examples_whole_and_by_character(name, text, expected):
    assert parse(name, [text]) == parse(name, list(text)) == (expected or (text, "", []))


@settings(max_examples=max(1500, settings.default.max_examples))
@given(st.sampled_from(list(PARSERS)), st.lists(st.sampled_from(PIECES), max_size=10), st.data())
def test_how_the_text_is_cut_changes_nothing(name, pieces, data):
    text = "".join(pieces)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert parse(name, chunks) == parse(name, [*text, ""]) == parse(name, [text])


def test_the_command_line_offers_every_parser():
    [flag] = [option for option in TOOL_OPTIONS if option.name == "tool_call_parser"]
    assert list(flag.type.choices) == list(TOOL_PARSERS)
