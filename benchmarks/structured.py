"""Samples answers under varied schemas and validates them; and what constraining costs."""

import argparse
import json
import time
from collections import Counter

import jsonschema
from workloads import DEFAULT_MODEL, NO_LOOKUP, SLOTS, describe_machine, sized, summary

from camshaft import LLM, SamplingParams

ANSWERS, LONGEST_ANSWER, TIMED_TOKENS = sized(200, 4), sized(128, 24), sized(48, 4)
TEXT = {"type": "string"}


def record(**properties: object) -> dict[str, object]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def many(items: object, least: int, most: int) -> dict[str, object]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS = {
    "a person": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a review's mood": record(mood={"enum": ["good", "bad", None]}, sure={"type": "boolean"}),
    "three colours": many({"type": "string", "maxLength": 12}, 3, 3),
    "a meeting": record(day={"type": "string", "format": "date"}, who=many(TEXT, 1, 4)),
    "a part": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"}, note=TEXT),
    "a place": record(at=many({"type": "number", "minimum": -90, "maximum": 90}, 2, 2)),
    "a shape": {"anyOf": [record(radius={"type": "number"}), record(kind={"const": "é"})]},
    "a family tree": record(name=TEXT, children=many({"$ref": "#"}, 0, 2)),
    "some scores": {"type": "object", "additionalProperties": {"type": "integer"}},
    "anything": {"type": "object"},
}


def chat(subject: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Describe {subject} in JSON."}]


def validate(llm: LLM, count: int) -> Counter[str]:
    subjects = [list(SCHEMAS)[number % len(SCHEMAS)] for number in range(count)]
    params = [
        SamplingParams(
            seed=seed, max_tokens=LONGEST_ANSWER, structured_outputs={"json": SCHEMAS[subject]}
        )
        for seed, subject in enumerate(subjects)
    ]
    endings = Counter[str]()
    for subject, result in zip(subjects, llm.chat(list(map(chat, subjects)), params), strict=True):
        [choice] = result.outputs
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(choice.text), SCHEMAS[subject])
        endings["valid" if choice.finish_reason == "stop" else choice.finish_reason] += 1
    return endings


def rate(llm: LLM, streams: int, constrained: bool) -> float:
    """The schema is too long to be finished, so both sides make the same number of tokens."""
    shape = {"structured_outputs": {"json": many(SCHEMAS["a person"], 50, 50)}}
    params = SamplingParams(
        n=streams, max_tokens=TIMED_TOKENS, **(shape if constrained else {"ignore_eos": True})
    )
    start = time.perf_counter()
    [result] = llm.chat(chat("fifty people"), params, use_tqdm=False)
    assert all(len(choice.token_ids) == TIMED_TOKENS for choice in result.outputs)
    return TIMED_TOKENS * streams / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    print(f"{model} on {describe_machine()}")
    with LLM(model, max_num_seqs=SLOTS, speculative_config=NO_LOOKUP) as llm:
        endings = dict(validate(llm, ANSWERS))
        print(f"| {ANSWERS} answers under {len(SCHEMAS)} schemas | {endings} |")
        for streams, rounds in ((1, sized(15, 1)), (SLOTS, sized(5, 1))):
            ratios = [rate(llm, streams, True) / rate(llm, streams, False) for _ in range(rounds)]
            print(
                f"| token rate against unconstrained, streams: {streams} | {summary(ratios, 3)} |"
            )


if __name__ == "__main__":
    main()
