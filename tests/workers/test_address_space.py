"""Memory that is only reserved still counts against `ulimit -v` and `ulimit -d`."""

import sys

import pytest

from tests.support.models import edit_json
from tests.support.processes import CHECKOUT, run

START = """
import resource, sys
from camshaft import LLM, ConfigError, SamplingParams
resource.setrlimit(resource.RLIMIT_{limit}, (6 << 30, 6 << 30))
try:
    with LLM(sys.argv[1], **{settings}) as llm:
        [result] = llm.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))
        print("tokens:", len(result.outputs[0].token_ids), "context:", llm.max_model_len)
except ConfigError as error:
    print(error)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("limit", "settings", "expected"),
    [
        ("AS", {}, "tokens: 3 context: 1048576"),
        ("DATA", {}, "tokens: 3 context: 1048576"),
        ("AS", {"max_num_seqs": 2048}, "Lower max_model_len or max_num_seqs"),
        ("AS", {"kv_cache_memory_bytes": 7 << 30}, "kv_cache_memory_bytes asks for"),
        ("AS", {"max_num_batched_tokens": 1 << 23}, "max_num_batched_tokens"),
    ],
    ids=["-v", "-d", "token tables", "KV cache", "activations"],
)
def test_a_context_of_a_million_tokens_within_6_gib(model_copy, limit, settings, expected):
    edit_json(model_copy / "config.json", max_position_embeddings=1 << 20)
    program = START.format(limit=limit, settings=settings)
    done = run(sys.executable, "-c", program, model_copy, cwd=CHECKOUT, timeout=600)
    assert expected in done.stdout, done.stderr
