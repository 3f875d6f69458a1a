"""Processes die and hang under live requests, and callers see only a pause."""

import asyncio
import json
import os
import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from camshaft import LLM, SamplingParams, connect
from camshaft.config import build_config
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.outputs import accumulate
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.service.result_stream import ResultStream
from tests.support.faults.sitecustomize import CRASH, CRASH_LATER, CRAWL, ENDLESS_REGEX, FATAL_REGEX
from tests.support.processes import CAMSHAFT, CHECKOUT, ExitWatch, engine_processes, run
from tests.support.servers import ENDLESS, Server, read_answer, until

FAULTS = {"PYTHONPATH": str(CHECKOUT / "tests" / "support" / "faults")}
STYLE = {"seed": 3, "ignore_eos": True, "logprobs": 1, "frequency_penalty": 0.3}


def whole(deltas):
    result = None
    for delta in deltas:
        assert not (result and result.finished)
        result = accumulate(result, delta)
    return result.outputs, result.prompt_logprobs


@pytest.fixture(scope="module")
def faulty(slow_model):
    with Server(slow_model, "--step-timeout-seconds", 3, env=os.environ | FAULTS) as server:
        yield server
        server.tracebacks_are_expected = True


def restarts(server):
    return server.metric("camshaft:engine_restarts_total")


@pytest.mark.long
@pytest.mark.usefixtures("steady_clock")
def test_a_stream_paces_an_equals_prompt_also_after_a_crash(slow_model, tmp_path):
    log = tmp_path / "steps"
    environment = os.environ | {"ROW_SECONDS": "0.001", "STEP_LOG": str(log)}

    def largest_chunk_beside_a_decode():
        log.write_text("")
        assert server.complete(prompt=[5] * 1000, max_tokens=1).status == 200
        steps = [line.split() for line in log.read_text().split("\n")[:-1]]
        return max(int(step[1]) for step in steps if len(step) == 2 and step[0] == "1")

    flags = "--no-enable-prefix-caching", "--spec-tokens", 0
    with Server(slow_model, *flags, env=environment) as server:
        with server.begin(**ENDLESS):
            server.wait_for_load(1)
            assert largest_chunk_beside_a_decode() == 255
        server.wait_until_idle()
        with server.begin(**ENDLESS, stream=True):
            server.wait_for_load(1)
            assert largest_chunk_beside_a_decode() < 64
            psutil.Process(server.process.pid).children(recursive=True)[-1].kill()
            until(lambda: restarts(server) == 1)
            tokens = server.metric("vllm:generation_tokens_total")
            until(lambda: server.metric("vllm:generation_tokens_total") > tokens + 1)
            assert largest_chunk_beside_a_decode() < 64


def test_kills_when_idle_in_prefill_and_in_decode_change_nothing_and_leak_nothing(slow_model):
    me, known = psutil.Process(), psutil.Process().children()
    params = SamplingParams(n=2, max_tokens=600, min_tokens=500, prompt_logprobs=1, **STYLE)
    with LLM(slow_model, max_num_batched_tokens=8, enable_prefix_caching=False) as llm:
        llm.generate("The tokenizer starts its threads on first use.")
        expected = whole(llm.stream([5, 6] * 1000, params))
        descriptors, thread_count = me.num_fds(), me.num_threads()
        for victim in (0, 1):

            def kill(victim=victim):
                llm.generate("there", SamplingParams(max_tokens=1), priority=-1)
                watch = ExitWatch(processes := engine_processes(me.pid, known))
                processes[victim].kill()
                assert watch.all_gone_within(2)

            kill()
            stream = llm.stream([5, 6] * 1000, params)
            with ThreadPoolExecutor() as threads:
                first = threads.submit(next, stream)
                kill()
            kill()
            assert whole([first.result(), *stream]) == expected
        assert me.num_fds() <= descriptors
        until(lambda: me.num_threads() <= thread_count, seconds=5)  # a joined thread lingers
    assert me.children() == known


@pytest.mark.long
def test_one_of_two_ranks_is_killed(tiny_model):
    known, params = psutil.Process().children(), SamplingParams(max_tokens=100, **STYLE)
    with LLM(tiny_model, tensor_parallel_size=2) as llm:
        expected, stream = whole(llm.stream("a", params)), llm.stream("a", params)
        first, watch = next(stream), ExitWatch(processes := engine_processes(os.getpid(), known))
        processes[2].kill()
        assert watch.all_gone_within(2) and whole([first, *stream]) == expected


@pytest.mark.parametrize(
    ("victim", "name"), [pytest.param(0, "engine core", marks=pytest.mark.long), (1, "worker")]
)
def test_a_hang_shows_in_health_and_is_ended_at_the_deadline(faulty, victim, name):
    body, before = {"prompt": "a", "max_tokens": 1500, **STYLE}, restarts(faulty)
    [expected] = faulty.complete(**body).json()["choices"]
    with connect(faulty.name) as client:
        remote = client.stream("a", SamplingParams(max_tokens=1500, **STYLE))
        streamed, first = faulty.begin(**body, stream=True), next(remote)
        watch = ExitWatch(processes := engine_processes(faulty.process.pid))
        processes[victim].send_signal(signal.SIGSTOP)
        until(lambda: b"stalled" in faulty.request("/health").body)
        faulty.read_log_until(f"{name} made no progress")
        assert faulty.request("/health").status == 503 and not faulty.metric("camshaft:engine_up")
        late = faulty.begin(**body)
        assert whole([first, *remote])[0][0].text == expected["text"]
    events = read_answer(streamed).events()
    assert "".join(event["choices"][0]["text"] for event in events) == expected["text"]
    assert read_answer(late).json()["choices"] == [expected] and watch.all_gone_within(0)
    faulty.wait_until_idle()
    status = json.loads(run(CAMSHAFT, "status", "--json", "--name", faulty.name).stdout)
    assert (status["state"], status["restarts"]) == ("ready", before + 1)


def test_a_slow_but_live_step_is_left_alone(faulty):
    before = restarts(faulty)
    assert faulty.complete(prompt=[CRAWL], max_tokens=1).status == 200
    assert restarts(faulty) == before


def test_a_frontend_whose_loop_turns_slowly_keeps_up_with_the_engine(slow_model):
    """Reading one step's outputs in a turn, it would fall ever further behind."""

    async def count_turns():
        engine, stream = (
            await LocalEngine.open(build_config({"model": slow_model})),
            ResultStream(),
        )
        params = SamplingParams(max_tokens=1000, ignore_eos=True)
        await engine.submit(Job("a", TokenPrompt([5]), params), stream)
        turns = 0
        while not stream.ended:
            busy_until, turns = time.monotonic() + 0.03, turns + 1
            until(lambda busy_until=busy_until: time.monotonic() > busy_until)
            await asyncio.sleep(0)
        await engine.close()
        return turns

    assert asyncio.run(count_turns()) < 500


def test_a_request_that_crashes_the_worker_fails_alone(faulty):
    bodies = [{"prompt": f"p{number}", "max_tokens": 30, **STYLE} for number in range(3)]
    expected = [faulty.complete(**body).json()["choices"] for body in bodies]
    worker = engine_processes(faulty.process.pid)[1]
    worker.suspend()  # so that all four share their first step
    pending = [faulty.begin(**body) for body in bodies[:2]]
    pending += [faulty.begin(prompt=[CRASH]), faulty.begin(**bodies[2])]
    until(lambda: sum(faulty.metric(f"vllm:num_requests_{s}") for s in ("running", "waiting")) == 4)
    worker.resume()
    answers = [read_answer(connection) for connection in pending]
    poison = answers.pop(2)
    assert poison.status == 500 and b"crashed the engine" in poison.body
    assert [answer.json()["choices"] for answer in answers] == expected
    faulty.wait_until_idle()


@pytest.mark.long
def test_no_number_of_crashing_requests_uses_up_the_restarts_of_others(slow_model):
    body = {"prompt": "a", "max_tokens": 3000, **STYLE}
    with Server(slow_model, "--max-restarts", 1, env=os.environ | FAULTS) as server:
        server.tracebacks_are_expected = True
        expected, bystander = server.complete(**body).json()["choices"], server.begin(**body)
        for number in range(2):
            answer = server.complete(
                prompt="a", structured_outputs={"regex": f"{FATAL_REGEX}{number}"}
            )
            assert answer.status == 400 and b"compiling it crashed" in answer.body
        assert read_answer(bystander).json()["choices"] == expected
        for _ in range(2):  # with no output between them
            assert b"crashed the engine" in server.complete(prompt=[CRASH]).body
        assert server.complete(prompt="a").status == 200 and restarts(server) >= 10


@pytest.mark.long
def test_a_grammar_that_compiles_for_ever_is_refused_and_delays_no_urgent_one(slow_model):
    with Server(slow_model, env=os.environ | FAULTS) as server:
        stuck = server.begin(prompt="a", priority=10, structured_outputs={"regex": ENDLESS_REGEX})
        for regex in ("a|b", "c|d"):
            assert server.complete(prompt="a", structured_outputs={"regex": regex}).status == 200
        assert not select.select([stuck], [], [], 0)[0]
        assert b"over 5 s to compile" in read_answer(stuck).body
        assert (
            server.complete(prompt="a", priority=10, structured_outputs={"regex": "e|f"}).status
            == 200
        )


def test_an_error_in_mid_stream_is_raised_by_the_sdk(faulty):
    until(lambda: faulty.request("/health").status == 200)
    chunks = faulty.openai.completions.create(
        model="", prompt=[CRASH_LATER], stream=True, extra_body={"ignore_eos": True}
    )
    assert next(chunks).choices[0].finish_reason is None
    with pytest.raises(openai.APIError, match="crashed the engine"):
        assert all(chunk.choices[0].finish_reason is None for chunk in chunks)


@pytest.mark.long
def test_a_crash_loop_backs_off_gives_up_and_exits(slow_model, tmp_path):
    environment = os.environ | FAULTS | {"CRASH_WHILE_THIS_EXISTS": str(tmp_path / "on")}
    with Server(slow_model, "--max-restarts", 2, env=environment) as server:
        victim = server.begin(**ENDLESS)
        server.wait_for_load(running=1)
        (tmp_path / "on").touch()
        server.read_log_until("signal 6.* Restarting the engine in 0.25 s")
        answer = read_answer(victim)
        assert answer.status == 503 and b"Gave up after 2 restarts" in answer.body
        assert server.process.wait() == 1


@pytest.mark.parametrize("flags", [[], ["--kv-cache-memory-bytes", "500M"]])
@pytest.mark.long
def test_a_restart_that_finds_less_memory_shrinks_the_cache(slow_model, tmp_path, flags):
    environment = os.environ | FAULTS | {"LITTLE_MEMORY_WHILE_THIS_EXISTS": str(tmp_path / "on")}
    body = {"prompt": "a", "max_tokens": 300, **STYLE}
    with Server(slow_model, "--max-restarts", 1, *flags, env=environment) as server:
        expected = server.complete(**body).json()["choices"]
        worker = engine_processes(server.process.pid)[1]
        worker.suspend()
        pending = server.begin(**body)
        server.wait_for_load(running=1)
        (tmp_path / "on").touch()
        worker.kill()
        assert read_answer(pending).json()["choices"] == expected
    assert "Less memory is free now" in server.log


@pytest.mark.parametrize("engine_is_down", [False, True])
@pytest.mark.long
def test_at_ten_times_the_queue_limit_only_bulk_work_is_refused(slow_model, engine_is_down):
    with Server(slow_model, "--max-num-seqs", 2, "--max-waiting-requests", 20) as server:
        core = engine_processes(server.process.pid)[0]
        if engine_is_down:
            core.suspend()
        bulk, urgent = [], []
        for number in range(200):
            bulk.append(server.begin(**ENDLESS, priority=10))
            urgent += [server.begin(prompt="a", max_tokens=5)] if number % 12 == 0 else []
        until(lambda: len(select.select(bulk, [], [], 1)[0]) >= 200 - 2 * 22)
        if engine_is_down:
            core.kill()
        assert {read_answer(connection).status for connection in urgent} == {200}
        until(lambda: len(select.select(bulk, [], [], 1)[0]) >= 200 - 22)
        assert {read_answer(c).status for c in select.select(bulk, [], [], 0)[0]} == {503}
        assert server.request("/health").status == 200
        for connection in bulk:
            connection.close()
        server.wait_until_idle()
