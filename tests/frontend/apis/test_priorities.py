"""Priority through every entry point, on real processes."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from camshaft import (
    LLM,
    AsyncLLM,
    ConfigError,
    OverloadedError,
    QueueTimeoutError,
    SamplingParams,
    connect,
)
from camshaft.engine_core.engine import MAX_UNREAD_STEPS
from camshaft.frontend.apis.keys import read_key_file, read_keys
from camshaft.frontend.engine.live_requests import Observer
from camshaft.frontend.requests.prompts import parse_prompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.service.result_stream import ResultStream
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import ENDLESS, Server, read_answer, until

FOREVER = SamplingParams(max_tokens=None, ignore_eos=True)
KEYS = """
[nightly]
key = "bulk"
default_priority = 10

[website]
key = "chat"
default_priority = 0
most_urgent_priority = -5
"""


@pytest.fixture(scope="module")
def one_slot(slow_model):
    with Server(slow_model, "--max-num-seqs", 1, "--max-waiting-requests", 3) as running:
        yield running


def test_case_21_every_entry_point_gets_past_a_request_that_never_ends(one_slot):
    """None of these would return if its priority didn't reach the engine core."""
    pair, chat = SamplingParams(n=2, max_tokens=4), [{"role": "user", "content": "a"}]
    line = json.dumps({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", "n": 2}})
    name = "--name", one_slot.name

    async def asynchronously():
        async with AsyncLLM.connect(one_slot.name) as llm:
            return [result async for result in llm.generate("a", pair, priority=-1)][-1]

    with one_slot.begin(**ENDLESS), connect(one_slot.name) as llm:
        one_slot.wait_for_load(running=1)
        assert len(llm.generate("a", pair, priority=-1)[0].outputs) == 2
        assert len(llm.chat(chat, pair, priority=-1)[0].outputs) == 2
        assert list(llm.stream("a", pair, priority=-1))[-1].finished
        assert asyncio.run(asynchronously()).finished
        assert len(one_slot.complete(prompt="a", n=2, priority=-1).json()["choices"]) == 2
        assert one_slot.complete(prompt="a", service_tier="priority").status == 200
        body, header = {"messages": chat, "max_tokens": 4, "priority": 9}, {"X-Vllm-Priority": "-1"}
        assert one_slot.request("/v1/chat/completions", body, header).status == 200
        assert (
            run(CAMSHAFT, "generate", "a", "--max-tokens", 4, "--priority", -1, *name).returncode
            == 0
        )
        batch = run(
            CAMSHAFT, "run-batch", "-i", "-", "-o", "-", "--priority", -1, *name, input=line
        )
        assert '"status_code":200' in batch.stdout
    one_slot.wait_until_idle()


def test_a_paused_request_whose_socket_closes_is_freed(one_slot):
    with one_slot.begin(**ENDLESS, priority=10) as paused:
        one_slot.wait_for_load(running=1)
        with one_slot.begin(**ENDLESS):
            one_slot.wait_for_load(running=1, waiting=1)
            paused.close()
            one_slot.wait_for_load(running=1, waiting=0)
    one_slot.wait_until_idle()


def test_shedding_and_timeouts_over_http(one_slot):
    with one_slot.begin(**ENDLESS):
        one_slot.wait_for_load(running=1)
        late = one_slot.complete(prompt="a", queue_timeout=0.01)
        assert late.status == 503 and "queue_timeout" in late.json()["error"]["message"]
        bulk = one_slot.begin(prompt="a", n=3, priority=10)
        one_slot.wait_for_load(running=1, waiting=3)
        assert one_slot.complete(prompt="a", priority=-1).status == 200
        shed = read_answer(bulk)
        assert shed.status == 503 and 1 <= int(shed.headers["Retry-After"]) <= 60
        assert "more urgent request" in shed.json()["error"]["message"]
    one_slot.wait_until_idle()


@pytest.mark.parametrize("embedded", [True, False])
def test_set_priority_timeouts_and_shedding_in_python(slow_model, one_slot, embedded):
    settings = {"max_num_seqs": 1, "max_waiting_requests": 3}
    with LLM(slow_model, **settings) if embedded else connect(one_slot.name) as llm:
        hog = llm.stream("a", FOREVER, request_id="hog")
        next(hog)
        with pytest.raises(QueueTimeoutError):
            llm.generate("a", queue_timeout=0.01)
        llm.set_priority("hog", 1)
        llm.set_priority("unknown", 1)
        assert llm.generate("a", queue_timeout=60)[0].finished
        assert any(delta.metrics.preemptions == 1 for delta in hog)
        next(second_hog := llm.stream("a", FOREVER))
        llm.generate("a", SamplingParams(n=3), priority=-1)  # one too many for the queue
        second_hog.close()
        with pytest.raises(OverloadedError, match="more urgent"):
            list(hog)


def test_a_frontend_that_falls_behind_lets_little_pile_up_before_an_urgent_token(slow_model, llm):
    read = []

    class Reader(Observer):
        def on_tokens(self, job, count, seconds, are_first):
            read.append(job.priority)

    async def fall_behind_and_cut_in(engine):
        llm.generate("blocks this loop", SamplingParams(max_tokens=1000, ignore_eos=True))
        read.clear()
        stream = ResultStream()
        await engine.submit(Job("urgent", parse_prompt([1]), SamplingParams(), 0, None), stream)
        await stream.get()

    with LLM(slow_model, max_num_seqs=1) as behind:
        behind._session.service.observer = Reader()
        next(bulk := behind.stream("a", FOREVER, priority=10))
        behind._session.loop.call(lambda: fall_behind_and_cut_in(behind._session.service))
        assert 0 < read.index(0) <= MAX_UNREAD_STEPS
        tokens = accumulate(len(delta.outputs[0].token_ids) for delta in bulk)
        assert any(count > 10 * MAX_UNREAD_STEPS for count in tokens)  # and it goes on


def test_another_client_or_user_gets_the_next_free_slot(slow_model):
    """The flood's later requests never end, so the newcomer returns only if it goes before them."""
    with Server(slow_model, "--max-num-seqs", 1) as server, connect(server.name) as llm:

        def goes_before_the_flood(ask):
            with server.begin(**ENDLESS) as running, ThreadPoolExecutor() as threads:
                server.wait_for_load(running=1)
                with server.begin(**ENDLESS, n=5):
                    server.wait_for_load(running=1, waiting=5)
                    answer = threads.submit(ask)
                    server.wait_for_load(running=1, waiting=6)
                    before = server.metric("vllm:generation_tokens_total")
                    until(lambda: server.metric("vllm:generation_tokens_total") > before + 40)
                    running.close()
                    assert answer.result(timeout=30)
            server.wait_until_idle()

        goes_before_the_flood(lambda: llm.generate("a"))
        goes_before_the_flood(lambda: server.complete(prompt="a", user="Ada").status == 200)
        goes_before_the_flood(
            lambda: server.complete(prompt="a", safety_identifier="x").status == 200
        )
        assert server.metric("camshaft:tenant_prompt_tokens_total", tenant="client:1") == 1


def test_a_name_that_holds_a_key_is_no_label(tmp_path):
    (tmp_path / "keys.toml").write_text('[for-s3cret]\nkey = "s3cret"')
    assert read_key_file(tmp_path / "keys.toml")["s3cret"].tenant == "key:file-1"


@pytest.mark.parametrize(
    ("plain", "named", "tenants"),
    [
        (["kp"], {"1": "ka", "2": "kb"}, ["1", "file-1", "2"]),
        ([], {"1": "ka"}, ["1"]),
        (["ka"], {"1": "ka"}, ["1"]),
        ([], {"for-ka": "ka", "file-1": "kb"}, ["file-1_", "file-1"]),
        (
            ["kp"],
            {"file-2": "ka", "1": "kb", "file-2_": "kc"},
            ["1", "file-2", "file-2__", "file-2_"],
        ),
    ],
)
def test_no_two_keys_share_a_tenant_or_an_owner(tmp_path, plain, named, tenants):
    path = tmp_path / "keys.toml"
    path.write_text("".join(f'[{name}]\nkey = "{key}"\n' for name, key in named.items()))
    allowances = read_keys(plain, path).values()
    assert [each.tenant for each in allowances] == [f"key:{name}" for name in tenants]
    assert len({each.owner for each in allowances}) == len(tenants)


def test_a_key_sets_the_default_and_the_limit(tiny_model, tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS, encoding="utf-8-sig", newline="\r\n")
    flags = (
        "--api-key-file",
        tmp_path / "keys.toml",
        "--api-key",
        "root",
        "--service-tier",
        "flex",
        20,
        *("--served-model-name", "m", "m:default"),
    )
    with Server(tiny_model, *flags) as server:

        def priority(key, header=None, **body):
            headers = {"Authorization": f"Bearer {key}"} | (header or {})
            answer = server.request("/v1/completions", {"prompt": "a", **body}, headers).json()
            return (
                answer["metrics"]["priority"] if "metrics" in answer else answer["error"]["param"]
            )

        assert [priority(key) for key in ("bulk", "chat", "root")] == [10, 0, 0]
        assert [priority(key, priority=-99) for key in ("bulk", "chat", "root")] == [10, -5, -99]
        assert priority("bulk", {"X-Vllm-Priority": "0"}) == 10
        tiers = "priority", "default", "auto", "flex", "gold"
        assert [priority("bulk", service_tier=t) for t in tiers] == [10, 10, 10, 20, "service_tier"]
        assert priority("root", service_tier="priority") == -10
        assert server.metric("camshaft:generation_tokens_total", priority="-5") > 0

        def by_route(prefix, key="root", **body):
            headers = {"Authorization": f"Bearer {key}"}
            answer = server.request(f"{prefix}/v1/completions", {"prompt": "a", **body}, headers)
            return answer.json()["metrics"]["priority"] if answer.status == 200 else answer.status

        assert [by_route(prefix) for prefix in ("/flex", "/priority", "/gold")] == [20, -10, 404]
        assert [by_route("", model=f"m:{t}") for t in ("flex", "priority", "x")] == [20, -10, 404]
        assert by_route("/priority", model="m:flex") == by_route("/flex", service_tier="auto") == 20
        assert by_route("/flex", model="m:flex", service_tier="default") == 0
        assert by_route("/flex", priority=3) == 3 and by_route("", model="m:scale") == 0
        assert by_route("/priority", model="m:default") == -10  # a served name, not a tier
        assert by_route("/priority", key="bulk") == 10 and by_route("/flex", key="wrong") == 401
        assert server.request("/flex/health").status == 200

        tenants = {sample.labels.get("tenant") for sample in server.samples()} - {None}
        assert tenants == {"key:nightly", "key:website", "key:1"}
        assert server.metric("camshaft:tenant_prompt_tokens_total", tenant="key:website") == 2
        view = run(CAMSHAFT, "top", "--name", server.name, "--interval", 0.1).stdout
        assert "key:nightly" in view and "root" not in view


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no keys"),
        ("[a", "Can't read"),
        ('[a]\nkey = "s3cret"\ndefault_priorty = 1', "unknown field"),
        ('[a]\nkey = "s3cret"\ndefault_priority = 0\nmost_urgent_priority = 1', "more urgent"),
        ('[a]\nkey = "s3cret"\n[b]\nkey = "s3cret"', "same key"),
        ('[a]\nkey = "s3cret "', r"\$.key"),
    ],
)
def test_a_bad_key_file_is_refused_without_quoting_a_key(tmp_path, text, cause):
    (tmp_path / "keys.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause) as refusal:
        read_key_file(tmp_path / "keys.toml")
    assert "s3cret" not in str(refusal.value)
