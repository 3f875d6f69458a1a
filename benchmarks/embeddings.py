"""Embedding throughput beside other libraries, and a query's latency during indexing.

The peers need `pip install onnxruntime onnx openvino`, and `nncf` for int8.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import embedding_peers as peers
import numpy as np
from embedding_peers import MODEL, Embed
from workloads import describe_machine, sized, summary

from camshaft import LLM

WORDS = " ".join(topics.values()).split()  # Python's own manual, which every machine has
SETTINGS = {"float32": {"dtype": "float32"}, "default": {}, "int8": {"quantization": "int8"}}
PEERS = {
    "sentence-transformers": peers.sentence_transformers,
    "ONNX Runtime": peers.onnx_runtime,
    "OpenVINO": peers.openvino,
}
QUIET = {"truncate_prompt_tokens": -1, "use_tqdm": False}
SECONDS_BETWEEN_QUERIES = 0.25  # on average
# Turns are short, so that drift hits all engines alike.
TURNS_IN_ROUND, TEXTS_IN_TURN = sized(5, 1), sized(150, 16)


def passage(rng: random.Random, words: int) -> str:
    start = rng.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def corpus(count: int, seed: int) -> list[str]:
    """From titles to whole paragraphs: the median has 33 words, and a tenth have over 100."""
    rng = random.Random(seed)
    return [passage(rng, min(1 + int(rng.lognormvariate(3.5, 0.9)), 400)) for _ in range(count)]


def compare_throughput(llm: LLM, precision: str, names: list[str], rounds: int) -> None:
    def ours(texts: list[str]) -> np.ndarray:
        return np.array([each.outputs.embedding for each in llm.embed(texts, **QUIET)])

    engines: dict[str, Embed] = {"Camshaft": ours}
    sample = corpus(sized(128, 4), seed=-1)
    for name in names:
        setting, embed = peers.choose_fastest(PEERS[name](precision, sample), sample)
        engines[f"{name} ({setting})"] = embed
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(rounds * TURNS_IN_ROUND):
        texts = corpus(TEXTS_IN_TURN, turn)
        for name in random.sample(list(engines), len(engines)):
            began = time.perf_counter()
            engines[name](texts)
            rates[name].append(len(texts) / (time.perf_counter() - began))
    exact = next(iter(peers.sentence_transformers("float32", sample).values()))(sample)
    for name, embed in engines.items():
        ratio = statistics.median(rates["Camshaft"]) / statistics.median(rates[name])
        cosine = (embed(sample) * exact).sum(1).min()
        print(
            f"{name}: {summary(rates[name], 0)} texts/s, ours {ratio:.2f}x, cosine >= {cosine:.5f}"
        )


def measure_queries(llm: LLM, rounds: int) -> None:
    rng, idle, busy, alone, disturbed = random.Random(0), [], [], [], []

    def ask() -> float:
        query = passage(rng, rng.randint(4, 12))
        time.sleep(rng.expovariate(1 / SECONDS_BETWEEN_QUERIES))
        began = time.perf_counter()
        llm.embed(query, **QUIET)
        return 1000 * (time.perf_counter() - began)

    def index(texts: list[str]) -> float:
        began = time.perf_counter()
        llm.embed(texts, priority=10, **QUIET)
        return len(texts) / (time.perf_counter() - began)

    with ThreadPoolExecutor() as threads:
        for turn in range(rounds * TURNS_IN_ROUND):
            texts = corpus(TEXTS_IN_TURN, turn)
            idle += [ask() for _ in range(2)]
            before = index(texts)
            indexing = threads.submit(index, texts)
            latencies = [ask()]
            while not indexing.done():
                latencies.append(ask())
            busy += latencies[:-1] or sized([], latencies)  # the last one outlasted the indexing
            disturbed.append(indexing.result())
            alone.append(statistics.harmonic_mean([before, index(texts)]))
    for name, share in (("median", 0.5), ("95th percentile", 0.95)):
        before, during = np.quantile(idle, share), np.quantile(busy, share)
        print(
            f"query, {name}: {before:.1f} ms idle, {during:.1f} ms indexing, {during / before:.2f}x"
        )
    kept = statistics.median(b / a for a, b in zip(alone, disturbed, strict=True))
    print(f"indexing: {summary(alone, 0)} texts/s alone, {summary(disturbed, 0)} then, {kept:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["throughput", "queries"])
    parser.add_argument("--precision", choices=SETTINGS, default="default")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    with LLM(MODEL, **SETTINGS[arguments.precision]) as engine:
        if arguments.case == "throughput":
            compare_throughput(engine, arguments.precision, arguments.peers, arguments.rounds)
        else:
            measure_queries(engine, arguments.rounds)
