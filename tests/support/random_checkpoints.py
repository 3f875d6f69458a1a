"""Tiny random checkpoints made without transformers, and the reference back end's answers."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from camshaft.config import EngineConfig, build_config
from camshaft.frontend.model.families import read_shape
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.cache_groups import NO_BLOCK, CacheGroups
from camshaft.protocol.messages import Pooling, Sampling
from camshaft.protocol.steps import Admission, Step
from camshaft.workers.backends.reference import ReferenceBackend
from camshaft.workers.loading import build_model
from camshaft.workers.loop import create_runner
from camshaft.workers.models.loader import Loader
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.weights.checkpoint import Checkpoint
from tests.support.models import TINY_SHAPE, mean_for, save_tokenizer

GPT2_SHAPE = {"n_embd": 60, "n_head": 6, "n_layer": 2}


class _Inventor(Checkpoint):
    """Makes up each tensor that the model asks for, and keeps it."""

    def __init__(self):
        super().__init__()
        self.tensors, self._random = {}, np.random.default_rng(0)

    def __contains__(self, name):
        return False

    def _read(self, name, shape, part, axis):
        mean = -3.0 if "A_log" in name else mean_for(name)
        whole = self.tensors.setdefault(name, self._random.normal(mean, 0.2, shape))
        return whole.take(part, axis).astype(np.float32)


def save_random_model(folder, family="llama", dtype="bfloat16", blur=0.0, **changes):
    """`blur` changes the head a little, which makes a draft model for the model without it."""
    sizes = TINY_SHAPE | (GPT2_SHAPE if family == "gpt2" else {})
    config = sizes | changes | {"model_type": family.split()[0], "dtype": dtype}
    shape, inventor = read_shape(config), _Inventor()
    backend = ReferenceBackend(EngineConfig(model=""), shape, Communicator(), CacheGroups())
    build_model(Loader(inventor, backend))
    if blur:
        head = inventor.tensors["lm_head.weight"]
        head *= np.random.default_rng(1).uniform(1 - blur, 1 + blur, head.shape)
    stored = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    folder.mkdir(exist_ok=True)
    tensors = {name: tensor.astype(stored) for name, tensor in inventor.tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder


def start_runner(model, **settings):
    """A worker's runner, in this process."""
    config = build_config({"model": model, "dtype": "float32", **settings})
    return create_runner(find_model(config).start, memoryview(bytearray(128)), Communicator())


def score_in_one_step(runner, tokens, alternatives=0):
    """The `TokenScore` of each token but the first. The blocks are used in reverse order."""
    admission = Admission(0, tokens, len(tokens), 0, 1, Sampling(prompt_logprobs=alternatives))
    places = list(range(-(-len(tokens) // 16) * runner.ready.groups.count))
    step = Step(1, [admission], [0] * len(places), places, places[::-1], [0], [len(tokens)], [0])
    if runner.ready.groups.num_states:
        step.source_states, step.target_states = [NO_BLOCK], [0]
    return runner.collect(runner.launch(step)).prompt_scores[0]


def pool_in_one_step(runner, inputs):
    """An encoder's vectors. Each input's second segment begins at its fifth token."""
    task, slots = Pooling(second_segment=4), list(range(len(inputs)))
    admissions = [Admission(n, each, len(each), 0, 1, task) for n, each in enumerate(inputs)]
    step = Step(1, admissions, [], [], [], slots, list(map(len, inputs)), [0] * len(inputs))
    vectors = runner.collect(runner.launch(step)).vectors
    return [np.frombuffer(vectors[slot], np.float32) for slot in slots]


def start_reference(model, **settings):
    small = {"max_num_seqs": 2, "max_model_len": 64, "max_logprobs": TINY_SHAPE["vocab_size"]}
    return start_runner(model, backend="reference", **small | settings)


def assert_matches_reference_back_end(result, model, tolerance):
    """A greedy result with logprobs and prompt logprobs."""
    [choice], prompt = result.outputs, result.prompt_token_ids
    everything = TINY_SHAPE["vocab_size"]
    scores = score_in_one_step(start_reference(model), prompt + choice.token_ids, everything)
    assert choice.token_ids == [score.top_token_ids[0] for score in scores[len(prompt) - 1 :]]
    for score, entries in zip(scores, result.prompt_logprobs[1:] + choice.logprobs, strict=True):
        expected = dict(zip(score.top_token_ids, score.top_logprobs, strict=True))
        for token, entry in entries.items():
            assert abs(entry.logprob - expected[token]) < tolerance
