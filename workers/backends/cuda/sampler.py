"""Samples a batch on the device. `reference_sampler` says what the result must be.

The host knows every row's settings, so it lists the rows that need each costly stage, and the
device never has to be asked. torch chooses the order of a sum by the shape of the batch, so
logprobs add probabilities up as integers, for which the order makes no difference.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from camshaft.protocol.messages import NO_LOGPROBS
from camshaft.protocol.steps import NOT_FINITE
from camshaft.workers.backends.batch import Ints
from camshaft.workers.backends.cuda.kernels.sampling import find_floors, race
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.transfers import Arrays, Tensors
from camshaft.workers.sampling.constraint import Mask
from camshaft.workers.slots import SlotTables

_TOKENS_PER_PROGRAM = 2048
_TOKENS_AT_ONCE = 4096  # in a program that goes through a whole row
_FLOATS = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"
_MASS_OF_THE_PEAK = 2.0**40  # so a vocabulary of up to 2**23 tokens fits an int64
_LARGEST = torch.finfo(torch.float32).max


class SamplingPlan:
    """The sampler's inputs for some output rows. `positions` are where the new tokens will go."""

    def __init__(
        self, tables: SlotTables, slots: Ints, positions: Ints, masks: dict[int, Mask]
    ) -> None:
        settings = tables.settings[slots]
        in_prompt = positions < settings["prompt_length"]
        penalties = settings["presence_penalty"], settings["frequency_penalty"]
        is_penalized = np.any([*penalties, settings["repetition_penalty"] != 1], 0) & ~in_prompt
        wanted = np.where(in_prompt, settings["prompt_logprobs"], settings["logprobs"])
        # Inside a prompt, the next token is known, and is only scored.
        prompt_tokens = np.where(in_prompt, tables.tokens[slots, positions], -1)
        self.scored_rows = np.flatnonzero(wanted != NO_LOGPROBS)
        self.alternatives = int(wanted.max())
        self.longest_history = int(positions[is_penalized].max(initial=0))
        self.arrays: Arrays = {
            "slots": slots,
            "positions": positions,
            "prompt_tokens": prompt_tokens.astype(np.int32),
            "scored": self.scored_rows,
            "masked": np.array(list(masks), np.int64),
            "masks": np.array(list(masks.values()), np.uint32).view(np.int32).ravel(),
            "penalized": np.flatnonzero(is_penalized),
            "repetition_penalty": settings["repetition_penalty"].clip(1e-30).astype(np.float32),
            **{name: settings[name] for name in ("seed", "top_k", "prompt_length")},
            **{name: settings[name].astype(np.float32) for name in _FLOATS},
            **_list_biases(tables, slots, settings, positions - settings["prompt_length"]),
        }


def _list_biases(tables: SlotTables, slots: Ints, settings: Any, generated: NDArray[Any]) -> Arrays:
    """List the biases of all rows. Stop tokens that `min_tokens` bans get minus infinity."""
    bans = np.where(generated < settings["min_tokens"], settings["num_stop_tokens"], 0)
    rows, columns = _first_columns(settings["num_biases"])
    ban_rows, ban_columns = _first_columns(bans)
    tokens = (
        tables.bias_tokens[slots[rows], columns],
        tables.stop_tokens[slots[ban_rows], ban_columns],
    )
    values = tables.bias_values[slots[rows], columns], np.full(len(ban_rows), -np.inf, np.float32)
    return {
        "bias_rows": np.concatenate([rows, ban_rows]),
        "bias_tokens": np.concatenate(tokens).astype(np.int64),
        "bias_values": np.concatenate(values),
    }


def _first_columns(counts: NDArray[Any]) -> tuple[NDArray[np.intp], ...]:
    """Return the row and column indexes of the first `counts[row]` cells of every row."""
    return np.nonzero(np.arange(counts.max()) < counts[:, None])


def sample(
    logits: Tensor, plan: SamplingPlan, inputs: Tensors, tables: DeviceTables
) -> tuple[Tensor, Tensors]:
    """Return each row's token, and the other fields of `Samples` for the scored rows.

    `inputs` is the plan's arrays on the device. This overwrites `logits`, and adds the tokens to
    the device's table.
    """
    logits = logits.float()
    is_finite = logits.sum(1).isfinite()
    raw = logits[inputs["scored"]] if len(inputs["scored"]) else None
    if len(inputs["bias_rows"]):
        places = inputs["bias_rows"] * logits.shape[1] + inputs["bias_tokens"]
        logits.view(-1).index_add_(0, places, inputs["bias_values"])
    if len(rows := inputs["penalized"]):
        history = tables.tokens[inputs["slots"][rows], : plan.longest_history]
        logits[rows] = _penalize(logits[rows], history.long(), _settings_of(inputs, rows))
    if len(rows := inputs["masked"]):
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        bits = (inputs["masks"][:, None] >> shifts & 1).view(len(rows), -1)[:, : logits.shape[1]]
        logits[rows] = logits[rows].masked_fill_(bits == 0, -torch.inf)

    tokens = torch.where(is_finite, _choose(logits, inputs), 0)
    tokens = torch.where(inputs["prompt_tokens"] >= 0, inputs["prompt_tokens"], tokens)
    tables.tokens[inputs["slots"], inputs["positions"]] = tokens
    scores = {} if raw is None else _score(raw, tokens[inputs["scored"]], plan.alternatives)
    return torch.where(is_finite, tokens, NOT_FINITE), scores


def _settings_of(inputs: Tensors, rows: Tensor) -> Callable[[str], Tensor]:
    """Return a function that gives a setting of these rows by name, as a column."""
    return lambda name: inputs[name][rows, None]


def _penalize(logits: Tensor, history: Tensor, setting: Callable[[str], Tensor]) -> Tensor:
    places = torch.arange(history.shape[1], device=logits.device)
    is_past = places < setting("positions")
    history = history * is_past  # later positions may hold anything
    is_generated = is_past & (places >= setting("prompt_length"))
    seen = torch.zeros_like(logits).scatter_add_(1, history, is_past.float())
    counts = torch.zeros_like(logits).scatter_add_(1, history, is_generated.float())
    penalty = torch.where(seen > 0, setting("repetition_penalty"), 1.0)
    logits = torch.where(logits > 0, logits / penalty, logits * penalty).clamp(max=_LARGEST)
    logits = logits - setting("frequency_penalty") * counts
    return logits - setting("presence_penalty") * (counts > 0)


def _choose(logits: Tensor, inputs: Tensors) -> Tensor:
    """Sample each row. min-p, top-k and top-p all become a *floor*: the lowest logit allowed."""
    temperatures = inputs["temperature"]
    peaks = logits.new_empty(len(logits))
    floors = logits.new_empty(len(logits))
    find_floors[(len(logits),)](
        logits,
        peaks,
        floors,
        temperatures,
        inputs["min_p"],
        inputs["top_k"],
        inputs["top_p"],
        VOCABULARY=logits.shape[1],
        TOKENS=min(_TOKENS_AT_ONCE, next_power_of_2(logits.shape[1])),
        num_warps=16,
    )
    grid = len(logits), cdiv(logits.shape[1], _TOKENS_PER_PROGRAM)
    scores = logits.new_empty(grid)
    tokens = logits.new_empty(grid, dtype=torch.int32)
    race[grid](
        logits,
        peaks,
        floors,
        temperatures,
        inputs["seed"],
        inputs["positions"],
        scores,
        tokens,
        VOCABULARY=logits.shape[1],
        TOKENS=_TOKENS_PER_PROGRAM,
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _masses(below_peak: Tensor) -> Tensor:
    """Return unnormalized probabilities in fixed point."""
    return below_peak.exp().mul_(_MASS_OF_THE_PEAK).round_().long()


def _score(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensors:
    own = logits.gather(1, tokens[:, None].long())
    peaks = logits.amax(1, keepdim=True)
    mass = _masses(logits - peaks).sum(1, keepdim=True)
    normalizers = peaks + (mass.double() / _MASS_OF_THE_PEAK).log().float()
    top_tokens = _likeliest(logits, alternatives)
    return {
        "logprobs": (own - normalizers)[:, 0],
        "ranks": 1 + (logits > own).sum(1),
        "top_tokens": top_tokens,
        "top_logprobs": logits.gather(1, top_tokens) - normalizers,
    }


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """Return the top tokens. The lower token wins a tie, which `topk` alone leaves to chance."""
    if not count:
        return logits.new_empty(len(logits), 0, dtype=torch.int64)
    bits = logits.view(torch.int32)
    in_order = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers that compare as the floats do
    tokens = torch.arange(logits.shape[1], device=logits.device)
    return in_order.long().mul_(len(tokens)).sub_(tokens).topk(count).indices
