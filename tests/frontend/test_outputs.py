from hypothesis import given
from hypothesis import strategies as st

from camshaft.frontend.outputs import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    accumulate,
    split_delta,
)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=3), st.integers(1, 5), st.booleans())
def test_the_pieces_of_a_delta_merge_into_it_again(lengths, most, finished):
    choices = [
        CompletionOutput(
            index,
            text="x" * length,
            token_ids=[*range(length)],
            logprobs=[{token: Logprob(-1.0, 1, "x")} for token in range(length)],
            finish_reason="stop" if finished else None,
        )
        for index, length in enumerate(lengths)
    ]
    delta = RequestOutput(
        request_id="a",
        prompt=None,
        prompt_token_ids=[1],
        outputs=choices,
        finished=finished,
        prompt_logprobs=[None],
    )
    total = None
    for piece in split_delta(delta, most):
        assert sum(len(choice.token_ids) for choice in piece.outputs) <= most
        assert not (total and total.finished)
        total = accumulate(total, piece)
    assert total == accumulate(None, delta)
