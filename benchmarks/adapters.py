"""What LoRA adapters cost: one stream, 16 requests with 8 adapters, and priority.

The adapters are random, of rank 16 on all linear layers. Runs with and without them alternate on
one server. With --llama-cpp, a built checkout, its server is measured in the same way.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from serving import Client, camshaft_server, llama_server
from several_models import BULK, Models, urgent_beside_bulk
from workloads import DEFAULT_MODEL, describe_machine, sized, summary

from camshaft.config import build_config
from camshaft.frontend.model.loading import find_model

RANK = 16
ADAPTERS = 8

Fields = Callable[[int | None], dict]  # a request's fields that choose an adapter, or none


def save_adapters(model: str, folder: Path) -> list[Path]:
    matrices = find_model(build_config({"model": model})).settings.shape.adaptable_matrices()
    random = np.random.default_rng(0)
    folders = [folder / f"adapter-{number}" for number in range(ADAPTERS)]
    for each in folders:
        tensors = {}
        for name, (outputs, inputs) in matrices.items():
            for factor, size in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                values = random.standard_normal(size, np.float32) * np.float32(0.005)
                tensors[f"base_model.model.model.{name}.lora_{factor}.weight"] = values
        each.mkdir()
        save_file(tensors, each / "adapter_model.safetensors")
        (each / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return folders


async def speeds(name: str, client: Client, fields: Fields, rounds: int) -> None:
    async def stream(adapts: bool) -> float:
        timing = await client.complete(16, sized(48, 4), **fields(0 if adapts else None))
        return 1000 / timing.per_token_ms

    async def batch(adapts: bool) -> float:
        chosen = [fields(number % ADAPTERS if adapts else None) for number in range(16)]
        timings = await asyncio.gather(*(client.complete(16, sized(32, 4), **f) for f in chosen))
        seconds = max(each.chunks[-1] for each in timings) - timings[0].start
        return sum(each.tokens for each in timings) / seconds

    for number in range(ADAPTERS):  # loads them
        await client.complete(4, 1, **fields(number))
    for label, measure in (("one stream", stream), ("16 requests, 8 adapters", batch)):
        pairs = [(await measure(False), await measure(True)) for _ in range(rounds)]
        ratios = [adapted / base for base, adapted in pairs]
        columns = [summary(each, 1) for each in zip(*pairs, strict=True)]
        print(f"| {name}: {label} | {' | '.join(columns)} | {summary(ratios, 2)} |", flush=True)


def measure_llama_cpp(arguments: argparse.Namespace, folders: list[Path]) -> None:
    checkout = Path(arguments.llama_cpp)
    files = [str(each.with_suffix(".gguf")) for each in folders]
    for folder, file in zip(folders, files, strict=True):
        convert = [arguments.converter_python, checkout / "convert_lora_to_gguf.py", folder]
        convert += ["--base", arguments.base, "--outtype", "f16", "--outfile", file]
        subprocess.run(convert, check=True, capture_output=True)
    command = [str(checkout / "build/bin/llama-server"), "-m", arguments.model, "-np", "16"]
    command += ["-c", "4096", "--lora", ",".join(files), "--lora-init-without-apply"]

    def fields(chosen: int | None) -> dict:
        return {"lora": [{"id": n, "scale": float(n == chosen)} for n in range(ADAPTERS)]}

    with llama_server(command) as url:
        asyncio.run(speeds("llama.cpp", Client(url), fields, arguments.rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=["speed", "priority"], default=["speed"])
    parser.add_argument("--llama-cpp", metavar="CHECKOUT")
    parser.add_argument("--base", help="For llama.cpp's converter: the original model's folder.")
    parser.add_argument("--converter-python", default=sys.executable)
    arguments = parser.parse_args()
    print(describe_machine())
    with contextlib.ExitStack() as stack:
        folders = save_adapters(
            arguments.model, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        modules = [f"{each.name}={each}" for each in folders]
        flags = "--disable-log-requests", "--max-model-len", 2048, "--lora-modules", *modules
        with camshaft_server(arguments.model, *flags) as server:
            if "priority" in arguments.cases:
                print("| urgent, bulk | idle, ms | first token | worst | per token | bulk's rate |")
                models = Models(server.url)
                bulk = [models.generate(each.name, 64, 32, **BULK) for each in folders[1:]]
                turns = iter(range(1 << 62))
                urgent = models.generate(folders[0].name, 64, 16)
                asyncio.run(
                    urgent_beside_bulk(
                        "one adapter, seven others",
                        urgent,
                        lambda timing: bulk[next(turns) % len(bulk)](timing),
                        8,
                        arguments.rounds,
                    )
                )
            if "speed" in arguments.cases:
                print("| tokens a second | base | with adapters | ratio |")

                def fields(chosen: int | None) -> dict:
                    return {} if chosen is None else {"model": folders[chosen].name}

                asyncio.run(speeds("Camshaft", server, fields, arguments.rounds))
        if arguments.llama_cpp:
            measure_llama_cpp(arguments, folders)


if __name__ == "__main__":
    main()
