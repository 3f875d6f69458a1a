"""The definition of sampling, a row at a time. Faster samplers must choose the same tokens."""

import math

import numpy as np
import torch
from torch import Tensor

from camshaft.protocol.messages import Sampling
from camshaft.protocol.steps import NOT_FINITE
from camshaft.workers.backends.batch import Samples
from camshaft.workers.sampling.constraint import Mask
from camshaft.workers.sampling.noise import random_bits
from camshaft.workers.slots import SlotState, SlotTables


def sample_row(
    logits: Tensor,
    tables: SlotTables,
    slot: int,
    position: int,
    samples: Samples,
    index: int,
    mask: Mask | None = None,
) -> None:
    """Choose the token at `position`, or look it up in the prompt, and score it."""
    if not logits.isfinite().all():
        samples.tokens[index] = NOT_FINITE
        return
    state = tables.states[slot]
    if position < state.prompt_length:
        token = int(tables.tokens[slot, position])
    else:
        history = torch.from_numpy(tables.tokens[slot, :position]).to(logits.device).long()
        adjusted = _adjust(logits.double(), state, history)
        if mask is not None:
            bits = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
            adjusted.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -math.inf)
        token = _choose(adjusted, state, position)

    logprobs = logits.log_softmax(-1)  # the model's own, before any adjustment
    top = logits.argsort(descending=True, stable=True)[: samples.top_tokens.shape[1]]
    samples.tokens[index] = token
    samples.logprobs[index] = logprobs[token].item()
    samples.ranks[index] = 1 + int((logits > logits[token]).sum())
    samples.top_tokens[index, : len(top)] = top.tolist()
    samples.top_logprobs[index, : len(top)] = logprobs[top].tolist()


def _adjust(logits: Tensor, state: SlotState[Sampling], history: Tensor) -> Tensor:
    sampling = state.task
    generated = history[state.prompt_length :]
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    if len(generated) < sampling.min_tokens:
        logits[sampling.stop_token_ids] = -math.inf
    seen = logits[history]
    penalty = sampling.repetition_penalty
    logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
    counts = generated.bincount(minlength=len(logits))
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def _choose(logits: Tensor, state: SlotState[Sampling], position: int) -> int:
    sampling = state.task
    if sampling.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / sampling.temperature).exp()
    weights[weights < sampling.min_p] = 0
    # Tokens that tie with the last one kept are kept too.
    if sampling.top_k:
        weights[logits < logits.topk(sampling.top_k).values[-1]] = 0
    if sampling.top_p < 1:
        order = logits.argsort(descending=True)
        mass = weights[order].cumsum(0)
        last_kept = order[(mass < sampling.top_p * mass[-1]).sum()]
        weights[logits < logits[last_kept]] = 0
    bits = random_bits(sampling.seed, position, torch.arange(len(logits), device=logits.device))
    times = -torch.log1p(-(bits.double() + 0.5) / 2**32)
    return int((weights / times).argmax())
