"""Seeded property tests: whatever arrives, the answer is a result or a clear refusal."""

import json

import msgspec
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from camshaft import SamplingParams, connect
from camshaft.engine_core.loop import _drain
from camshaft.frontend.remote import protocol
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.requests.prompts import TextPrompt
from camshaft.frontend.service.interface import Job
from camshaft.protocol.messages import AddRequest, Shutdown
from tests.support.servers import Server

FIELDS = [
    *SamplingParams.__dataclass_fields__,
    *["prompt", "messages", "model", "echo", "stream", "stream_options", "priority", "tokens"],
    *["top_logprobs", "return_token_ids", "chat_template_kwargs", "continue_final_message"],
    *["user", "service_tier", "queue_timeout", "tools", "tool_choice", "response_format"],
]
KEYS = st.sampled_from(
    ["role", "content", "type", "text", "5", "include_usage", "self", "function"]
)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
)
VALUES = st.recursive(
    SCALARS | st.sampled_from(["user", "assistant", "text", "\ud800", 2**64]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
ROUTES = "/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"
VALID = {
    "prompt": "a",
    "messages": [{"role": "user", "content": "a"}],
    "tokens": [5],
    "max_tokens": 2,
}


def damaged(message):
    data = msgspec.msgpack.encode(message)
    edit = st.tuples(st.integers(0, len(data)), st.integers(0, 3), st.binary(max_size=3))
    return st.binary() | edit.map(lambda e: data[: e[0]] + e[2] + data[e[0] + e[1] :])


@settings(max_examples=max(1000, settings.default.max_examples))
@given(st.sampled_from(ROUTES), st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3))
def test_any_http_body(scripted_server, route, changes):
    answer = scripted_server.request(route, json.dumps(VALID | changes))
    assert answer.status in (200, 400, 404), answer.body
    assert (b'"error"' in answer.body[:20]) == (answer.status != 200)


@pytest.fixture(scope="module")
def pipe():
    with (
        zmq.Context() as context,
        context.socket(zmq.PAIR) as ours,
        context.socket(zmq.PAIR) as core,
    ):
        ours.bind("inproc://core")
        core.connect("inproc://core")
        yield ours, core


@settings(max_examples=max(500, settings.default.max_examples))
@given(damaged(AddRequest(1, [1, 2], 3)))
def test_any_frame_to_the_core_leaves_the_next_readable(pipe, frame):
    for data in (frame, msgspec.msgpack.encode(Shutdown())):
        pipe[0].send(data)
    assert list(_drain(pipe[1]))[-1] == Shutdown()


def test_any_frame_to_the_daemon_leaves_it_serving(tiny_model):
    job = Job("a", TextPrompt("a"), SamplingParams(max_tokens=2, stop=["b"], logit_bias={1: 1.0}))
    with (
        Server(tiny_model, "--max-model-len", 32) as server,
        zmq.Context().socket(zmq.DEALER) as junk,
    ):
        junk.connect((files := RuntimeFiles(server.name)).endpoint)

        @settings(max_examples=max(200, settings.default.max_examples))
        @given(damaged(protocol.Submit(1, job, False)))
        def send(frame):
            junk.send(frame)

        send()
        junk.send(msgspec.msgpack.encode(protocol.Join(10**9)))
        while msgspec.msgpack.decode(junk.recv(), type=protocol.ToClient).call != 10**9:
            pass
        with connect(files.name) as llm:
            assert llm.generate("a")[0].finished
        assert server.metric("camshaft:engine_restarts_total") == 0
