"""Several real models in one daemon, or in one program."""

import asyncio
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import psutil
import pytest
import yaml

from camshaft import LLM, ModelError, QueueTimeoutError, SamplingParams, connect
from camshaft.config import build_config
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job, Urgency
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.protocol.messages import Pause
from tests.support import batches
from tests.support.models import save_tiny_model
from tests.support.processes import CAMSHAFT, ExitWatch, run
from tests.support.servers import ENDLESS, Server, read_answer, until
from tests.test_one_answer import answers

long = pytest.mark.long
PARAMS = SamplingParams(seed=1, max_tokens=8, logprobs=1, ignore_eos=True)
FOREVER = SamplingParams(seed=1, max_tokens=None, ignore_eos=True)


def serve(folder, models, *flags, **options):
    """`models` maps each name to a model, or to its entry in the config file."""
    entries = [
        {"served-model-name": name} | (each if isinstance(each, dict) else {"model": str(each)})
        for name, each in models.items()
    ]
    (path := folder / "models.yaml").write_text(yaml.safe_dump({"models": entries}))
    return Server(f"--config={path}", "--shutdown-timeout", 0, *flags, **options)


def states(server):
    status = json.loads(run(CAMSHAFT, "status", "--json", "--name", server.name).stdout)
    return {each["name"]: each for each in status["models"]}


def generated(server, model):
    return server.metric("vllm:generation_tokens_total", model_name=model)


def wait_for_tokens(server, model, count=20):
    before = generated(server, model)
    until(lambda: generated(server, model) >= before + count)


@pytest.fixture(scope="module")
def three(tmp_path_factory, tiny_model, embedder, reranker):
    models = {"embedder": embedder, "reranker": reranker, "missing": "/no/such/model"}
    models["chat"] = {"model": str(tiny_model), "max-model-len": "2K"}
    flags = "--auto-truncate", "--max-model-len", 3000, "--speculative-config", "{}"
    with serve(tmp_path_factory.mktemp("three"), models, *flags) as server:
        yield server


def test_a_request_that_names_no_model_gets_the_first_for_its_task(three):
    def model_of(route, **body):
        return three.request(route, body).json()["model"]

    hello = [{"role": "user", "content": "Hi"}]
    assert model_of("/v1/completions", prompt="a") == "chat"
    assert model_of("/v1/messages", model="claude-x", messages=hello, max_tokens=1) == "chat"
    assert model_of("/v1/embeddings", input="a" * 5000) == "embedder"  # the flag fits it
    assert model_of("/v1/rerank", query="a", documents=["b"]) == "reranker"
    assert model_of("/v1/rerank", query="a", documents=["b"], model="embedder:flex")
    assert "embedding model" in three.complete(prompt="a", model="embedder").body.decode()
    listed = {each.id: each.max_model_len for each in three.openai.models.list()}
    assert list(listed) == ["embedder", "reranker", "chat"] and listed["chat"] == 2048


def test_a_model_that_cannot_load_fails_alone(three):
    assert "missing can't be served" in three.log
    refusal = three.complete(prompt="a", model="missing")
    assert refusal.status == 500 and b"/no/such/model" in refusal.body
    queries = "", "?model=chat", "?model=missing", "?model=other"
    assert [three.request(f"/health{each}").status for each in queries] == [200, 200, 503, 404]


def test_connect_gives_the_same_bits_as_a_lone_engine(three, llm):
    with connect(three.name) as any_model, connect(three.name, model="embedder") as embedding:
        assert answers(any_model.generate("Hi", PARAMS)) == answers(llm.generate("Hi", PARAMS))
        assert any_model.embed("a")[0].outputs == embedding.embed("a")[0].outputs
    with pytest.raises(ModelError, match="not served here"):
        connect(three.name, model="other")


def test_the_commands_the_metrics_and_the_log_know_the_models(three):
    def camshaft(*words):
        done = run(CAMSHAFT, *words, "--name", three.name)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def is_loaded():
        return three.metric("camshaft:model_loaded", model_name="chat")

    children = psutil.Process(three.process.pid).children
    before = len(children(recursive=True))
    assert camshaft("unload", "chat") == "chat: unloaded\n" and not is_loaded()
    assert len(children(recursive=True)) == before - 2
    daemons = {each["name"]: each for each in json.loads(run(CAMSHAFT, "ps", "--json").stdout)}
    found = [each["state"] for each in daemons[three.name]["models"]]
    assert found == ["ready", "ready", "failed", "unloaded"]
    assert three.url in run(CAMSHAFT, "ps").stdout

    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [17]}}}
    reply = three.complete(prompt="a", response_format=schema, request_id="grammar")
    assert reply.json()["choices"][0]["text"] == "17" and is_loaded()
    three.read_log_until('grammar.* model="chat"')
    assert json.loads(camshaft("load", "chat", "--json"))["loads"] == 2
    assert "reranker" in camshaft("top", "--once", "--interval", 0.1)


def test_two_llms_in_one_program_share_the_order_of_priority(slow_model, llm):
    with LLM(slow_model) as urgent:
        stream = urgent.stream("a", FOREVER, priority=-1)
        next(stream)
        with pytest.raises(QueueTimeoutError):
            llm.generate("a", PARAMS, queue_timeout=0.2)
        assert llm.generate("a", PARAMS, priority=-1)[0].finished  # an equal gets its turn
        assert llm.generate("a", PARAMS, priority=-2)[0].finished
        stream.close()
        assert llm.generate("a", PARAMS, priority=10)[0].finished


def test_a_turn_taken_for_a_request_that_never_comes_goes_back(slow_model, tiny_model):
    async def main():
        bulk, other = [
            await LocalEngine.open(build_config({"model": each}))
            for each in (slow_model, tiny_model)
        ]
        await bulk.submit(Job("a", TokenPrompt([5]), FOREVER, priority=10), ResultStream())
        other.turns.expect(Urgency(10))
        assert not bulk.turns.contender.pause
        other.turns.expect(Urgency(0))
        assert bulk.turns.contender.pause == Pause(interrupted_by=0)
        async with asyncio.timeout(10):
            while other.turns.contender.priority is not None:  # noqa: ASYNC110
                await asyncio.sleep(0)
        assert not bulk.turns.contender.pause
        await bulk.close()
        await other.close()

    asyncio.run(main())


@long
def test_a_frozen_or_killed_model_disturbs_no_other(tmp_path, slow_model):
    with serve(tmp_path, {"a": slow_model, "b": slow_model}) as server:
        run(CAMSHAFT, "unload", "b", "--name", server.name)
        core, worker = psutil.Process(server.process.pid).children(recursive=True)
        with server.begin(model="b", priority=10, **ENDLESS):
            wait_for_tokens(server, "b")
            with server.begin(model="a", **ENDLESS):
                for process in (worker, core):
                    until(lambda: is_paused(server, "b", beside="a"))
                    process.suspend()
                    before = generated(server, "b")
                    until(lambda before=before: generated(server, "b") > before + 20, seconds=20)
                    process.resume()
                worker.kill()
                until(lambda: server.metric("camshaft:engine_restarts_total", model_name="a"))
                wait_for_tokens(server, "a")
        assert not server.metric("camshaft:engine_restarts_total", model_name="b")


def is_paused(server, model, beside):
    before = generated(server, model)
    wait_for_tokens(server, beside, 200)
    return generated(server, model) == before


@long
def test_with_room_for_one_an_urgent_model_goes_first_and_the_stream_goes_on(
    tmp_path, slow_model, tiny_model
):
    with (
        serve(tmp_path, {"a": slow_model, "b": tiny_model}, "--max-loaded-models", 1) as server,
        connect(server.name, model="a") as bulk,
    ):
        children = psutil.Process(server.process.pid).children
        stream = bulk.stream("Hi", FOREVER, priority=10)
        tokens = next(stream).outputs[0].token_ids
        old_processes = ExitWatch(children(recursive=True))
        timed_out = server.complete(model="b", prompt="a", priority=11, queue_timeout=0.1)
        assert timed_out.status == 503 and states(server)["a"]["loads"] == 1
        metrics = server.complete(model="b", prompt="a").json()["metrics"]
        assert metrics["queue_seconds"] > metrics["first_token_seconds"] / 2  # it counts the load
        assert old_processes.all_gone_within(0)
        wait_for_tokens(server, "a")
        tokens += [token for delta in islice(stream, 3) for token in delta.outputs[0].token_ids]
        stream.close()
        params = SamplingParams(seed=1, max_tokens=len(tokens), ignore_eos=True)
        assert bulk.generate("Hi", params)[0].outputs[0].token_ids == tokens
        assert [states(server)["a"][name] for name in ("loads", "restarts")] == [2, 0]


@long
def test_bulk_work_is_grouped_by_model_and_a_batch_remembers_its_models(tmp_path, tiny_model):
    other = save_tiny_model(tmp_path / "other", num_hidden_layers=1)
    flags = "--max-loaded-models", 1, "--state-dir", tmp_path / "state", "--disable-log-requests"
    bodies = [
        {"model": "ab"[n % 2], "prompt": f"{n}", "seed": n, "max_tokens": 6, "ignore_eos": True}
        for n in range(200)
    ]
    with serve(tmp_path, {"a": tiny_model, "b": other}, *flags) as server:
        sockets = [server.begin(priority=10, **body) for body in bodies]
        expected = [read_answer(each).json()["choices"][0]["text"] for each in sockets]
        lines = [batches.line(n, **body) for n, body in enumerate(bodies)]
        done = batches.wait_for(server.openai, batches.submit(server.openai, lines))
        records = batches.records(server.openai, done.output_file_id)
        assert [each["response"]["body"]["choices"][0]["text"] for each in records] == expected
        assert server.metric("camshaft:model_loads_total") <= 5

        lines = [batches.line(n, model="b", max_tokens=2000, ignore_eos=True) for n in range(2000)]
        batch = batches.submit(server.openai, lines)
        wait_for_tokens(server, "b")
        # At the batch's own priority it would get the next free slot, and might finish.
        response = server.openai.responses.create(
            model="b", input="a", background=True, extra_body={"priority": 20}
        )
    with serve(tmp_path, {"a": other, "b": tiny_model}, *flags) as server:
        waiting = batches.wait_for(server.openai, batch, lambda batch: batch.errors)
        assert waiting.model == "b" and "other weights" in waiting.errors.data[0].message
        until(lambda: server.openai.responses.retrieve(response.id).error)
    with serve(tmp_path, {"b": other}, *flags) as server:
        wait_for_tokens(server, "b")
        assert not server.openai.batches.retrieve(batch.id).errors


@long
def test_a_cache_that_shrinks_for_a_newcomer_changes_no_answer(tmp_path):
    wide = {"num_key_value_heads": 6, "head_dim": 128, "max_position_embeddings": 2048}
    model = save_tiny_model(tmp_path / "wide", **wide)  # a full request's KV takes 13 MB
    prompts = [[3 + n] * 1500 for n in range(12)]
    params = SamplingParams(seed=1, max_tokens=500, ignore_eos=True, logprobs=0)
    with (
        serve(tmp_path, {"a": model, "b": model}, "--max-memory-bytes", "700M") as server,
        connect(server.name, model="a") as bulk,
        ThreadPoolExecutor() as threads,
    ):
        run(CAMSHAFT, "unload", "b", "--name", server.name)
        expected = answers(bulk.generate(prompts, params, use_tqdm=False))
        running = threads.submit(bulk.generate, prompts, params, priority=10, use_tqdm=False)
        wait_for_tokens(server, "a", 200)
        assert server.complete(model="b", prompt="a").status == 200
        assert answers(running.result()) == expected
        found = states(server)
        assert found["a"]["loads"] == 1 and server.metric("vllm:num_preemptions_total")
        assert found["a"]["allowed_bytes"] + found["b"]["allowed_bytes"] <= 700 << 20


@long
def test_a_model_whose_weights_are_damaged_fails_its_requests_with_the_cause(tmp_path, tiny_model):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 5000)
    with serve(tmp_path, {"a": tiny_model, "b": broken}, "--max-loaded-models", 1) as server:
        for fields in ({}, {"response_format": {"type": "json_object"}}):
            with pytest.raises(openai.InternalServerError, match=r"b has failed.*safetensors"):
                server.openai.completions.create(model="b", prompt="a", extra_body=fields)
        assert states(server)["b"]["state"] == "failed"
        assert server.complete(model="a", prompt="a").status == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
