"""A tiny model generates through the CUDA back end, in real processes or in this one."""

import json
import random
import sys

import pytest
import torch

from camshaft import LLM, ConfigError, SamplingParams
from camshaft.engine_core.scheduling.disk import reads, writes
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.protocol.messages import AddRequest, Sampling
from tests.gpu.compile_kernels import innermost_loops
from tests.support.gguf_models import save_quantized_model
from tests.support.models import CHECKPOINTS, FAMILIES, TINY_SHAPE
from tests.support.processes import CHECKOUT, run
from tests.support.random_checkpoints import (
    assert_matches_reference_back_end,
    save_random_model,
    start_runner,
)

GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=2, prompt_logprobs=1)
SMALL = {"backend": "cuda", "dtype": "float32", "max_num_seqs": 4, "max_model_len": 64}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("random"))


def prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(261) for _ in range(length)] for length in lengths]


def check(model, lengths=(1, 7, 18), **settings):
    with LLM(model, **SMALL | settings) as llm:
        results = llm.generate(prompts(*lengths), GREEDY)
    for result in results:
        assert_matches_reference_back_end(result, model, tolerance=1e-3)
    return results


def test_three_requests_in_a_bucket_of_four(device, tmp_path):
    model = save_random_model(tmp_path, **CHECKPOINTS["float16, tied, biases, one KV head"])
    check(model, device=device, max_num_batched_tokens=16)


@pytest.mark.long
@pytest.mark.usefixtures("steady_clock")
def test_with_a_draft_model(device, model, tmp_path):
    speculation = {"model": save_random_model(tmp_path, blur=0.3), "num_speculative_tokens": 2}
    results = check(model, (5, 9), device=device, speculative_config=speculation)
    assert sum(result.metrics.accepted_draft_tokens for result in results) > 0


@pytest.mark.long
@pytest.mark.usefixtures("steady_clock")
def test_recurrent_states_through_chunks_drafts_padding_and_snapshots(device, tmp_path):
    layers = {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    family = {"family": "qwen3_5_text", **FAMILIES["qwen3_5_text"] | layers}
    model = save_random_model(tmp_path / "model", **family)
    draft = save_random_model(tmp_path / "draft", blur=0.3, **family)
    check(model, (1, 2, 3), device=device)
    speculation = {"model": draft, "num_speculative_tokens": 2}
    settings = {"device": device, "speculative_config": speculation, "max_num_batched_tokens": 20}
    with LLM(model, **SMALL | settings) as llm:
        [first] = llm.generate(prompts(33), GREEDY)
        [again] = llm.generate(prompts(33), SamplingParams(temperature=0, max_tokens=2, logprobs=0))
    assert_matches_reference_back_end(first, model, tolerance=1e-3)
    assert first.metrics.accepted_draft_tokens > 0 and again.num_cached_tokens == 16
    token, [ours], [expected] = first.outputs[0].token_ids[0], again.outputs, first.outputs
    assert ours.logprobs[0][token].logprob == pytest.approx(
        expected.logprobs[0][token].logprob, abs=1e-3
    )


@pytest.mark.long
def test_two_ranks(device, model):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    check(model, (5,), device=device, tensor_parallel_size=2)


@pytest.mark.long
def test_running_ahead_and_copying_back_from_the_host(device, model):
    """Each step is launched before the last is collected, so its tokens come from the device."""
    settings = {"max_model_len": 48, "num_gpu_blocks_override": 3, "kv_offloading_size": 0.001}
    runner = start_runner(model, device=device, **SMALL | settings)
    scheduler, inputs = Scheduler(runner.backend.config, runner.ready), prompts(20, 40)
    style = {"seed": 5, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2}
    task = Sampling(max_tokens=6, **style)
    late = [AddRequest(1, inputs[1], task, priority=-1)]  # it needs every block
    scheduler.add(AddRequest(0, inputs[0], task), now=0)
    running, found, copies, rows = [], [[], []], [], 0
    while scheduler.requests:
        while len(running) < 2 and (plan := scheduler.plan(now=0)):
            running.append(runner.launch(plan.step))
            copies, rows = copies + plan.step.copies, rows + sum(plan.step.num_tokens)
        for output in scheduler.commit(runner.collect(running.pop(0))):
            found[output.id] += output.token_ids
        if late:
            scheduler.add(late.pop(), now=0)
    with LLM(model, backend="reference") as llm:
        expected = llm.generate(inputs, SamplingParams(max_tokens=6, ignore_eos=True, **style))
    assert found == [result.outputs[0].token_ids for result in expected]
    assert [copy.to_host for copy in copies] == [True, False]
    assert rows < 20 + 40 + 2 * 6 + 8  # the block that went to the host wasn't computed again


@pytest.mark.long
def test_blocks_and_a_snapshot_come_back_from_the_disk(device, tmp_path, monkeypatch):
    monkeypatch.setattr(reads, "MIN_TOKENS", 16)
    monkeypatch.setattr(writes.DiskWrites, "_is_costly", lambda self, tokens: True)
    monkeypatch.setattr(writes, "MIN_TOKENS", 16)
    layers = {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = save_random_model(tmp_path, family="qwen3_5_text", **FAMILIES["qwen3_5_text"] | layers)
    settings = SMALL | {"batch_invariant": True, "enforce_eager": True, "kv_disk_bytes": 1 << 30}
    task = Sampling(max_tokens=1, logprobs=2)
    outputs = []
    for _ in range(2):
        runner = start_runner(model, device=device, **settings)
        scheduler = Scheduler(runner.backend.config, runner.ready)
        scheduler.disk.commit(runner.disk.list_keys(), now=0)
        scheduler.add(AddRequest(0, prompts(34)[0], task), now=0)
        while scheduler.requests or scheduler.disk.writes:
            if plan := scheduler.plan(now=0):
                outputs += scheduler.commit(runner.collect(runner.launch(plan.step)))
            if transfer := scheduler.plan_transfer(now=0):
                scheduler.disk.commit(runner.disk.run(transfer), now=0)
    assert [output.stats.cached_tokens for output in outputs] == [0, 16]
    assert outputs[0].scores == outputs[1].scores


def test_dummy_weights_need_only_a_config(device, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_SHAPE | {"model_type": "llama"}))
    settings = SMALL | {"dtype": "auto"}
    with LLM(tmp_path, device=device, load_format="dummy", **settings) as llm:
        [result] = llm.generate("Hi", SamplingParams(max_tokens=3, logprobs=0))
    assert len(result.outputs[0].token_ids) == 3 and result.outputs[0].cumulative_logprob < 0


def test_a_missing_gpu_is_named(model):
    with pytest.raises(ConfigError, match="needed: 64"):
        LLM(model, device="cuda", tensor_parallel_size=64)


def test_float16_is_refused_for_a_family_that_overflows_it(device, tmp_path):
    model = save_random_model(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])
    with pytest.raises(ConfigError, match="can't run in float16, because its activations overflow"):
        LLM(model, backend="cuda", device=device, dtype="half")


@pytest.mark.long
def test_a_gguf_file_of_mixed_types(device, tmp_path):
    model = str(
        save_quantized_model(
            tmp_path / "model.gguf", ["Q6_K", "Q4_K", "Q4_K", "Q8_0"], is_small=True
        )
    )
    check(model, (3,), device=device)


@pytest.mark.long
def test_the_kernels_compile_for_the_gpu_with_the_least_shared_memory(monkeypatch):
    """A sample, with heads of 256 and the largest tiles. `make gpu-compile` does all."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    sample = "--gpus 86 --dtypes bfloat16 --types Q4_K --models qwen3.5-35b-a3b"
    done = run(sys.executable, "-m", "tests.gpu.compile_kernels", *sample.split(), cwd=CHECKOUT)
    assert done.returncode == 0, done.stderr
    kernels = "activate add_choices add_slices attend expand find_floors look_up merge_splits "
    kernels += "multiply multiply_by_sigmoid normalize normalize_and_gate prepare race recur "
    kernels += "rotate_and_store route save_inputs shrink"
    assert [line.split()[1] for line in done.stdout.splitlines()[2:]] == kernels.split()


def test_only_spills_in_an_innermost_loop_count():
    def code(*names):
        return "".join(f"  /*00a0*/ {name} ;\n" for name in names)

    def loop(number, body):
        return f".L_x_{number}:\n{body}{code(f'@P0 BRA `(.L_x_{number})')}"

    waiting = loop(3, code("SYNCS"))
    inner = loop(2, code("LDL R1, [R2]", *["FADD"] * 9) + waiting)
    [found] = innermost_loops(code("STL") + loop(1, code("STL") + inner))
    assert len(found) == 13 and "LDL" in found[0]
