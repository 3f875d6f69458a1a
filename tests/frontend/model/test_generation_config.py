"""Each field of generation_config.json is applied, refused by name, or changes no token."""

import json
import os

import psutil
import pytest

from camshaft import (
    LLM,
    ConfigError,
    GenerationError,
    ModelError,
    SamplingParams,
    StructuredOutputsParams,
)
from camshaft.frontend.model import generation_config
from camshaft.protocol.messages import MAX_TOKEN_LIST, Sampling
from camshaft.protocol.steps import Admission, Step
from tests.frontend.model.gguf.test_files import find
from tests.support.gguf_models import save_quantized_model
from tests.support.models import EOS, byte_level_tokenizer, edit_json, save_tiny_model
from tests.support.processes import engine_processes
from tests.support.random_checkpoints import start_runner

A, B, C = byte_level_tokenizer().encode("abc").ids
WARNED_OF = {"max_length": 20, "max_time": 5.0, "num_return_sequences": 2}
CHANGE_NO_TOKEN = {
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),  # without beams
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "transformers_version"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id"),
    "remove_invalid_values",  # here, a NaN fails the request
    # How transformers drafts
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "speculation_type"),
    "assistant_ensemble_weight",
}


@pytest.fixture
def read(model_copy):
    def with_fields(fields, **settings):
        (model_copy / "generation_config.json").write_text(json.dumps(fields))
        return find(model_copy, **settings).settings

    return with_fields


def test_every_field_of_transformers_is_accounted_for_and_its_default_is_accepted(read):
    from transformers import GenerationConfig

    fields = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    handled = generation_config.APPLIED | generation_config.UNIMPLEMENTED.keys()
    assert fields - handled - WARNED_OF.keys() == CHANGE_NO_TOKEN
    # Older versions wrote every default into the file.
    defaults = dict.fromkeys(fields) | GenerationConfig._get_default_generation_params()
    assert read(defaults).suppressed_token_ids == []


@pytest.mark.parametrize(
    "fields",
    [
        {"num_beams": 4},
        {"typical_p": 0.9},
        {"no_repeat_ngram_size": 3},
        {"min_new_tokens": 5},
        {"begin_suppress_tokens": [EOS]},
        {"sequence_bias": [[[A], -1.0]]},
        {"forced_eos_token_id": 0},
        {"penalty_alpha": 0.6},
        {"watermarking_config": {"bias": 2.0}},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_with_two_ways_out(read, fields):
    [name] = fields
    with pytest.raises(ModelError, match=f'sets {name} to .*"{name}": null.*"vllm"'):
        read(fields)
    assert read(fields, generation_config="vllm").sampling_defaults == {}
    assert read(fields, override_generation_config={name: None}).sampling_defaults == {}
    assert read(fields, runner="pooling").pooling
    with pytest.raises(ConfigError, match=f"sets {name} to"):
        read({}, override_generation_config=fields)


def test_greedy_search_and_stop_strings_become_defaults(read):
    fields = {"do_sample": False, "temperature": 0.6, "stop_strings": ["END"]}
    assert read(fields).sampling_defaults == {"temperature": 0, "stop": ["END"]}
    for override, temperature in [({"temperature": 0.3}, 0.3), ({"do_sample": True}, 0.6)]:
        found = read(fields, override_generation_config=override)
        assert found.sampling_defaults["temperature"] == temperature
    assert read({"do_sample": True, "penalty_alpha": 0.6}).sampling_defaults == {}


def test_what_has_no_effect_is_named_in_the_log(read, caplog):
    read({"max_length": 4096, "num_return_sequences": 1, "chat_format": "chatml"})
    assert not caplog.text
    read(WARNED_OF, override_generation_config={"temprature": 0.5})
    assert all(name in caplog.text for name in [*WARNED_OF, "temprature"])


def test_where_suppressed_tokens_come_from(read):
    fields = {"suppress_tokens": [B, 9999, -1], "bad_words_ids": [[A], [EOS]]}
    assert read(fields).suppressed_token_ids == [A, B]
    assert read(fields, generation_config="vllm").suppressed_token_ids == [A, B]
    override = {"suppress_tokens": [C], "bad_words_ids": None}
    assert read(fields, override_generation_config=override).suppressed_token_ids == [C]


@pytest.mark.parametrize(
    "fields",
    [{"suppress_tokens": ["a"]}, {"suppress_tokens": [*range(261)]}, {"bad_words_ids": [[A, B]]}],
    ids=["not ids", "all tokens", "several tokens"],
)
def test_bans_that_cannot_be_kept_are_refused(read, fields):
    [name] = fields
    with pytest.raises(ModelError, match=f'has {name} that .*"{name}": null'):
        read(fields)


def test_a_gguf_file_suppresses_tokens_and_its_other_samplers_are_refused(tmp_path):
    def settings(**metadata):
        return find(save_quantized_model(tmp_path / "a.gguf", ["Q4_0"], **metadata)).settings

    given = {"tokenizer.ggml.suppress_tokens": [A, B], "general.sampling.penalty_last_n": 64}
    assert settings(**given).suppressed_token_ids == [A, B]
    with pytest.raises(ModelError, match="sets penalty_last_n to 64"):
        settings(**given, **{"general.sampling.penalty_repeat": 1.5})
    with pytest.raises(ModelError, match="sets mirostat to 2"):
        settings(**{"general.sampling.mirostat": 2})


@pytest.mark.parametrize(
    "backend", ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.long)]
)
def test_no_back_end_samples_a_suppressed_token_whatever_its_bias(tmp_path, backend):
    """The requests have as many biases as they may, and the model's list is longer still."""
    suppressed = [*range(100, 200 + MAX_TOKEN_LIST)]
    model = save_tiny_model(tmp_path, vocab_size=2400, num_hidden_layers=1)
    edit_json(model / "generation_config.json", suppress_tokens=suppressed)
    biases = dict.fromkeys(range(1300, 1298 + MAX_TOKEN_LIST), -1.0) | {150: 100.0, 7: 50.0}
    samplings = [
        Sampling(logit_bias=biases),
        Sampling(logit_bias=biases, temperature=1.0, top_k=1, repetition_penalty=0.5),
    ]
    admissions = [Admission(slot, [150], 1, 0, 1, each) for slot, each in enumerate(samplings)]
    small = {"device": "cpu", "max_num_seqs": 2, "max_model_len": 16}
    runner = start_runner(str(model), backend=backend, **small)
    step = Step(1, admissions, [0, 1], [0, 0], [0, 1], [0, 1], [1, 1], [0, 0])
    assert runner.collect(runner.launch(step)).token_ids == [[7], [7]]


@pytest.mark.long
def test_suppressed_tokens_stay_out_with_drafts_and_grammars_and_after_a_crash(
    model_copy, rough_copy, steady_clock
):
    edit_json(model_copy / "generation_config.json", suppress_tokens=[A])
    known = psutil.Process().children()
    with LLM(model_copy, speculative_config={"model": str(rough_copy)}) as llm:

        def answer(**fields):
            params = SamplingParams(max_tokens=30, seed=1, logit_bias={A: 100, B: 50}, **fields)
            return llm.generate("aaaaaaaa", params)[0]

        drafted = answer()
        assert drafted.outputs[0].text == "b" * 30 and drafted.metrics.accepted_draft_tokens
        either = StructuredOutputsParams(choice=["a", "c"])
        assert answer(structured_outputs=either).outputs[0].text == "c"
        with pytest.raises(GenerationError, match="suppress_tokens"):
            answer(structured_outputs=StructuredOutputsParams(choice=["ca"]))
        engine_processes(os.getpid(), known)[-1].kill()
        assert answer().outputs[0].text == "b" * 30
