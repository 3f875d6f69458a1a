"""How many launches a step takes, and what the scheduler makes of their cost."""

import pytest

from benchmarks.gpu_steps import MODELS, Device, count_launches, slowdown
from benchmarks.shapes import SHAPES
from camshaft.config import EngineConfig
from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.messages import AddRequest, GraphCosts, Ready, Sampling


def test_a_layer_with_experts_takes_twelve_launches_and_small_steps_only_a_graph():
    one, two = (count_launches("qwen3-30b-a3b", layers) for layers in (1, 2))
    assert two.eager - one.eager <= 12
    assert one.decode == two.decode == two.with_prompt == two.with_drafts


def trained_scheduler():
    """Its device takes 5 ms and 20 µs a row. Launching an eager step takes 35 ms."""
    ready = Ready(10_000, 16_384, graphs=GraphCosts(most_rows=512, launch_seconds=0.035))
    scheduler = Scheduler(EngineConfig(model="none", max_num_batched_tokens=8192), ready)
    for rows in (1, 8, 64, 256, 512, 600, 1000, 4000) * 3:
        seconds = max(0.005 + 20e-6 * rows, 0.035 * (rows > 512))
        scheduler.cost.observe(Work().plus(0, rows), seconds)
    return scheduler


def test_the_cost_model_knows_that_one_more_row_can_make_a_step_eager():
    cost = trained_scheduler().cost
    predicted = [cost.predict(Work().plus(0, rows)) for rows in (400, 512, 513, 4000)]
    assert predicted == pytest.approx([0.013, 0.01524, 0.035, 0.085], rel=0.02)


@pytest.mark.parametrize(("tokens", "is_eager"), [(100, False), (8000, True)])
def test_only_a_long_step_gives_its_graph_up_to_be_interruptible(tokens, is_eager):
    scheduler = trained_scheduler()
    scheduler.add(AddRequest(0, [1] * tokens, Sampling()), now=0)
    assert scheduler.plan(now=0).step.is_eager == is_eager


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_in_a_simulation_an_urgent_stream_keeps_its_pace(name, monkeypatch):
    """The host is slow, so that an eager step takes three times as long as a graph, or more."""
    monkeypatch.setenv("REHEARSE", "1")
    monkeypatch.setattr("benchmarks.gpu_steps.HOST_SECONDS", 60e-6)
    device = Device(read_shape(SHAPES[name]), launches=400, has_mixed_graphs=True)
    assert slowdown(device, streams=4)[0] < 1.15
