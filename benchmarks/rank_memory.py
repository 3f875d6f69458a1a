"""The memory that each CPU rank's weights take, against its share of the model."""

import argparse
import json
import tempfile
from pathlib import Path

import psutil
from workloads import describe_machine, sized

from camshaft import LLM
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.loading import read_model_shape
from camshaft.protocol.sharding import Shard

EMPTY = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4}
EMPTY |= dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 256)


def resident_bytes(model: str, ranks: int, **settings: object) -> list[int]:
    with LLM(model, device="cpu", tensor_parallel_size=ranks, **settings):
        [core] = psutil.Process().children()
        return [worker.memory_info().rss for worker in sorted(core.children(), key=lambda p: p.pid)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    model = parser.parse_args().model
    shape = read_model_shape(ModelFiles(model))
    print(f"{model} on {describe_machine()}\n| ranks | MB above an empty model's | share, MB |")
    with tempfile.TemporaryDirectory() as empty:
        Path(empty, "config.json").write_text(json.dumps(EMPTY))
        resident_bytes(empty, 1, load_format="dummy")  # compiling would count as the baseline's
        for ranks in sized([2, 3, 4], [2]):
            base, full = (
                resident_bytes(empty, ranks, load_format="dummy"),
                resident_bytes(model, ranks),
            )
            used = [round((a - b) / 1e6) for a, b in zip(full, base, strict=True)]
            shares = [round(2 * shape.count_weights(Shard(r, ranks)) / 1e6) for r in range(ranks)]
            print(f"| {ranks} | {used} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
