"""Python programs that share one daemon."""

import asyncio
import json
import signal
import subprocess
import sys

import msgspec
import pytest
import zmq

from camshaft import AsyncLLM, InvalidRequestError, RequestOutputKind, SamplingParams, connect
from camshaft.frontend.remote.runtime import RuntimeFiles
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server, until

CLIENT = """
import json, sys
from camshaft import SamplingParams, connect
seed = int(sys.argv[1])
results = connect().generate([f"{seed} {i}" for i in range(50)], SamplingParams(seed=seed))
assert not {"torch", "numpy", "tokenizers", "huggingface_hub", "starlette"} & sys.modules.keys()
print(json.dumps([result.outputs[0].token_ids for result in results]))
"""
STREAMER = """
import sys
from camshaft import SamplingParams, connect
n, max_tokens = map(int, sys.argv[2:])
params = SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True, logprobs=20)
tokens = 0
for delta in connect(sys.argv[1]).stream("a", params):
    if not tokens:
        print("streaming", flush=True)
    tokens += sum(len(choice.token_ids) for choice in delta.outputs)
print(tokens)
"""
INTERRUPTED = """
import random, signal, sys
from camshaft import SamplingParams, connect
signal.signal(signal.SIGALRM, signal.default_int_handler)  # a Ctrl-C that can be timed
llm, forever = connect(sys.argv[1]), SamplingParams(max_tokens=None, ignore_eos=True)
llm.generate("a")
for number in range(3000):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-3))
        list(llm.stream("a", forever)) if number % 2 else llm.generate("a", forever, use_tqdm=False)
    except KeyboardInterrupt:
        pass
print(llm.generate("a", priority=1)[0].finished)  # it would wait behind any that were left
"""
FOREVER = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def small(slow_model):
    with Server(slow_model, "--max-num-seqs", 2) as running:
        yield running


def python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_several_processes_get_what_an_embedded_engine_gives(server, llm):
    clients = [python(CLIENT, seed) for seed in range(4)]
    for seed, client in enumerate(clients):
        results = llm.generate([f"{seed} {i}" for i in range(50)], SamplingParams(seed=seed))
        assert json.loads(client.communicate()[0]) == [r.outputs[0].token_ids for r in results]


def test_results_and_errors_cross_whole(server, llm):
    params = SamplingParams(n=2, seed=3, logprobs=2, prompt_logprobs=1, logit_bias={7: 2.0})
    messages = [{"role": "user", "content": "Hi"}]
    with connect() as remote:
        [ours], [theirs] = remote.chat(messages, params), llm.chat(messages, params)
        for field in ("prompt", "prompt_token_ids", "prompt_logprobs", "outputs", "finished"):
            assert getattr(ours, field) == getattr(theirs, field)
        assert ours.metrics.first_token_seconds > 0 and remote.max_model_len == 4096
        with pytest.raises(InvalidRequestError, match="context limit") as refusal:
            next(remote.stream("x" * 5000))
        assert refusal.value.param == "prompt"
        for content in (object(), "\ud800"):
            with pytest.raises(InvalidRequestError):
                remote.chat([{"role": "user", "content": content}])
        assert remote.generate("still works")[0].finished


def test_clients_ids_are_their_own(small):
    async def main():
        async with AsyncLLM.connect(small.name) as one, AsyncLLM.connect(small.name) as two:
            params = SamplingParams(
                max_tokens=None, ignore_eos=True, output_kind=RequestOutputKind.DELTA
            )
            first, second = (llm.generate("a", params, "same") for llm in (one, two))
            await anext(first), await anext(second)
            with pytest.raises(InvalidRequestError, match="in use"):
                await anext(one.generate("a", params, "same"))
            await one.abort("same")
            *_, last = [delta async for delta in first]
            assert (last.request_id, last.outputs[0].finish_reason) == ("same", "abort")
            small.wait_for_load(running=1)
            assert not (await anext(second)).finished

    asyncio.run(main())
    small.wait_until_idle()


def test_a_client_that_breaks_out_or_is_killed_has_its_requests_aborted(small):
    running = python(STREAMER, small.name, 2, 100_000)
    small.wait_for_load(running=2)
    waiting = python(STREAMER, small.name, 3, 100_000)
    small.wait_for_load(running=2, waiting=3)
    for client, left in ((waiting, 2), (running, 0)):
        client.kill()
        client.communicate()
        small.wait_for_load(running=left, waiting=0)
    with connect(small.name) as llm:
        for _ in llm.stream("a", FOREVER):
            break
        small.wait_until_idle()


def test_a_client_that_stops_reading_holds_nobody_up_and_loses_nothing(small):
    before = small.metric("vllm:generation_tokens_total")
    frozen = python(STREAMER, small.name, 1, 4000)
    frozen.stdout.readline()
    frozen.send_signal(signal.SIGSTOP)
    try:
        until(lambda: small.metric("vllm:generation_tokens_total") == before + 4000)
        with connect(small.name) as llm:
            assert llm.generate("a")[0].finished
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert frozen.stdout.read() == "4000\n" and frozen.wait() == 0


def test_junk_on_the_socket_is_dropped_and_logged(small):
    files = RuntimeFiles(small.name)
    bad_job = msgspec.msgpack.encode({"type": "Submit", "call": 9, "job": {}})
    with zmq.Context() as context, context.socket(zmq.DEALER) as junk:
        junk.connect(files.endpoint)
        for frames in (
            [b""],
            [b"\xc1"],
            [b"a", b"b"],
            [bad_job[:-3]],
            [b"\x91" * 100_000],
            [bad_job],
        ):
            junk.send_multipart(frames)
            small.read_log_until("could not be read")
        assert msgspec.msgpack.decode(junk.recv())["call"] == 9
    with connect(small.name) as llm:
        assert llm.generate("a")[0].finished


def test_generate_and_chat_use_the_daemon_when_given_no_model(server, tiny_model):
    flags = "--seed", 4, "--max-tokens", 8
    embedded = run(CAMSHAFT, "generate", tiny_model, "Hello", *flags).stdout
    assert run(CAMSHAFT, "generate", "Hello", *flags).stdout == embedded != ""
    assert run(CAMSHAFT, "chat", *flags, input="Hello").stdout == embedded
    assert "needs a MODEL" in run(CAMSHAFT, "generate", "Hello", "--max-num-seqs", 2).stderr
    assert "camshaft start" in run(CAMSHAFT, "generate", "Hello", "--name", "absent").stderr


@pytest.mark.long
def test_ctrl_c_at_any_moment_ends_a_call_and_its_request(small):
    done = run(sys.executable, "-c", INTERRUPTED, small.name)
    assert (done.stdout, done.stderr) == ("True\n", "")
