import json
import os
import tempfile
import threading
from unittest import mock

import psutil
import pytest
import torch

from camshaft import LLM, ConfigError, SamplingParams
from camshaft.config import EngineConfig
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.sharding import Shard
from camshaft.workers.ranks import distributed
from tests.support.models import TINY_SHAPE, save_tiny_model
from tests.support.processes import CAMSHAFT, run
from tests.test_one_answer import answers, workload

UNEVEN = {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "attention_bias": True,
    "mlp_bias": True,
}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("uneven"), **UNEVEN)
    with LLM(model, dtype="float32") as llm:
        return model, llm.generate(*workload(6))


def workers_of(known):
    [core] = [child for child in psutil.Process().children() if child not in known]
    return core.children()


@pytest.mark.parametrize(
    ("ranks", "drafter"),
    [
        (2, "draft_model"),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [(3, None), (4, "ngram")]),
    ],
)
@pytest.mark.usefixtures("steady_clock")
def test_ranks_give_one_ranks_logprobs_under_preemption(one_rank, rough_copy, ranks, drafter):
    (model, expected), known = one_rank, psutil.Process().children()
    settings = {"tensor_parallel_size": ranks, "num_gpu_blocks_override": 12, "dtype": "float32"}
    settings["speculative_config"] = {"num_speculative_tokens": 0}
    if drafter:
        extra = {"model": rough_copy} if drafter == "draft_model" else {"prompt_lookup_min": 1}
        settings["speculative_config"] = {"method": drafter, **extra}
    with LLM(model, **settings) as llm:
        results = llm.generate(*workload(6))
        prompts, params = workload(6)
        assert answers(llm.generate(prompts[2], params[2])) == answers(results[2:3])  # to the bit
        sockets = [socket for worker in workers_of(known) for socket in worker.net_connections()]
    assert len(sockets) >= ranks and {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    assert sum(result.metrics.preemptions for result in results) > 0
    assert bool(drafter) == any(result.metrics.draft_tokens for result in results)
    for ours, theirs in zip(results, expected, strict=True):
        for choice, wanted in zip(ours.outputs, theirs.outputs, strict=True):
            assert choice.token_ids == wanted.token_ids
            for token, a, b in zip(choice.token_ids, choice.logprobs, wanted.logprobs, strict=True):
                assert abs(a[token].logprob - b[token].logprob) < 1e-3


@pytest.fixture
def lone_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with tempfile.TemporaryFile() as file:
        links = mock.Mock(rank=0, rendezvous=file.fileno())
        yield distributed.DistributedCommunicator(links, EngineConfig(model="none", device="cpu"))
        torch.distributed.destroy_process_group()


def test_an_all_reduce_that_is_wrong_gives_way_to_all_gather(lone_rank, monkeypatch, caplog):
    lone_rank._sums_in_order = False  # as between GPUs
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: tensor[-1].add_(1))
    lone_rank._check_in_time()
    lone_rank.all_reduce(sums := torch.ones(3))
    assert "All-reduce gives wrong sums" in caplog.text and sums.tolist() == [1, 1, 1]


def test_a_collective_that_is_wrong_or_hangs_ends_the_start(lone_rank, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_gather", lambda parts, tensor: parts[0].zero_())
    with pytest.raises(ConfigError, match="all-gather gives wrong values"):
        lone_rank._check_in_time()
    released = threading.Event()
    monkeypatch.setattr(torch.distributed, "all_gather", lambda *_: released.wait())
    monkeypatch.setattr(distributed, "CHECK_SECONDS", 0.01)
    with pytest.raises(ConfigError, match="Rank 0 got no answer from the others"):
        lone_rank._check_in_time()
    monkeypatch.setattr(lone_rank, "_gather", mock.Mock(side_effect=ValueError))
    released.set()


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (8, 1), (6, 6), (14, 2)])
def test_shards_cover_the_model_once_and_keep_queries_with_their_keys(heads, kv_heads):
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    shape = read_shape(TINY_SHAPE | counts | {"model_type": "llama"})
    for ranks in range(1, heads + 1):
        shards = [Shard(rank, ranks) for rank in range(ranks)]
        assert [n for shard in shards for n in shard.part(75)] == list(range(75))
        parts = [shape.layers[0].mixer.heads(shard) for shard in shards]
        assert [n for queries, _ in parts for n in queries] == list(range(heads))
        for queries, its_kv_heads in parts:
            assert {head * kv_heads // heads for head in queries} == set(its_kv_heads)
    with pytest.raises(ConfigError, match=f"at most {heads} ways"):
        shape.check_ranks(heads + 1)


def test_launch_prints_the_plan_and_refuses_what_cannot_fit(tmp_path):
    def dry_run(*flags, **changes):
        config = TINY_SHAPE | UNEVEN | {"model_type": "llama"} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        return run(CAMSHAFT, "launch", tmp_path, "--load-format", "dummy", "--dry-run", *flags)

    first, second = dry_run("-tp", 2).stdout.splitlines()
    assert "rank 0 on the CPU" in first and "heads 3-8, KV heads 1-2" in second
    assert "at most 9 ways" in dry_run("-tp", 10).stderr
    assert "The weights take" in dry_run(hidden_size=10**6, intermediate_size=10**6).stderr
    assert "--devices" in dry_run("--devices", "0,0").stderr


@pytest.mark.long
def test_launch_serves_as_a_daemon(tiny_model, llm):
    name = "--name", "launched"
    try:
        assert (
            run(CAMSHAFT, "launch", tiny_model, "-tp", 2, "--daemon", "--no-http", *name).returncode
            == 0
        )
        with LLM.connect("launched") as remote:
            greedy = SamplingParams(temperature=0)
            assert remote.generate("a", greedy)[0].outputs == llm.generate("a", greedy)[0].outputs
    finally:
        run(CAMSHAFT, "stop", *name)
