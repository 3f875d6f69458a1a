"""A step gives way between layers: on one device, and on every rank at the same point."""

import os
import select
from unittest import mock

import pytest
import torch

from camshaft.config import build_config
from camshaft.engine_core.executor import Executor
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import Sampling
from camshaft.protocol.signals import INTERRUPTED
from camshaft.protocol.steps import Admission, Step
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.layer_gate import LAYERS_AHEAD, LayerGate
from tests.support.processes import CHECKOUT
from tests.support.random_checkpoints import save_random_model, start_runner

PROMPT, LAYERS = [5, 6, 7, 8, 9], 4
SMALL = {"max_num_seqs": 2, "max_model_len": 32, "enforce_eager": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


def prefill(step_id, slot, admits=True):
    """Return a step that prefills PROMPT into the block with the slot's number."""
    if not admits:
        return Step(step_id, [], [], [], [], [slot], [len(PROMPT)], [0])
    admission = Admission(slot, PROMPT, len(PROMPT), 0, 1, Sampling(temperature=0, logprobs=0))
    return Step(step_id, [admission], [slot], [0], [slot], [slot], [len(PROMPT)], [0])


def test_no_further_layer_is_launched_and_the_step_can_run_again(device, model, monkeypatch):
    runner = start_runner(model, backend="cuda", device=device, batch_invariant=True, **SMALL)
    assert runner.ready.is_interruptible
    undisturbed, attend, layers = runner.launch(prefill(1, 0)), runner.backend.attend, []

    def attend_and_interrupt(qkv, angles, attention):
        layers.append(attention.layer)
        if attention.layer == 1:
            runner.interruptions.signals[INTERRUPTED] = 3
        return attend(qkv, angles, attention)

    monkeypatch.setattr(runner.backend, "attend", attend_and_interrupt)
    decode = Step(3, [], [], [], [], [1], [1], [0])  # planned on top of the step that is dropped
    running = [undisturbed, runner.launch(prefill(2, 1)), runner.launch(decode)]
    first, *dropped = map(runner.collect, running)
    assert layers == [0, 1] and all(result.interrupted for result in dropped)
    again = runner.collect(runner.launch(prefill(4, 1, admits=False)))
    assert (again.token_ids, again.scores) == (first.token_ids, first.scores) and first.scores


def test_the_host_waits_only_while_the_device_has_layers_queued():
    events, queued_at_each_wait, answer_earlier_steps = [], [], mock.Mock()

    def record_event():
        layer = len(events)
        events.append(
            mock.Mock(synchronize=lambda: queued_at_each_wait.append(len(events) - 1 - layer))
        )
        return events[-1]

    gate = LayerGate(BatchBuilder().build(), record_event, answer_earlier_steps)
    for _ in range(10):
        gate.end_layer()
    assert queued_at_each_wait == [LAYERS_AHEAD] * (10 - LAYERS_AHEAD)
    assert answer_earlier_steps.call_count == 10


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.long
def test_ranks_that_see_the_signal_at_different_times_stop_together(
    backend, device, model, tmp_path, monkeypatch
):
    if device == "cuda" and (backend == "cpu" or torch.cuda.device_count() < 2):
        pytest.skip("it needs two GPUs, and the CUDA back end")
    os.mkfifo(tmp_path / "fifo")
    monkeypatch.setenv("ANSWERS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    settings = {"backend": backend, "device": device, "batch_invariant": True, **SMALL}
    start = find_model(build_config({"model": model, "tensor_parallel_size": 2, **settings})).start
    workers = Executor(2, "tests.support.racing_worker")

    def ask(message):
        workers.send(message)
        while not (answers := workers.receive()):
            readable = select.select(workers.descriptors(), [], [], 120)[0]
            assert readable and workers.find_death(readable) is None
        return answers[0]

    try:
        assert ask(start).is_interruptible
        assert ask(prefill(1, 0)).interrupted
        again, undisturbed = ask(prefill(2, 0, admits=False)), ask(prefill(3, 1))
    finally:
        workers.stop()
    assert (again.token_ids, again.scores) == (undisturbed.token_ids, undisturbed.scores)
    assert again.scores
    for rank in "01":
        assert (tmp_path / rank).read_text().split()[:3] == ["False", "False", "True"]
