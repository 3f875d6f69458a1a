"""GGUF models from end to end."""

import json
import os
from itertools import product

import numpy as np
import psutil
import pytest

from camshaft import LLM, SamplingParams, StructuredOutputsParams
from camshaft.protocol.gguf_tensors import QUANTIZED_TYPES
from camshaft.protocol.model_config import RotaryConfig
from camshaft.workers.models.rotary import rotary_frequencies
from tests.support.gguf_conversion import convert
from tests.support.gguf_models import random_blocks, save_quantized_model
from tests.support.models import (
    EXPERTS,
    FAMILIES,
    GEMMA_ROTARY,
    LLAMA3_ROTARY,
    SLIDES,
    YARN,
    load_reference,
    reference_logprobs,
    save_tiny_model,
)
from tests.support.processes import engine_processes
from tests.support.random_checkpoints import score_in_one_step, start_runner
from tests.workers.backends.cpu.test_arithmetic import PROMPT, scores

LIKE_Q4_K_M = ["Q6_K", "Q4_K", "Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_K", "Q4_K"]
SMALL = {"max_num_seqs": 2, "max_model_len": 256}


def scores_in_process(model, **settings):
    runner = start_runner(str(model), **SMALL | settings)
    return np.array([score.logprob for score in score_in_one_step(runner, PROMPT)])


def llama3_divisors():
    plain = rotary_frequencies(RotaryConfig(LLAMA3_ROTARY["rope_theta"]), 10)
    return {"rope_freqs.weight": plain / rotary_frequencies(RotaryConfig(**LLAMA3_ROTARY), 10)}


def join_recurrent_matrices(tensors):
    """Fuse the recurrent layers' projections, as newer converters do."""
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for layer in (0, 2):
        for joined, halves in pairs.items():
            parts = [tensors.pop(f"blk.{layer}.{half}.weight") for half in halves]
            tensors[f"blk.{layer}.{joined}.weight"] = np.concatenate(parts)


def fuse_qkv(tensors):
    for layer, kind in product(range(2), ("weight", "bias")):
        parts = [tensors.pop(f"blk.{layer}.attn_{part}.{kind}") for part in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.{kind}"] = np.concatenate(parts)


def name_as_ollama(tensors):
    names = {"ssm_dt.bias": "ssm_dt", "ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}
    for name in list(tensors):
        for usual, ollamas in names.items():
            if name.endswith(usual):
                tensors[name.replace(usual, ollamas)] = tensors.pop(name)
        if "gate_up_exps" in name:
            halves = zip(("gate", "up"), np.split(tensors.pop(name), 2, axis=1), strict=True)
            tensors |= {name.replace("gate_up", half): its for half, its in halves}
    tensors["v.blk.0.attn_q.weight"] = tensors["mtp.fc.weight"] = np.ones((2, 2), np.float32)


QWEN3_5 = {"*.ssm.inner_size": 9 * 35, "*.rope.dimension_count": 6, "*.full_attention_interval": 2}
GEMMA4 = {
    **{"*.attention.key_length": 24, "*.attention.key_length_swa": 10, "*.rope.freq_base": 1e6},
    "*.attention.sliding_window": 21,
    "*.attention.sliding_window_pattern": [True, True, False, True, False],
}
WINDOW = {"*.attention.sliding_window": 21}
# The family, the changes to its config, and the metadata that the converter writes for those
CASES = {
    "llama 3.1": ("llama", {"rope_parameters": LLAMA3_ROTARY}, {"*.rope.freq_base": 500.0}),
    "llama with biases": ("llama", {"attention_bias": True, "tie_word_embeddings": True}, {}),
    "qwen2 with yarn": (
        "qwen2",
        {"rope_parameters": YARN | {"rope_theta": 100.0}},
        {"*.rope.freq_base": 100.0, "*.rope.scaling.type": "yarn", "*.rope.scaling.factor": 4.0}
        | {"*.rope.scaling.original_context_length": 1024},
    ),
    "qwen3": ("qwen3", {}, {}),
    "gemma3": (
        "gemma3_text",
        SLIDES | {"query_pre_attn_scalar": 10, "rope_parameters": GEMMA_ROTARY},
        {"*.attention.sliding_window": 21, "*.attention.sliding_window_pattern": 2}
        | {"*.rope.freq_base_swa": 100.0, "*.rope.freq_base": 1e6}
        | {"*.rope.scaling.type": "linear", "*.rope.scaling.factor": 8.0},
    ),
    "gpt2": ("gpt2", {"hidden_size": 60}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": 0}, {"*.rope.freq_base": 2e6}),
    "granite": ("granite", FAMILIES["granite"], {}),
    "granitemoe": ("granitemoe", FAMILIES["granitemoe"], {}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {}),
    "qwen35, joined, with a layer that drafts": (
        "qwen3_5_text",
        FAMILIES["qwen3_5_text"],
        QWEN3_5 | {"*.block_count": 4, "*.nextn_predict_layers": 1},
    ),
    "qwen35moe": ("qwen3_5_moe_text", FAMILIES["qwen3_5_moe_text"], QWEN3_5),
    "gemma4": (
        "gemma4_text",
        FAMILIES["gemma4_text"],
        GEMMA4 | {"*.feed_forward_length": [75, 75, 75, 150, 150]},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        FAMILIES["gemma4_text with experts"],
        GEMMA4 | {"*.attention.head_count_kv": [2, 2, 1, 2, 1]},
    ),
    "gemma2": ("gemma2", FAMILIES["gemma2"] | {"query_pre_attn_scalar": 10}, WINDOW),
    "phi3": ("phi3", FAMILIES["phi3"], WINDOW),
    "lfm2": (
        "lfm2",
        FAMILIES["lfm2"],
        {
            "*.attention.head_count_kv": [0, 2, 0],
            "*.feed_forward_length": 52,
            "*.rope.freq_base": 1e6,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        FAMILIES["gpt_oss"] | {"swiglu_limit": 7.0},
        WINDOW | {"*.rope.scaling.factor": 32.0, "*.rope.scaling.original_context_length": 4096},
    ),
    "mistral3": (
        "ministral3",
        FAMILIES["ministral3"],
        {"*.rope.freq_base": 100.0, "*.rope.scaling.type": "yarn", "*.rope.scaling.factor": 4.0}
        | {"*.rope.scaling.original_context_length": 16, "*.rope.scaling.yarn_log_multiplier": 1.0}
        | {"*.attention.temperature_scale": 0.3},
    ),
    "qwen2 with --fuse-qkv": ("qwen2", {}, {}),
    "Ollama's gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 34, "sliding_window": 21}
        | {"query_pre_attn_scalar": 10, "rope_parameters": GEMMA_ROTARY},
        {"*.attention.sliding_window": 21, "*.rope.local.freq_base": 100.0},
    ),
    "Ollama's qwen35": (
        "qwen3_5_text",
        FAMILIES["qwen3_5_text"],
        QWEN3_5 | {"*.attention.head_count_kv": [0, 2, 0], "*.ssm.v_head_reordered": True},
    ),
}
CASES["Ollama's gemma4"] = CASES["gemma4 with experts"]


@pytest.mark.parametrize("case", CASES)
def test_each_architecture_matches_transformers(tmp_path, case):
    family, changes, metadata = CASES[case]
    folder = save_tiny_model(tmp_path / "model", family, "float32", **changes)
    extra = llama3_divisors() if case == "llama 3.1" else None
    if family == "gemma4_text":
        extra = {"rope_freqs.weight": np.array([1] * 3 + [1e30] * 9, np.float32)}
    edit = join_recurrent_matrices if "joined" in case else None
    if "fuse" in case:
        edit = fuse_qkv
    if "Ollama" in case:
        edit = name_as_ollama
    found = scores_in_process(convert(folder, tmp_path / "tiny.gguf", metadata, extra, edit))
    expected = reference_logprobs(load_reference(folder), PROMPT)[range(len(found)), PROMPT[1:]]
    assert np.abs(found - expected).max() < 1e-3


def test_a_file_of_every_type_matches_the_expanded_model(tmp_path):
    """No two neighbours have one type, so qkv has three parts, and the gate and the up two."""
    model = save_quantized_model(tmp_path / "mixed.gguf", QUANTIZED_TYPES)
    expected = scores_in_process(model, backend="reference")
    assert np.abs(scores_in_process(model, dtype="float32") - expected).max() < 1e-3
    assert 1e-3 < np.abs(scores_in_process(model, dtype="auto") - expected).mean() < 0.05
    assert expected.std() > 0.5


@pytest.mark.long
def test_quantized_experts_and_recurrent_heads_on_one_rank_and_on_two(tmp_path):
    """In the first layer, the gates and the ups differ in type."""
    sizes = {"hidden_size": 96, "moe_intermediate_size": 96, "linear_value_head_dim": 32}
    folder = save_tiny_model(
        tmp_path / "model", "qwen3_5_moe_text", **FAMILIES["qwen3_5_moe_text"] | sizes
    )

    def quantize(tensors):
        for seed, (name, tensor) in enumerate(tensors.items()):
            if "norm" in name and "output" not in name:
                tensor /= 4  # or the model would magnify every rounding error
            if "_exps" in name or "ssm_out" in name or ("attn_q" in name and tensor.ndim == 2):
                kind = "Q8_0" if "blk.0.ffn_up" in name else "Q4_1" if "down" in name else "Q5_0"
                blocks = random_blocks(
                    kind, tensor.size // tensor.shape[-1], tensor.shape[-1], seed
                )
                tensors[name] = kind, blocks.reshape(*tensor.shape[:-1], -1)

    metadata = QWEN3_5 | {"*.ssm.inner_size": 9 * 32}
    model = convert(folder, tmp_path / "tiny.gguf", metadata, edit=quantize)
    expected = scores_in_process(model, backend="reference")
    limit = 0.03 * expected.std()
    assert 1e-4 < np.median(np.abs(scores_in_process(model, dtype="auto") - expected)) < limit
    with LLM(str(model), tensor_parallel_size=2) as llm:
        assert np.median(np.abs(scores(llm, PROMPT) - expected)) < limit


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A quantized model, split into three files."""
    folder = tmp_path_factory.mktemp("split")
    save_quantized_model(folder / "tiny-Q4_K_M.gguf", LIKE_Q4_K_M, tensors_in_part=8)
    return str(folder / "tiny-Q4_K_M-00001-of-00003.gguf")


@pytest.mark.long
def test_ranks_may_split_a_block(quantized):
    """Of three ranks, two have half a block of the attention's output matrix each."""
    with LLM(quantized, tensor_parallel_size=3) as llm:
        found = scores(llm, PROMPT)
    assert np.abs(found - scores_in_process(quantized, backend="reference")).mean() < 0.05


def test_answers_are_the_same_alone_and_crowded_with_drafts_and_a_crash(quantized, tmp_path):
    params = SamplingParams(max_tokens=40, temperature=0.8, seed=1, ignore_eos=True, logprobs=2)
    prompts = [PROMPT[:length] for length in (1, 7, 20, 33, 100, 150)]
    with LLM(quantized, max_num_batched_tokens=16, enable_prefix_caching=False) as llm:
        alone = [llm.generate([prompt], params)[0].outputs for prompt in prompts]
    draft = save_quantized_model(tmp_path / "draft.gguf", LIKE_Q4_K_M)
    crowded = {"num_gpu_blocks_override": 20, "speculative_config": {"model": str(draft)}}
    known = psutil.Process().children()
    with LLM(quantized, **crowded) as llm:
        results = llm.generate(prompts, params)
        assert [result.outputs for result in results] == alone
        assert sum(result.metrics.accepted_draft_tokens for result in results)
        engine_processes(os.getpid(), known)[-1].kill()
        assert [result.outputs for result in llm.generate(prompts, params)] == alone


def test_the_file_alone_gives_chats_and_structured_output(quantized):
    shape = StructuredOutputsParams(json={"type": "object", "additionalProperties": False})
    with LLM(quantized, quantization="gguf") as llm:
        [result] = llm.chat(
            [{"role": "user", "content": "END"}], SamplingParams(structured_outputs=shape)
        )
    assert result.prompt == "<s>user\nEND</s><s>assistant\n"
    assert result.prompt_token_ids.count(259) == 1 and result.prompt_token_ids[0] == 1
    assert json.loads(result.outputs[0].text) == {} and result.outputs[0].finish_reason == "stop"
