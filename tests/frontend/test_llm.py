import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from camshaft import LLM, ConfigError, GenerationError, InvalidRequestError, SamplingParams, connect
from tests.support.agent_model import ANSWER, ARGUMENTS, LOOK, THOUGHT
from tests.support.models import EOS, byte_level_tokenizer, edit_json, save_tiny_model

TOKENIZER = byte_level_tokenizer()
LETTERS = {TOKENIZER.token_to_id(letter): 30.0 for letter in "abcdefgh"}


def params(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": 20, "ignore_eos": True} | settings)


def first(llm, prompt="Hello", **settings):
    return llm.generate(prompt, params(**settings))[0].outputs[0]


def test_results_keep_the_order_of_the_prompts_in_every_form(llm):
    ids = TOKENIZER.encode("Hello").ids
    forms = ["Hello", "other", {"prompt": "Hello"}, {"prompt_token_ids": np.array(ids)}, ids]
    results = llm.generate(forms, params(), priority=[3, 2, 1, 0, -1])
    assert [result.prompt for result in results] == ["Hello", "other", "Hello", None, None]
    [choice] = results[0].outputs
    assert [result.outputs == [choice] for result in results] == [True, False, True, True, True]
    assert results[0].prompt_token_ids == ids and results[0].finished
    assert (choice.text, choice.finish_reason) == (TOKENIZER.decode(choice.token_ids), "length")
    assert llm.generate([]) == []


def test_chat_applies_the_template(llm):
    messages = [{"role": "user", "content": "Hi"}]
    [one], [same, _] = llm.chat(messages, params()), llm.chat([messages, messages * 2], params())
    assert one.prompt == "<s>user\nHi</s><s>assistant\n" and one.prompt_token_ids[0] == 1
    assert one.outputs == same.outputs


def test_a_stream_adds_up_to_the_whole(llm):
    whole = first(llm, logprobs=1, max_tokens=200)
    pieces = [delta.outputs[0] for delta in llm.stream("Hello", params(logprobs=1, max_tokens=200))]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [entry for piece in pieces for entry in piece.logprobs] == whole.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    chosen = [
        entry[token].logprob for token, entry in zip(whole.token_ids, whole.logprobs, strict=True)
    ]
    assert whole.cumulative_logprob == pytest.approx(sum(chosen))


def test_a_stop_string_ends_the_text_and_the_tokens(llm):
    sampled = {"logit_bias": LETTERS, "temperature": 1, "seed": 0}
    whole = first(llm, **sampled)
    stop = whole.text[8:11]
    cut = whole.text.index(stop)
    stopped = first(llm, **sampled, stop=["zz", stop])
    assert (stopped.text, stopped.token_ids) == (whole.text[:cut], whole.token_ids[: cut + 3])
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", stop)
    kept = first(llm, **sampled, stop=stop, include_stop_str_in_output=True)
    assert kept.text == whole.text[: cut + 3]
    assert first(llm, **sampled, stop=whole.text[-2:] + "z").text == whole.text
    assert len(first(llm, **sampled, stop=stop, min_tokens=12).token_ids) > 12


def test_stop_tokens_and_eos(llm):
    letter = TOKENIZER.token_to_id("a")
    by_token = first(llm, logit_bias={letter: 100}, stop_token_ids=[letter])
    assert (by_token.token_ids, by_token.text, by_token.stop_reason) == ([letter], "", letter)
    by_eos = first(llm, logit_bias={EOS: 100}, ignore_eos=False)
    assert (by_eos.token_ids, by_eos.finish_reason, by_eos.stop_reason) == ([EOS], "stop", None)
    assert first(llm, logit_bias={EOS: 100}, max_tokens=2).text == ""
    assert (
        first(llm, logit_bias={EOS: 100}, max_tokens=2, skip_special_tokens=False).text
        == "</s></s>"
    )


def test_generation_config_gives_the_eos_ids_and_the_defaults(model_copy):
    edit_json(model_copy / "generation_config.json", eos_token_id=[EOS, 9], top_k=1)
    with LLM(model_copy) as llm:
        choice = first(llm, logit_bias={EOS: 90, 9: 100}, min_tokens=5, ignore_eos=False)
        assert llm.generate("Hello")[0].outputs[0].token_ids[:3] == first(llm).token_ids[:3]
    assert not {EOS, 9} & set(choice.token_ids[:5])
    assert (choice.token_ids[5:], choice.finish_reason) == ([9], "stop")


def test_choices_differ_and_repeat(llm):
    one, again = llm.generate(["Hello"] * 2, params(n=3, seed=5, temperature=1))
    assert [choice.index for choice in one.outputs] == [0, 1, 2]
    assert len({choice.text for choice in one.outputs}) == 3 and one.outputs == again.outputs
    assert first(llm, temperature=1) != first(llm, temperature=1)


def test_extreme_values_mean_what_they_should(llm):
    assert first(llm, temperature=1e-40) == first(llm)
    assert first(llm, temperature=1, seed=1, top_k=9_999_999) == first(llm, temperature=1, seed=1)
    assert first(llm, temperature=1, seed=2**64 - 1) == first(llm, temperature=1, seed=-1)
    entries = first(llm, temperature=1, top_k=1, logprobs=5).logprobs[0].values()
    assert [entry.rank for entry in entries] == [1, 2, 3, 4, 5]
    assert all(math.isfinite(entry.logprob) for entry in entries)


def test_a_prompt_is_scored_alike_when_it_is_cached(llm):
    prompt, scoring = "Score me. " * 40, params(max_tokens=0, prompt_logprobs=1)
    [cold], [warm] = llm.generate(prompt, scoring), llm.generate(prompt, scoring)
    assert cold.prompt_logprobs == warm.prompt_logprobs and cold.prompt_logprobs[0] is None
    assert [next(iter(entry)) for entry in cold.prompt_logprobs[1:]] == cold.prompt_token_ids[1:]
    assert (cold.outputs[0].token_ids, cold.outputs[0].finish_reason) == ([], "length")


@pytest.mark.parametrize(
    ("prompt", "settings", "priority", "message"),
    [
        ("", {}, 0, "empty"),
        ([[]], {}, 0, "empty"),
        (["fine", "\ud800"], {}, 0, "At index 1.*surrogate"),
        ([[-1]], {}, 0, "token ids from 0"),
        ([[261]], {}, 0, "token ids from 0 to 260"),
        ([None], {}, 0, "prompt must be a string"),
        ("x" * 5000, {}, 0, "5000 tokens.*4096"),
        ("x", {"logit_bias": {261: 1}}, 0, "logit_bias"),
        ("x", {"stop_token_ids": [261]}, 0, "stop_token_ids"),
        ("x", {"logprobs": 21}, 0, "max_logprobs"),
        ("x", {}, 2**31, "priority"),
        ("x", {}, 1.5, "priority"),
        ("x", {}, "high", "priority"),
        ("x", {}, [1, 2], "1 prompts, but priority has 2"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_disturbs_no_other(llm, prompt, settings, priority, message):
    bystander = llm.stream("Hello", params(max_tokens=100))
    tokens = next(bystander).outputs[0].token_ids
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate(prompt, params(**settings), priority=priority)
    tokens += [token for delta in bystander for token in delta.outputs[0].token_ids]
    assert tokens == first(llm, max_tokens=100).token_ids


def test_parameters_changed_after_construction_are_checked(llm):
    changed = params()
    changed.top_p = 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        llm.generate("x", changed)


def test_the_context_limit(tiny_model):
    with LLM(tiny_model, max_model_len=32) as llm:
        assert len(first(llm, [5] * 31, max_tokens=None).token_ids) == 1
        for length in (32, 33):
            with pytest.raises(InvalidRequestError, match=f"{length} tokens.* is 32"):
                first(llm, [5] * length)


def test_case_17_a_context_larger_than_the_cache(tiny_model):
    with pytest.raises(ConfigError, match=r"holds 64 tokens.*256.*num_gpu_blocks_override"):
        LLM(tiny_model, num_gpu_blocks_override=4, max_model_len=256)
    with LLM(tiny_model, num_gpu_blocks_override=4) as llm:
        with pytest.raises(InvalidRequestError, match=r"100 tokens.* is 64"):
            first(llm, [5] * 100)
        assert len(first(llm, [5] * 4, max_tokens=None).token_ids) == 60


def test_more_prompts_than_the_queue_holds(tiny_model):
    with LLM(tiny_model, max_waiting_requests=4, max_num_seqs=2) as llm:
        results = llm.generate([[token] for token in range(200)], params(max_tokens=2))
    assert [result.prompt_token_ids for result in results] == [[token] for token in range(200)]


def test_fcfs_warns_once_about_priorities(tiny_model, caplog):
    with LLM(tiny_model, scheduling_policy="fcfs") as llm:
        llm.generate(["a", "b"], params(), priority=[1, 2])
    assert caplog.text.count("Priorities are ignored") == 1


def test_threads_share_one_engine(llm):
    barrier = threading.Barrier(8)

    def ask(number):
        barrier.wait()
        return first(llm, f"prompt {number}")

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert together == [first(llm, f"prompt {number}") for number in range(8)]


def test_a_request_that_gives_nan_fails_alone(tmp_path):
    def poison_token_7(model):
        model.model.embed_tokens.weight[7] = math.nan

    clean, avoid = [5] * 40, {"logit_bias": {7: -100}}
    with LLM(save_tiny_model(tmp_path, edit=poison_token_7), max_num_batched_tokens=35) as llm:
        with pytest.raises(GenerationError, match="NaN"):
            first(llm, [*clean[:33], 7, 5, 5, 5])  # its first two blocks are clean, and get cached
        [result] = llm.generate([clean], params(**avoid))
        assert result.num_cached_tokens == 32 and len(result.outputs[0].token_ids) == 20


def test_chat_parses_thoughts_and_calls(agent_server):
    messages, tools = [{"role": "user", "content": "Hi?"}], [{"type": "function", "function": LOOK}]
    params = SamplingParams(temperature=0)
    with connect(agent_server.name) as llm:
        [first] = llm.chat(messages, params, tools=tools, parse=True)[0].outputs
        [call] = first.tool_calls
        assert (first.reasoning, first.text, call.arguments) == (THOUGHT, "Sure.", ARGUMENTS)
        messages += [first.to_message(), {"role": "tool", "tool_call_id": call.id, "content": "."}]
        [second] = llm.chat(messages, params, tools=tools, parse=True)
    assert second.outputs[0].text == ANSWER and ARGUMENTS in second.prompt
