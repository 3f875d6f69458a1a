"""A stream beside an equal's long prompt, and what pacing and prompt lookup cost other work.

Servers have default settings. Answers are prose or random, so prompt lookup finds little.
Throughput is against a server with neither pacing nor lookup, and the two take turns.
"""

import argparse
import asyncio
import json
import statistics
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from urllib.request import Request, urlopen

from prompts import PROMPTS
from serving import Client, OwnServer, Timing, camshaft_server
from workloads import (
    DEFAULT_MODEL,
    SLOTS,
    describe_machine,
    random_prompt,
    sized,
    summary,
    throughput_shapes,
)

LONG_PROMPT = sized(7800, 300)
STREAM_PROMPT = 32
IDLE_TOKENS = sized(200, 8)
LONG_SHAPES = sized([(1500, 64)] * 4, [(40, 4)] * 2)
PROSE_TOKENS = sized(96, 4)
RANDOM = {"temperature": 2}
TURN_SECONDS = 0.25


async def beside_a_long_prompt(client: Client) -> dict[str, float]:
    """Milliseconds: of the stream's tokens and of the prompt, each alone and then together."""
    idle = await client.complete(STREAM_PROMPT, IDLE_TOKENS, **RANDOM)
    alone = await client.complete(LONG_PROMPT, 1)
    stream = Timing()
    streaming = asyncio.create_task(client.complete(STREAM_PROMPT, 4000, stream, **RANDOM))
    while not (stream.chunks or streaming.done()):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    prompt = await client.complete(LONG_PROMPT, 1)
    streaming.cancel()
    await asyncio.gather(streaming, return_exceptions=True)
    meanwhile = [when for when in stream.chunks if prompt.start < when < prompt.chunks[0]]
    gaps = [1000 * (b - a) for a, b in pairwise([prompt.start, *meanwhile, prompt.chunks[0]])]
    return {
        "a token, idle": idle.per_token_ms,
        "a token, beside the prompt": statistics.mean(gaps),
        "the same, 99th percentile": sorted(gaps)[len(gaps) * 99 // 100],
        "the prompt, alone": alone.first_token_ms,
        "the prompt, beside the stream": prompt.first_token_ms,
    }


def post_unstreamed(client: Client, prompt_tokens: int, tokens: int) -> None:
    body = {"model": client.model, "prompt": random_prompt(prompt_tokens), "max_tokens": tokens}
    data = json.dumps(body | RANDOM | {"ignore_eos": True}).encode()
    urlopen(Request(f"{client.url}/v1/completions", data, {"Content-Type": "application/json"}))


def unstreamed(client: Client) -> list[Awaitable]:
    """long prompts, unstreamed"""
    return [asyncio.to_thread(post_unstreamed, client, *shape) for shape in LONG_SHAPES]


def bulk(client: Client) -> list[Awaitable]:
    """long prompts, streamed as bulk work"""
    return [client.complete(*shape, priority=10, **RANDOM) for shape in LONG_SHAPES]


def chats(client: Client) -> list[Awaitable]:
    """64 short streamed requests"""
    return [client.complete(*shape, **RANDOM) for shape in throughput_shapes()]


def post_chat(client: Client, prompt: str, temperature: float) -> None:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": PROSE_TOKENS}
    data = json.dumps(body | {"temperature": temperature, "seed": 1}).encode()
    urlopen(Request(f"{client.url}/v1/chat/completions", data))


def prose(client: Client) -> list[Awaitable]:
    """prose, one request at a time"""
    return [asyncio.to_thread(lambda: [post_chat(client, each, 0) for each in PROMPTS["prose"]])]


def prose_batch(client: Client) -> list[Awaitable]:
    """a full batch of prose"""
    everyday = PROMPTS["prose"] + PROMPTS["chat"]
    batch = [f"{everyday[n % 4]} Keep it to {100 + 10 * n} words." for n in range(SLOTS)]
    return [asyncio.to_thread(post_chat, client, each, 0.7) for each in batch]


async def seconds_in_turns(
    servers: list[OwnServer], load: Callable[[Client], list[Awaitable]]
) -> list[float]:
    work = {}
    # With too few threads, the last server would get its requests late.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
    for server in servers:
        server.suspend()
        server.turns.clear()
        work[server] = asyncio.gather(*load(server))
    while unfinished := [server for server in servers if not work[server].done()]:
        for server in unfinished:
            with server.turn():
                await asyncio.wait([work[server]], timeout=TURN_SECONDS)
    await asyncio.gather(*work.values())
    return [server.seconds_in_turns() for server in servers]


def print_stream(server: OwnServer, rounds: int) -> None:
    measured = [asyncio.run(beside_a_long_prompt(server)) for _ in range(rounds)]
    medians = []
    for name in measured[0]:
        values = [each[name] for each in measured]
        medians.append(statistics.median(values))
        print(f"| {name}, ms | {summary(values)} |")
    idle, mean, _, alone, beside = medians
    print(f"| the stream's time per token, against idle | {mean / idle:.2f} |")
    print(f"| the prompt's speed, against alone | {alone / beside:.2f} |", flush=True)


def main() -> None:
    loads = {load.__name__: load for load in (unstreamed, bulk, prose, prose_batch, chats)}
    cases = ["stream", *loads]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="CHECKOUT", help="what the second server runs")
    arguments = parser.parse_args()
    print(f"{arguments.model} on {describe_machine()}: median (range) of {arguments.rounds} rounds")
    serve = partial(camshaft_server, arguments.model, "--max-num-seqs", SLOTS)
    with serve(allows_lookup=True) as ours:
        ours.run([(STREAM_PROMPT, 8)])
        if "stream" in arguments.cases:
            print_stream(ours, arguments.rounds)
        if not (chosen := [loads[case] for case in arguments.cases if case in loads]):
            return
        against = arguments.against
        flags = [] if against else ["--max-slowdown", 1000]
        with serve(*flags, checkout=against, allows_lookup=bool(against)) as plain:
            plain.run([(STREAM_PROMPT, 8)])
            for load in chosen:
                rounds = range(arguments.rounds)
                times = [asyncio.run(seconds_in_turns([plain, ours], load)) for _ in rounds]
                before, now = map(statistics.median, zip(*times, strict=True))
                print(f"| throughput: {load.__doc__} | {before / now:.3f} |", flush=True)


if __name__ == "__main__":
    main()
