"""The CPU sampler against the reference one, and against the distribution that it should have."""

import random

import numpy as np
import pytest
import torch

from camshaft.protocol.messages import Sampling
from camshaft.protocol.steps import NOT_FINITE, Admission
from camshaft.workers.backends.batch import Batch, Samples
from camshaft.workers.backends.cpu.codegen.host import padded
from camshaft.workers.backends.cpu.kernels.sampler import Sampler, scratch_floats
from camshaft.workers.backends.cpu.kernels.threads import Threads
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.slots import SlotTables
from tests.support.random_sampling import VOCAB, random_sampling


class Bench:
    def __init__(self):
        self.tables = SlotTables(num_slots=500, max_model_len=20_000, block_size=16)
        self.sampler = Sampler(Threads(2, scratch_floats(VOCAB)), self.tables, VOCAB)

    def admit(self, slot, sampling, history=(0,), prompt_length=1):
        self.tables.admit(Admission(slot, list(history), prompt_length, 0, 1, sampling))

    def sample(self, logits, slots, positions):
        """`positions` are those of the tokens to choose."""
        rows = np.zeros((len(slots), padded(VOCAB)), np.float32)
        rows[:, :VOCAB] = logits
        columns = [np.array(column, np.int32) for column in (slots, positions)]
        outputs = np.arange(len(slots), dtype=np.int32)
        batch = Batch(columns[0], columns[1] - 1, None, None, [], outputs, None, 1, Interruptions())
        samples = Samples.allocate(len(slots), 5)
        self.sampler.sample(rows, batch, samples, 0)
        return samples


@pytest.fixture(scope="module")
def bench():
    return Bench()


def test_every_setting_agrees_with_the_reference(bench):
    rng, rows = random.Random(0), 500
    logits = np.random.default_rng(0).normal(0, 2, (rows, VOCAB)).astype(np.float32)
    logits[:, :20] += 5  # the tokens that biases, bans and penalties touch are the likely ones
    logits[::7] = logits[::7].round()  # ties
    positions = [rng.randint(1, 29) for _ in range(rows)]
    expected = Samples.allocate(rows, 5)
    for slot, position in enumerate(positions):
        bench.admit(slot, random_sampling(rng), [rng.randrange(20) for _ in range(30)], 8)
        sample_row(torch.from_numpy(logits[slot]), bench.tables, slot, position, expected, slot)
    actual = bench.sample(logits, range(rows), positions)
    for name in ("tokens", "ranks", "top_tokens"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    for name in ("logprobs", "top_logprobs"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5)


PROBABILITIES = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.04])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 4}, PROBABILITIES[:4]),
        ({"top_p": 0.7}, PROBABILITIES[:3]),
        ({"min_p": 0.5}, PROBABILITIES[:2]),
        ({"top_k": 3, "top_p": 0.8}, PROBABILITIES[:2]),  # top-p acts on what top-k has left
    ],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_come_with_their_probabilities(bench, settings, weights, varied):
    logits = np.full(VOCAB, -100.0)
    logits[:6] = np.log(PROBABILITIES)
    tokens = []
    for first in range(0, 10_000, 500):
        for slot in range(500):
            seed = first + slot if varied == "seed" else 0
            bench.admit(slot, Sampling(**{"seed": seed, "temperature": 1.0} | settings))
        positions = range(first + 1, first + 501) if varied == "position" else [1] * 500
        tokens += bench.sample(logits, range(500), positions).tokens.tolist()
    counts, expected = np.bincount(tokens), len(tokens) * weights / weights.sum()
    assert len(counts) == len(weights)
    assert ((counts - expected) ** 2 / expected).sum() < 21  # chi-squared, p = 0.001


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_fails_alone(bench, poison):
    logits = np.zeros((2, VOCAB))
    logits[:, 5], logits[0, -1] = 50, poison
    bench.admit(0, Sampling(temperature=1.0, logprobs=5))
    assert bench.sample(logits, [0, 0], [1, 1]).tokens.tolist() == [NOT_FINITE, 5]


def test_a_penalty_that_overflows_still_gives_a_token(bench):
    bench.admit(0, Sampling(temperature=1.0, repetition_penalty=1e-300), history=[9])
    assert bench.sample(np.ones(VOCAB), [0], [1]).tokens.tolist() == [9]
