"""Seeded property tests: whatever arrives, the answer is a result or a clear refusal."""

import copy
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
from camshaft.protocol.messages import AddRequest, Sampling, Shutdown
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
_CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
AGENT_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "reasoning": "a", "refusal": "a", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "?"},
        ],
        "tools": [{"function": {"name": "f", "parameters": {"properties": {}}}}],
        "tool_choice": {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]}},
        "reasoning_effort": "none",
        "max_tokens": 2,
    },
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [], "content": None},
            {
                "type": "function_call",
                "call_id": "c",
                "name": "f",
                "arguments": "",
                "namespace": "n",
            },
            {"type": "function_call_output", "call_id": "c", "output": "?"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"name": "f", "format": {}}]}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "reasoning": {"effort": "low"},
        "previous_response_id": None,
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "model": "claude-any",
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": []}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["a"],
        "metadata": {"user_id": "a"},
        "max_tokens": 2,
    },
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


def test_any_value_in_any_place_of_an_agents_body(agent_server):
    @settings(max_examples=max(900, settings.default.max_examples))
    @given(st.sampled_from(list(AGENT_BODIES)), st.data())
    def check(route, data):
        body = copy.deepcopy(AGENT_BODIES[route])
        holder, key = data.draw(st.sampled_from(list(places_in(body))))
        holder[key] = data.draw(VALUES)
        answer = agent_server.request(route, json.dumps(body))
        assert answer.status in (200, 400, 404), (body, answer.body)

    for route, body in AGENT_BODIES.items():
        assert agent_server.request(route, body).status == 200
    check()


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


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
@given(damaged(AddRequest(1, [1, 2], Sampling(max_tokens=3))))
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
