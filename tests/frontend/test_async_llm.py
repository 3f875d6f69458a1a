import asyncio
import contextlib

import pytest

from camshaft import (
    AsyncLLM,
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
    RequestOutputKind,
    SamplingParams,
)

SHORT = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
LONG = SamplingParams(n=64, max_tokens=4000, ignore_eos=True)  # minutes of work, in one slot


@pytest.fixture(scope="module")
def engine(tiny_model):
    with AsyncLLM(tiny_model, max_num_seqs=1, max_waiting_requests=100) as llm:
        yield llm


async def collect(results):
    return [result async for result in results]


async def assert_idle(engine):
    """A leftover LONG request would keep this one waiting."""
    results = await asyncio.wait_for(collect(engine.generate("x", SHORT, priority=99)), 10)
    assert results[-1].outputs[0].finish_reason == "length"


def test_the_three_kinds_of_output_from_three_event_loops(engine):
    def run(kind):
        params = SamplingParams(temperature=0, max_tokens=300, ignore_eos=True, output_kind=kind)
        return asyncio.run(collect(engine.generate("Hello", params, request_id="r1")))

    cumulative, deltas, [final] = map(run, RequestOutputKind)
    assert final.request_id == "r1" and cumulative[-1].outputs == final.outputs
    lengths = [len(result.outputs[0].token_ids) for result in cumulative]
    assert len(lengths) > 1 and lengths == sorted(set(lengths))
    assert "".join(delta.outputs[0].text for delta in deltas) == final.outputs[0].text
    assert type(asyncio.get_event_loop_policy()) is asyncio.DefaultEventLoopPolicy


def test_abort_ends_every_choice_once(engine):
    async def main():
        results = engine.generate("Hello", LONG, "r1")
        await anext(results)
        for request_id in ("unknown", "r1", ["r1"]):
            await engine.abort(request_id)
        last = (await collect(results))[-1]
        assert last.finished and last.outputs[-1].finish_reason == "abort"
        assert len(last.outputs) == 64 and all(choice.finished() for choice in last.outputs)
        await assert_idle(engine)

    asyncio.run(main())


def test_cancelling_or_breaking_out_aborts(engine):
    async def main():
        task = asyncio.create_task(collect(engine.generate("Hello", LONG)))
        await asyncio.sleep(0)
        task.cancel()
        await assert_idle(engine)
        async for _ in engine.generate("Hello", LONG):
            break
        await assert_idle(engine)

    asyncio.run(main())


def test_a_duplicate_id_is_refused_and_the_first_goes_on(engine):
    async def main():
        async with contextlib.aclosing(engine.generate("Hello", LONG, "same")) as original:
            await anext(original)
            with pytest.raises(InvalidRequestError, match="in use"):
                await anext(engine.generate("Other", SHORT, "same"))
            for _ in range(20):
                assert not (await anext(original)).finished

    asyncio.run(main())


def test_a_full_queue_refuses_the_newcomer_whole(engine):
    async def main():
        async with contextlib.aclosing(engine.generate("Hello", LONG)) as original:
            await anext(original)
            with pytest.raises(OverloadedError, match="max_waiting_requests"):
                await anext(engine.generate("Hello", LONG))
            assert not (await anext(original)).finished
        await assert_idle(engine)

    asyncio.run(main())


def test_closing_fails_what_is_unfinished(tiny_model):
    async def main():
        async with AsyncLLM(tiny_model, max_num_seqs=1) as llm:
            results = llm.generate("Hello", LONG)
            await anext(results)
        for unfinished in (results, llm.generate("Hello")):
            with pytest.raises(EngineDeadError, match="closed"):
                await collect(unfinished)

    asyncio.run(main())
