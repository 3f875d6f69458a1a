"""How a step's attention is divided among programs."""

import random

import numpy as np
import pytest

from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.attention_plan import AttentionPlanner
from camshaft.workers.backends.cuda.tiles import Tiles, most_queries
from camshaft.workers.backends.interface import UNLIMITED


def batch_of(spans):
    builder = BatchBuilder()
    for slot, (computed, rows) in enumerate(spans):
        builder.add(slot, computed, computed + rows, [])
    return builder.build()


@pytest.mark.parametrize("others", [0, 32, 255])
def test_a_long_context_among_short_ones_takes_no_longer_than_its_share(others):
    planner = AttentionPlanner(Tiles(False, 4 * 132), 4, 8, UNLIMITED, 64)
    lengths = np.array([500] * others + [32_000])
    plan = planner.plan(batch_of([(length - 1, 1) for length in lengths]))
    assert (lengths / plan["splits"]).max() * 132 <= 8 * lengths.sum() / 3
    assert others < 255 or plan["items"][0] == 4 * others  # the longest go first


def test_only_the_layers_with_the_widest_heads_get_small_tiles():
    assert [most_queries(dim, 2) for dim in (256, 512)] == [64, 16]


@pytest.mark.parametrize("seed", range(20))
def test_any_step_is_covered_once_and_fits_its_graph(seed):
    rng = random.Random(seed)
    for _ in range(30):
        tiles = Tiles(rng.random() < 0.5, rng.choice([4, 100, 528]))
        shape = rng.choice([1, 3, 4, 20]), rng.choice([1, 8]), rng.choice([UNLIMITED, 300])
        planner = AttentionPlanner(tiles, *shape, rng.choice([16, 64]))
        contexts = [rng.choice([0, 250, 2040, 60_000]) for _ in range(rng.choice([1, 2, 30]))]
        batch = batch_of([(n, rng.choice([1, 1, 1, 4, 17, 200])) for n in contexts])
        rows = len(batch.slots)
        plan = planner.plan(batch)
        covered = [
            (query, split)
            for first, end, split in plan["items"].reshape(-1, 3)
            for query in range(first, end)
        ]
        splits = plan["splits"].repeat(planner.queries_per_kv_head)
        assert sorted(covered) == [
            (query, n) for query, count in enumerate(splits) for n in range(count)
        ]
        sizes = planner.sizes(rows, len(contexts))
        assert all(len(plan[name]) <= size for name, size in sizes.items())
        assert plan["splits"][plan["split_rows"]].sum() <= planner.most_parts(rows)
