"""What smaller numbers do to the perplexity of a real text."""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer
from workloads import DEFAULT_MODEL

from camshaft import LLM, SamplingParams

PIECE_TOKENS = 512
SETTINGS = [{}, {"kv_cache_dtype": "float16"}, {"quantization": "int8"}]
SETTINGS += [SETTINGS[1] | SETTINGS[2], {"dtype": "bfloat16"}]


def perplexity(llm: LLM, pieces: list[list[int]]) -> float:
    results = llm.generate(pieces, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        entries[token].logprob
        for piece, result in zip(pieces, results, strict=True)
        for token, entries in zip(piece[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-statistics.fmean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="Default: Python's language reference.")
    parser.add_argument("--pieces", type=int, default=16, help="Spread evenly over the text.")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    starts = range(0, len(tokens) - 1, max(len(tokens) // arguments.pieces, PIECE_TOKENS))
    pieces = [tokens[start : start + PIECE_TOKENS] for start in starts[: arguments.pieces]]

    print(f"{arguments.model}, {sum(map(len, pieces))} tokens")
    found = []
    for settings in SETTINGS:
        with LLM(arguments.model, **settings) as llm:
            found.append(perplexity(llm, pieces))
        print(f"| {settings or 'default'} | {found[-1]:.3f} | {found[-1] / found[0] - 1:+.2%} |")


if __name__ == "__main__":
    main()
