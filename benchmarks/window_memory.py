"""The KV that one long request holds on a model with windowed layers, with dummy weights.

The shape is Gemma 3 270M's: 15 layers with a window of 512 tokens, and 3 with full attention.
"""

import argparse
import json
import tempfile
from pathlib import Path

from workloads import random_prompt

from camshaft.config import build_config
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.messages import AddRequest, Sampling
from camshaft.workers.loop import create_runner
from camshaft.workers.ranks.communicator import Communicator

SHAPE = {
    **{"model_type": "gemma3_text", "hidden_size": 640, "intermediate_size": 2048},
    **{"num_hidden_layers": 18, "num_attention_heads": 4, "num_key_value_heads": 1},
    **{"sliding_window": 512, "max_position_embeddings": 32768},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_700)
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPE))
        config = build_config({"model": folder, "load_format": "dummy", "device": "cpu"})
        runner = create_runner(find_model(config).start, memoryview(bytearray(128)), Communicator())
    scheduler, groups = Scheduler(config, runner.ready), runner.ready.groups
    block_bytes = (
        config.block_size * runner.backend.layout.token_size * runner.backend.kv_unit_bytes
    )
    scheduler.add(AddRequest(0, random_prompt(tokens), Sampling(max_tokens=8)), now=0)
    while plan := scheduler.plan(now=0):
        [lease] = plan.tokens
        table = lease.blocks.copy()
        scheduler.commit(runner.collect(runner.launch(plan.step)))
    for group in range(groups.count):
        held = sum(block != NO_BLOCK for block in table[group :: groups.count])
        kind = "full" if group < groups.full else "windowed"
        print(f"{kind} group: {held * config.block_size} tokens, {held * block_bytes / 1e6:.1f} MB")
    print(f"With no blocks given back: {len(table) * block_bytes / 1e6:.0f} MB in all")


if __name__ == "__main__":
    main()
