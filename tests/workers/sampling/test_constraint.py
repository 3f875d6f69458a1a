"""Masks must depend on a request's tokens alone, however they were drafted and verified."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer, grammar_from

from camshaft import GenerationError, SamplingParams, StructuredOutputsParams
from camshaft.protocol.messages import Sampling, Start, Thinking
from camshaft.workers.sampling.constraint import Constraint
from tests.support.models import EOS, byte_level_tokenizer

TOKENIZER = byte_level_tokenizer()
VOCABULARY = LLTokenizer(TOKENIZER.to_str(), eos_token=EOS)
MODEL = SimpleNamespace(shape=SimpleNamespace(vocab_size=TOKENIZER.get_vocab_size()))
ENGINE = Start(None, MODEL, eos_token_ids=[EOS])
START, END, A, B, C = 0, 1, *TOKENIZER.encode("abc").ids


def constraint(regex, **fields):
    matcher = regex and LLMatcher(VOCABULARY, grammar_from("regex", regex))
    return Constraint(ENGINE, Sampling(**fields), 0, matcher)


def allowed(mask):
    return [token for token in (START, END, A, B, C) if mask[token // 32] >> token % 32 & 1]


def allowed_after(tokens, regex, **fields):
    [mask] = constraint(regex, **fields).masks(np.array(tokens, np.int32), len(tokens), 0)
    return allowed(mask)


def test_an_answer_that_opens_a_call_is_free_and_any_other_is_not():
    fields = {"regex": "a+", "call_openings": [[A, A, B], [C]]}
    assert [allowed_after(tokens, **fields) for tokens in ([], [A], [A, A], [A, A, A])] == [
        *([A, C], [A], [A, B], [A])
    ]
    assert len(allowed_after([A, A, B], **fields)) == len(allowed_after([C], **fields)) == 5


@given(st.sampled_from([None, "[abc]*"]), st.booleans(), st.integers(0, 4), st.data())
def test_drafts_change_no_mask(regex, has_begun, budget, data):
    fields = {
        "thinking": Thinking(START, END, has_begun, budget),
        "banned_sequences": [[A, B], [C, C, C]],
        "call_openings": [[B, START]],
    }
    drafting, tokens = constraint(regex, **fields), []
    while len(tokens) < 12:
        drafts = data.draw(st.lists(st.sampled_from([START, END, A, B, C]), max_size=4))
        masks = drafting.masks(np.array(tokens + drafts, np.int32), len(tokens), len(drafts))
        for count, mask in enumerate(masks):
            assert allowed(mask) == allowed_after(tokens + drafts[:count], regex, **fields)
        accepted = data.draw(st.integers(0, len(masks) - 1))
        tokens += [*drafts[:accepted], data.draw(st.sampled_from(allowed(masks[accepted])))]


def test_bad_words_never_appear_in_any_choice(llm):
    params = {"max_tokens": 60, "seed": 1, "n": 3, "logit_bias": {A: 100, B: 100}}
    [free], [banned] = (
        llm.generate("a", SamplingParams(**params, bad_words=words)) for words in (None, ["aab"])
    )
    assert any("aab" in choice.text for choice in free.outputs[1:])
    assert not any("aab" in choice.text for choice in banned.outputs)
    shape = StructuredOutputsParams(choice=["aab"])
    with pytest.raises(GenerationError, match="bad_words"):
        llm.generate("a", SamplingParams(structured_outputs=shape, bad_words=["aab"]))
