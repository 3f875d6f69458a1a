import random

import numpy as np
import pytest

from camshaft.config import build_config
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import AddRequest, Sampling
from camshaft.workers.loop import create_runner
from camshaft.workers.ranks.communicator import Communicator
from tests.support.models import FAMILIES, save_tiny_model


def generate(model, fill_free_blocks_with):
    """The real scheduler and worker in one process, so that the test can reach the KV cache."""
    settings = {"enable_prefix_caching": False, "max_num_batched_tokens": 29, "max_model_len": 400}
    settings["speculative_config"] = {"num_speculative_tokens": 0}  # to stop at every position
    config = build_config({"model": model, "num_gpu_blocks_override": 60, **settings})
    runner = create_runner(find_model(config).start, memoryview(bytearray(128)), Communicator())
    scheduler, outputs = Scheduler(config, runner.ready), []
    prompt = random.Random(0).choices(range(3, 250), k=200)
    scheduler.add(AddRequest(0, prompt, Sampling(max_tokens=100, temperature=0, logprobs=0)), now=0)
    while plan := scheduler.plan(now=0):
        outputs += scheduler.commit(runner.collect(runner.launch(plan.step)))
        free = [block for block, holders in enumerate(scheduler.pool.ref_counts) if not holders]
        runner.backend.cache[free] = fill_free_blocks_with  # a block is one page here
    return [(output.token_ids, output.scores, output.ending) for output in outputs]


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_windowed_layers_read_no_block_that_they_have_given_back(family, tmp_path):
    """Its next holder may write anything there, and a NaN gets through a weight of zero."""
    model = save_tiny_model(tmp_path, family=family, **FAMILIES[family])
    clean = generate(model, 0)
    all_bits_set = np.int32(-1).view(np.float32)  # a NaN in every format of the cache
    assert len(clean) == 100 and generate(model, all_bits_set) == clean
