"""What smaller numbers do to the perplexity of a real text.

It scores as `llama-perplexity -c 512` does, so that the two can be compared on one GGUF file: the
text is cut into pieces of 512 tokens, and the second half of each counts.
"""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer
from workloads import DEFAULT_MODEL, sized

from camshaft import LLM, SamplingParams

PIECE_TOKENS = sized(512, 16)
FIRST_SCORED = PIECE_TOKENS // 2 + 1
SETTINGS = {
    "int8-kv": {"kv_cache_dtype": "int8"},
    "float32": {"dtype": "float32"},
    "default": {},
    "int8": {"quantization": "int8"},
    "bfloat16": {"dtype": "bfloat16"},
}


def score(model: str, settings: dict[str, str], pieces: list[list[int]]) -> list[float]:
    with LLM(model, **settings) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        results = llm.generate(pieces, params, use_tqdm=False)
    return [
        result.prompt_logprobs[place][piece[place]].logprob
        for piece, result in zip(pieces, results, strict=True)
        for place in range(FIRST_SCORED, PIECE_TOKENS)
    ]


def score_with_openvino(folder: str, pieces: list[list[int]]) -> list[float]:
    import numpy as np
    import openvino

    request, logprobs = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU"), []
    for piece in pieces:
        ids = np.array([piece])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        inputs |= {"position_ids": np.arange(len(piece))[None], "beam_idx": np.zeros(1, np.int32)}
        logits = request.create_infer_request().infer(inputs)[0][0, FIRST_SCORED - 1 : -1]
        logits = logits - logits.max(axis=1, keepdims=True)
        chosen = logits[range(len(logits)), piece[FIRST_SCORED:]]
        logprobs += (chosen - np.log(np.exp(logits).sum(axis=1))).tolist()
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--settings", nargs="*", choices=SETTINGS, default=["float32", "default", "int8"])
    add("--gguf", nargs="+", default=[], metavar="FILE", help="Of the same model.")
    add("--openvino", nargs="+", default=[], metavar="FOLDER", help="Likewise.")
    add("--pieces", type=int, default=16)
    add(
        "--save-text", type=Path, metavar="FILE", help="Python's language reference, for llama.cpp."
    )
    arguments = parser.parse_args()
    text = "\n".join(topics.values())
    if arguments.save_text:
        arguments.save_text.write_text(text)
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    pieces = [tokens[n * PIECE_TOKENS : (n + 1) * PIECE_TOKENS] for n in range(arguments.pieces)]

    found = []

    def show(name: str, logprobs: list[float]) -> None:
        found.append(math.exp(-statistics.fmean(logprobs)))
        print(f"| {name} | {found[-1]:.4f} | {found[-1] / found[0] - 1:+.2%} |", flush=True)

    print(f"{arguments.model}, {len(pieces)} pieces")
    for name in arguments.settings:
        show(name, score(arguments.model, SETTINGS[name], pieces))
    for file in arguments.gguf:
        show(Path(file).name, score(file, {}, pieces))
    for folder in arguments.openvino:
        show(Path(folder).name, score_with_openvino(folder, pieces))


if __name__ == "__main__":
    main()
