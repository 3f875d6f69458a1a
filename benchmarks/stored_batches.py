"""The daemon's batches, through the openai SDK: under kills, at full size, and for speed."""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import openai
import psutil
from serving import OwnServer
from workloads import DEFAULT_MODEL, describe_machine, exactly, random_prompt, summary

from camshaft import LLM

Value = TypeVar("Value")

TINY = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "max_position_embeddings": 8192,
}


class Daemon:
    """It keeps its port and its state folder from one start to the next."""

    def __init__(self, folder: Path, model: str | None, *flags: object) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if not model:
            (folder / "config.json").write_text(json.dumps(TINY))
            model, flags = (
                str(folder),
                (*flags, "--load-format", "dummy", "--tokenizer", DEFAULT_MODEL),
            )
        self.url, self.state = f"http://127.0.0.1:{port}", folder / "state"
        self._command = [sys.executable, "-m", "camshaft", "serve", model, "--port", port, *flags]
        self._command += ["--name", folder.name, "--state-dir", self.state]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.start()

    def start(self) -> None:
        command = list(map(str, self._command))
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
        persistently(self.client.models.list)

    def kill(self) -> None:
        frontend = psutil.Process(self.process.pid)
        for process in [frontend, *frontend.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.process.wait()

    def submit(self, path: Path) -> str:
        def upload() -> str:
            with path.open("rb") as file:
                return self.client.files.create(file=file, purpose="batch").id

        fields = {"input_file_id": persistently(upload), "completion_window": "24h"}
        return persistently(
            lambda: self.client.batches.create(endpoint="/v1/completions", **fields)
        ).id

    def run(self, path: Path) -> None:
        """It watches the folder, since polling through the SDK takes cores from the model."""
        id = self.submit(path)
        while any((self.state / "work").iterdir()):
            time.sleep(0.02)
        self.wait(id)

    def wait(self, id: str) -> openai.types.Batch:
        done = 0
        while (
            batch := persistently(lambda: self.client.batches.retrieve(id))
        ).status != "completed":
            assert batch.status != "failed" and batch.request_counts.completed >= done, batch
            done = batch.request_counts.completed
            time.sleep(0.1)
        assert not batch.request_counts.failed
        return batch

    def answers(self, id: str) -> list[tuple[str, object]]:
        file = self.wait(id).output_file_id
        records = map(
            json.loads, persistently(lambda: self.client.files.content(file)).iter_lines()
        )
        return [(each["custom_id"], each["response"]["body"]["choices"]) for each in records]


@contextlib.contextmanager
def daemon(model: str | None, *flags: object) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder:
        running = Daemon(Path(folder), model, *flags)
        try:
            yield running
        finally:
            running.process.terminate()
            running.process.wait()


def persistently(call: Callable[[], Value]) -> Value:
    deadline = time.monotonic() + 180
    while True:
        try:
            return call()
        except openai.APIConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def write_lines(path: Path, bodies: Iterable[dict]) -> Path:
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            line = {"custom_id": f"r{number}", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=file)
    return path


def kills(folder: Path, rounds: int) -> None:
    """The whole daemon is killed 20 times. The first few come while the file goes up."""
    bodies = (
        {
            "prompt": random_prompt(20),
            "max_tokens": 1 + n % 40,
            "seed": n,
            "logprobs": 1,
            "padding": "x" * 30_000,
        }
        for n in range(2000)
    )
    path, found, phases = write_lines(folder / "in.jsonl", bodies), [], []
    with daemon(None) as calm:
        expected = calm.answers(calm.submit(path))
    with daemon(None) as victim:
        client = threading.Thread(target=lambda: found.extend(victim.answers(victim.submit(path))))
        client.start()
        for number in range(20):
            time.sleep(random.uniform(0, 0.15 * (1 + number) if number < 5 else 2.5))
            batches = list(victim.client.batches.list())
            phases.append(
                f"{batches[0].status} {batches[0].request_counts.completed}"
                if batches
                else "upload"
            )
            victim.kill()
            victim.start()
        client.join()
        listed = {file.id for file in victim.client.files.list()}
        assert listed == {path.name for path in (victim.state / "files").iterdir()}
    assert found == expected and len(found) == 2000
    print("All 2,000 results are those of an undisturbed run. Killed in:", ", ".join(phases))


def large(folder: Path, rounds: int) -> None:
    """50,000 lines and 200 MB. The client is a process of its own, so that it delays no probe."""
    words = " ".join(["valve", "piston", "timing"] * 200)
    bodies = ({"prompt": f"{n} {words}", "max_tokens": 1} for n in range(50_000))
    path = write_lines(folder / "in.jsonl", bodies)
    urgent = json.dumps({"prompt": "Hello there", "max_tokens": 1}).encode()
    with daemon(None) as server:
        frontend, samples = psutil.Process(server.process.pid), {}

        def probe(phase: str) -> None:
            row = []
            for route, body in (("/health", None), ("/v1/completions", urgent)):
                began = time.perf_counter()
                urllib.request.urlopen(server.url + route, body).read()
                row.append(1000 * (time.perf_counter() - began))
            samples.setdefault(phase, []).append([*row, frontend.memory_info().rss / 1e6])
            time.sleep(0.05)

        for _ in range(40):
            probe("idle")
        began = time.monotonic()
        if not (child := os.fork()):
            server.submit(path)
            os._exit(0)
        while not os.waitpid(child, os.WNOHANG)[0]:
            probe("upload")
        while (batch := next(iter(server.client.batches.list()))).status != "completed":
            half = 1 + 2 * batch.request_counts.completed // 50_001
            probe(f"{batch.status}, half {half}" if batch.status == "in_progress" else batch.status)
        assert len(server.answers(batch.id)) == 50_000
    print(f"{path.stat().st_size / 1e6:.0f} MB in {time.monotonic() - began:.0f} s")
    print("| | /health, ms | urgent request, ms | the frontend's memory, MB |")
    for phase, rows in samples.items():
        print(f"| {phase} |", *(f"{summary(list(column))} |" for column in zip(*rows, strict=True)))


def throughput(folder: Path, rounds: int) -> None:
    """From before the upload until the batch is complete, against `LLM.generate`.

    The two take turns of a quarter of a second, so that both meet the same drift in speed.
    """
    pipe, its_end = multiprocessing.Pipe()
    library = multiprocessing.get_context("spawn").Process(
        target=generate_on_demand, args=[its_end]
    )
    library.start()
    pipe.recv()
    ratios = []
    with daemon(DEFAULT_MODEL) as server, ThreadPoolExecutor() as threads:
        for _ in range(rounds):
            prompts = [random_prompt(64) for _ in range(256)]
            fields = {"max_tokens": 32, "temperature": 0, "ignore_eos": True}
            path = write_lines(
                folder / "in.jsonl", ({"prompt": each, **fields} for each in prompts)
            )
            direct, batch = (
                OwnServer(server.url, library.pid),
                OwnServer(server.url, server.process.pid),
            )
            direct.suspend()
            batch.suspend()
            sending = threads.submit(lambda prompts=prompts: pipe.send(prompts) or pipe.recv())
            take_turns({direct: sending, batch: threads.submit(server.run, path)})
            ratios.append(direct.seconds_in_turns() / batch.seconds_in_turns())
    pipe.send(None)
    library.join()
    print(f"A batch's throughput against LLM.generate: {summary(ratios, 3)}")


def generate_on_demand(pipe: Connection) -> None:
    with LLM(DEFAULT_MODEL) as llm:
        pipe.send("ready")
        while prompts := pipe.recv():
            pipe.send(len(llm.generate(prompts, exactly(32), use_tqdm=False)))


def take_turns(work: dict[OwnServer, Future]) -> None:
    try:
        while not all(future.done() for future in work.values()):
            for side, future in work.items():
                if not future.done():
                    with side.turn():
                        wait([future], timeout=0.25)
    finally:
        for side in work:
            side.resume()
    for future in work.values():
        future.result()


def prefixes(folder: Path, rounds: int) -> None:
    """Ten openings of 1,000 tokens, shuffled through 100 lines, and a cache that holds three.

    `run-batch` keeps to the file's order, so it is the comparison.
    """
    in_order, sorted_by_prefix = [], []

    def write_new_file() -> Path:
        openings = [random_prompt(1000) for _ in range(10)] * 10
        random.shuffle(openings)
        prompts = (opening + random_prompt(20) for opening in openings)
        return write_lines(
            folder / "in.jsonl",
            ({"prompt": p, "max_tokens": 8, "ignore_eos": True} for p in prompts),
        )

    with daemon(DEFAULT_MODEL, "--num-gpu-blocks-override", 210) as server:
        for _ in range(rounds):
            command = [
                sys.executable,
                "-m",
                "camshaft",
                "run-batch",
                "--url",
                server.url,
                "-o",
                os.devnull,
            ]
            in_order.append(seconds_for(subprocess.check_call, [*command, "-i", write_new_file()]))
            sorted_by_prefix.append(seconds_for(server.run, write_new_file()))
    print(f"In the file's order: {summary(in_order)} s. As a batch: {summary(sorted_by_prefix)} s.")
    print(f"Speed-up: {statistics.median(in_order) / statistics.median(sorted_by_prefix):.1f}")


def seconds_for(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def main() -> None:
    cases = {case.__name__: case for case in (kills, large, throughput, prefixes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
