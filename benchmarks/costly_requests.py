"""Sends costly requests at bulk priority, beside a stream of urgent ones, under a cap on memory.

With --growth, it shows instead how the frontend's time and memory grow with a request's size.
"""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil
from serving import OwnServer, camshaft_server
from workloads import DEFAULT_MODEL, SLOTS, describe_machine, random_prompt

BULK = 10
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MEMORY_ALLOWANCE = 1 << 30  # for each process, beyond what it has mapped when warm
STACK_ALLOWANCE = 1 << 30  # the worker's threads for grammars reserve stacks that they rarely touch


class Outcome(NamedTuple):
    status: int | None  # None if the client left
    seconds: float


def words(count: int) -> str:
    common = ["the", "engine", "valve", "opens", "when", "a", "cam", "turns", "slowly", "and"]
    return " ".join(random.choices(common, k=count))


def name() -> str:
    return "".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=10))


def post(route: str = TEXT, padding: int = 0, **fields: object) -> bytes:
    body = {"priority": BULK, "max_tokens": 16} | ({"prompt": "Hi"} if route == TEXT else {})
    data = json.dumps(body | fields, separators=(",", ":")).encode()
    head = f"POST {route} HTTP/1.1\r\nX-Padding: {'x' * padding}\r\nContent-Length: {len(data)}"
    return f"{head}\r\n\r\n".encode() + data


async def send(server: OwnServer, request: bytes, leave_after: float | None = None) -> Outcome:
    began, address = time.perf_counter(), urlsplit(server.url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port, limit=1 << 20)
    with contextlib.closing(writer):
        writer.write(request)
        if leave_after:
            await asyncio.sleep(leave_after)
            return Outcome(None, leave_after)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        left = int(head.partition(b"content-length: ")[2].split()[0])
        while left > 0:
            left -= len(await reader.read(1 << 20)) or left
        return Outcome(int(head.split()[1]), time.perf_counter() - began)


def shaped(**shape: object) -> dict:
    return {"structured_outputs": shape}


def numbers_schema(count: int) -> dict:
    number = {"type": "number", "minimum": 0.123}
    return {
        "properties": {name(): number | {"maximum": random.randrange(10**9)} for _ in range(count)}
    }


def reference_chain(length: int) -> dict:
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"title": name()}}}


class Case(NamedTuple):
    requests: Callable[[], list[bytes]]
    leave_after: float | None = None
    urgent: Callable[[], dict] = dict  # the urgent requests' own fields


def many_tool_calls(count: int) -> list[bytes]:
    calls = [{"function": {"name": "f", "arguments": "{}"}}] * count
    return [post(CHAT, messages=[{"role": "assistant", "tool_calls": calls}])]


def nearly_matching_stops() -> list[bytes]:
    stops = ["a" * (1023 - n) + "b" for n in range(64)]
    return [post(stop=stops, n=8, max_tokens=150, **shaped(regex="a{5000}"))]


def optional_properties() -> list[bytes]:
    fields = {name(): {"type": "boolean"} for _ in range(1000)}
    schema = {"type": "object", "properties": fields, "additionalProperties": False}
    return [post(n=4, max_tokens=64, **shaped(json=schema))]


def echo(tokens: int) -> list[bytes]:
    return [post(prompt=random_prompt(tokens), echo=True, logprobs=20, n=64, max_tokens=1)]


def namespaces(count: int, name_length: int) -> list[bytes]:
    tools = [{"name": f"t{n}"} for n in range(1024)]
    given = [
        {"type": "namespace", "name": str(n).ljust(name_length, "n"), "tools": tools}
        for n in range(count)
    ]
    return [post(RESPONSES, input="Hi", tools=given)]


def truncated(turns: int) -> list[bytes]:
    items = [{"role": ("user", "assistant")[n % 2], "content": words(30)} for n in range(turns)]
    # The long instructions leave no room, so it tries every cut and is then refused.
    return [post(RESPONSES, input=items, instructions=words(20_000), truncation="auto")]


def echoed_message() -> list[bytes]:
    blank = {"role": "assistant", "content": " " * 3_000_000}  # which some templates trim
    return [post(CHAT, messages=[blank], echo=True, n=128)]


CASES = {
    "two chains of 6,000 `$ref`s": Case(
        lambda: [post(**shaped(json=reference_chain(6000))) for _ in range(2)]
    ),
    "`echo`, `logprobs` 20 and `n` 64 on 1,000 tokens": Case(lambda: echo(1000)),
    "the same on 4,000": Case(lambda: echo(4000)),
    "the regex `(a{1000}){1000002}`, `n` 32": Case(
        lambda: [post(n=32, **shaped(regex="(a{1000}){1000002}"))]
    ),
    "40 schemas of 30 kB whose clients leave; urgent requests have new schemas": Case(
        lambda: [post(**shaped(json=numbers_schema(450))) for _ in range(40)],
        leave_after=1.5,
        urgent=lambda: shaped(json=numbers_schema(2)) | {"ignore_eos": False},
    ),
    "24 prompts of 1 MB; urgent prompts have 3 kB": Case(
        lambda: [post(prompt=words(190_000)) for _ in range(24)],
        urgent=lambda: {"prompt": "=" * 3000 + name()},
    ),
    "one prompt of 4 MB": Case(lambda: [post(prompt=words(760_000))]),
    "64 long stop strings that keep nearly matching": Case(nearly_matching_stops),
    "80,000 tool calls in one message": Case(lambda: many_tool_calls(80_000)),
    "16,000 of them": Case(lambda: many_tool_calls(16_000)),
    "a namespace with a name of 300,000 characters and 1,024 tools": Case(
        lambda: namespaces(1, 300_000)
    ),
    "200 namespaces of 1,024 tools": Case(lambda: namespaces(200, 256)),
    "`truncation` of 16,000 turns": Case(lambda: truncated(16_000)),
    "1,024 prompts with 1,024 `bad_words`": Case(
        lambda: [post(prompt=["Hi"] * 1024, bad_words=[name() for _ in range(1024)])]
    ),
    "1,024 prompts with a `choice` of 250 kB": Case(
        lambda: [post(prompt=["Hi"] * 1024, **shaped(choice=[name() for _ in range(18_000)]))]
    ),
    "`echo` of a message of 3 MB, `n` 128": Case(echoed_message),
    "a `choice` of 2,000 labels": Case(
        lambda: [post(n=4, **shaped(choice=[name() for _ in range(2000)]))]
    ),
    "1,000 optional properties": Case(optional_properties),
    "two pipelined requests, and the client vanishes": Case(
        lambda: [2 * post(max_tokens=8000, ignore_eos=True)], leave_after=1
    ),
    "32 bulk priorities": Case(lambda: [post(priority=BULK + n) for n in range(32)]),
    "a header of 70,000 bytes": Case(lambda: [post(padding=70_000)]),
}


async def urgent_first_token(server: OwnServer, case: Case) -> float:
    await asyncio.sleep(random.uniform(0.05, 0.2))
    return (await server.complete(64, 1, **case.urgent())).first_token_ms


async def run_case(server: OwnServer, case: Case, samples: int) -> str:
    requests = case.requests()
    idle = statistics.median([await urgent_first_token(server, case) for _ in range(samples)])
    costly = asyncio.gather(*(send(server, request, case.leave_after) for request in requests))
    beside = []
    while not costly.done() or len(beside) < samples:
        beside.append(await urgent_first_token(server, case))
    outcomes = await costly
    statuses = ", ".join(sorted({str(each.status or "left") for each in outcomes}))
    refusals = [each.seconds for each in outcomes if each.status not in (200, None)]
    slowest_refusal = f"{max(refusals):.2f}" if refusals else ""
    return f"{statuses} | {slowest_refusal} | {idle:.0f} | {max(beside):.0f}"


def metric(server: OwnServer, series: str) -> float:
    lines = urlopen(f"{server.url}/metrics").read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(series + "{"))


def status_bytes(process: psutil.Process, field: str) -> int:
    text = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(text.partition(f"{field}:")[2].split()[0])


@contextlib.contextmanager
def warm_server(model: str) -> Iterator[OwnServer]:
    with camshaft_server(model, "--max-num-seqs", SLOTS, "--disable-log-requests") as server:
        asyncio.run(
            send(server, post(prompt=words(600), logprobs=1, **shaped(json={"type": "object"})))
        )
        asyncio.run(send(server, post(CHAT, messages=[{"role": "user", "content": "Hi"}])))
        yield server


def show_costly_requests(model: str, only: str, samples: int) -> None:
    print("| request | status | slowest refusal, s | urgent first token: idle, ms | worst |")
    with warm_server(model) as server:
        for process in server.processes:
            is_worker = process is server.processes[-1]
            cap = status_bytes(process, "VmData") + MEMORY_ALLOWANCE + is_worker * STACK_ALLOWANCE
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        for title, case in CASES.items():
            if only in title:
                print(f"| {title} | {asyncio.run(run_case(server, case, samples))} |", flush=True)
                assert not metric(server, "vllm:num_requests_running"), "Work was left behind."
        assert all(process.is_running() for process in server.processes), "A process died."
        peak = status_bytes(server.processes[0], "VmHWM") >> 20
        print(f"No process died. The frontend's peak resident memory was {peak} MB.")


def conversation(count: int) -> bytes:
    turns = [{"role": ("user", "assistant")[n % 2], "content": words(8)} for n in range(count)]
    return post(CHAT, messages=turns, max_tokens=1)


# The usual size, and a request of any size.
GROWTH: dict[str, tuple[int, Callable[[int], bytes]]] = {
    "words of prompt": (300, lambda size: post(prompt=words(size), max_tokens=1)),
    "tokens of answer": (
        100,
        lambda size: post(max_tokens=size, ignore_eos=True, logprobs=5, stop="\0"),
    ),
    "`n`": (
        3,
        lambda size: post(prompt=words(200), n=size, max_tokens=32, ignore_eos=True, logprobs=5),
    ),
    "messages": (20, conversation),
}


def measure_frontend(server: OwnServer, request: bytes) -> tuple[float, int]:
    """Its processor time for one request, and how far its peak memory has ever risen."""
    frontend = server.processes[0]

    clock = ~frontend.pid << 3 | 2  # Linux's id for another process's CPU clock
    before = time.clock_gettime(clock)
    assert asyncio.run(send(server, request)).status == 200
    return time.clock_gettime(clock) - before, status_bytes(frontend, "VmHWM")


def show_growth(model: str) -> None:
    print("| tenfold | the frontend's time, ms | times as much | its peak memory, MB |")
    for title, (usual, build) in GROWTH.items():
        with warm_server(model) as server:
            small = [measure_frontend(server, build(usual)) for _ in range(3)]
            large = [measure_frontend(server, build(10 * usual)) for _ in range(3)]
        before, after = (statistics.median(1000 * s for s, _ in runs) for runs in (small, large))
        print(
            f"| {usual} {title} | {before:.1f} to {after:.1f} | {after / before:.1f} "
            f"| {small[-1][1] >> 20} to {large[-1][1] >> 20} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", default="", help="Run the cases with this text in their title.")
    parser.add_argument(
        "--samples", type=int, default=5, help="Urgent requests before and beside each case."
    )
    parser.add_argument("--growth", action="store_true")
    arguments = parser.parse_args()
    print(f"{arguments.model} on {describe_machine()}")
    if arguments.growth:
        show_growth(arguments.model)
    else:
        show_costly_requests(arguments.model, arguments.only, arguments.samples)


if __name__ == "__main__":
    main()
