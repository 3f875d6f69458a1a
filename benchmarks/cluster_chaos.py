"""Mixed requests and a batch on a Ray cluster of three nodes, through every kind of fault.

It fails unless each answer is that of one undisturbed engine, to the bit. The nodes are network
namespaces with no route out, so it needs `unshare`, `nsenter` and `ip`, but not root.
"""

import asyncio
import contextlib
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from disk import save_tiny_model
from serving import OwnServer, camshaft_server
from workloads import describe_machine, sized

from camshaft.frontend.daemon.control import read_status, replace_replica
from camshaft.frontend.remote.runtime import RuntimeFiles

REQUESTS, LINES, CALLERS = sized((1000, 300, 24), (60, 20, 8))
# A "cut" is a partition that never heals.
EVERY_FAULT = "worker partition heal node core actor freeze replace worker cut"
FAULTS = sized(EVERY_FAULT, "partition heal node").split()
HEAD = "10.77.0.1"
RAY = str(Path(sys.executable).with_name("ray"))


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


class Node:
    """A Ray node. The head is in this network namespace, and has room for only one replica."""

    def __init__(self, number: int, home: Path) -> None:
        self.address = f"10.77.0.{number}"
        self.home = home
        self.link = f"node{number}"
        start = f"{RAY} start --block --object-store-memory {80 << 20}"
        start += f" --node-ip-address {self.address} --disable-usage-stats"
        is_head = self.address == HEAD
        start += (
            f" --head --num-cpus 1 --include-dashboard false --temp-dir {home}" if is_head else ""
        )
        start += "" if is_head else f" --num-cpus 2 --address {HEAD}:6379"
        # In a PID namespace, all of the node's processes end with this one.
        command = ["unshare", "-pf" if is_head else "-npf", "--kill-child", "--mount-proc"]
        self.process = subprocess.Popen(
            [*command, "sh", "-c", f"echo; read wired; exec {start}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"HOME": str(home), "PYTHONUNBUFFERED": "1"},
        )
        self.process.stdout.readline()
        if not is_head:
            run(f"ip link add name {self.link} type veth peer name eth0 netns {self.process.pid}")
            run(f"ip link set {self.link} master bridge0 up")
            for step in (
                f"addr add {self.address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                run(f"nsenter -t {self.process.pid} -n ip {step}")
        self.process.stdin.close()
        assert any(b"Ray runtime started" in line for line in self.process.stdout)

    def find_cores(self) -> list[psutil.Process]:
        processes = psutil.Process(self.process.pid).children(recursive=True)
        commands = {}
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                commands[each] = each.cmdline()
        return [each for each, words in commands.items() if "camshaft.engine_core" in words]


def start_three_nodes(home: Path) -> list[Node]:
    """They end with this process, which is the first of its PID namespace."""
    run("ip link add name bridge0 address 02:00:00:00:00:01 type bridge")
    run(f"ip addr add {HEAD}/24 dev bridge0")
    run("ip link set bridge0 up")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    return [Node(number, home) for number in (1, 2, 3)]


def make_request(number: int) -> tuple[str, dict]:
    """Return a path and a body. The requests take turns among the dialects."""
    rng = random.Random(number)
    text = f"Opening {rng.randrange(9)}. " * rng.choice([1, 40]) + f"Question {number}?"
    messages = [{"role": "user", "content": text}]
    tokens = rng.randint(16, 96)
    common = {"stream": rng.random() < 0.7, "priority": rng.choice([0, 0, 5, 10, 10])}
    sampled = {"seed": number, "max_tokens": tokens}
    greedy = {"temperature": 0}
    path, body = [
        ("/v1/completions", {"prompt": text, "logprobs": 2, "n": 2, **sampled}),
        ("/v1/chat/completions", {"messages": messages, "logprobs": True, **sampled}),
        (
            "/v1/completions",
            {"prompt": text, "structured_outputs": {"regex": f"[a-z ]{{{tokens}}}"}, **sampled},
        ),
        ("/v1/messages", {"messages": messages, "max_tokens": tokens, **greedy}),
        ("/v1/responses", {"input": text, "max_output_tokens": tokens, **greedy}),
        ("/api/chat", {"messages": messages, "options": {"seed": number, "num_predict": tokens}}),
    ][number % 6]
    return path, {"model": "tiny"} | common | body


def read_answer(events: list[dict]) -> dict:
    """Join the text and the logprobs of each choice, which don't depend on how they were cut up."""
    found = {}

    def walk(value: object, place: tuple) -> None:
        if isinstance(value, dict):
            place += (value.get("index"),) * ("index" in value)
            for name, each in value.items():
                if name in ("text", "content", "delta") and isinstance(each, str):
                    found[*place, name] = found.get((*place, name), "") + each
                else:
                    walk(each, (*place, name))
        elif isinstance(value, list):
            for each in value:
                walk(each, place)
        elif isinstance(value, float) and any("logprob" in str(name) for name in place):
            found.setdefault(place, []).append(value)

    walk(events, ())
    assert found and not any(event.get("error") for event in events), events
    return found


class Load:
    """Sends the requests and the batch. It lets through only as many as it is `allowed`."""

    def __init__(self, server: OwnServer, allowed: int) -> None:
        self.allowed = allowed
        self._allows_more = asyncio.Event()
        self.answers = {}
        self.lines_done = 0
        self.longest_pause = 0.0  # of an urgent stream, or before it
        self.http = httpx.AsyncClient(base_url=server.url, timeout=300, trust_env=False)

    def allow(self, more: int) -> None:
        self.allowed += more
        self._allows_more.set()
        self._allows_more.clear()

    async def run(self) -> tuple[dict, list]:
        numbers = iter(range(REQUESTS))

        async def call() -> None:
            for number in numbers:
                while number >= self.allowed:
                    await self._allows_more.wait()
                self.answers[number] = await self.ask(*make_request(number))

        async with self.http:
            lines, *_ = await asyncio.gather(self.run_batch(), *(call() for _ in range(CALLERS)))
        return self.answers, lines

    async def ask(self, path: str, body: dict) -> dict:
        events, times = [], [time.monotonic()]
        async with self.http.stream("POST", path, json=body) as reply:
            assert reply.status_code == 200, await reply.aread()
            pending = b""
            async for piece in reply.aiter_bytes():  # `aiter_lines` would split at U+2028 too
                *lines, pending = (pending + piece).split(b"\n")
                events += lines
                times.append(time.monotonic())
        if body["priority"] == 0 and body["stream"]:
            self.longest_pause = max(self.longest_pause, *(b - a for a, b in pairwise(times)), 0)
        texts = (line.removeprefix(b"data: ") for line in [*events, pending])
        return read_answer([json.loads(text) for text in texts if text.startswith(b"{")])

    async def run_batch(self) -> list:
        route = "/v1/completions"
        bodies = (
            {"prompt": f"Line {n}", "seed": n, "max_tokens": 100, "logprobs": 0}
            for n in range(LINES)
        )
        lines = "\n".join(
            json.dumps({"custom_id": str(n), "method": "POST", "url": route, "body": body})
            for n, body in enumerate(bodies)
        )
        upload = {"files": {"file": ("in.jsonl", lines)}, "data": {"purpose": "batch"}}
        file = (await self.http.post("/v1/files", **upload)).json()
        body = {"input_file_id": file["id"], "endpoint": route, "completion_window": "24h"}
        batch = (await self.http.post("/v1/batches", json=body)).json()
        while batch["status"] not in ("completed", "failed"):
            await asyncio.sleep(0.5)
            batch = (await self.http.get(f"/v1/batches/{batch['id']}")).json()
            self.lines_done = batch["request_counts"]["completed"]
        output = await self.http.get(f"/v1/files/{batch['output_file_id']}/content")
        records = map(json.loads, output.content.splitlines())
        return [(each["custom_id"], each["response"]["body"]["choices"]) for each in records]


async def cause(fault: str, node: Node, files: RuntimeFiles) -> None:
    if fault in ("partition", "heal", "cut"):  # its packets are dropped, and nobody is told
        run(f"ip link set {node.link} {'master bridge0' if fault == 'heal' else 'nomaster'}")
    elif fault == "node":
        node.process.kill()
    elif fault == "replace":
        await replace_replica(files, 0)
    else:
        core = node.find_cores()[0]
        victim = {"core": core, "actor": core.parent()}.get(fault) or core.children()[0]
        victim.suspend() if fault == "freeze" else victim.kill()


async def disturb(server: OwnServer, nodes: list[Node]) -> tuple[dict, list]:
    files = RuntimeFiles(server.name)
    load = Load(server, allowed=0)
    running = asyncio.create_task(load.run())

    async def wait_until(condition) -> list:
        while not condition(replicas := (await read_status(files)).replicas):
            if running.done():
                running.result()
            await asyncio.sleep(0.02)
        return replicas

    def find_hosts(replicas: list) -> list[Node]:
        """The head is spared, since the frontend is there."""
        return [node for node in nodes[1:] if any(each.node == node.address for each in replicas)]

    def find_busy(replicas: list) -> list[Node]:
        return find_hosts([each for each in replicas if each.running])

    print(
        "| fault | sequences on its node | longest urgent pause, s | until all are ready, s "
        "| the batch's lines done |"
    )
    node = nodes[1]
    for fault in FAULTS:
        load.allow(REQUESTS // len(FAULTS))
        load.longest_pause = 0.0
        replicas = await wait_until(lambda r: find_busy(r) or len(load.answers) == load.allowed)
        node = node if fault == "heal" else (find_busy(replicas) or find_hosts(replicas))[0]
        hit = sum(each.running + each.waiting for each in replicas if each.node == node.address)
        began = time.monotonic()
        await cause(fault, node, files)
        if fault not in ("heal", "replace"):
            await wait_until(lambda r: not all(each.up for each in r))
        if fault != "partition":
            await wait_until(lambda r: all(each.up for each in r))
        recovery = time.monotonic() - began
        if fault == "node":  # a new machine takes its place
            nodes.append(await asyncio.to_thread(Node, len(nodes) + 1, node.home))
        await wait_until(lambda _: len(load.answers) == load.allowed)
        recovery = "" if fault == "partition" else f"{recovery:.1f}"
        print(
            f"| {fault} | {hit} | {load.longest_pause:.1f} | {recovery} | {load.lines_done} |",
            flush=True,
        )
    return await running


def main() -> None:
    if sys.argv[1:2] != ["--inside"]:
        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
            save_tiny_model(Path(home, "model"))
            # As root of its own user namespace, it needs a runtime folder that it owns there.
            os.environ["CAMSHAFT_RUNTIME_DIR"] = f"{home}/run"
            os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
            namespaces = ["unshare", "-rnpf", "--kill-child", "--mount-proc"]
            sys.exit(subprocess.call([*namespaces, sys.executable, __file__, "--inside", home]))
    print(describe_machine())
    run("ip link set lo up")
    model = f"{sys.argv[2]}/model"
    flags = "--served-model-name", "tiny", "--max-num-seqs", 8
    flags += "--step-timeout-seconds", 20, "--disable-log-requests"
    with camshaft_server(model, *flags) as server:
        expected, expected_lines = asyncio.run(Load(server, allowed=REQUESTS).run())
    nodes = start_three_nodes(Path(sys.argv[2]))
    os.environ["RAY_ADDRESS"] = f"{HEAD}:6379"
    with camshaft_server(model, *flags, "-dp", 3, "--num-threads", 1) as server:
        answers, lines = asyncio.run(disturb(server, nodes))
    same = sum(answers[number] == expected[number] for number in range(REQUESTS))
    same_lines = sum(a == b for a, b in zip(lines, expected_lines, strict=True))
    print(
        f"| bit-identical to one engine's | {same} of {REQUESTS} | {same_lines} of {LINES} lines |"
    )
    sys.exit(same < REQUESTS or same_lines < LINES)


if __name__ == "__main__":
    main()
