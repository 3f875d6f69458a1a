"""Urgent work on one model beside bulk work on another, and two busy models of one priority.

Short spells with and without each kind of work alternate, so that drift hits both alike. With --url
it measures another server that has an OpenAI-compatible API, and models of the names given.
"""

import argparse
import asyncio
import contextlib
import json
import random
import time
from collections.abc import Awaitable, Callable
from statistics import median
from urllib.parse import urlsplit

from serving import Timing, camshaft_server
from workloads import DEFAULT_MODEL, SLOTS, describe_machine, sized, summary

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "valve",
    "engine",
    "runs",
    "water",
    "light",
    "road",
    "city",
]
SPELL_SECONDS = sized(1.5, 0.3)
BULK = {"service_tier": "flex"}

Work = Callable[[Timing], Awaitable[None]]  # it notes each piece of work as that is done


def text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


class Models:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)

    def generate(self, model: str, words: int, tokens: int, **fields: object) -> Work:
        async def work(timing: Timing) -> None:
            body = {"model": model, "prompt": text(words), "max_tokens": tokens, "stream": True}
            body |= {"ignore_eos": True, "temperature": 1, **fields}
            async for line in self.post("/v1/completions", body):
                if line.startswith(b"data: {") and json.loads(line[6:]).get("choices"):
                    timing.note(1)

        return work

    def embed(self, model: str, texts: int, words: int, **fields: object) -> Work:
        async def work(timing: Timing) -> None:
            body = {"model": model, "input": [text(words) for _ in range(texts)], **fields}
            async for _ in self.post("/v1/embeddings", body | {"encoding_format": "base64"}):
                pass
            timing.note(1)

        return work

    async def post(self, route: str, body: dict | bytes):
        address = self._address
        reader, writer = await asyncio.open_connection(
            address.hostname, address.port, limit=1 << 24
        )
        with contextlib.closing(writer):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            head = f"POST {route} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
            if b" 200" not in await reader.readline():
                raise SystemExit(await reader.read(2000))
            async for line in reader:
                yield line


async def once(work: Work) -> Timing:
    await work(timing := Timing())
    return timing


async def urgent_beside_bulk(
    name: str, urgent: Work, bulk: Work, callers: int, rounds: int
) -> None:
    idle, loaded = [], []
    done, seconds = {False: 0, True: 0}, {False: 0.0, True: 0.0}  # by whether urgent work cut in

    async def keep_going(tally: Timing) -> None:
        while True:
            await bulk(tally)

    await once(urgent), await once(bulk)
    for _ in range(rounds):
        for _ in range(3):
            await asyncio.sleep(SPELL_SECONDS)  # as under load: caches go cold in a pause
            idle.append(await once(urgent))
        tally = Timing()
        tasks = [asyncio.create_task(keep_going(tally)) for _ in range(callers)]
        while tally.tokens < callers:  # noqa: ASYNC110
            await asyncio.sleep(SPELL_SECONDS)
        for cuts_in in random.sample([False, True] * 3, 6):
            before, began = tally.tokens, time.perf_counter()
            if cuts_in:
                loaded.append(timing := await once(urgent))
                began += timing.chunks[-1] - timing.start
            await asyncio.sleep(SPELL_SECONDS * random.uniform(0.9, 1.1))
            done[cuts_in] += tally.tokens - before
            seconds[cuts_in] += time.perf_counter() - began
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    first = median(each.first_token_ms for each in idle)
    firsts = [each.first_token_ms / first for each in loaded]
    per_token = "-"
    if all(streams := [[each for each in some if each.tokens > 1] for some in (idle, loaded)]):
        alone, beside = (median(each.per_token_ms for each in some) for some in streams)
        per_token = f"{beside / alone:.2f}"
    kept = done[True] / seconds[True] / (max(done[False], 1) / seconds[False])
    figures = f"{first:.1f} | {median(firsts):.2f} | {max(firsts):.2f} | {per_token} | {kept:.2f}"
    print(f"| {name} | {figures} |", flush=True)


async def equals(name: str, loads: list[tuple[Work, int]], rounds: int) -> None:
    async def seconds_for(work: Work, requests: int) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(once(work) for _ in range(requests)))
        return time.perf_counter() - began

    ratios, shares = [], []
    for _ in range(rounds):
        alone = [await seconds_for(*load) for load in loads]
        together = await asyncio.gather(*(seconds_for(*load) for load in loads))
        ratios.append(sum(alone) / max(together))
        # Both were busy until the first one finished.
        first = together.index(min(together))
        share = alone[first] / together[first] / ratios[-1]
        shares.append(1 - share if first else share)
    print(f"| {name} | {summary(ratios, 2)} | {summary(shares, 2)} |", flush=True)


async def measure(url: str, names: list[str], rounds: int, cases: list[str]) -> None:
    chat, second, embedder = names
    models = Models(url)
    urgent_chat = models.generate(chat, *sized((64, 16), (4, 4)))
    query = models.embed(embedder, 1, 12)
    indexing = models.embed(embedder, sized(8, 1), sized(60, 4), **BULK)
    generating = models.generate(second, *sized((32, 128), (4, 8)), **BULK)
    callers = sized(8, 1)
    print("| urgent, bulk | idle, ms | first token | worst | per token | bulk's rate |")
    for name, urgent, bulk in (
        ("chat, indexing", urgent_chat, indexing),
        ("query, generating", query, generating),
        ("chat, generating", urgent_chat, generating),
    ):
        if "urgent" in cases or name.partition(",")[0] in cases:
            await urgent_beside_bulk(name, urgent, bulk, callers, rounds)
    if "equals" in cases:
        print("| equals | work, against one after the other | the first one's share of the time |")
        chats = models.generate(chat, *sized((64, 48), (4, 8))), callers
        other = models.generate(second, *sized((64, 48), (4, 8))), callers
        texts = models.embed(embedder, sized(24, 2), sized(60, 4)), callers
        await equals("generating, indexing", [chats, texts], rounds)
        await equals("generating, generating", [chats, other], rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=3, default=[DEFAULT_MODEL, DEFAULT_MODEL, EMBEDDER])
    parser.add_argument("--url", help="Another server. --models are then its names for them.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--cases", nargs="+", default=["urgent", "equals"], help="Or query, or chat."
    )
    arguments = parser.parse_args()
    print(describe_machine())
    if arguments.url:
        asyncio.run(measure(arguments.url, arguments.models, arguments.rounds, arguments.cases))
        return
    names = ["chat", "second", "embedder"]
    entries = [
        f"--models={json.dumps({'model': model, 'served-model-name': name})}"
        for name, model in zip(names, arguments.models, strict=True)
    ]
    with camshaft_server(*entries, "--max-num-seqs", SLOTS, "--disable-log-requests") as server:
        asyncio.run(measure(server.url, names, arguments.rounds, arguments.cases))


if __name__ == "__main__":
    main()
