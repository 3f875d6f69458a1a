"""KV on the disk: a restart, a worker's death, and what transfers cost an urgent chat.

With --mooncake, it instead replays that trace (kvcache-ai/Mooncake, Apache-2.0; Qin et al.,
"Mooncake", FAST 2025) on a tiny random model, and counts cache hits.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from urllib.request import Request, urlopen

import psutil
from serving import OwnServer, Timing, camshaft_server
from workloads import DEFAULT_MODEL, describe_machine, random_prompt, sized, summary

CONVERSATION, CONTEXT, CHAT = sized(7800, 400), sized(7500, 300), sized((64, 16), (4, 4))
WORTH_WRITING = 300  # tokens
BULK = 10
TOKENS_PER_ID, BLOCK = 32, 16  # in the trace, an id stands for 512 tokens


def bytes_in(folder: Path) -> int:
    return sum(512 * file.stat().st_blocks for file in folder.glob("*.kv"))


def wait_until_written(folder: Path) -> None:
    before = -1
    while before != (before := bytes_in(folder)):
        time.sleep(0.5)


def empty_the_page_cache(folder: Path) -> None:
    for path in folder.glob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def find_worker(server: OwnServer) -> psutil.Process:
    [core] = server.processes[0].children()
    return core.children()[0]


async def first_token_seconds(server: OwnServer, prompt: list[int], **fields: object) -> float:
    return (await server.complete(0, 1, prompt=prompt, **fields)).first_token_ms / 1000


async def pause_seconds(server: OwnServer, prompt: list[int]) -> float:
    timing = Timing()
    stream = asyncio.create_task(server.complete(0, 64, timing, prompt=prompt))
    while len(timing.chunks) < 8 and not stream.done():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    find_worker(server).kill()
    await stream
    return max(later - earlier for earlier, later in pairwise(timing.chunks))


async def chats_during(server: OwnServer, counter: str) -> list[Timing]:
    """Chat until one of the worker's I/O counters stands still. Returns the chats it overlapped."""
    worker = find_worker(server)
    chats = []
    while True:
        before = getattr(worker.io_counters(), counter)
        chats.append(await server.complete(*CHAT))
        if getattr(worker.io_counters(), counter) < before + 1e6:
            return chats[:-2] or chats  # the transfers ended within the last but one


async def time_chats(server: OwnServer, prompt: list[int], folder: Path) -> dict[str, list[Timing]]:
    async def idle_chats() -> list[Timing]:
        return [await server.complete(*CHAT) for _ in range(sized(6, 1))]

    find_worker(server).kill()  # so that the prompt is only on the disk
    await server.complete(*CHAT)
    chats = {"idle": await idle_chats()}
    reading = asyncio.create_task(first_token_seconds(server, prompt, priority=BULK))
    await asyncio.sleep(0.02)  # for it to be admitted
    chats["read"] = await chats_during(server, "read_chars")
    await reading
    chats["idle"] += await idle_chats()

    # The next write shows the engine that all is gone. The prompt's next use writes it all again.
    shutil.rmtree(folder)
    await server.complete(WORTH_WRITING, 1)
    wait_until_written(folder)
    await first_token_seconds(server, prompt)
    chats["written"] = await chats_during(server, "write_chars")
    wait_until_written(folder)
    return chats


async def measure(model: str, rounds: int, computations: int, folder: Path) -> None:
    def crash(server: OwnServer) -> None:
        wait_until_written(folder)
        server.processes[0].kill()
        psutil.wait_procs(server.processes[1:], timeout=1)

    computing = []
    with camshaft_server(model, kv_folder=folder) as server:
        for _ in range(computations):
            computing.append(
                await first_token_seconds(server, prompt := random_prompt(CONVERSATION))
            )
        crash(server)
    size = bytes_in(folder) / computations / 1e6
    print(f"| {CONVERSATION:,} tokens ({size:.0f} MB), computed, s | {summary(computing, 2)} | |")
    for source in ("the page cache", "the disk"):
        seconds = []
        for _ in range(rounds):
            if source == "the disk":
                empty_the_page_cache(folder)
            with camshaft_server(model, kv_folder=folder) as server:
                seconds.append(await first_token_seconds(server, prompt))
                crash(server)
        sooner = median(computing) / median(seconds)
        print(f"| after kill -9, from {source}, s | {summary(seconds, 2)} | {sooner:.1f}x sooner |")

    with camshaft_server(model, "--disable-log-requests", kv_folder=folder) as server:
        pauses = [await pause_seconds(server, prompt[:CONTEXT]) for _ in range(rounds)]
        print(f"| pause after a worker's death at {CONTEXT:,}, s | {summary(pauses, 2)} | |")
        turns = [await time_chats(server, prompt, folder) for _ in range(rounds)]
    for what, figure in ("first token", "first_token_ms"), ("time per token", "per_token_ms"):
        times = {
            kind: [getattr(chat, figure) for turn in turns for chat in turn[kind]]
            for kind in turns[0]
        }
        for kind in ("read", "written"):
            ratio = median(times[kind]) / median(times["idle"])
            row = f"urgent {what} while KV is {kind} ({len(times[kind])} chats), ms"
            print(f"| {row} | {summary(times[kind])} | {ratio:.2f}x idle |")


def save_tiny_model(folder: Path) -> str:
    """It has little KV for its arithmetic, as a real model has."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 2048, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 49152}
    LlamaForCausalLM(LlamaConfig(max_position_embeddings=1 << 14, **sizes)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    return str(folder)


def count_hits(server: OwnServer, requests: list[list[int]]) -> int:
    hits = 0
    for ids in requests:
        runs = [random.Random(each).choices(range(1000, 30000), k=TOKENS_PER_ID) for each in ids]
        body = {"prompt": [token for run in runs for token in run], "max_tokens": 1}
        with urlopen(Request(f"{server.url}/v1/completions", json.dumps(body).encode())) as reply:
            hits += json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]
    return hits


def replay(trace: Path, scratch: Path) -> None:
    """Sends the requests one after another, with no pause in which writes could catch up."""
    requests = [json.loads(line)["hash_ids"] for line in trace.read_text().splitlines()]
    seen = set[int]()
    endless = 0
    for ids in requests:  # an id names its whole prefix. A prompt's last block is always computed
        endless += min(TOKENS_PER_ID * len(seen & set(ids)), TOKENS_PER_ID * len(ids) - BLOCK)
        seen.update(ids)
    blocks = max(len(seen) // 10, max(map(len, requests)) + 1) * TOKENS_PER_ID // BLOCK
    total = TOKENS_PER_ID * sum(map(len, requests))
    print(f"| an endless cache, % of {total:,} prompt tokens | {100 * endless / total:.1f} | |")
    model = save_tiny_model(scratch / "model")
    flags = "--num-gpu-blocks-override", blocks, "--disable-log-requests"
    for name, more in ("memory for a tenth", ["--kv-disk-bytes", 0]), ("with the disk", []):
        with camshaft_server(model, *flags, *more) as server:
            hits = count_hits(server, requests)
        print(f"| {name} | {100 * hits / total:.1f} | {hits / endless:.1%} of endless |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--computations", type=int, default=2, help="Rounds of the long prompt.")
    parser.add_argument("--mooncake", type=Path, help="mooncake_synthetic_trace.jsonl")
    arguments = parser.parse_args()
    print(f"{describe_machine()}\n| | median (range) | ratio |")
    # TMPDIR chooses the disk. /var/tmp is on one even where /tmp is in memory.
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as scratch:
        if arguments.mooncake:
            replay(arguments.mooncake, Path(scratch))
        else:
            rounds = arguments.rounds, arguments.computations
            asyncio.run(measure(arguments.model, *rounds, Path(scratch, "kv")))


if __name__ == "__main__":
    main()
