"""Requests with adapters keep the promises, beside each other and beside the base model."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import camshaft
from camshaft import LLM, ConfigError, InvalidRequestError, LoRARequest, ModelError, SamplingParams
from tests.support import batches
from tests.support.adapters import save_adapter
from tests.support.models import FAMILIES, edit_json, save_tiny_model
from tests.support.processes import CAMSHAFT, engine_processes, run
from tests.support.servers import Server, until
from tests.test_one_answer import answers

PROMPT = list(range(3, 250)) * 2
PARAMS = SamplingParams(seed=0, max_tokens=20, ignore_eos=True, logprobs=2)
GREEDY = {"prompt": "Hello", "temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def folders(slow_model, tmp_path_factory):
    """Adapters of unlike ranks and targets."""
    options = [{}, {"r": 17}, {"target_modules": ["v_proj", "down_proj"]}, {"r": 1}]
    folders = [tmp_path_factory.mktemp("adapter") for _ in options]
    for seed, (folder, its) in enumerate(zip(folders, options, strict=True)):
        save_adapter(slow_model, folder, seed, **its)
    return folders


@pytest.fixture(scope="module")
def loras(folders):
    return [None, *(LoRARequest("same name", 1, folder) for folder in folders)]


def run_all(llm, loras, times=1, **options):
    return llm.generate([PROMPT] * 5 * times, PARAMS, lora_request=loras * times, **options)


def alone(model, loras, **settings):
    with LLM(model, max_num_seqs=1, enable_prefix_caching=False, spec_tokens=0, **settings) as llm:
        before = answers(llm.generate([PROMPT], PARAMS))
        found = answers(run_all(llm, loras))
    assert found[:1] == before and all(found.count(each) == 1 for each in found)
    return found


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}], ids=str)
def test_together_cached_paused_and_after_a_kill(slow_model, loras, settings):
    expected, known = alone(slow_model, loras, **settings), psutil.Process().children()
    with LLM(slow_model, max_num_seqs=4, **settings) as llm, ThreadPoolExecutor() as threads:
        first, again = run_all(llm, loras), run_all(llm, loras)
        assert answers(first) == answers(again) == expected
        assert [each.num_cached_tokens for each in first + again] == [0] * 5 + [480] * 5
        bulk = threads.submit(run_all, llm, loras, 8, priority=10)
        assert answers(run_all(llm, loras)) == expected
        engine_processes(os.getpid(), known)[-1].kill()
        assert answers(run_all(llm, loras)) == expected and answers(bulk.result()) == expected * 8


@pytest.mark.usefixtures("steady_clock")
def test_chunked_with_a_draft_model(slow_model, loras):
    settings = {"max_num_batched_tokens": 29, "num_threads": 3, "steps_in_flight": 2}
    with LLM(slow_model, speculative_config={"model": slow_model}, **settings) as llm:
        results = run_all(llm, loras)
    assert answers(results) == alone(slow_model, loras)
    assert sum(each.metrics.draft_tokens for each in results[1:])


@pytest.mark.long
@pytest.mark.usefixtures("steady_clock")
def test_from_the_disk(slow_model, loras, kv_folder):
    expected = alone(slow_model, loras)

    def read_by_a_new_engine():
        with LLM(slow_model, kv_disk_bytes=1 << 30) as llm:
            results = run_all(llm, loras)
            assert answers(results) == expected
            llm.generate([PROMPT[::-1]], SamplingParams(max_tokens=300, ignore_eos=True))
        return all(each.num_cached_tokens for each in results)

    assert not read_by_a_new_engine()
    until(read_by_a_new_engine)


def test_a_live_request_keeps_its_adapter_through_an_overwrite_and_a_kill(
    slow_model, folders, tmp_path
):
    known, folder = psutil.Process().children(), shutil.copytree(folders[0], tmp_path / "adapter")
    long = SamplingParams(seed=0, max_tokens=3000, ignore_eos=True)
    with LLM(slow_model) as llm:
        old, new = llm.generate(
            [PROMPT] * 2, long, lora_request=[LoRARequest("a", 1, each) for each in folders[:2]]
        )
        stream = llm.stream(PROMPT, long, lora_request=LoRARequest("a", 1, folder))
        deltas = [next(stream)]
        shutil.copytree(folders[1], folder, dirs_exist_ok=True)
        engine_processes(os.getpid(), known)[-1].kill()
        tokens = [token for delta in [*deltas, *stream] for token in delta.outputs[0].token_ids]
        assert tokens == old.outputs[0].token_ids
        assert (
            llm.generate([PROMPT], long, lora_request=LoRARequest("a", 1, folder))[0].outputs
            == new.outputs
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 4}, "shapes"),
        ({"rank_pattern": {"(": 2}}, "can't be read"),
        ("embed_tokens", "embeddings or the head"),
        ("lm_head", "embeddings or the head"),
        ("other names", "matches no matrix"),
        ("truncated", "incomplete"),
        ("pickle", "safe_serialization"),
        ("no config", "adapter_config.json"),
    ],
    ids=str,
)
def test_refusals(llm, tiny_model, folders, change, cause, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "adapter")
    weights = folder / "adapter_model.safetensors"
    if isinstance(change, dict):
        edit_json(folder / "adapter_config.json", **change)
    elif change == "other names":
        weights.write_bytes(weights.read_bytes().replace(b".layers.", b".blocks."))
    elif change == "truncated":
        weights.write_bytes(weights.read_bytes()[:-9])
    elif change in ("pickle", "no config"):
        (weights if change == "pickle" else folder / "adapter_config.json").unlink()
    else:
        save_adapter(tiny_model, folder, target_modules=["q_proj", change])
    with pytest.raises(InvalidRequestError, match=cause):
        llm.generate("Hi", lora_request=LoRARequest("a", 1, folder))


def test_experts_as_targets_are_refused(tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe", **FAMILIES["qwen3_moe"])
    save_adapter(model, tmp_path / "adapter", target_parameters=["experts.down_proj"])
    with pytest.raises(ModelError, match="target_parameters"):
        LLM(model, lora_modules=[f"a={tmp_path / 'adapter'}"])
    with pytest.raises(ConfigError, match="NAME=PATH"):
        LLM(model, lora_modules=["a"])


def test_an_adapter_as_the_model(slow_model, folders, loras):
    with LLM(folders[1]) as llm:
        assert answers(llm.generate([PROMPT], PARAMS)) == alone(slow_model, loras)[2:3]


def text(server, model, **fields):
    answer = server.complete(model=model, **GREEDY | fields)
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0]["text"]


@pytest.fixture(scope="module")
def texts(slow_model, loras):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    with LLM(slow_model) as llm:
        found = [r.outputs[0].text for r in llm.generate(["Hello"] * 5, params, lora_request=loras)]
    assert len(set(found)) == 5
    return found


def camshaft_command(server, *words):
    done = run(CAMSHAFT, *words, "--name", server.name)
    assert done.returncode == 0, done.stderr


def test_a_daemon_serves_adapters_by_name(slow_model, folders, texts):
    modules = f"a={folders[0]}", f'{{"name": "b", "path": "{folders[1]}"}}'
    flags = (
        "--served-model-name",
        "base",
        "--enable-lora",
        "--max-loras",
        1,
        "--lora-modules",
        *modules,
    )
    with Server(slow_model, *flags) as server:
        assert [text(server, name) for name in ("base", "a", "b:flex", "")] == [
            *texts[:3],
            texts[0],
        ]
        listed = server.request("/v1/models").json()["data"]
        assert [(m["id"], m["parent"]) for m in listed] == [
            ("base", None),
            ("a", "base"),
            ("b", "base"),
        ]
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        with camshaft.connect(server.name, model="a") as llm:
            loras = [None, LoRARequest("b"), LoRARequest("new", 1, folders[2])]
            results = llm.generate(["Hello"] * 3, params, lora_request=loras)
            assert [each.outputs[0].text for each in results] == texts[1:4]

        camshaft_command(server, "load", f"a={folders[3]}")
        camshaft_command(server, "unload", "b")
        assert text(server, "a") == texts[4] and server.complete(model="b", **GREEDY).status == 404
        assert (
            "name of a model"
            in run(CAMSHAFT, "load", f"base={folders[0]}", "--name", server.name).stderr
        )
        assert server.request("/v1/load_lora_adapter", {"lora_name": "c"}).status == 404


def test_vllms_routes_among_several_models(slow_model, embedder, folders, texts):
    with Server(slow_model, embedder, "--allow-runtime-lora-updating") as server:

        def load(folder, **fields):
            body = {"lora_name": "a", "lora_path": str(folder), **fields}
            return server.request("/v1/load_lora_adapter", body)

        assert b"--base" in load(folders[0]).body
        assert b"matches no matrix" in load(folders[0], base_model_name=str(embedder)).body
        assert load(folders[0], base_model_name=str(slow_model)).status == 200
        assert load(folders[1]).status == 400 and text(server, "a") == texts[1]
        assert load(folders[1], load_inplace=True).status == 200
        camshaft_command(server, "unload", slow_model)
        assert text(server, "a") == texts[2]
        statuses = [
            server.request("/v1/unload_lora_adapter", {"lora_name": "a"}).status for _ in "12"
        ]
        assert statuses == [200, 404]


def test_stored_work_keeps_its_adapter_and_waits_for_it_after_a_restart(
    slow_model, folders, texts, tmp_path
):
    flags = "--max-num-seqs", 1, "--state-dir", tmp_path, "--shutdown-timeout", 0
    lines = [batches.line(number, model="a", **GREEDY) for number in range(20)]

    def hold_up(server):
        blocker = server.begin(prompt="x", max_tokens=100_000, ignore_eos=True, stream=True)
        until(lambda: server.metric("vllm:num_requests_running"))
        return blocker

    def texts_of(server, batch):
        return {choice["text"] for _, [choice] in batches.answers(server.openai, batch)}

    def respond(server, **fields):
        return server.openai.responses.create(
            model="a", input="Hi", temperature=0, max_output_tokens=16, **fields
        )

    with Server(slow_model, *flags, "--lora-modules", f"a={folders[0]}") as server:
        with hold_up(server):
            batch = batches.submit(server.openai, lines)
            camshaft_command(server, "load", f"a={folders[1]}")
        assert texts_of(server, batch) == {texts[1]}
        expected = respond(server).output_text
        blocker = hold_up(server)
        batch = batches.submit(server.openai, lines)
        id = respond(server, background=True, service_tier="flex").id
    blocker.close()

    with Server(slow_model, *flags, "--lora-modules", f"a={folders[0]}") as server:
        waiting = batches.wait_for(server.openai, batch, lambda batch: batch.errors)
        assert "adapter named 'a'" in waiting.errors.data[0].message
        assert "adapter named 'a'" in server.openai.responses.retrieve(id).error.message
        assert texts_of(server, batches.submit(server.openai, lines)) == {texts[1]}
        camshaft_command(server, "load", f"a={folders[1]}")
        assert texts_of(server, batch) == {texts[2]}
        until(lambda: server.openai.responses.retrieve(id).status not in ("queued", "in_progress"))
        assert server.openai.responses.retrieve(id).output_text == expected
