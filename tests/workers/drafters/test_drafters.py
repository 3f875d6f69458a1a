import pytest

from camshaft import LLM, ConfigError, SamplingParams
from camshaft.config import build_config
from camshaft.frontend.model.loading import find_model
from tests.support.models import FAMILIES, byte_fallback_tokenizer, save_tiny_model, save_tokenizer
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server


@pytest.mark.usefixtures("steady_clock")
def test_a_model_that_drafts_for_itself_is_always_right_and_stops_are_kept(tiny_model, llm):
    """So the drafter keeps up, reads cached prefixes, and samples with the target's noise."""
    prompt, common = "A prompt that fills two blocks and more.", {"seed": 1, "max_tokens": 60}
    [plain] = llm.generate(prompt, SamplingParams(ignore_eos=True, **common))[0].outputs
    stop_text = next(character for character in plain.text[20:] if character.isalnum())
    styles = [{}, {"stop": stop_text}, {"stop_token_ids": [plain.token_ids[27]], "min_tokens": 9}]
    params = [SamplingParams(ignore_eos=True, logprobs=1, **common, **style) for style in styles]
    with LLM(tiny_model, speculative_config={"model": tiny_model}) as fast:
        results = [fast.generate(prompt, each)[0] for each in [*params, params[0]]]
    assert [r.outputs for r in results[:3]] == [
        r.outputs for r in llm.generate([prompt] * 3, params)
    ]
    assert [result.outputs[0].finish_reason for result in results[1:3]] == ["stop", "stop"]
    for result in (results[0], results[3]):
        assert result.metrics.accepted_draft_tokens == result.metrics.draft_tokens > 10
    assert results[3].num_cached_tokens == 32


@pytest.mark.usefixtures("steady_clock")
def test_lookup_copies_a_repeating_text_with_no_flag_and_shows_in_metrics_and_top(tiny_model):
    with Server(tiny_model) as server:
        reply = server.complete(prompt="a", max_tokens=100, logit_bias={70: 100}).json()
        accepted = reply["metrics"]["accepted_draft_tokens"]
        assert accepted == server.metric("vllm:spec_decode_num_accepted_tokens_total") > 50
        assert accepted == server.metric("vllm:spec_decode_num_draft_tokens_total")
        view = run(CAMSHAFT, "top", "--name", server.name, "--interval", 0.1).stdout
        assert "drafts accepted 100%" in view


OFF = {"num_speculative_tokens": 0}


@pytest.mark.parametrize("settings", [{"speculative_config": OFF}, {"max_num_batched_tokens": 1}])
def test_with_lookup_off_or_no_room_for_it_the_answer_is_the_same(tiny_model, llm, settings):
    params = SamplingParams(max_tokens=40, seed=1, logprobs=1, logit_bias={70: 100})
    with LLM(tiny_model, **settings) as plain:
        [result] = plain.generate("abc", params)
    assert result.metrics.draft_tokens == 0
    assert result.outputs == llm.generate("abc", params)[0].outputs


def test_lookup_is_the_default_only_where_it_is_free(tiny_model, embedder, tmp_path):
    def max_drafts(model, **settings):
        start = find_model(build_config({"model": model, **settings})).start
        assert not start.draft_model
        return start.config.max_drafts

    assert max_drafts(tiny_model) == max_drafts(tiny_model, speculative_config=None) == 11
    assert max_drafts(tiny_model, spec_tokens=3) == 3
    assert max_drafts(tiny_model, spec_tokens=0, max_num_batched_tokens=1) == 0
    assert max_drafts(tiny_model, speculative_config=OFF | {"model": tiny_model}) == 0
    assert max_drafts(tiny_model, backend="reference") == 0
    assert max_drafts(embedder) == max_drafts(embedder, speculative_config=OFF) == 0
    recurrent = save_tiny_model(tmp_path, "qwen3_5_text", **FAMILIES["qwen3_5_text"])
    assert max_drafts(recurrent) == 0
    assert max_drafts(recurrent, spec_method="ngram") == 5


def test_another_vocabulary_is_refused(tiny_model, model_copy, tmp_path):
    save_tokenizer(model_copy, byte_fallback_tokenizer())
    larger = save_tiny_model(tmp_path / "larger", vocab_size=300)
    for draft, cause in ((model_copy, "another tokenizer"), (larger, "300 tokens")):
        with pytest.raises(ConfigError, match=cause):
            LLM(tiny_model, speculative_config={"model": draft})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "eagle"}, "eagle"),
        ({"method": "draft_model"}, "Give either"),
        ({"method": "ngram", "model": "x"}, "Give either"),
        ({"method": "ngram", "num_speculative_tokens": -1}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}, "is above"),
        ({"method": "ngram", "tokens": 3}, "unknown field"),
    ],
)
def test_a_bad_setting_is_refused(tiny_model, given, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_model, speculative_config=given)
