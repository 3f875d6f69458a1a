"""Whatever the masks of strict tools let a model write is read as calls that fit the schema."""

import datetime
import decimal
import json
import random
import uuid
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import numpy as np
import openai
import pytest
from pydantic import BaseModel, Field

from camshaft import InvalidRequestError
from camshaft.frontend.text.answers.calls import CallParser
from camshaft.frontend.text.answers.events import Call
from camshaft.frontend.text.answers.strict import explain_error, strict_grammar
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES
from camshaft.protocol.messages import Grammar, Sampling, Start, Thinking
from camshaft.workers.sampling.constraint import allows
from camshaft.workers.sampling.grammars import Grammars
from tests.frontend.text.answers.test_damaged_calls import spell_calls
from tests.support.models import EOS, byte_level_tokenizer


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = Field(max_length=1)


class Visit(BaseModel):
    day: datetime.date
    fee: decimal.Decimal
    id: uuid.UUID | None
    note: str | None = Field(min_length=5, max_length=9)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    room: str = Field(pattern=r"^\d/[a-c]$")
    urgent: bool


SCHEMAS = {
    "visit": openai.pydantic_function_tool(Visit)["function"]["parameters"],
    "file": {  # in zod's manner
        "type": "object",
        "properties": {
            "Left Bank": {"type": ["string", "integer"], "minimum": 7},
            "any": {},
            "counts": {"type": "object", "additionalProperties": {"type": "boolean"}},
            "mode": {"anyOf": [{"not": {}}, {"enum": ["1", "it's", None, 2.5]}]},
            "pair": {
                "type": "array",
                "prefixItems": [{"$ref": "#/properties/mode/anyOf/1"}],
                "items": False,
            },
            "path": {"type": "string", "pattern": "x"},
            "tags": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 3},
        },
        "required": ["path"],
        "additionalProperties": False,
    },
    "ping": None,
    "loose": {"type": "object", "properties": {"n": {"type": "array", "uniqueItems": True}}},
}
STRICT = {"visit", "file", "ping"}
VISIT = {
    "day": "2024-02-29",
    "fee": 1.5,
    "id": None,
    "note": 'a "e"\nb',
    "pet": {"kind": "cat", "lives": 9},
}
VISIT |= {"room": "1/a", "urgent": True}
FILE = {"counts": {"a b": False}, "mode": "it's", "path": " a <b>x", "tags": ["", "it's"]}

MARKERS = sorted(
    {marker for syntax in CALL_SYNTAXES.values() for marker in syntax.markers} - {"call:"}
)
TOKENIZER = byte_level_tokenizer()
TOKENIZER.add_special_tokens([*MARKERS, "<think>", "</think>", "<|pause|>"])
TOKENIZER.add_tokens(
    ["=visit", '{"', '"}', "}}", ">\n", " <", "\n</"]
)  # they straddle the parts of a call
SIZE = TOKENIZER.get_vocab_size()
THINKING = Thinking(*map(TOKENIZER.token_to_id, ("<think>", "</think>")), has_begun=False)
every_syntax = pytest.mark.parametrize("syntax", sorted(CALL_SYNTAXES.keys() - {"qwen3_coder"}))


@pytest.fixture(scope="module")
def constrain(tmp_path_factory):
    TOKENIZER.save(file := str(tmp_path_factory.mktemp("strict") / "tokenizer.json"))
    model = SimpleNamespace(shape=SimpleNamespace(vocab_size=SIZE))
    grammars = Grammars(Start(None, model, tokenizer_file=file, eos_token_ids=[EOS]))

    def new_constraint(syntax, schemas=SCHEMAS, **fields):
        source = strict_grammar(CALL_SYNTAXES[syntax], schemas, schemas.keys() - {"loose"})
        markers = {
            TOKENIZER.token_to_id(text): text
            for text in CALL_SYNTAXES[syntax].markers
            if text in MARKERS
        }
        calls = Grammar("calls", source)
        sampling = Sampling(call_grammar=calls, call_markers=markers, thinking=THINKING, **fields)
        try:
            return grammars.new_constraint(sampling, 0, lambda: False)
        except ValueError as error:
            raise explain_error(source, str(error)) from None

    return new_constraint


def mask_after(constraint, tokens):
    return constraint.masks(np.array(tokens, np.int32), len(tokens), 0)[0]


def lets_pass(constraint, text):
    tokens = [*TOKENIZER.encode(text).ids, EOS]
    return all(
        allows(mask_after(constraint, tokens[:at]), token) for at, token in enumerate(tokens)
    )


def written(syntax, *calls, seed=0):
    """As the models' templates lay them out."""
    pieces = spell_calls(syntax, calls, random.Random(seed))
    return "".join(": " if piece == ":" and syntax != "gemma4" else piece for piece in pieces)


def calls_in(syntax, text):
    events = CallParser(CALL_SYNTAXES[syntax], SCHEMAS, strict=STRICT).feed(text, is_last=True)
    return [(each.name, json.loads(each.arguments)) for each in events if isinstance(each, Call)]


@every_syntax
@pytest.mark.parametrize("seed", [0, 1])  # with an opener and without, or in either spelling
def test_right_calls_pass_as_the_model_writes_them_and_wrong_ones_do_not(constrain, syntax, seed):
    right = [("loose", {"z": 1, "n": [1, 1]}), ("visit", VISIT), ("file", FILE), ("ping", {})]
    text = written(syntax, *right, seed=seed)
    assert lets_pass(constrain(syntax), text) and calls_in(syntax, text) == right
    wrong = [("ping", {"a": 1}), ("file", {}), ("file", FILE | {"tags": []})]
    changes = {
        "day": "2023-02-30",
        "note": "abc",
        "room": "1/d",
        "urgent": 1,
        "pet": {"kind": "dog"},
    }
    for call in wrong + [("visit", VISIT | {key: value}) for key, value in changes.items()]:
        for before in ([], right[:1]):
            assert not lets_pass(constrain(syntax), written(syntax, *before, call, seed=seed)), call


@every_syntax
def test_prose_and_thoughts_are_free(constrain, syntax):
    for text in ("", "A <tool_call> tag<|pause|> é", '{"name": "Ada"}', "[1] visit(it)"):
        assert lets_pass(constrain(syntax), text)
    right, wrong = (written(syntax, ("file", arguments)) for arguments in (FILE, {}))
    assert lets_pass(constrain(syntax), f"<think>{wrong}</think>\n{right}")
    assert not lets_pass(constrain(syntax), f"<think>{right}</think>\n{wrong}")
    # A call that ends an unclosed thought is made, so only a right one may end it.
    assert lets_pass(constrain(syntax), f"<think>{right}")
    assert not lets_pass(constrain(syntax), f"<think>{wrong}")


def test_beside_a_format_a_call_is_still_constrained(constrain):
    opening = [TOKENIZER.token_to_id("<tool_call>")]
    fields = {"grammar": Grammar("regex", "a<function=b"), "call_openings": [opening]}
    texts = (
        "a<function=b",
        written("qwen3_xml", ("file", FILE)),
        "b",
        written("qwen3_xml", ("file", {})),
    )
    assert [lets_pass(constrain("qwen3_xml", **fields), text) for text in texts] == [
        True,
        True,
        False,
        False,
    ]


@every_syntax
def test_whatever_the_masks_allow_fits_the_schema_and_drafts_change_no_mask(
    constrain, syntax, examples=4
):
    # Tokens that end things are likelier, or no string would ever end.
    weights = np.ones(SIZE)
    weights[[TOKENIZER.encode(text).ids[0] for text in [*"\"'}]),x", '<|"|>']]] = 25
    closer = TOKENIZER.encode("\n</parameter>").ids
    for seed in range(examples):
        rng, name = random.Random(seed), ["visit", "file"][seed % 2]
        start = written(syntax, (name, {}), seed=seed // 2)
        tokens = TOKENIZER.encode(start[: start.index(name) + len(name) + 1]).ids
        plain, drafting, plan = constrain(syntax), constrain(syntax), []
        while not allows(mask := mask_after(plain, tokens), EOS):
            drafts = [*plan, *rng.choices(range(SIZE), weights, k=2)]
            masks = drafting.masks(np.array(tokens + drafts, np.int32), len(tokens), len(drafts))
            assert (masks[0] == mask).all() and not plain.has_failed and len(tokens) < 5000
            plan = plan or closer * (rng.random() < 0.2 and syntax == "qwen3_xml")
            if not (plan and allows(mask, plan[0])):
                allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")[:SIZE]
                plan = rng.choices(range(SIZE), weights * allowed)
            tokens.append(plan[0])
            plan = plan[1:]
        text = TOKENIZER.decode(tokens, skip_special_tokens=False)
        calls = calls_in(syntax, text)
        assert calls, text
        for name, arguments in calls:
            if name in ("visit", "file"):
                jsonschema.validate(
                    arguments, SCHEMAS[name], format_checker=jsonschema.FormatChecker()
                )


def test_a_strict_call_that_the_grammar_did_not_see_begin_is_text(constrain):
    text = '{"parameters": {"a": 1}, "name": "ping"}'
    assert lets_pass(constrain("llama3_json"), text) and not calls_in("llama3_json", text)
    assert calls_in("llama3_json", text.replace("ping", "loose")) == [("loose", {"a": 1})]


@every_syntax
@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"$ref": "#/$defs/Lost"}, "Lost"),
        ({"type": "text"}, "text"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(constrain, syntax, part, cause):
    schemas = SCHEMAS | {"odd": {"properties": {"p": part}, "required": ["p"]}}
    with pytest.raises(InvalidRequestError, match=f'(?s)strict tool "odd" .*{cause}'):
        constrain(syntax, schemas)


@pytest.mark.parametrize("syntax", ["qwen3_xml", "gemma4", "pythonic"])
@pytest.mark.parametrize("kind", ["date-time", "duration", "email", "hostname", "ipv6", "uri"])
def test_formats_hold_in_strings_without_escapes(constrain, syntax, kind):
    right = {"date-time": "2000-02-29T23:59:00.5+01:00", "duration": "P1DT2H", "ipv6": "fe80::1"}
    right |= {"email": "a.b@c.org", "hostname": "a-b.c", "uri": "https://a.b/c?d=%20#e"}
    schemas = {"f": {"properties": {"p": {"type": "string", "anyOf": [{"format": kind}]}}}}
    for value, fits in ((right[kind], True), (right[kind] + " ", False), ("-", False)):
        assert lets_pass(constrain(syntax, schemas), written(syntax, ("f", {"p": value}))) == fits


@pytest.mark.long
def test_a_schema_that_unfolds_without_end_is_refused():
    parts = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"properties": {"p": {"$ref": "#/$defs/0"}}, "$defs": parts | {"60": {"type": "null"}}}
    with pytest.raises(InvalidRequestError, match="too many to spell out"):
        strict_grammar(CALL_SYNTAXES["qwen3_xml"], {"f": schema}, {"f"})


@pytest.mark.long
def test_a_thousand_tools_may_be_strict_but_their_rules_have_a_limit(constrain):
    def tools(letters):
        return {
            f"f{n}": {"properties": {"p": {"enum": [f"{n}" + "a" * letters]}}} for n in range(1024)
        }

    assert lets_pass(constrain("hermes", tools(1)), written("hermes", ("f999", {"p": "999a"})))
    with pytest.raises(InvalidRequestError, match="the limit is 1048576"):
        constrain("hermes", tools(1000))
