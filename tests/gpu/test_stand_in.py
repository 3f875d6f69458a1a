"""The paths that only a GPU takes, under a strict stand-in: graphs, copies and the self-check."""

import logging
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.shapes import SHAPES
from camshaft import LLM, ConfigError, SamplingParams
from camshaft.config import EngineConfig, SpeculativeConfig
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.errors import KernelFaultError
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import AddRequest, Pooling, Sampling
from camshaft.protocol.self_checks import load_findings, records_folder
from camshaft.protocol.steps import Admission, Step
from camshaft.workers.backends.cuda import (
    backend,
    graphs,
    matrices,
    ops,
    rehearsal,
    sampler,
    self_check,
    steps,
    transfers,
)
from camshaft.workers.loop import create_runner
from camshaft.workers.ranks.communicator import Communicator
from tests.support.gguf_models import random_matrix, save_quantized_model
from tests.support.launch_only import launch_only
from tests.support.models import FAMILIES
from tests.support.processes import CHECKOUT
from tests.support.random_checkpoints import save_random_model, start_reference
from tests.support.sentence_models import ENCODER_SHAPE
from tests.support.stand_in_gpu import StandInGpu

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="it has a GPU")

# The interpreter's time goes by the number of layers, heads and rows.
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 16}
RECURRENT = FAMILIES["qwen3_5_moe_text"] | {"num_hidden_layers": 2, "num_experts": 3}
RECURRENT |= {"layer_types": ["linear_attention", "full_attention"], "num_experts_per_tok": 2}
RECURRENT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
SETTINGS = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 16}
PROMPTS = [5, 6, 7, 5, 6, 7, 5], [9, 8]
TASKS = [
    Sampling(max_tokens=4, logprobs=0, logit_bias={6: 3.0, 7: 3.0}),
    Sampling(3, 4, temperature=0.9, top_k=30, top_p=0.9, repetition_penalty=1.2, logprobs=0),
]


@pytest.fixture(autouse=True)
def no_records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def gpu():
    with StandInGpu() as stand_in:
        yield stand_in


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(backend.CudaBackend, "warm_up", lambda *_: None)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("dense"), num_hidden_layers=1, **SMALL)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return save_random_model(
        tmp_path_factory.mktemp("both"), "qwen3_5_moe_text", **RECURRENT | SMALL
    )


def start(model, **settings):
    settings = {"dtype": "float32", "kv_offloading_size": 0} | SETTINGS | settings
    config = EngineConfig(model=str(model), device="cuda", backend="cuda", **settings)
    with mock.patch("camshaft.frontend.model.loading.check_weights_fit"):
        found = find_model(config).start
    return create_runner(found, memoryview(bytearray(128)), Communicator())


def serve(runner, tasks=TASKS):
    """Run the prompts as the worker's loop does, a step ahead where it can."""
    scheduler = Scheduler(runner.backend.config, runner.ready)
    for number, (prompt, task) in enumerate(zip(PROMPTS, tasks, strict=True)):
        scheduler.add(AddRequest(number, prompt, task), now=0)
    running, results = [], [[], []]
    while scheduler.requests:
        can_launch = not running or (len(running) < 2 and runner.can_run_ahead_of(running[0]))
        if can_launch and (plan := scheduler.plan(now=0)):
            plan.step.is_eager = False  # the interpreter's steps are all long
            running.append(runner.launch(plan.step))
            continue
        result = runner.collect(running.pop(0))
        result.seconds = 0.01
        for output in scheduler.commit(result):
            logprobs = [score.logprob for score in output.scores or ()]
            vector = np.frombuffer(output.vector or b"", np.float32)
            pairs = zip(output.token_ids, logprobs, strict=True)
            results[output.id] += [*(value for pair in pairs for value in pair), *vector]
    return results[0] + results[1]


def right_answer(model, tasks=TASKS, **settings):
    return pytest.approx(serve(start_reference(model, **SETTINGS | settings), tasks), abs=1e-3)


@pytest.mark.usefixtures("unchecked")
def test_mixed_steps_are_graphs_and_the_host_waits_for_no_value(gpu, dense):
    runner = start(dense)
    gpu.launches.clear()
    gpu.waits = 0
    assert serve(runner) == right_answer(dense)
    assert "graph" in gpu.launches and "attend" not in gpu.launches and not gpu.waits


@pytest.mark.long
@pytest.mark.usefixtures("unchecked")
def test_steps_with_drafts_states_and_experts_are_graphs(gpu, recurrent):
    runner = start(recurrent, speculative_config=SpeculativeConfig(model=str(recurrent)))
    gpu.launches.clear()
    with mock.patch.object(runner, "collect", wraps=runner.collect) as collect:
        assert serve(runner) == right_answer(recurrent)
    assert any(any(call.args[0].step.num_drafts) for call in collect.call_args_list)
    assert "attend" not in gpu.launches


def bake_a_position_in(monkeypatch):
    """This is right in an eager step, and wherever a "graph" just calls `forward` again."""

    def forward(self, inputs):
        batch = getattr(self.plain, "batch", None)
        inputs["positions"][0] = int(batch.positions[0]) if batch else 0
        return right_forward(self, inputs)

    right_forward = steps.CudaSteps.forward
    monkeypatch.setattr(steps.CudaSteps, "forward", forward)


def reuse_one_pinned_buffer(monkeypatch):
    def pack(bundles, device):
        packed, places = right_pack(bundles, device)
        if "seed" in bundles[0]:  # the sampler's. Wrong inputs could crash the other kernels
            packed = buffers.setdefault(len(packed), packed).copy_(packed)
        return packed, places

    right_pack, buffers = transfers._pack, {}
    monkeypatch.setattr(transfers, "_pack", pack)


def read_without_waiting(monkeypatch):
    monkeypatch.setattr(transfers, "record_event", lambda device: torch.cpu.Event())


def forget_the_inputs(monkeypatch):
    monkeypatch.setattr(graphs, "overwrite", lambda *_: None)


@pytest.mark.parametrize(
    "damage", [bake_a_position_in, reuse_one_pinned_buffer, read_without_waiting, forget_the_inputs]
)
@pytest.mark.usefixtures("unchecked")
def test_the_stand_in_shows_faults_that_only_a_gpu_would(gpu, dense, damage, monkeypatch):
    expected = right_answer(dense)
    damage(monkeypatch)
    assert serve(start(dense)) != expected
    if damage in (bake_a_position_in, forget_the_inputs):
        assert serve(start(dense, enforce_eager=True)) == expected


def test_the_stand_in_refuses_what_cuda_would(gpu):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="both the host and the device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.sum()
    del x
    graph.replay()
    with pytest.raises(RuntimeError, match="freed"):
        torch.cuda.synchronize()


def findings():
    [record] = records_folder().iterdir()
    return load_findings(record)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_the_check_passes_and_is_remembered(gpu, dense, dtype):
    start(dense, dtype=dtype)
    assert not findings().failures
    kernels = {"normalize", "attend", "activate", "add_low_rank", "sampler"}
    assert findings().passed == {*kernels, "CUDA graphs"}
    with mock.patch.object(self_check._Check, "run") as check:
        start(dense, dtype=dtype)
        check.assert_not_called()
        with mock.patch.object(torch.cuda, "get_device_name", return_value="another card"):
            start(dense, dtype=dtype)
        check.assert_called_once()


class Damaged:
    """A kernel whose launches `damage` changes first."""

    def __init__(self, kernel, damage):
        self._kernel, self._damage = kernel, damage

    def __getitem__(self, grid):
        def launch(*arguments, **keywords):
            changed = self._damage(list(grid), keywords)
            self._kernel[tuple(changed or grid)](*arguments, **keywords)

        return launch


def skip_a_program(grid, keywords):
    return [max(grid[0] - 1, 1), *grid[1:]]


def refuse_to_compile(grid, keywords):
    raise RuntimeError("ptxas has failed")


@pytest.mark.parametrize(
    ("module", "kernel", "damage", "name"),
    [
        (ops.rowwise, "rotate_and_store", lambda grid, given: given.update(PAIRS=0), "attend"),
        pytest.param(ops.rowwise, "normalize", skip_a_program, "normalize", marks=pytest.mark.long),
        pytest.param(sampler, "find_floors", refuse_to_compile, "sampler", marks=pytest.mark.long),
    ],
)
def test_a_broken_kernel_is_caught_and_the_answer_is_right(
    gpu, dense, module, kernel, damage, name, monkeypatch, caplog
):
    monkeypatch.setattr(module, kernel, Damaged(getattr(module, kernel), damage))
    for _ in ("checked", "remembered"):
        caplog.clear()
        runner = start(dense)
        [error] = [each.message for each in caplog.records if each.levelno == logging.ERROR]
        assert f"failed for {name}: " in error and runner.ready.numbers.endswith(f"without {name}")
    gpu.launches.clear()
    gpu.replayed.clear()
    assert serve(runner) == right_answer(dense)
    assert kernel not in gpu.launches + gpu.replayed


@pytest.mark.long
def test_a_state_that_is_saved_wrongly_is_caught(gpu, recurrent, monkeypatch):
    damaged = Damaged(ops.delta_rule.save_inputs, skip_a_program)
    monkeypatch.setattr(ops.delta_rule, "save_inputs", damaged)
    assert serve(start(recurrent, enforce_eager=True)) == right_answer(recurrent)
    assert set(findings().failures) == {"delta_rule"} and "add_experts" in findings().passed


@pytest.mark.parametrize("kind", ["recurrent", "gguf", "encoder"])
def test_with_no_kernel_that_compiles_plain_torch_serves(gpu, kind, recurrent, tmp_path):
    model, tasks = recurrent, TASKS
    if kind == "gguf":
        model = tmp_path / "model.gguf"
        save_quantized_model(model, ["Q6_K", "Q4_K", "Q8_0"], is_small=True)
    elif kind == "encoder":
        model, tasks = save_random_model(tmp_path, "bert", **ENCODER_SHAPE), [Pooling()] * 2
    gpu.on_kernel = lambda *_: refuse_to_compile(0, {})
    with mock.patch.object(rehearsal, "_LONG_PROMPT", 16):
        assert serve(start(model), tasks) == right_answer(model, tasks)
    assert not findings().passed and "ptxas has failed" in findings().failures["attend"]


def test_batch_invariant_is_refused_without_its_kernels(gpu, dense):
    gpu.on_kernel = lambda *_: refuse_to_compile(0, {})
    with pytest.raises(ConfigError, match=r"batch_invariant needs the kernels for .*attend"):
        start(dense, batch_invariant=True)


@pytest.mark.long
def test_a_broken_graph_is_caught_and_eager_steps_serve(gpu, dense, monkeypatch):
    forget_the_inputs(monkeypatch)
    runner = start(dense)
    assert set(findings().failures) == {"CUDA graphs"} and not runner.ready.graphs.most_rows
    assert serve(runner) == right_answer(dense)


def test_a_kernel_that_hangs_is_remembered(gpu, dense, monkeypatch):
    monkeypatch.setattr(self_check, "TIMEOUT_SECONDS", 0.01)
    gpu.is_stuck = True
    with pytest.raises(KernelFaultError, match="failed for normalize, and lost the GPU"):
        start(dense)
    assert "didn't finish" in findings().failures["normalize"] and not findings().is_complete


@pytest.fixture
def stand_in_everywhere(monkeypatch):
    folders = CHECKOUT / "tests" / "support" / "stand_in_everywhere", CHECKOUT
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    config = "camshaft.device_choice"
    for name in (f"{config}.find_gpus", f"{config}.check_triton_can_build"):
        monkeypatch.setattr(name, mock.Mock())
    monkeypatch.setattr("camshaft.frontend.model.loading.check_weights_fit", mock.Mock())


@pytest.mark.long
@pytest.mark.usefixtures("stand_in_everywhere")
def test_after_an_illegal_access_a_new_worker_serves(dense, monkeypatch, caplog):
    monkeypatch.setenv("FAULTY_KERNEL", "merge_splits")
    params, tokens = SamplingParams(temperature=0, max_tokens=3), []
    for where in ({"device": "cuda", "dtype": "float32"}, {"backend": "reference"}):
        with LLM(dense, **where, **SETTINGS) as llm:
            tokens.append(llm.generate([5, 6, 7], params)[0].outputs[0].token_ids)
    assert tokens[0] == tokens[1]
    assert "failed for attend, and lost the GPU" in caplog.text


def variant_of(kernel, arguments, keywords):
    """What Triton compiles a kernel anew for, at the least."""
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    return kernel.__name__, *(
        value if name.isupper() else getattr(value, "dtype", type(value))
        for name, value in given.items()
    )


@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.parametrize("name", ["qwen3.5-35b-a3b", "bert-base"])
def test_every_variant_that_serves_was_checked_and_compiled_at_the_start(name, is_invariant):
    launched = set()
    settings = {"batch_invariant": is_invariant, "enforce_eager": True}
    config = SHAPES[name] | {"num_hidden_layers": 4}

    def note(kernel, grid, arguments, keywords):
        launched.add(variant_of(kernel, arguments, keywords))

    with launch_only(config, note, **settings) as (_, runner), torch.inference_mode():
        compiled, cuda, rng = launched.copy(), runner.backend, random.Random(0)
        launched.clear()
        task = Pooling() if cuda.shape.pooler else Sampling(prompt_logprobs=0)
        for requests, longest in [(1, 1), (1, 20), (3, 9), (17, 2), (70, 1), (9, 500), (1, 300)]:
            slots = list(range(requests))
            counts = [rng.randint(1, longest) for _ in slots]
            admissions = [Admission(n, [0] * c, c, 0, 1, task) for n, c in enumerate(counts)]
            step = Step(1, admissions, [], [], [], slots, counts, [0] * requests)
            step.source_states = step.target_states = [0] * requests
            runner.launch(step)
        served = launched.copy()
        launched.clear()
        for batch in rehearsal.conversation(cuda):
            (cuda.launch_pooling if cuda.shape.pooler else cuda.launch)(batch)
    assert served <= compiled and compiled <= launched


def test_two_workers_that_each_ask_for_half_of_a_gpu_fit(gpu, dense, unchecked):
    cuda = start(dense, gpu_memory_utilization=0.5, enforce_eager=True).backend
    gpu.reserved_bytes = 1 << 30
    gpu.free_bytes = gpu.total_bytes - gpu.reserved_bytes
    alone = cuda.measure_memory().allowed
    gpu.free_bytes -= gpu.total_bytes // 2
    assert 1 << 30 < alone == cuda.measure_memory().allowed < 3 << 30
    gpu.free_bytes = 1 << 30
    assert cuda.measure_memory().allowed < 1 << 30


def test_a_quantized_matrix_makes_programs_for_every_multiprocessor():
    grids = {}
    with StandInGpu(runs=False) as gpu:
        gpu.on_kernel = lambda kernel, grid, *_: grids.update({kernel.__name__: grid})
        device = torch.device("cuda")
        stored = random_matrix("Q4_K", 4096, 4096)
        matrix = matrices.load_matrix([stored], None, 1, torch.bfloat16, device)
        x = torch.empty(1, 4096, dtype=torch.bfloat16, device=device)
        matrices.multiply(x, matrix, ops.Tiles(False, 4 * 132))
    assert grids["multiply"] == (64, 1, 8)
