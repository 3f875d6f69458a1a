"""An hour's worth of requests, loads, unloads and kills on four tiny models, with room for two.

It fails unless every answer is that of its model running alone, the engines' memory stays within
the budget, and no process or descriptor is left.
"""

import asyncio
import contextlib
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from serving import OwnServer, camshaft_server
from workloads import describe_machine, sized

from camshaft import LLM, AsyncLLM, SamplingParams
from camshaft.frontend.daemon.control import read_status, set_loaded
from camshaft.frontend.remote.runtime import RuntimeFiles

# In that hour, a request comes every 3 s, a command every minute, and a kill every two.
REQUESTS, COMMANDS, KILLS = sized((1200, 60, 30), (24, 2, 1))
MODELS, OPEN_AT_ONCE = sized(4, 3), 48
BUDGET = 700 << 20
SHAPE = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 128}
SHAPE |= {"vocab_size": 256, "hidden_size": 64, "max_position_embeddings": 1024}

Request = tuple[str, list[int], SamplingParams, int]


def make_requests(names: list[str]) -> list[Request]:
    rng = random.Random(0)
    return [
        (
            rng.choice(names),
            rng.choices(range(256), k=rng.choice([5, 50, 900])),
            SamplingParams(seed=number, max_tokens=rng.randint(1, 100), logprobs=0),
            rng.choices([0, 5, 10], [1, 2, 7])[0],
        )
        for number in range(REQUESTS)
    ]


def bits(result: object) -> tuple:
    [choice] = result.outputs
    return choice.token_ids, choice.cumulative_logprob


def engine_bytes(daemon: psutil.Process) -> int:
    total = 0
    for child in daemon.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total


async def disturb(server: OwnServer, requests: list[Request], names: list[str]) -> list[tuple]:
    rng, daemon, files = random.Random(1), server.processes[0], RuntimeFiles(server.name)
    room, done, seen = asyncio.Semaphore(OPEN_AT_ONCE), Counter[str](), set[psutil.Process]()
    commands = set()

    async def ask(name: str, prompt: list[int], params: SamplingParams, priority: int) -> tuple:
        async with room:
            async for result in clients[name].generate(prompt, params, priority=priority):  # noqa: B007
                pass
        done["requests"] += 1
        return bits(result)

    async def meddle() -> None:
        while True:
            await asyncio.sleep(0.05)
            done["peak"] = max(done["peak"], engine_bytes(daemon))
            seen.update(children := daemon.children(recursive=True))
            progress = done["requests"] / REQUESTS
            if done["commands"] < progress * COMMANDS:
                done["commands"] += 1
                command = set_loaded(files, rng.choice(names), rng.random() < 0.5, None)
                commands.add(asyncio.create_task(command))
            if done["kills"] < progress * KILLS and children:
                done["kills"] += 1
                with contextlib.suppress(psutil.NoSuchProcess):
                    rng.choice(children).kill()

    async def count_descriptors_unloaded() -> int:
        for name in names:
            await set_loaded(files, name, False, None)
        await asyncio.sleep(0.5)  # for the commands' own connections to close
        return daemon.num_fds()

    with contextlib.ExitStack() as stack:
        clients = {n: stack.enter_context(AsyncLLM.connect(server.name, model=n)) for n in names}
        descriptors = await count_descriptors_unloaded()
        meddling = asyncio.create_task(meddle())
        answers = await asyncio.gather(*(ask(*request) for request in requests))
        meddling.cancel()
        await asyncio.gather(*commands)
        left_open = await count_descriptors_unloaded() - descriptors
    left = [each for each in seen if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    loads = sum(each.loads for each in (await read_status(files)).models)
    print(f"| commands, kills and loads | {done['commands']}, {done['kills']}, {loads} |")
    print(
        f"| the engines' peak memory, and the budget, MiB | {done['peak'] >> 20}, {BUDGET >> 20} |"
    )
    print(f"| processes and descriptors left | {len(left)}, {left_open} |")
    assert done["peak"] <= BUDGET and not left and not left_open
    return answers


def main() -> None:
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        names = [str(Path(folder, str(number))) for number in range(MODELS)]
        for number, name in enumerate(names):
            Path(name).mkdir()
            config = SHAPE | {"intermediate_size": 64 * (number + 1)}
            Path(name, "config.json").write_text(json.dumps(config))
        requests, expected = make_requests(names), {}
        for name in names:
            with LLM(name, load_format="dummy", max_num_seqs=1) as llm:
                own = {n: each for n, each in enumerate(requests) if each[0] == name}
                _, prompts, params, _ = zip(*own.values(), strict=True)
                results = llm.generate(prompts, params, use_tqdm=False)
                expected |= zip(own, map(bits, results), strict=True)
        flags = "--load-format", "dummy", "--max-memory-bytes", BUDGET, "--disable-log-requests"
        with camshaft_server(*names, *flags, allows_lookup=True) as server:
            began = time.monotonic()
            answers = asyncio.run(disturb(server, requests, names))
    same = sum(answer == expected[number] for number, answer in enumerate(answers))
    print(f"| bit-identical, in {time.monotonic() - began:.0f} s | {same} of {REQUESTS} |")
    assert same == REQUESTS


if __name__ == "__main__":
    main()
