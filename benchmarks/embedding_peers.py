"""Other ways to embed, each tuned on the spot. Only the peer that is asked for is imported.

All get their texts sorted by length, so that they pad as little as they can.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL, ONNX_MODEL, LONGEST = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "Xenova/all-MiniLM-L6-v2",
    256,
)
CORES = len(os.sched_getaffinity(0))
BATCH_SIZES = 1, 2, 4, 8, 32
Embed = Callable[[list[str]], np.ndarray]
Inputs = dict[str, np.ndarray]
Forward = Callable[[Inputs], np.ndarray]


def sentence_transformers(precision: str, sample: list[str]) -> dict[str, Embed]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, device="cpu")
    return {
        f"batches of {size}": lambda texts, size=size: model.encode(texts, batch_size=size)
        for size in BATCH_SIZES[2:]
    }


def onnx_runtime(precision: str, sample: list[str]) -> dict[str, Embed]:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def start(path: str, streams: int) -> Forward:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES // streams
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs
        session = onnxruntime.InferenceSession(path, options)
        return lambda inputs: session.run(None, inputs)[0]

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/fused.onnx"
        optimize_model(_onnx_file(), "bert", 12, 384).save_model_to_file(path)
        if precision == "int8":
            quantize_dynamic(path, path, extra_options={"DefaultTensorType": 1})
        return _candidates({streams: start(path, streams) for streams in {1, CORES}})


def openvino(precision: str, sample: list[str]) -> dict[str, Embed]:
    import openvino

    core = openvino.Core()
    model = core.read_model(_onnx_file())
    if precision == "int8":
        import nncf

        calibration = nncf.Dataset([_pad(_tokenize([text])) for text in sample[:100]])
        model = nncf.quantize(model, calibration, model_type=nncf.ModelType.TRANSFORMER)

    def start(streams: int) -> Forward:
        settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": CORES}
        settings |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
        compiled, own = core.compile_model(model, "CPU", settings), threading.local()

        def forward(inputs: Inputs) -> np.ndarray:
            if not hasattr(own, "request"):
                own.request = compiled.create_infer_request()
            own.request.start_async(inputs)
            own.request.wait()
            return own.request.get_output_tensor(0).data

        return forward

    return _candidates({streams: start(streams) for streams in {1, CORES}})


def choose_fastest(candidates: dict[str, Embed], sample: list[str]) -> tuple[str, Embed]:
    def seconds(name: str) -> float:
        began = time.perf_counter()
        candidates[name](sample)
        return time.perf_counter() - began

    best = min(candidates, key=lambda name: min(seconds(name) for _ in range(2)))
    return best, candidates[best]


def _candidates(forward_by_streams: dict[int, Forward]) -> dict[str, Embed]:
    return {
        f"batches of {size}, {streams} at once": _in_batches(forward, size, streams)
        for size, (streams, forward) in product(BATCH_SIZES, forward_by_streams.items())
    }


def _in_batches(forward: Forward, size: int, streams: int) -> Embed:
    threads = ThreadPoolExecutor(streams)

    def embed_batch(rows: list[list[int]]) -> np.ndarray:
        inputs = _pad(rows)
        sums = np.einsum("btd,bt->bd", forward(inputs), inputs["attention_mask"].astype("f"))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: list[str]) -> np.ndarray:
        rows = _tokenize(texts)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        batches = [[rows[n] for n in order[i : i + size]] for i in range(0, len(rows), size)]
        return np.concatenate(list(threads.map(embed_batch, batches)))[np.argsort(order)]

    return embed


def _onnx_file() -> str:
    return hf_hub_download(ONNX_MODEL, "onnx/model.onnx")


@cache
def _tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)
    return tokenizer


def _tokenize(texts: list[str]) -> list[list[int]]:
    return [each.ids for each in _tokenizer().encode_batch_fast(texts)]


def _pad(rows: list[list[int]]) -> Inputs:
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
    mask = np.zeros_like(tokens)
    for index, row in enumerate(rows):
        tokens[index, : len(row)], mask[index, : len(row)] = row, 1
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
