"""Replicas that are real processes of this machine, without Ray."""

import asyncio
import contextlib
import functools
import uuid

import psutil
import pytest

from camshaft import SamplingParams
from camshaft.config import build_config
from camshaft.errors import (
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    QueueTimeoutError,
)
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.engine.recovery.core_process import CoreProcess
from camshaft.frontend.engine.replicas.cluster import Replicas
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.structured_outputs import StructuredOutputsParams
from tests.support.faults.sitecustomize import CRASH, FATAL_REGEX
from tests.support.processes import CHECKOUT

ENDLESS = {"max_tokens": 100_000}


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@contextlib.asynccontextmanager
async def replicas(model, size=2, **settings):
    config = build_config({"model": model, "device": "cpu", "num_threads": 1} | settings)
    engine = await LocalEngine.open(config, replicas=Replicas(size, CoreProcess))
    try:
        async with asyncio.timeout(120):
            yield engine
    finally:
        await engine.close()


async def begin(engine, prompt=(1, 2, 3), priority=0, queue_timeout=None, **params):
    params = SamplingParams(**{"seed": 1, "ignore_eos": True, "logprobs": 1} | params)
    job = Job(
        uuid.uuid4().hex, TokenPrompt(list(prompt)), params, priority, queue_timeout=queue_timeout
    )
    await engine.submit(job, stream := ResultStream(False))
    return job.request_id, stream


async def finish(stream, deltas=()):
    """Return each choice's tokens and logprobs."""
    deltas = list(deltas)
    while not deltas or not deltas[-1].finished:
        deltas.append(await stream.get())
    choices = {}
    for choice in (choice for delta in deltas for choice in delta.outputs):
        choices.setdefault(choice.index, []).extend(
            zip(choice.token_ids, choice.logprobs, strict=True)
        )
    return choices


def count_requests(engine):
    return [each.requests for each in engine.supervisor.describe_replicas()]


def replica_of(engine, request_id):
    replica = engine.supervisor.journal.requests[request_id].replica
    return replica and engine.supervisor.describe_replicas()[replica.number]


@pytest.mark.parametrize(
    "fault",
    [
        "kill the worker",
        "replace",
        pytest.param("kill the core", marks=pytest.mark.long),
        pytest.param("freeze the core", marks=pytest.mark.long),
        pytest.param("freeze the worker", marks=pytest.mark.long),
    ],
)
@on_a_loop
async def test_a_stream_goes_on_elsewhere_to_the_bit(slow_model, fault):
    async with replicas(slow_model) as engine:
        asked = {"max_tokens": 400, "n": 2}
        expected = await finish((await begin(engine, **asked))[1])
        request_id, stream = await begin(engine, **asked)
        first = await stream.get()
        home = replica_of(engine, request_id)
        before = count_requests(engine)
        core = psutil.Process(home.pid)
        victim = core.children()[0] if "worker" in fault else core
        if fault == "replace":
            await engine.supervisor.replace(home.number)
        else:
            victim.suspend() if "freeze" in fault else victim.kill()
        assert await finish(stream, [first]) == expected
        assert count_requests(engine)[1 - home.number] == before[1 - home.number] + 1
        assert not engine.health_problem()
        if "freeze" in fault:  # it wakes, sends outputs that are stale, and is used again
            victim.resume()
        await engine.supervisor.wait_until(
            lambda: engine.supervisor.describe_replicas()[home.number].up
        )
        streams = [(await begin(engine, **asked))[1] for _ in range(4)]
        assert [await finish(each) for each in streams] == [expected] * 4
        assert count_requests(engine)[home.number] > before[home.number]


@on_a_loop
async def test_bulk_work_that_waits_for_a_replica_can_be_raised_aborted_timed_out_and_shed(
    slow_model,
):
    async with replicas(slow_model, max_num_seqs=1, max_waiting_requests=2) as engine:
        placed = [await begin(engine, priority=10, **ENDLESS) for _ in range(4)]
        with pytest.raises(QueueTimeoutError):
            await (await begin(engine, priority=10, queue_timeout=0.01))[1].get()
        waiting = [await begin(engine, priority=10, max_tokens=3) for _ in range(4)]
        assert all(replica_of(engine, id) for id, _ in placed)
        assert not any(replica_of(engine, id) for id, _ in waiting)
        with pytest.raises(OverloadedError):
            await (await begin(engine, priority=10))[1].get()
        load = await engine.measure_load()
        assert (load.running, load.waiting) == ({10: 2}, {10: 6})

        engine.set_priority(waiting[0][0], 0)
        assert len((await finish(waiting[0][1]))[0]) == 3
        engine.abort(waiting[1][0])
        assert (await waiting[1][1].get()).outputs[0].finish_reason == "abort"
        for id, _ in placed:
            engine.abort(id)
        assert await finish(waiting[2][1]) == await finish(waiting[3][1])
        await engine.drain()


@pytest.mark.long
@on_a_loop
async def test_what_crashes_engines_is_found_out_after_two_replicas(tiny_model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests/support/faults"))
    async with replicas(tiny_model, size=3) as engine:

        def count_restarts():
            return [each.restarts for each in engine.supervisor.describe_replicas()]

        expected = await finish((await begin(engine, max_tokens=50))[1])
        _, poison = await begin(engine, [CRASH, 1])
        bystanders = [(await begin(engine, max_tokens=50))[1] for _ in range(6)]
        assert [await finish(each) for each in bystanders] == [expected] * 6
        with pytest.raises(GenerationError, match="crashed the engine"):
            await poison.get()
        assert 0 in (before := count_restarts())

        with pytest.raises(InvalidRequestError, match="crashed the engine"):
            fatal = StructuredOutputsParams(regex=FATAL_REGEX)
            await begin(engine, structured_outputs=fatal, ignore_eos=False)
        assert any(a == b for a, b in zip(before, count_restarts(), strict=True))


@pytest.mark.long
@on_a_loop
async def test_the_engine_gives_up_only_with_its_last_replica(slow_model):
    async with replicas(slow_model, max_restarts=0) as engine:
        request_id, stream = await begin(engine, **ENDLESS)
        home = replica_of(engine, request_id)
        psutil.Process(home.pid).kill()
        await engine.supervisor.wait_until(
            lambda: not engine.supervisor.describe_replicas()[home.number].up
        )
        assert len((await finish((await begin(engine, max_tokens=3))[1]))[0]) == 3
        psutil.Process(replica_of(engine, request_id).pid).kill()
        with pytest.raises(EngineDeadError, match="Every replica has failed"):
            await finish(stream)


@pytest.mark.long
@on_a_loop
async def test_a_grammar_is_not_blamed_for_a_worker_that_hangs(slow_model):
    async with replicas(slow_model) as engine:
        streams = [await begin(engine, priority=priority, **ENDLESS) for priority in (0, 10)]
        await asyncio.gather(*(stream.get() for _, stream in streams))
        less_busy = 1 - replica_of(engine, streams[0][0]).number
        assert replica_of(engine, streams[1][0]).number == less_busy
        psutil.Process(replica_of(engine, streams[1][0]).pid).children()[0].suspend()
        letters = StructuredOutputsParams(regex="[a-z]{3}")
        assert await finish((await begin(engine, structured_outputs=letters, ignore_eos=False))[1])
