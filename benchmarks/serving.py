"""Starts `camshaft serve`, and times requests to it or to any other OpenAI-compatible server.

The client is a bare socket, because it shares the machine's cores with what it measures.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil
from workloads import NO_LOOKUP, Shape, random_prompt, sized

KEYS = "first", "second"  # for benchmarks that start the server with API keys


@contextlib.contextmanager
def camshaft_server(
    model: str,
    *flags: object,
    checkout: str | None = None,
    allows_lookup: bool = False,
    kv_folder: Path | None = None,
) -> Iterator["OwnServer"]:
    """`checkout` is another version of Camshaft to run, in place of the installed one.

    What it stores goes to a temporary folder, and so does its KV unless `kv_folder` is given.
    """
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    environment = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
    environment["CAMSHAFT_KV_DIR"] = str(kv_folder or Path(scratch.name, "kv"))
    environment["XDG_STATE_HOME"] = scratch.name
    name = f"benchmark-{uuid.uuid4().hex[:8]}"
    command = [sys.executable, "-P", "-m", "camshaft", "serve", model, "--name", name, "--port", 0]
    command += [] if allows_lookup else ["--speculative-config", json.dumps(NO_LOOKUP)]
    command += flags
    with (
        scratch,
        subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment
        ) as server,
    ):
        try:
            log = ""
            while not (url := re.search(r"http://[\d.:]+", log)):
                if not (line := server.stderr.readline()):
                    raise SystemExit(log)
                log += line
            with contextlib.closing(OwnServer(url[0], server.pid, name)) as client:
                yield client
        finally:
            server.terminate()


@contextlib.contextmanager
def llama_server(command: list[str]) -> Iterator[str]:
    """Runs llama.cpp's server on a free loopback port, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@dataclass
class Timing:
    start: float = field(default_factory=time.perf_counter)
    chunks: list[float] = field(default_factory=list)
    tokens: int = 0
    metrics: dict = field(default_factory=dict)  # Camshaft's own account of the request

    def note(self, tokens: int) -> None:
        self.chunks += [time.perf_counter()] * tokens
        self.tokens += tokens

    @property
    def first_token_ms(self) -> float:
        return 1000 * (self.chunks[0] - self.start)

    @property
    def per_token_ms(self) -> float:
        return 1000 * (self.chunks[-1] - self.chunks[0]) / (self.tokens - 1)


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        ask = Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {KEYS[0]}"})
        self.model = json.load(urlopen(ask))["data"][0]["id"]

    async def complete(
        self,
        prompt_tokens: int,
        tokens: int,
        timing: Timing | None = None,
        key: str = "",
        **fields: object,
    ) -> Timing:
        """Pass a `timing` to watch it fill."""
        body = {"model": self.model, "prompt": random_prompt(prompt_tokens), "max_tokens": tokens}
        body |= {"temperature": 0, "ignore_eos": True, **fields}
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        timing, address = timing or Timing(), urlsplit(self.url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        with contextlib.closing(writer):
            # HTTP/1.0: the reply then has no chunked framing to undo.
            head = "POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\n"
            head += f"Authorization: Bearer {key}\r\n" if key else ""
            writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
            async for line in reader:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    timing.metrics = event.get("metrics", timing.metrics)
                    timing.chunks += [time.perf_counter()] if event.get("choices") else []
                    timing.tokens = (event.get("usage") or {}).get(
                        "completion_tokens", timing.tokens
                    )
                elif line.startswith(b"data: [DONE]"):
                    break
        assert timing.tokens == tokens, (
            f"Asked {self.url} for {tokens} tokens; got {timing.tokens}."
        )
        return timing

    async def all_at_once(self, shapes: list[Shape]) -> list[Timing]:
        return await asyncio.gather(*(self.complete(*shape) for shape in shapes))

    def run(self, shapes: list[Shape]) -> list[Timing]:
        return asyncio.run(self.all_at_once(shapes))

    async def burst(self) -> float:
        """Requests a second: 200 callers each send five, of 4 tokens in and 1 out."""

        async def caller() -> None:
            for _ in range(5):
                await self.complete(4, 1)

        callers, start = sized(200, 2), time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(callers)))
        return 5 * callers / (time.perf_counter() - start)


class OwnServer(Client):
    """One that can be suspended. Two that take short turns meet the same drift in speed."""

    def __init__(self, url: str, pid: int, name: str = "") -> None:
        super().__init__(url)
        self.name = name  # the daemon's
        self.processes = [frontend := psutil.Process(pid), *frontend.children(recursive=True)]
        self.turns: list[tuple[float, float]] = []

    def suspend(self) -> None:
        for process in self.processes:
            process.suspend()

    def resume(self) -> None:
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    close = resume  # or it wouldn't hear that it should stop

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        start = time.perf_counter()
        self.resume()
        yield
        self.suspend()
        self.turns.append((start, time.perf_counter()))

    def seconds_in_turns(self, until: float = float("inf")) -> float:
        return sum(min(end, until) - start for start, end in self.turns if start < until)
