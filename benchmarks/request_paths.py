"""Counts the source, and the frontend's files and functions that each kind of request runs.

A real daemon serves each request twice, and the second one is counted, so that nothing done only
once is. Lambdas and comprehensions count as part of the function that holds them.

Code is counted in nodes of its syntax tree too, since prose and line breaks don't change those.
"""

import argparse
import ast
import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from openai import OpenAI
from serving import camshaft_server
from workloads import DEFAULT_MODEL

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SOURCE_FOLDERS = "camshaft", "engine_core", "frontend", "workers"
MESSAGES = [{"role": "user", "content": "What does a camshaft do?"}]
# Python imports this at its start. It logs each call that the daemon's own process makes.
SITECUSTOMIZE = """
import os, sys, threading

def log_call(frame, event, _):
    code = frame.f_code
    if event == "call" and "/frontend/" in code.co_filename and code.co_name[0] != "<":
        file = code.co_filename.rpartition("/frontend/")[2]
        os.write(log, f"{file} {code.co_qualname}\\n".encode())

if "serve" in sys.orig_argv:
    log = os.open(os.path.dirname(__file__) + "/calls", os.O_WRONLY | os.O_CREAT)
    sys.setprofile(log_call)
    threading.setprofile(log_call)
"""


def stream_a_chat(client: OpenAI) -> None:
    list(client.chat.completions.create(model="", messages=MESSAGES, max_tokens=8, stream=True))


def embed(client: OpenAI) -> None:
    client.embeddings.create(model="", input="A camshaft opens the valves.")


def run_a_stored_line(client: OpenAI) -> None:
    """From its upload to the download of its result."""
    line = (
        '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": '
        '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}}\n'
    )
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    while batch.status != "completed":
        assert batch.status != "failed", batch.errors
        time.sleep(0.1)
        batch = client.batches.retrieve(batch.id)
    client.files.content(batch.output_file_id)


@contextlib.contextmanager
def traced_daemon(model: str, checkout: Path) -> Iterator[tuple[OpenAI, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "sitecustomize.py").write_text(SITECUSTOMIZE)
        search_path = f"{folder}{os.pathsep}{checkout}"
        with camshaft_server(model, "--state-dir", f"{folder}/state", checkout=search_path) as own:
            yield OpenAI(base_url=f"{own.url}/v1", api_key="none"), Path(folder) / "calls"


def trace(request: Callable[[OpenAI], None], client: OpenAI, log: Path) -> list[str]:
    """Return "FILE FUNCTION" for each function that the request ran, in order of first use."""
    for _ in range(2):
        start = log.stat().st_size
        request(client)
        time.sleep(0.5)  # for the clean-up after the reply
    return list(dict.fromkeys(log.read_text()[start:].splitlines()))


def count_nodes(source: str) -> int:
    tree = ast.parse(source)
    nodes = [node for node in ast.walk(tree) if hasattr(node, "lineno")]
    docstrings = sum(
        isinstance(node, ast.Expr) and type(node.value) is ast.Constant for node in nodes
    )
    return len(nodes) - 2 * docstrings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--list", action="store_true", help="name the functions too")
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()

    print("| folder | files | lines | nodes |\n|---|---|---|---|")
    for folder in SOURCE_FOLDERS:
        files = list((checkout / folder).rglob("*.py"))  # this doesn't follow camshaft/'s links
        sources = [file.read_text() for file in files]
        lines = sum(len(source.splitlines()) for source in sources)
        print(f"| {folder} | {len(files)} | {lines} | {sum(map(count_nodes, sources))} |")

    paths = {}
    with traced_daemon(arguments.model, checkout) as daemon:
        paths["streamed chat"] = trace(stream_a_chat, *daemon)
        paths["stored batch line"] = trace(run_a_stored_line, *daemon)
    with traced_daemon(EMBEDDER, checkout) as daemon:
        paths["embedding"] = trace(embed, *daemon)
    print("\n| request | files | functions |\n|---|---|---|")
    for name, calls in paths.items():
        print(f"| {name} | {len({call.split()[0] for call in calls})} | {len(calls)} |")
    if arguments.list:
        for name, calls in paths.items():
            print(f"\n{name}:", *calls, sep="\n  ")


if __name__ == "__main__":
    main()
