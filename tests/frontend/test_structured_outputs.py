"""A random model knows no JSON, so whatever is valid here is the grammar's doing."""

import enum
import json
import os
import pathlib
import re
import select
import typing
from typing import Literal

import jsonschema
import psutil
import pydantic
import pytest

from camshaft import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams, connect
from tests.support.models import EOS, byte_level_tokenizer, edit_json
from tests.support.processes import engine_processes
from tests.support.servers import read_answer

HELLO = [{"role": "user", "content": "Hello"}]


class Valve(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    kind: Literal["inlet", "exhaust"]
    is_open: bool


class Cylinder(pydantic.BaseModel):
    """One cylinder of an engine."""

    model_config = pydantic.ConfigDict(extra="forbid")
    number: int = pydantic.Field(ge=1, le=12)
    label: str = pydantic.Field(max_length=6)
    valves: list[Valve] = pydantic.Field(min_length=1, max_length=3)


def chain_of_references(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "boolean"}}}


def optional_properties(count):
    fields = {f"{n:x}_field": {"type": "boolean"} for n in range(count)}
    return {"type": "object", "properties": fields, "additionalProperties": False}


def params(seed=0, max_tokens=400, **shape):
    return SamplingParams(
        seed=seed,
        max_tokens=max_tokens,
        logprobs=0,
        structured_outputs=StructuredOutputsParams(**shape),
    )


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-cé]{2}"}, r"[0-9]{3}-[a-cé]{2}"),
        ({"choice": ['"yes"', "no 😀"]}, '"yes"|no 😀'),
        ({"choice": ["", "a", "ab"]}, "|a|ab"),
        ({"choice": [""]}, ""),
        ({"regex": r"a{0,50000}\{20000\}b"}, r"a*\{20000\}b"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, r"a\db"),
    ],
)
def test_each_kind_embedded_and_over_the_daemon_and_http(llm, server, shape, pattern):
    choices = [
        r.outputs[0] for r in llm.generate(["a"] * 8, [params(n, **shape) for n in range(8)])
    ]
    assert all(re.fullmatch(pattern, c.text) and c.finish_reason == "stop" for c in choices)
    with connect() as remote:
        assert remote.generate("a", params(**shape))[0].outputs[0] == choices[0]
    reply = server.complete(prompt="a", seed=0, max_tokens=400, structured_outputs=shape).json()
    assert reply["choices"][0]["text"] == choices[0].text


def test_an_eos_that_only_the_tokenizer_names_ends_an_answer(model_copy):
    """The worker is sent the model before the tokenizer has been read."""
    (model_copy / "generation_config.json").unlink(missing_ok=True)
    edit_json(model_copy / "config.json", eos_token_id=None)
    with LLM(model_copy) as llm:
        [choice] = llm.generate("a", params(choice=["yes"]))[0].outputs
    assert (choice.text, choice.token_ids[-1]) == ("yes", EOS)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.usefixtures("steady_clock")
def test_it_holds_under_preemption_speculation_overlap_and_a_crash(
    llm, tiny_model, rough_copy, method
):
    work = ["a"] * 8, [params(seed, json=Cylinder) for seed in range(8)]
    expected, known = (
        [result.outputs for result in llm.generate(*work)],
        psutil.Process().children(),
    )
    for [choice] in expected:
        jsonschema.validate(json.loads(choice.text), Cylinder.model_json_schema())
    drafter = {"method": method} | ({"model": rough_copy} if method == "draft_model" else {})
    with LLM(
        tiny_model, speculative_config=drafter, steps_in_flight=3, num_gpu_blocks_override=16
    ) as fast:
        results = fast.generate(*work)
        stream, worker = fast.stream("a", work[1][0]), engine_processes(os.getpid(), known)[1]
        first = next(stream)
        worker.kill()
        assert "".join(d.outputs[0].text for d in [first, *stream]) == expected[0][0].text
    assert [result.outputs for result in results] == expected
    for count in ("preemptions", "accepted_draft_tokens"):
        assert sum(getattr(result.metrics, count) for result in results) > 0


def test_an_answer_that_is_cut_short_says_so(llm):
    [choice] = llm.generate("a", params(max_tokens=5, json=Cylinder))[0].outputs
    assert choice.text.startswith("{") and choice.finish_reason == "length"


def test_json_object(server):
    eager_to_close = {byte_level_tokenizer().token_to_id(mark): 6 for mark in '"}]'}
    shape = {"response_format": {"type": "json_object"}, "logit_bias": eager_to_close}
    for seed in range(5):
        [choice] = server.complete(prompt="a", seed=seed, max_tokens=2000, **shape).json()[
            "choices"
        ]
        assert isinstance(json.loads(choice["text"]), dict)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"json": {"type": "banana"}}, "banana"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": "{"}, "schema can't be used"),
        ({"json": {"description": "x" * 300_000}}, "the limit is"),
        ({"json": chain_of_references(6000)}, "refers to is 6001; the limit is 2048"),
        ({"json": '{"items": ' * 121 + "{}" + "}" * 121}, "deeper than the limit of 120"),
        ({"json": "[" * 100_000}, "deeper than the limit of 120"),
        ({"json": optional_properties(2049)}, "is 2049; the limit is 2048"),
        ({"json": {"type": "string", "pattern": "(ab{200}c){51}"}}, "is 10200; the limit is 10000"),
        ({"regex": "(a{1000}){1000002}"}, "the limit is 10000"),
        ({"grammar": "".join(f"r{n} ::= r{n + 1}\n" for n in range(2049))}, "rules is 2049"),
        ({"regex": "("}, "regex can't be used"),
        ({"grammar": "start: missing"}, "missing"),
        ({"choice": []}, "choice"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"whitespace_pattern": " "}, "Unknown field"),
    ],
)
def test_a_bad_schema_is_refused(server, llm, shape, cause):
    answer = server.complete(prompt="a", stream=True, structured_outputs=shape)
    assert answer.status == 400 and cause in answer.json()["error"]["message"]
    with pytest.raises(InvalidRequestError, match=cause):
        llm.generate("a", SamplingParams(structured_outputs=shape))


@pytest.mark.long
def test_large_but_ordinary_grammars_are_answered_to_the_end(llm):
    labels = [f"{n * 7919:x} label" for n in range(10_000)]
    for result in llm.generate(["a"] * 4, [params(seed, choice=labels) for seed in range(4)]):
        assert result.outputs[0].text in labels
    for schema in (optional_properties(1000), optional_properties(2048), chain_of_references(2047)):
        for result in llm.generate(["a"] * 2, [params(n, 4000, json=schema) for n in range(2)]):
            jsonschema.validate(
                json.loads(result.outputs[0].text),
                schema if "type" in schema else {"type": "boolean"},
            )


def test_the_deepest_grammar_that_fits_the_size_limit_overflows_no_stack(server):
    """A schema inside a Lark grammar gets past the limit on the number of references."""
    links = {f"{n:x}": {"$ref": f"#/$defs/{n + 1:x}"} for n in range(6000)}
    inner = json.dumps({"$ref": "#/$defs/0", "$defs": links | {f"{6000:x}": {"const": 1}}})
    before = server.metric("camshaft:engine_restarts_total")
    answer = server.complete(prompt="a", structured_outputs={"grammar": f"start: %json {inner}"})
    assert answer.json()["choices"][0]["text"] == "1"
    assert server.metric("camshaft:engine_restarts_total") == before


def test_others_are_served_while_a_large_schema_compiles(server):
    fields = {
        f"f{n}": {"type": "number", "minimum": n + 0.123, "maximum": 9e8 + n} for n in range(2000)
    }
    served = 0
    with server.begin(
        prompt="a", max_tokens=1, structured_outputs={"json": {"properties": fields}}
    ) as large:
        while not select.select([large], [], [], 0)[0]:
            served += server.complete(prompt="a", max_tokens=1).status == 200
        assert read_answer(large).status in (200, 400) and served >= 10


def test_the_sdks_parse_and_langchain(server):
    from langchain_openai import ChatOpenAI

    reply = server.openai.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Cylinder
    )
    assert isinstance(reply.choices[0].message.parsed, Cylinder)
    chat = ChatOpenAI(model="tiny", base_url=f"{server.url}/v1", api_key="none")
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            chat.with_structured_output(Cylinder, method=method).invoke("Hi"), Cylinder
        )


class Side(enum.Enum):
    INLET = "inlet"
    EXHAUST = "exhaust"


class Manual(pydantic.BaseModel):
    file: pathlib.Path
    link: pydantic.HttpUrl
    secret: pydantic.SecretStr
    by_side: dict[Side, bool]
    by_code: dict[typing.Annotated[str, pydantic.Field(pattern="^[a-c]$")], bool]


AS_ZOD_WRITES = {
    "record": {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
    "optional": {"anyOf": [{"not": {}}, {"type": "boolean"}]},
    "list": {"type": "array", "uniqueItems": False, "maxItems": 2},
    "email": {"type": "string", "format": "email", "pattern": r"^(?!\.)[^@]+@.+$"},
    "keywords as names": {"properties": {"format": {"const": "x"}, "not": {}}, "required": ["not"]},
}


@pytest.mark.parametrize("schema", [Manual.model_json_schema(), *AS_ZOD_WRITES.values()])
def test_keywords_that_constrain_nothing_are_no_reason_to_refuse(llm, schema):
    closers = dict.fromkeys(byte_level_tokenizer().encode('"}]@.').ids, 6)
    shape = StructuredOutputsParams(json=schema)
    params = SamplingParams(
        structured_outputs=shape, n=8, seed=0, max_tokens=900, logit_bias=closers
    )
    finished = [c.text for c in llm.generate("a", params)[0].outputs if c.finish_reason == "stop"]
    assert finished
    for text in finished:
        jsonschema.validate(json.loads(text), schema)
