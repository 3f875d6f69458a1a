"""What holds alike in every dialect."""

import asyncio
import json
import uuid
from urllib.request import Request, urlopen

import psutil
import pytest

from camshaft.frontend.apis.response_store import MemoryStore, StoredResponse
from tests.support.agent_model import LOOK, SCHEMA
from tests.support.servers import ENDLESS, Server, read_answer

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
every_route = pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
TOOLS = {
    CHAT: [{"type": "function", "function": LOOK}],
    RESPONSES: [{"type": "function", **LOOK}],
    MESSAGES: [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}],
}


def body_for(route, history=None, **fields):
    history = history or [{"role": "user", "content": "Hi"}]
    return {"input" if route == RESPONSES else "messages": history, **fields}


def next_turn(route, reply, result):
    """The reply as history, and the result of its call."""
    if route == CHAT:
        message = reply["choices"][0]["message"]
        id = message["tool_calls"][0]["id"]
        return [message, {"role": "tool", "tool_call_id": id, "content": result}]
    if route == RESPONSES:
        id = reply["output"][-1]["call_id"]
        return [*reply["output"], {"type": "function_call_output", "call_id": id, "output": result}]
    block = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": result}
    return [
        {"role": "assistant", "content": reply["content"]},
        {"role": "user", "content": [block]},
    ]


@every_route
def test_each_turn_of_a_tool_loop_finds_all_earlier_ones_cached(agent_server, route):
    history, computed = [{"role": "user", "content": f"{uuid.uuid4()}?"}], None
    for turn in range(10):
        body = body_for(route, history, tools=TOOLS[route], temperature=0)
        reply = agent_server.request(route, body).json()
        if computed:  # the last prompt and its answer, in whole blocks
            # The very last token has been computed too, if it was a draft.
            assert reply["metrics"]["cached_tokens"] // 16 in (computed // 16, (computed + 1) // 16)
        usage = reply["usage"]
        computed = usage.get("total_tokens") or sum(usage.values())
        computed -= 1  # an answer's last token is never an input
        history += next_turn(route, reply, "x" * turn + "?")


@pytest.fixture(scope="module")
def keyed(slow_model):
    flags = "--served-model-name", "tiny", "--max-num-seqs", 1, "--api-key", "one", "two"
    with Server(slow_model, *flags) as running:
        yield running


def post(server, route, body, key="one"):
    return server.request(route, body, {"x-api-key": key})


@every_route
def test_keys_tiers_and_tenants(keyed, route):
    refused = post(keyed, f"/flex{route}", body_for(route), key="wrong")
    assert refused.status == 401 and (refused.json().get("type") == "error") == (route == MESSAGES)
    before = keyed.metric("camshaft:tenant_generation_tokens_total", tenant="key:2")
    model = "claude-any:flex" if route == MESSAGES else "tiny:flex"
    for path, fields, priority in (
        (f"/flex{route}", {}, 10),
        (route, {"model": model}, 10),
        (route, {"service_tier": "fast"}, -10),
    ):
        answer = post(keyed, path, body_for(route, max_tokens=1, **fields), key="two")
        assert answer.json()["metrics"]["priority"] == priority
    assert keyed.metric("camshaft:tenant_generation_tokens_total", tenant="key:2") == before + 3


def test_a_stored_response_belongs_to_its_key(keyed):
    id = post(keyed, RESPONSES, {"input": "Hi", "max_output_tokens": 1}).json()["id"]
    follow_up = {"input": "Hi", "max_output_tokens": 1, "previous_response_id": id}
    for key, status in (("two", 404), ("one", 200)):
        assert post(keyed, RESPONSES, follow_up, key).status == status
        for method in ("GET", "DELETE"):
            answer = keyed.request(f"{RESPONSES}/{id}", None, {"x-api-key": key}, method)
            assert answer.status == status


def test_a_full_store_drops_the_oldest_of_whoever_holds_most():
    async def kept():
        store = MemoryStore(max_bytes=3 * StoredResponse("", b"", b"").size)
        await store.put("modest", StoredResponse("m", b"", b""))
        for id in "abc":
            await store.put("greedy", StoredResponse(id, b"", b""))
            await store.get("greedy", ["a"])
        return {*await store.get("modest", "m"), *await store.get("greedy", "abc")}

    assert asyncio.run(kept()) == set("mac")


def test_streams_go_on_unchanged_after_a_crash(keyed):
    def read(route, crashes):
        fields = {"seed": 1, "ignore_eos": True, "bad_words": ["a"], "stream": True}
        body = json.dumps(body_for(route, max_tokens=1500, **fields)).encode()
        with urlopen(Request(keyed.url + route, body, {"x-api-key": "one"})) as stream:
            stream.readline()
            if crashes:
                psutil.Process(keyed.process.pid).children(recursive=True)[-1].kill()
            lines = [line for line in stream if line.startswith(b"data: ")]
        deltas = [json.loads(line[6:]).get("delta", "") for line in lines]
        return "".join(each if isinstance(each, str) else each.get("text", "") for each in deltas)

    for route in (RESPONSES, MESSAGES):
        assert read(route, crashes=True) == read(route, crashes=False) != ""
    assert keyed.metric("camshaft:engine_restarts_total") == 2


def test_heartbeats_late_errors_and_aborts(slow_model):
    with Server(slow_model, "--max-num-seqs", 1) as server:
        for route in (RESPONSES, MESSAGES):
            endless = body_for(
                route, max_tokens=ENDLESS["max_tokens"], ignore_eos=True, stream=True
            )
            with server.begin(route, **endless):
                server.wait_for_load(running=1)
                waiting = server.begin(route, **endless, queue_timeout=1.3)
                events = read_answer(waiting).named_events()
            server.wait_until_idle()
            expected = ["response.created", "response.in_progress", "response.failed", "error"]
            kinds = [event["type"] for event in events]
            assert kinds == (expected if route == RESPONSES else ["message_start", "error"])
            assert "queue_timeout" in json.dumps(events[-1])


@every_route
def test_request_id_cache_salt_and_bad_words(agent_server, route):
    def ask(**fields):
        return agent_server.request(route, body_for(route, history, temperature=0, **fields))

    history = [{"role": "user", "content": f"{uuid.uuid4()}."}]
    assert ask(request_id="mine").headers["x-request-id"] == "mine"
    assert ask(request_id="a\nb").status == 400
    cached = [ask(cache_salt=salt).json()["metrics"]["cached_tokens"] for salt in "aba"]
    assert cached[:2] == [0, 0] and cached[2] > 0
    assert b" ends" in ask().body and b" ends" not in ask(bad_words=["ends"]).body
