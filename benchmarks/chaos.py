"""Mixed requests, with aborts, while the engine's processes are killed and frozen at random.

It fails unless every request ends exactly once, with the very answer of an undisturbed run, and
nothing leaks. By default the model is tiny, so that the time goes on restarts and not on tokens.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import psutil
from workloads import (
    DEFAULT_MODEL,
    NO_LOOKUP,
    describe_machine,
    exactly,
    random_prompt,
    sized,
    summary,
)

from camshaft import LLM, AsyncLLM, OverloadedError, RequestOutputKind, SamplingParams
from camshaft.frontend.outputs import accumulate

TINY = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 256)
SETTINGS = {"load_format": "dummy", "max_num_seqs": 16, "num_gpu_blocks_override": 64}
SETTINGS |= {"max_model_len": 256, "step_timeout_seconds": sized(0.5, 2.0), "max_restarts": 20}
OPEN_AT_ONCE, QUEUE = 48, sized(500, 20)
me = psutil.Process()


def make_work(count: int) -> list[tuple[list[int], SamplingParams, int]]:
    rng, work = random.Random(0), []
    for number in range(count):
        params = SamplingParams(
            n=rng.choice([1, 1, 1, 2]),
            max_tokens=rng.randint(1, 60),
            temperature=rng.choice([0, 1]),
            repetition_penalty=rng.choice([1, 1.2]),
            seed=number,
            logprobs=1,
            prompt_logprobs=rng.choice([None, None, 0]),
            output_kind=RequestOutputKind.DELTA,
        )
        prompt = [7] * rng.choice([0, 32]) + [rng.randrange(256) for _ in range(rng.randint(1, 80))]
        work.append((prompt, params, rng.choice([0, 5, 10])))
    return work


def fingerprint(result) -> int:
    return hash(repr((result.outputs, result.prompt_logprobs)))


async def chaos(llm: AsyncLLM, work: list, expected: list[int], faults: int) -> None:
    rng, counts, usage, seen = random.Random(1), Counter[str](), [], set()
    queue, every = iter(enumerate(work)), max(len(work) // (faults + 1), 1)

    def strike() -> None:
        processes = [p for p in me.children(recursive=True) if p.status() != "zombie"]
        seen.update(processes)
        number = rng.choice([signal.SIGKILL, signal.SIGSTOP])
        rng.choice(processes).send_signal(number)
        counts[number.name] += 1
        usage.append((me.memory_info().rss / 1e6, me.num_fds()))

    async def caller() -> None:
        for number, (prompt, params, priority) in queue:
            aborts, total = rng.random() < 0.1, None
            async for delta in llm.generate(prompt, params, str(number), priority=priority):
                assert not (total and total.finished)
                total = accumulate(total, delta)
                if aborts:
                    await llm.abort(str(number))
            assert total.finished and all(choice.finished() for choice in total.outputs)
            was_aborted = any(choice.finish_reason == "abort" for choice in total.outputs)
            assert aborts if was_aborted else fingerprint(total) == expected[number], number
            counts["aborted" if was_aborted else "identical"] += 1
            done = counts["aborted"] + counts["identical"]
            if len(usage) < min(done // every, faults):
                with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                    strike()

    await asyncio.gather(*(caller() for _ in range(OPEN_AT_ONCE)))
    async for _ in llm.generate([1]):  # after a last fault, wait until the engine is back
        pass
    load = await asyncio.wrap_future(llm._session.loop.run(llm._session.service.measure_load))
    assert load.kv_cache_usage == 0 and not load.running and not load.waiting
    restarts = llm._session.service.supervisor.restarts
    llm.close()
    assert not [p for p in psutil.wait_procs(seen, timeout=2)[1] if p.status() != "zombie"]
    quarter = max(len(usage) // 4, 1)
    early, late = usage[quarter : 2 * quarter], usage[-quarter:]
    print(f"| outcomes and faults | {dict(counts)}, restarts: {restarts} |")
    for column, name in enumerate(["resident memory, MB", "descriptors"]):
        figures = (summary([sample[column] for sample in part], 0) for part in (early, late))
        print(f"| frontend's {name}: second quarter, last quarter | {', '.join(figures)} |")


async def overload(llm: AsyncLLM) -> None:
    """Waves of ten times the queue's limit. One request in twenty is urgent."""

    async def is_served(priority: int) -> bool:
        with contextlib.suppress(OverloadedError):
            return [r async for r in llm.generate([5] * 100, exactly(20), priority=priority)][
                -1
            ].finished
        return False

    priorities, memory = [10 if n % 20 else 0 for n in range(10 * QUEUE)], []
    for _ in range(sized(6, 1)):
        served = await asyncio.gather(*map(is_served, priorities))
        assert all(served[::20]) and not all(served)
        memory.append(round(sum(p.memory_info().rss for p in [me, *me.children(True)]) / 1e6))
    print(f"| resident memory after each wave of {len(priorities):,}, MB | {memory} |")


def pause_after_a_kill(llm: LLM) -> float:
    stream = llm.stream(random_prompt(sized(128, 8)), exactly(sized(128, 32)))
    for _ in range(sized(32, 1)):
        next(stream)
    me.children(recursive=True)[-1].kill()
    times = [time.perf_counter(), *(time.perf_counter() for _ in stream)]
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=sized(5000, 150))
    parser.add_argument("--faults", type=int, default=sized(100, 2))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe_machine())
    with LLM(DEFAULT_MODEL, speculative_config=NO_LOOKUP) as llm:
        pauses = [pause_after_a_kill(llm) for _ in range(sized(5, 1))]
    print(
        f"| {DEFAULT_MODEL}: a stream's pause after a kill, s | {summary(pauses, 2)} |", flush=True
    )

    work = make_work(arguments.requests)
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as scratch:
        Path(model, "config.json").write_text(json.dumps(TINY))
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        with LLM(model, load_format="dummy") as llm:
            expected = [
                fingerprint(result)
                for part in (work[first : first + 100] for first in range(0, len(work), 100))
                for result in llm.generate(*list(zip(*part, strict=True))[:2], use_tqdm=False)
            ]
        asyncio.run(chaos(AsyncLLM(model, **SETTINGS), work, expected, arguments.faults))
        with AsyncLLM(model, load_format="dummy", max_waiting_requests=QUEUE) as small:
            asyncio.run(overload(small))
        assert not list(Path(scratch).iterdir())


if __name__ == "__main__":
    main()
