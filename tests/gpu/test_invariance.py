"""With `batch_invariant`, the CUDA back end gives the same bits under any schedule."""

import os
import random

import psutil
import pytest
import torch

from camshaft import LLM, SamplingParams
from tests.support.gguf_models import save_quantized_model
from tests.support.models import FAMILIES
from tests.support.processes import engine_processes
from tests.support.random_checkpoints import save_random_model

INVARIANT = {"backend": "cuda", "batch_invariant": True, "max_model_len": 96, "max_num_seqs": 3}
# The interpreter's time goes by the number of layers, heads and experts.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALLER = {
    "llama": FEW_HEADS | {"head_dim": 256},
    "qwen3_5_moe_text": {
        **FEW_HEADS,
        **{"num_hidden_layers": 2, "num_experts": 4},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    },
    "gemma4_text": {
        **FEW_HEADS,
        **{"num_hidden_layers": 3, "num_kv_shared_layers": 1},
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    },
    "granitemoe": FEW_HEADS | {"num_hidden_layers": 1, "num_local_experts": 4},
}
STYLES = [
    {"temperature": 0, "prompt_logprobs": 1},
    {"seed": 2, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
]
PARAMS = [SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, **each) for each in STYLES]
_rng = random.Random(0)
# With heads of 256, a run of the context is 16 tokens, so these span several.
PROMPTS = [[_rng.randrange(3, 250) for _ in range(length)] for length in (3, 31, 14)]


def answers(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def save(family, folder):
    if family == "gguf":
        types = ["Q6_K", "Q4_K", "Q8_0"]
        return str(save_quantized_model(folder / "model.gguf", types, is_small=True))
    shape = FAMILIES.get(family, {}) | SMALLER.get(family, {})
    return save_random_model(folder, family, **shape)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_5_moe_text", "gemma4_text", "granitemoe", "gguf"]
)
@pytest.mark.usefixtures("steady_clock")
@pytest.mark.long
def test_alone_crowded_chunked_preempted_cached_drafted_and_killed(family, device, tmp_path):
    model, settings = save(family, tmp_path), INVARIANT | {"device": device}
    with LLM(model, **settings | {"max_num_seqs": 1, "enable_prefix_caching": False}) as llm:
        alone = answers(llm.generate(PROMPTS, PARAMS))

    tight = {"max_num_batched_tokens": 13, "num_gpu_blocks_override": 4, "max_model_len": 48}
    speculation = {"model": model, "num_speculative_tokens": 2}
    with LLM(model, **settings | tight, speculative_config=speculation) as llm:
        results = llm.generate(PROMPTS, PARAMS)
    assert answers(results) == alone
    assert sum(result.metrics.accepted_draft_tokens for result in results) > 0
    assert family != "llama" or sum(result.metrics.preemptions for result in results) > 0

    known = psutil.Process().children()
    with LLM(model, **settings) as llm:
        assert answers(llm.generate(PROMPTS, PARAMS)) == alone
        deltas = [next(stream := llm.stream(PROMPTS[1], PARAMS[1]))]
        worker = engine_processes(os.getpid(), known)[1]
        worker.kill()
        deltas += stream
        assert engine_processes(os.getpid(), known)[1] != worker
    assert family == "qwen3_5_moe_text" or deltas[0].num_cached_tokens == 16
    logprobs = [each for delta in deltas for each in delta.outputs[0].logprobs]
    assert logprobs == alone[1][0][0].logprobs


@pytest.mark.long
def test_on_three_ranks(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 3:
        pytest.skip("it needs three GPUs")
    with LLM(
        save_random_model(tmp_path), **INVARIANT, device=device, tensor_parallel_size=3
    ) as llm:
        together = llm.generate(PROMPTS, PARAMS)
        assert answers(llm.generate(PROMPTS[2], PARAMS[2])) == answers(together[2:])
