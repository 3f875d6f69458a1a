"""The limits in docs/operations.md: at each one a request is served, and beyond it refused."""

import re
import subprocess
import sys

import msgspec
import pytest
import zmq

from camshaft import InvalidRequestError, SamplingParams, connect
from camshaft.frontend.remote import protocol
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
from tests.support.servers import Server

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"role": "user", "content": ""}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def tools(count):
    return [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]


def nested(depth):
    return [nested(depth - 1)] if depth else 0


LIMITS = {
    "choices": (128, TEXT, lambda n: {"n": n}),
    "sequences": (1024, TEXT, lambda n: {"prompt": ["a"] * n}),
    "stop strings": (64, TEXT, lambda n: {"stop": ["x"] * n}),
    "a stop string": (1024, TEXT, lambda n: {"stop": "x" * n}),
    "stop tokens": (512, TEXT, lambda n: {"stop_token_ids": [5] * n}),
    "logprobs": (20, TEXT, lambda n: {"logprobs": n}),
    "nesting": (64, TEXT, lambda n: {"unknown": nested(n - 1)}),
    "a grammar": (262_144, TEXT, lambda n: {"structured_outputs": {"json": "{}".ljust(n)}}),
    "bad words": (1024, TEXT, lambda n: {"bad_words": ["x"] * n}),
    "a bad word": (256, TEXT, lambda n: {"bad_words": ["x" * n]}),
    "items": (
        16_384,
        "/v1/responses",
        lambda n: {"input": [HI] + [{"type": "reasoning"}] * (n - 1)},
    ),
    "tools": (1024, CHAT, lambda n: {"tools": tools(n), "tool_choice": "none"}),
    "messages": (4096, "/tokenize", lambda n: {"messages": [HI] * n}),
    "tool calls": (
        16_384,
        "/tokenize",
        lambda n: {"messages": [HI | {"role": "assistant", "tool_calls": [CALL] * n}]},
    ),
    "tokens": (131_072, "/detokenize", lambda n: {"tokens": [5] * n}),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_on_a_body(server, name):
    limit, route, fields = LIMITS[name]
    body = {"max_tokens": 1} | {CHAT: {"messages": [HI]}, TEXT: {"prompt": "a"}}.get(route, {})
    assert server.request(route, body | fields(limit)).status == 200
    refusal = server.request(route, body | fields(limit + 1))
    assert refusal.status == 400 and str(limit) in refusal.json()["error"]["message"]


def test_a_reply_may_repeat_only_so_many_logprobs(server):
    answer = server.complete(prompt=[5] * 4000, echo=True, logprobs=20, n=64)
    assert answer.status == 400 and b"the limit is 4194304" in answer.body


def test_limits_in_python(llm):
    with pytest.raises(InvalidRequestError, match="8388609 characters; the limit is 8388608"):
        llm.generate("a" * ((8 << 20) + 1))
    assert list(llm.stream("a", request_id="x" * 256))[-1].finished
    with pytest.raises(InvalidRequestError, match="256"):
        next(llm.stream("a", request_id="x" * 257))
    SamplingParams(logit_bias=dict.fromkeys(range(1024), 1))
    with pytest.raises(InvalidRequestError, match="1024"):
        SamplingParams(logit_bias=dict.fromkeys(range(1025), 1))


@pytest.mark.long
def test_a_daemons_client_may_have_only_so_many_requests_and_bytes(slow_model):
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    flags = "--max-num-seqs", 1, "--max-waiting-requests", 20_000, "--disable-log-requests"
    with Server(slow_model, *flags) as server:
        with zmq.Context() as context, context.socket(zmq.DEALER) as client:
            client.linger = client.sndhwm = 0
            files = RuntimeFiles(server.name)  # its endpoint works only while it lives
            client.connect(files.endpoint)
            for call in range(16_385):
                client.send(
                    msgspec.msgpack.encode(
                        protocol.Submit(call, Job(str(call), TokenPrompt([5]), params), True)
                    )
                )
            while not isinstance(
                reply := msgspec.msgpack.decode(client.recv(), type=protocol.ToClient),
                protocol.Failure,
            ):
                pass
            assert reply.call == 16_384 and "16384 requests open" in reply.message
        with (
            connect(server.name) as llm,
            pytest.raises(InvalidRequestError, match="67108864"),
        ):
            llm.chat([{"role": "user", "content": "a" * (64 << 20)}])


def log_lines(set_up, count, length):
    program = (
        "import logging, os, pathlib; from camshaft.frontend.daemon.log import *\n"
        f"{set_up}\n"
        f"for _ in range({count}): logging.warning('x' * {length})\n"
        "os.write(1, b'.'); input(); flush_log(); flush_log(); logging.warning('end')"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", program], **pipes)


def test_the_log_moves_aside_at_its_limit(tmp_path):
    log_lines(f"log_to_file(pathlib.Path({str(tmp_path / 'log')!r}))", 20, 1 << 20).communicate(
        b"\n"
    )
    assert (tmp_path / "log.old").stat().st_size >> 20 == 16
    assert (tmp_path / "log").stat().st_size >> 20 == 4


def test_an_unread_log_drops_lines_and_says_how_many():
    writer = log_lines("log_to_standard_error()", 12_000, 100)
    writer.stdout.read(1)
    log = writer.communicate(b"\n")[1].decode()
    kept = log.count("x" * 100)
    assert 10_000 <= kept < 11_000
    assert sum(map(int, re.findall(r"(\d+) lines were dropped", log))) == 12_000 - kept
