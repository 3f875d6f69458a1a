"""Logprobs in each of the three shapes that clients read."""

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.outputs import Logprob, TokenLogprobs
from camshaft.frontend.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no -inf


def completion_logprobs(
    token_ids: list[int],
    entries: list[TokenLogprobs | None],
    offsets: list[int],
    tokenizer: Tokenizer,
) -> Json:
    pairs = list(zip(token_ids, entries, strict=True))
    texts = [entry[id].decoded_token if entry else tokenizer.token_text(id) for id, entry in pairs]
    return {
        "tokens": texts,
        "token_logprobs": [_finite(entry[id]) if entry else None for id, entry in pairs],
        "top_logprobs": [_by_text(entry) if entry else None for entry in entries],
        "text_offset": offsets,
    }


def chat_logprobs(
    token_ids: list[int], entries: list[TokenLogprobs], alternatives: int, tokenizer: Tokenizer
) -> Json:
    def describe(token: int, score: Logprob) -> Json:
        raw = list(tokenizer.token_bytes(token))
        return {"token": score.decoded_token, "logprob": _finite(score), "bytes": raw}

    def likeliest(entry: TokenLogprobs) -> list[Json]:
        ranked = sorted(entry.items(), key=lambda item: item[1].rank)
        return [describe(*item) for item in ranked[:alternatives]]

    content = [
        describe(token, entry[token]) | {"top_logprobs": likeliest(entry)}
        for token, entry in zip(token_ids, entries, strict=True)
    ]
    return {"content": content}


def logprobs_by_id(entries: list[TokenLogprobs | None] | None) -> list[TokenLogprobs | None]:
    """vLLM's `prompt_logprobs`."""
    return [
        entry and {id: Logprob(_finite(s), s.rank, s.decoded_token) for id, s in entry.items()}
        for entry in entries or ()
    ]


def _by_text(entry: TokenLogprobs) -> dict[str, float]:
    """Different tokens can have the same text. The likeliest of them gets the entry."""
    by_text: dict[str, float] = {}
    for score in sorted(entry.values(), key=lambda score: score.rank):
        by_text.setdefault(score.decoded_token, _finite(score))
    return by_text


def _finite(score: Logprob) -> float:
    return max(score.logprob, _LOWEST)
