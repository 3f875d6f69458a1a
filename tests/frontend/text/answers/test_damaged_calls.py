"""A call with a slip in it gives the arguments that were meant, or else it is text."""

import json
import random

import pytest

from camshaft import SamplingParams
from camshaft.frontend.outputs import CompletionOutput
from camshaft.frontend.requests.prompts import Markup, TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.reader import AnswerReader, join_neighbours, parse_output
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES

TYPES = {"a": "string", "b": "integer", "id": "string", "m": "object", "l": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
SCHEMAS = {"f": SCHEMA, "g": SCHEMA}


def new_reader(syntax):
    job = Job("", TokenPrompt([]), SamplingParams(), markup=Markup("qwen3", syntax))
    return AnswerReader(job, SCHEMAS)


def read(syntax, text, ending="stop"):
    """The thought, the content and the calls."""
    answer = parse_output(CompletionOutput(0, text, finish_reason=ending), new_reader(syntax))
    calls = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    return answer.reasoning, answer.text, calls


def xml(body, name="f"):
    return f"<tool_call>\n<function={name}>\n{body}\n</function>\n</tool_call>"


def tagged(key, text):
    return f"<parameter={key}>\n{text}\n</parameter>"


def hermes(rest):
    return f'<tool_call>{{"name": "f", {rest}</tool_call>'


def gemma(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>"


BOTH, B = {"a": "notes.txt", "b": 3}, tagged("b", 3)
QUOTED_CALL = f"Like so:\n{xml(B, 'g')}\nSee?"
OWN_XML = '<function>\n<parameter name="x">\n1\n</parameter>\n</function>'
FORGIVEN = {
    "swallowing": ("qwen3_xml", xml(f"<parameter=a>\nnotes.txt\n{B}"), BOTH),
    "swallowing in a line": ("qwen3_xml", xml("<parameter=a>notes.txt<parameter=b>3"), BOTH),
    "last left open": ("qwen3_xml", xml(f"{B}\n<parameter=a>\nnotes.txt"), BOTH),
    "no end tag": ("qwen3_xml", f"<tool_call><function=f>{B}\n</tool_call>", {"b": 3}),
    "a mentioned tag": ("qwen3_xml", xml(tagged("a", "a <parameter=x>")), {"a": "a <parameter=x>"}),
    "a quoted call": ("qwen3_xml", xml(tagged("a", QUOTED_CALL)), {"a": QUOTED_CALL}),
    "a value in XML": ("qwen3_xml", xml(tagged("a", OWN_XML)), {"a": OWN_XML}),
    "keys with spaces": ("gemma4", gemma("{m:{Left Bank:1}}"), {"m": {"Left Bank": 1}}),
    "odd keys": ("gemma4", gemma("{m:{Men's (€) ?:1}}"), {"m": {"Men's (€) ?": 1}}),
    "equals signs": ("gemma4", gemma('{a="notes.txt", b = 3}'), BOTH),
    "colons": ("pythonic", "[f(a: 'notes.txt', b=3)]", BOTH),
    "doubled braces": ("hermes", '<tool_call>{{"name": "f", "arguments": {"b": 3}}}', {"b": 3}),
    "a repeated argument": ("hermes", hermes('"arguments": {"b": 3, "b": 3}}'), {"b": 3}),
}
REFUSED = {
    "two values": ("hermes", hermes('"arguments": {"b": 3, "b": 4}}')),
    "closed early": ("hermes", hermes('"arguments": {"m": {"k": 1}}, "b": 3}}')),
    "a spare brace": ("mistral", '[TOOL_CALLS]f[ARGS]{"m": {"k": {"x": 1}}, "y": 2}}'),
    "closed late": ("hermes", hermes('"arguments": {"m": {"k": 1, "b": 3}}')),
    "beside the name": ("hermes", hermes('"id": "7"}')),
    "an unescaped quote": ("hermes", hermes('"arguments": {"a": "print("}}")"}}')),
    "gemma closed early": ("gemma4", gemma("{m:{k:1}},b:3}")),
    "python closed early": ("pythonic", "[f(l=(1, 2)), b=3)]"),
    "a damaged next tag": ("qwen3_xml", xml(f"{tagged('a', 'x')}\n<param=b>\n3\n</parameter>")),
    "a damaged end tag": ("qwen3_xml", xml(f"<parameter=a>\nx\n</a>\n{B}")),
    "an unknown next key": ("qwen3_xml", xml(f"<parameter=a>\nx\n{tagged('z', 3)}")),
    "ended early": ("qwen3_xml", xml(f"{tagged('a', 'x')}\n</function>\n{B}")),
    "cut after a quoted call": ("qwen3_xml", f"<function=f>\n<parameter=a>\n{QUOTED_CALL}"),
    "no such tool": ("qwen3_xml", "Write <function=name></function>."),
}


@pytest.mark.parametrize("case", FORGIVEN)
def test_the_call_that_was_plainly_meant_is_taken(case):
    syntax, text, arguments = FORGIVEN[case]
    assert read(syntax, text) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("case", REFUSED)
def test_a_call_whose_arguments_are_in_doubt_is_text(case):
    syntax, text = REFUSED[case]
    assert read(syntax, text) == ("", text, [])


@pytest.mark.parametrize(("after", "rest"), [("", ""), ("\n</tool_call>", ""), ("\nOK", "OK")])
def test_a_function_tag_needs_no_opener(after, rest):
    text = f"I'll look.\n<function=f>\n{B}\n</function>{after}"
    assert read("qwen3_xml", text) == ("", f"I'll look.{rest}", [("f", {"b": 3})])


def test_a_call_that_ends_an_unclosed_thought_is_made():
    thought = f"Hm.\n{xml(B)}\n{xml(B, 'g')}\n"
    assert read("qwen3_xml", f"<think>{thought}") == ("Hm.", "", [("f", {"b": 3}), ("g", {"b": 3})])


@pytest.mark.parametrize(
    ("after", "ending"), [("Or not.", "stop"), ("</think>", "stop"), ("", "length")]
)
def test_any_other_call_in_a_thought_is_only_thought_of(after, ending):
    text = f"Hm.\n{xml(B)}\n{after}"
    assert read("qwen3_xml", f"<think>{text}", ending) == (text.removesuffix("</think>"), "", [])


class Marker(str):
    """A piece of a call's syntax, which a model may drop or double."""


def markers(*texts):
    return list(map(Marker, texts))


def joined(parts, separator):
    return [
        piece for index, part in enumerate(parts) for piece in (separator if index else []) + part
    ]


def spell(value, style):
    """The pieces of a value, as JSON, Python or Gemma writes it."""
    comma = markers("," if style == "gemma" else ", ")
    if isinstance(value, dict):
        keys = [[key] if style == "gemma" else spell(key, style) for key in value]
        values = (spell(each, style) for each in value.values())
        members = [[*key, Marker(":"), *each] for key, each in zip(keys, values, strict=True)]
        return [Marker("{"), *joined(members, comma), Marker("}")]
    if isinstance(value, list):
        return [Marker("["), *joined([spell(each, style) for each in value], comma), Marker("]")]
    if not isinstance(value, str):
        return [repr(value) if style == "python" else json.dumps(value)]
    if style == "gemma":
        return [Marker('<|"|>'), value, Marker('<|"|>')]
    quoted = repr(value) if style == "python" else json.dumps(value)
    return [Marker(quoted[0]), quoted[1:-1], Marker(quoted[0])]


def spell_xml(name, arguments):
    pieces = [*markers("<tool_call>\n", "<function="), name, Marker(">\n")]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        pieces += [Marker("<parameter="), key, Marker(">\n"), f"{text}\n", Marker("</parameter>\n")]
    return pieces + markers("</function>\n", "</tool_call>\n")


def spell_python(name, arguments):
    given = [[key, Marker("="), *spell(value, "python")] for key, value in arguments.items()]
    return [name, Marker("("), *joined(given, markers(", ")), Marker(")")]


def spell_calls(syntax, calls, rng):
    def each(write, separator=None):
        return joined([write(*call) for call in calls], markers(separator) if separator else [])

    def in_json(name, arguments):
        label = {"id": "abcdefghi"} if syntax == "mistral" else {}
        return spell({"name": name, "arguments": arguments} | label, "json")

    def wrapped(before, pieces, *after):
        return [*markers(*before), *pieces, *markers(*after)]

    opener = CALL_SYNTAXES[syntax].openers[:1]
    if CALL_SYNTAXES[syntax].may_be_bare and rng.random() < 0.5:
        opener = ()
    match syntax:
        case "qwen3_xml" | "qwen3_coder":
            return each(spell_xml)
        case "hermes":
            return each(lambda *call: wrapped(opener, in_json(*call), "\n</tool_call>\n"))
        case "gemma4":
            before = *opener, "call:"
            return each(
                lambda name, given: wrapped(before, [name, *spell(given, "gemma")], "<tool_call|>")
            )
        case "openai":
            return each(
                lambda name, given: wrapped(
                    opener, [name, Marker("<|message|>"), *spell(given, "json")]
                )
            )
        case "mistral" if rng.random() < 0.5:
            return each(
                lambda name, given: wrapped(opener, [name, Marker("[ARGS]"), *spell(given, "json")])
            )
        case "mistral" | "granite":
            return wrapped([*opener, "["], each(in_json, ", "), "]")
        case "llama3_json" | "plain_json":
            return wrapped(opener, each(in_json, "; "))
        case "pythonic":
            closer = ["<|tool_call_end|>"] if opener else []
            return wrapped([*opener, "["], each(spell_python, ", "), "]", *closer)


STRINGS = [
    "",
    "notes.txt",
    " two\nlines\n",
    "7",
    "é😀",
    'say "hi"',
    "it's",
    "a, b: {c}",
    "x\\n",
    "<b>",
]


def random_value(rng, kind=None, depth=0):
    match kind or rng.choice(["string", "other", *(["object", "array"] if depth < 3 else [])]):
        case "string":
            return rng.choice(STRINGS)
        case "integer":
            return rng.randrange(-5, 500)
        case "object":
            keys = rng.sample(["k", "name", "Left Bank"], rng.randrange(4))
            return {key: random_value(rng, depth=depth + 1) for key in keys}
        case "array":  # no numbers: without its comma, Gemma's [1,2] is the valid [12]
            kinds = rng.choices(["string", "object"], k=rng.randrange(3))
            return [random_value(rng, kind, depth + 1) for kind in kinds]
    return rng.choice([True, None, -1.5, 12])


def random_call(rng):
    keys = rng.sample(list(TYPES), rng.randrange(4))
    return rng.choice("fg"), {key: random_value(rng, TYPES[key]) for key in keys}


def damage(pieces, rng):
    """Returns the damaged text, and the finish reason."""
    text = "".join(pieces)
    at = rng.choice([index for index, piece in enumerate(pieces) if isinstance(piece, Marker)])
    match rng.choice(["drop", "double", "shorten", "truncate"]):
        case "drop":
            return "".join(pieces[:at] + pieces[at + 1 :]), "stop"
        case "double" if pieces[at] != ">\n":  # a value may well begin with that
            return "".join(pieces[: at + 1] + pieces[at:]), "stop"
        case "shorten" if len(marker := pieces[at].strip()) > 1:
            lost = rng.randrange(len(marker)) + pieces[at].index(marker)
            shortened = pieces[at][:lost] + pieces[at][lost + 1 :]
            return "".join([*pieces[:at], shortened, *pieces[at + 1 :]]), "stop"
    return text[: rng.randrange(len(text))], rng.choice(["stop", "length"])


def streamed(syntax, text, ending, cuts):
    reader, ends = new_reader(syntax), [*cuts, len(text)]
    deltas = [CompletionOutput(0, text[a:b]) for a, b in zip([0, *cuts], ends, strict=True)]
    deltas[-1].finish_reason = ending
    return join_neighbours(event for delta in deltas for event in reader.read(delta))


@pytest.mark.parametrize("syntax", CALL_SYNTAXES)
def test_a_damaged_call_never_succeeds_with_wrong_arguments(syntax, examples=100):
    outcomes = set()
    for seed in range(examples):
        rng = random.Random(seed)
        calls = [random_call(rng) for _ in range(rng.choice([1, 1, 2, 3]))]
        pieces = [rng.choice(["", "<think>Hm.</think>\n"]), *spell_calls(syntax, calls, rng)]
        assert read(syntax, "".join(pieces))[1:] == ("", calls)

        text, ending = damage(pieces, rng)
        _, content, found = read(syntax, text, ending)
        # A damaged name is one that the client doesn't know, and so it runs nothing.
        meant = iter(calls)
        assert all(call in meant for call in found if call[0] in SCHEMAS), text
        assert len(found) == len(calls) or content or "".join(pieces).startswith(text), text
        outcomes.add(found == calls)

        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 10, len(text)])))
        assert streamed(syntax, text, ending, cuts) == streamed(syntax, text, ending, []), text
    assert outcomes == {True, False}
