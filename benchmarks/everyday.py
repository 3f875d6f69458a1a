"""Priority for callers who set none, between tenants, and under heavy bulk work."""

import argparse
import asyncio
import statistics
import time

from contention import start_bulk_callers
from serving import KEYS, Client, Timing, camshaft_server
from workloads import (
    DEFAULT_MODEL,
    SLOTS,
    describe_machine,
    random_prompt,
    sized,
    summary,
    throughput_shapes,
)

CHAT, BULK = sized((64, 16), (4, 4)), 10
Figures = dict[str, float]
SECOND = sized(1, 0.2)


def tokens(count: int) -> int:
    return sized(count, max(count // 50, 4))


def serve(model: str, *flags: object):
    return camshaft_server(model, "--max-num-seqs", SLOTS, *flags)


async def idle_first_token_ms(client: Client, **fields: object) -> float:
    return statistics.median(
        [(await client.complete(*CHAT, **fields)).first_token_ms for _ in range(5)]
    )


async def chat_behind(model: str, lengths: list[int]) -> Figures:
    with serve(model) as client:
        idle, began = await idle_first_token_ms(client), time.perf_counter()
        backlog = asyncio.create_task(client.all_at_once([(length, 1) for length in lengths]))
        await asyncio.sleep(SECOND)
        waited = (await client.complete(*CHAT)).first_token_ms
        await backlog
        seconds = time.perf_counter() - began
    return {
        "first token, s": waited / 1000,
        "against idle": waited / idle,
        "% of the backlog's time": waited / 10 / seconds,
    }


async def long_prompts(model: str) -> Figures:
    """No priorities: a short chat behind 16 prompts of 2,000 tokens"""
    return await chat_behind(model, [tokens(2000)] * sized(16, 2))


async def very_long_prompt(model: str) -> Figures:
    """The same behind one prompt of 8,000 tokens"""
    return await chat_behind(model, [tokens(8000)])


async def flood(model: str) -> Figures:
    """One key queues 256 requests, and another key sends one"""
    with serve(model, "--api-key", *KEYS) as client:
        shapes = throughput_shapes() * 4
        timings = [Timing() for _ in shapes]
        tasks = [
            asyncio.create_task(client.complete(*shape, timing, KEYS[0]))
            for shape, timing in zip(shapes, timings, strict=True)
        ]
        await asyncio.sleep(2 * SECOND)
        one = await client.complete(*CHAT, key=KEYS[1])
        freed = sum(t.tokens > 0 and one.start < t.chunks[-1] < one.chunks[0] for t in timings)
        for task in tasks:
            task.cancel()
    return {"first token, s": one.first_token_ms / 1000, "slots freed until then": freed}


async def bulk_levels(model: str) -> Figures:
    """Bulk work at eight priorities, against one, in turns"""
    with serve(model) as eight, serve(model) as one:
        work = {}
        for server, levels in ((eight, 8), (one, 1)):
            await server.complete(*CHAT, priority=100)
            server.suspend()
            requests = enumerate(throughput_shapes())
            work[server] = asyncio.gather(
                *(server.complete(*shape, priority=100 + n % levels) for n, shape in requests)
            )
        while unfinished := [server for server in work if not work[server].done()]:
            for server in unfinished:
                with server.turn():
                    await asyncio.wait([work[server]], timeout=0.25)
        await asyncio.gather(*work.values())
        return {"throughput": one.seconds_in_turns() / eight.seconds_in_turns()}


async def token_rates(client: Client, with_stream: bool) -> tuple[float, float]:
    """Output tokens a second: of an urgent stream, and of everything, beside bulk decodes."""
    bulk, stream = list[Timing](), Timing()
    tasks = start_bulk_callers(client, (16, 400), BULK, bulk)
    await asyncio.sleep(2 * SECOND)
    if with_stream:
        tasks.append(asyncio.create_task(client.complete(16, 4000, stream)))
    await asyncio.sleep(SECOND)
    began = time.perf_counter()
    await asyncio.sleep(6 * SECOND)
    seconds = time.perf_counter() - began
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    counts = [sum(when > began for when in timing.chunks) for timing in (stream, *bulk)]
    return counts[0] / seconds, sum(counts) / seconds


async def target_rate(model: str) -> Figures:
    """An urgent stream that never pauses, with a target of a quarter of its idle rate"""
    with serve(model) as client:
        target = 1000 / (await client.complete(16, sized(200, 8))).per_token_ms / 4
        _, most = await token_rates(client, with_stream=False)
    with serve(model, "--target-tokens-per-second", target) as client:
        stream, total = await token_rates(client, with_stream=True)
    return {
        "its rate against the target": stream / target,
        "all output against bulk alone": total / most,
    }


async def cached_tokens(client: Client, prompt: list[int], priority: int = 0) -> int:
    return (await client.complete(0, 1, prompt=prompt, priority=priority)).metrics["cached_tokens"]


async def prefixes(model: str) -> Figures:
    """Tokens that come from a prefix cache of 2,400"""
    with serve(model, "--num-gpu-blocks-override", 150) as client:
        await cached_tokens(client, chat := random_prompt(tokens(800)))
        await asyncio.gather(
            *(client.complete(tokens(200), tokens(20), priority=BULK) for _ in range(24))
        )
        next_turn = await cached_tokens(client, chat)
        for _ in range(6):
            await cached_tokens(client, random_prompt(tokens(400)))
        openings = [random_prompt(tokens(401)), random_prompt(tokens(401))]
        hits = [await cached_tokens(client, opening, BULK) for opening in openings * 2]
    with serve(model) as client:
        opening = random_prompt(tokens(1000))
        together = await asyncio.gather(
            *(cached_tokens(client, opening + random_prompt(8)) for _ in range(8))
        )
    return {
        "an 800-token chat, after bulk work has turned the cache over": next_turn,
        "two 400-token bulk openings in a cache full of urgent blocks, second round": sum(hits[2:]),
        "eight requests at once with one 1,000-token opening": sum(together),
    }


CASES = {
    case.__name__: case
    for case in (long_prompts, very_long_prompt, flood, bulk_levels, target_rate, prefixes)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{arguments.model} on {describe_machine()}: median (range) of {arguments.rounds} rounds")
    for case in map(CASES.get, arguments.cases):
        rounds = [asyncio.run(case(arguments.model)) for _ in range(arguments.rounds)]
        print(case.__doc__)
        for name in rounds[0]:
            print(f"| {name} | {summary([figures[name] for figures in rounds], 2)} |", flush=True)


if __name__ == "__main__":
    main()
