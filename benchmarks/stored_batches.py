"""The daemon's batches, through the openai SDK: under kills and damage, at full size, for speed."""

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
from collections import Counter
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


class RefusedToStart(Exception):
    pass


class Daemon:
    """It keeps its port and its state folder from one start to the next."""

    def __init__(self, folder: Path, model: str | None, *flags: object) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if not model:
            model, flags = write_tiny_model(folder), (*flags, "--load-format", "dummy")
            flags += "--tokenizer", DEFAULT_MODEL
        self._log = folder / "log"
        self.url, self.state = f"http://127.0.0.1:{port}", folder / "state"
        self._command = [sys.executable, "-m", "camshaft", "serve", model, "--port", port, *flags]
        self._command += ["--name", folder.name, "--state-dir", self.state, "--kv-disk-bytes", 0]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.start()

    def start(self) -> None:
        def is_up() -> None:
            if self.process.poll() is not None:
                raise RefusedToStart(self._log.read_text())
            self.client.models.list()

        command = list(map(str, self._command))
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, start_new_session=True)
        persistently(is_up)

    def kill(self) -> None:
        frontend = psutil.Process(self.process.pid)
        for process in [frontend, *frontend.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.process.wait()
        self.check_log()

    def check_log(self) -> None:
        assert "Traceback" not in (log := self._log.read_text()), log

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
        running.check_log()


def write_tiny_model(folder: Path) -> str:
    (folder / "config.json").write_text(json.dumps(TINY))
    return str(folder)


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


def kills(folder: Path, options: argparse.Namespace) -> None:
    """The whole daemon is killed many times. The first few come while the file goes up."""
    lines = 20 if options.tiny else 2000
    bodies = (
        {
            "prompt": random_prompt(20),
            "max_tokens": 1 + n % 40,
            "seed": n,
            "logprobs": 1,
            "padding": "x" * 30_000,
        }
        for n in range(lines)
    )
    path, found, phases = write_lines(folder / "in.jsonl", bodies), [], []
    with daemon(None) as victim:
        client = threading.Thread(target=lambda: found.extend(victim.answers(victim.submit(path))))
        client.start()
        for number in range(options.count):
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
        assert found == victim.answers(victim.submit(path)) and len(found) == lines
    print(f"All {lines} results are those of an undisturbed run. Killed in:", ", ".join(phases))


def damage(folder: Path, options: argparse.Namespace) -> None:
    """Batches on random state limits, each with kills and with files damaged at random.

    Each must end with the right result for every line, or with a reason that is true.
    """
    outcomes = Counter[str]()
    for seed in range(options.seed, options.seed + options.count):
        trial = Trial(folder / "in.jsonl", seed, options.tiny)
        with daemon(None, "--max-state-bytes", trial.limit) as server:
            try:
                outcome = trial.run(server)
            except openai.APIStatusError as error:
                outcome = f"refused: {trial.check_reason(error.message)}"
            except RefusedToStart as error:
                outcome = f"refused at start: {trial.check_reason(str(error))}"
        outcomes[outcome] += 1
        print(f"Seed {seed}: {', '.join(trial.events)} -> {outcome}", flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:3} {outcome}")


class Trial:
    """One batch, and all that is done to it."""

    def __init__(self, path: Path, seed: int, is_tiny: bool) -> None:
        self._rng = rng = random.Random(seed)
        fields = {"padding": "x" * rng.choice([0, 500, 2200, 9000]), "ignore_eos": True}
        fields["logprobs"] = rng.choice([None, None, 3])
        self._bodies = [
            {"prompt": f"Line {n}", "max_tokens": rng.randint(1, 30), "seed": n, **fields}
            for n in range(20 if is_tiny else rng.randint(150, 400))
        ]
        self._path = write_lines(path, self._bodies)
        self._record_bytes = 5000 if fields["logprobs"] else 1100
        self.limit = int(self._plenty() * 2 ** rng.uniform(0 if is_tiny else -1.2, 1.4))
        # Damage to the database hides all other damage, so most trials leave it alone.
        self._weights = {"work": 8, "input": 3, "output": 3, "database": 4 * (rng.random() < 0.3)}
        self._kills = 1 if is_tiny else rng.randint(1, 2)
        self._damaged = set[str]()
        self.events = [f"{len(self._bodies)} lines in {self.limit} bytes"]

    def run(self, server: Daemon) -> str:
        id = self._submit(server)
        rng, client, total = self._rng, server.client, len(self._bodies)
        input_id = client.batches.retrieve(id).input_file_id
        if rng.random() < 0.3:
            client.files.delete(input_id)
            self.events.append("input deleted")
        for share in sorted(rng.uniform(-0.2, 1.1) for _ in range(self._kills)):
            batch = self._watch(server, id, until_done=share * total)
            if rng.random() < 0.3:
                self._damage_a_file(server.state, input_id)
                batch = self._watch(server, id, until_done=(share + 0.2) * total)
            server.kill()
            self.events.append(f"killed {batch.status} at {batch.request_counts.completed}")
            for _ in range(rng.randint(1, 2)):
                self._damage_a_file(server.state, input_id)
            if not any(path.is_file() and path.stat().st_size for path in server.state.rglob("*")):
                return "the whole folder is lost"  # to a daemon, it is a new one
            server.start()
        batch = self._watch(server, id, until_done=total + 1)
        assert not any((server.state / "work").iterdir()) and not batch.error_file_id
        lines = (
            client.files.content(batch.output_file_id).iter_lines() if batch.output_file_id else []
        )
        records = [json.loads(line) for line in lines]
        for record in records:
            body = self._bodies[record["line"] - 1]
            direct = client.post("/completions", body=body, cast_to=object)
            assert record["response"]["body"]["choices"] == direct["choices"], record
        if batch.status == "failed":
            return f"failed: {self.check_reason(batch.errors.data[0].message)}"
        assert [record["custom_id"] for record in records] == [f"r{n}" for n in range(total)]
        return batch.status

    def check_reason(self, message: str) -> str:
        """Returns the cause that a message gives, which must be something that did happen."""
        causes = {
            "--max-state-bytes": ("no room", self.limit < self._plenty()),
            "work file": ("damaged work file", "work" in self._damaged),
            "input file is damaged": ("damaged input", "input" in self._damaged),
            "damaged or missing": ("damaged output", "output" in self._damaged),
            "record is damaged": ("damaged row", "database" in self._damaged),
            "state.sqlite3, is damaged": ("damaged database", "database" in self._damaged),
        }
        cause, is_true = next((causes[words] for words in causes if words in message), ("", False))
        assert is_true and "Traceback" not in message, (self.events, message)
        return cause

    def _plenty(self) -> int:
        """A limit that surely has room for the input, the work file and the output."""
        return 3 * self._path.stat().st_size + 3 * self._record_bytes * len(self._bodies) + 200_000

    def _submit(self, server: Daemon) -> str:
        """A batch that is refused is cut down, so that one near the limit meets the kills."""
        while True:
            try:
                return server.submit(self._path)
            except openai.APIStatusError as error:
                cause = self.check_reason(error.message)
            self._bodies = self._bodies[: len(self._bodies) * 4 // 5]
            self.events.append(f"refused ({cause}), cut to {len(self._bodies)}")
            write_lines(self._path, self._bodies)
            for file in server.client.files.list():
                server.client.files.delete(file.id)

    def _watch(self, server: Daemon, id: str, until_done: float) -> openai.types.Batch:
        deadline = time.monotonic() + 120
        while True:
            batch = server.client.batches.retrieve(id)
            assert bytes_in(server.state) <= self.limit, self.events
            has_ended = batch.status in ("completed", "failed")
            if has_ended or batch.request_counts.completed >= until_done:
                return batch
            assert time.monotonic() < deadline, (self.events, "It waits for ever.", batch)
            time.sleep(0.02)

    def _damage_a_file(self, state: Path, input_id: str) -> None:
        rng, files = self._rng, sorted(state.glob("*/*"))
        inputs = [path for path in files if path.name == input_id or path.suffix == ".input"]
        kinds = {
            "work": [path for path in files if path.parent.name == "work" and path not in inputs],
            "input": inputs,
            "output": [
                path for path in files if path.parent.name == "files" and path not in inputs
            ],
            "database": list(state.glob("state.sqlite3")),
        }
        if not (present := [kind for kind in kinds if kinds[kind] and self._weights[kind]]):
            return
        [kind] = rng.choices(present, [self._weights[kind] for kind in present])
        path, how = (
            rng.choice(kinds[kind]),
            rng.choice(["truncate", "empty", "delete", "flip", "flip"]),
        )
        self._damaged.add(kind)
        self.events.append(f"{how} {kind}")
        # A daemon that is still running may remove the file first.
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            data = file.read()
            if how == "delete":
                path.unlink()
            elif how == "flip":
                used = [offset for offset, byte in enumerate(data) if byte]
                for offset in rng.sample(used, min(rng.randint(1, 8), len(used))):
                    os.pwrite(file.fileno(), bytes([data[offset] ^ rng.randint(1, 255)]), offset)
            else:
                file.truncate(int(rng.random() * len(data)) if how == "truncate" else 0)


def bytes_in(state: Path) -> int:
    """What the files and the work files take. A batch's link to its input takes nothing."""
    sizes = {}
    for path in state.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            found = path.stat()
            sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def large(folder: Path, options: argparse.Namespace) -> None:
    """50,000 lines and 200 MB. The client is a process of its own, so that it delays no probe."""
    lines = 20 if options.tiny else 50_000
    words = " ".join(["valve", "piston", "timing"] * 200)
    bodies = ({"prompt": f"{n} {words}", "max_tokens": 1} for n in range(lines))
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

        for _ in range(2 if options.tiny else 40):
            probe("idle")
        began = time.monotonic()
        if not (child := os.fork()):
            server.submit(path)
            os._exit(0)
        while not os.waitpid(child, os.WNOHANG)[0]:
            probe("upload")
        while (batch := next(iter(server.client.batches.list()))).status != "completed":
            half = 1 + 2 * batch.request_counts.completed // (lines + 1)
            probe(f"{batch.status}, half {half}" if batch.status == "in_progress" else batch.status)
        assert len(server.answers(batch.id)) == lines
    print(f"{path.stat().st_size / 1e6:.0f} MB in {time.monotonic() - began:.0f} s")
    print("| | /health, ms | urgent request, ms | the frontend's memory, MB |")
    for phase, rows in samples.items():
        print(f"| {phase} |", *(f"{summary(list(column))} |" for column in zip(*rows, strict=True)))


def throughput(folder: Path, options: argparse.Namespace) -> None:
    """From before the upload until the batch is complete, against `LLM.generate`.

    The two take turns of a quarter of a second, so that both meet the same drift in speed.
    """
    pipe, its_end = multiprocessing.Pipe()
    model, settings = None if options.tiny else DEFAULT_MODEL, {}
    if not model:
        settings = {"load_format": "dummy", "tokenizer": DEFAULT_MODEL}
    library = multiprocessing.get_context("spawn").Process(
        target=generate_on_demand, args=[its_end, model or write_tiny_model(folder), settings]
    )
    library.start()
    ratios = []
    with daemon(model) as server, ThreadPoolExecutor() as threads:
        pipe.recv()
        for _ in range(options.rounds):
            prompts = [random_prompt(64) for _ in range(4 if options.tiny else 256)]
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


def generate_on_demand(pipe: Connection, model: str, settings: dict) -> None:
    with LLM(model, **settings) as llm:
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


def prefixes(folder: Path, options: argparse.Namespace) -> None:
    """Ten openings of 1,000 tokens, shuffled through 100 lines, and a cache that holds three.

    `run-batch` keeps to the file's order, so it is the comparison.
    """
    in_order, sorted_by_prefix = [], []

    def write_new_file() -> Path:
        openings = [random_prompt(1000) for _ in range(2 if options.tiny else 10)]
        openings *= len(openings)
        random.shuffle(openings)
        prompts = (opening + random_prompt(20) for opening in openings)
        return write_lines(
            folder / "in.jsonl",
            ({"prompt": p, "max_tokens": 8, "ignore_eos": True} for p in prompts),
        )

    model = None if options.tiny else DEFAULT_MODEL
    with daemon(model, "--num-gpu-blocks-override", 210) as server:
        for _ in range(options.rounds):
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
    cases = {case.__name__: case for case in (kills, damage, large, throughput, prefixes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--count", type=int, default=20, help="Kills, and batches to damage.")
    parser.add_argument("--seed", type=int, default=0, help="That of the first batch to damage.")
    parser.add_argument("--tiny", action="store_true", help="A tiny model and a few lines.")
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder), arguments)


if __name__ == "__main__":
    main()
