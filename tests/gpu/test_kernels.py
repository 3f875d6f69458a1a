"""Every Triton kernel against the reference back end."""

import random

import numpy as np
import pytest
import torch

from camshaft.config import EngineConfig
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.steps import NOT_FINITE, Admission, BlockCopy, Step
from camshaft.workers.backends.batch import Samples
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.backend import CudaBackend
from camshaft.workers.backends.cuda.ops import StepInputs
from camshaft.workers.backends.cuda.sampler import SamplingPlan, sample
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.transfers import upload
from camshaft.workers.backends.interface import Activation, Attention, Experts, Norm
from camshaft.workers.backends.reference import ReferenceBackend
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.capacity import CacheSize
from camshaft.workers.ranks.group import Group
from camshaft.workers.slots import SlotTables
from tests.support.models import TINY_SHAPE
from tests.support.random_sampling import VOCAB, random_sampling

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


@pytest.fixture(params=TOLERANCE)
def dtype(request, device):
    if (request.param, device) == ("bfloat16", "cpu"):
        pytest.skip("the interpreter gets bfloat16 products wrong")
    torch.manual_seed(0)
    return request.param


def backends(device, dtype, **changes):
    shape = read_shape(TINY_SHAPE | {"model_type": "llama"} | changes)
    config = EngineConfig(model="none", device=device, dtype=dtype, enforce_eager=True)
    return [kind(config, shape, Group(), CacheGroups()) for kind in (CudaBackend, ReferenceBackend)]


def assert_close(ours, theirs, dtype):
    torch.testing.assert_close(
        ours.float().cpu(), theirs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype]
    )


def moved(norm, device):
    return norm and Norm(
        norm.weight.to(device), None if norm.bias is None else norm.bias.to(device), norm.epsilon
    )


def test_norms_and_activations(device, dtype):
    cuda, reference = backends(device, dtype)
    x = torch.randn(5, 1100).to(cuda.dtype)
    for bias in (None, torch.randn(1100)):
        norm = Norm(torch.randn(1100), bias, 1e-5)
        ours = cuda.normalize(x.to(device), moved(norm, device))
        assert_close(ours, reference.normalize(x.float(), norm), dtype)
    weight = (torch.randn(2200, 1100) / 30).to(cuda.dtype).float().numpy()
    for name in ("gated_linear", "activated_linear"):
        ours, theirs = (
            getattr(ops, name)(rows, ops.load_matrix([weight]), Activation(1.6, 0.07))
            for ops, rows in ((cuda, x.to(device)), (reference, x.float()))
        )
        assert_close(ours, theirs, dtype)


@pytest.mark.parametrize(
    ("shape", "window", "extras", "programs"),
    [
        ({}, 0, True, 1),
        ({}, 0, False, 18),
        ({"head_dim": 80, "num_attention_heads": 20, "num_key_value_heads": 1}, 37, True, 12),
    ],
    ids=["whole contexts", "split contexts", "a window, and a group larger than a tile"],
)
def test_attention_over_chunks_decodes_and_drafts(device, dtype, shape, window, extras, programs):
    cuda, reference = backends(device, dtype, **shape)
    cuda._programs_to_fill, mixer = programs, cuda.shape.layers[1].mixer
    heads, kv_heads, dim = mixer.num_attention_heads, mixer.num_key_value_heads, mixer.head_dim
    tables = SlotTables(3, 192, 16)
    tables.blocks[:] = np.random.default_rng(0).permutation(36).reshape(3, 12)
    for backend in (cuda, reference):
        backend.prepare(tables, CacheSize(36, 192, CacheGroups()))
    cuda.block_table = torch.from_numpy(tables.blocks).to(device)
    norms = [Norm(torch.randn(dim), None, 1e-6) if extras else None for _ in range(2)]
    computed, earlier = [140, 0, 13], torch.randn(reference.cache.shape).to(cuda.dtype)
    reference.cache.fill_(torch.nan)
    for blocks, count in zip(tables.blocks, computed, strict=True):
        places = blocks[np.arange(count) // 16] * 16 + np.arange(count) % 16
        reference.cache[places] = earlier[places].float()
    with torch.inference_mode():
        cuda.cache[:36] = reference.cache.unflatten(0, (36, 16))
    for counts, tile in (([6, 1, 5], 64), ([1, 1, 3], 16)):
        builder = BatchBuilder(1, None)
        for slot, count in enumerate(counts):
            builder.add(slot, computed[slot], computed[slot] + count, [])
            computed[slot] += count
        batch = reference.batch = builder.build()
        places = tables.blocks[batch.slots, batch.positions // 16] * 16 + batch.positions % 16
        columns = batch.slots, batch.positions, places, batch.split_queries(heads // kv_heads, tile)
        slots, positions, places, bounds = (torch.from_numpy(c).to(device) for c in columns)
        by_group = {heads // kv_heads: bounds}
        cuda.inputs = StepInputs(None, slots, positions, [places], None, by_group, tile, None, [])
        qkv = torch.randn(sum(counts), (heads + 2 * kv_heads) * dim).to(cuda.dtype)
        angles = reference.rotary_angles(torch.linspace(1, 0, dim // 3), 1.1) if extras else None
        how = Attention(1, heads, kv_heads, dim, 0.1, window, True, *norms, extras)
        theirs = reference.attend(qkv.float(), angles, how)
        how = how._replace(query_norm=moved(norms[0], device), key_norm=moved(norms[1], device))
        with torch.inference_mode():
            ours = cuda.attend(qkv.to(device), angles.to(device) if extras else None, how)
        assert_close(ours, theirs, dtype)


@pytest.mark.parametrize("rows", [1, 70])  # with 70, an expert has several tiles
def test_experts(device, dtype, rows):
    cuda, reference = backends(device, dtype)
    x, logits = (torch.randn(rows, width).to(cuda.dtype) for width in (70, 4))
    logits[:, 0], logits[::2, 1:] = 9, 0  # every row takes the first, and some have ties
    sizes = (4 * 37, 70), (4 * 37, 70), (4 * 70, 37)
    gate, up, down = ((torch.randn(size) / 8).to(cuda.dtype).float().numpy() for size in sizes)

    def mix(ops, *inputs):
        scales = ops.load_parameter(np.array([1, 2000, 3000, 4000]))
        matrices = ops.load_experts([gate, up], 4), ops.load_experts([down], 4)
        return ops.mix_experts(
            *inputs, Experts(4, 2, rows == 1, scales, *matrices, Activation(1, 0))
        )

    theirs = mix(reference, x.float(), logits.float())
    assert_close(mix(cuda, x.to(device), logits.to(device)), theirs, dtype)


def test_the_sampler_chooses_the_reference_tokens(device):
    rng, rows, device = random.Random(0), 100, torch.device(device)
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 2, (rows, 3 * VOCAB))).float()
    logits[:, :20] += 6
    logits[::7] = logits[::7].round()  # ties
    logits[1, 5] = torch.nan
    tables, expected = SlotTables(rows, 32, 16), Samples.allocate(rows, 5)
    on_device, masks = DeviceTables(tables, 0, device), {}
    histories = [[rng.randrange(20) for _ in range(30)] for _ in range(rows)]
    tables.apply(
        Step(0, [Admission(n, h, 8, 0, 1, random_sampling(rng)) for n, h in enumerate(histories)])
    )
    positions = np.array([rng.randint(1, 29) for _ in range(rows)], np.int32)
    for slot, position in enumerate(positions.tolist()):
        if slot % 5 == 0:
            masks[slot] = np.frombuffer(rng.randbytes(4 * -(-3 * VOCAB // 32)), np.uint32)
        sample_row(logits[slot], tables, slot, position, expected, slot, masks.get(slot))

    plan = SamplingPlan(tables, np.arange(rows, dtype=np.int32), positions, masks)
    patches, given = upload([on_device.take_patches(), plan.arrays], device)
    on_device.apply(patches)
    tokens, scores = sample(logits.to(device), plan, given, on_device)
    assert tokens.tolist() == expected.tokens.tolist() and tokens[1] == NOT_FINITE
    for name in ("logprobs", "ranks", "top_logprobs"):
        ours, theirs = scores[name].cpu().numpy(), getattr(expected, name)
        np.testing.assert_allclose(np.delete(ours, 1, 0), np.delete(theirs, 1, 0), atol=1e-4)


def test_blocks_go_to_the_host_and_back_in_order(device):
    cuda, _ = backends(device, "float16")
    cuda.prepare(SlotTables(1, 16, 16), CacheSize(3, 16, CacheGroups(), host_blocks=1))
    with torch.inference_mode():
        before = cuda.cache.normal_().clone()
    moves = [(0, True), (2, False), (1, True), (0, False)]
    cuda.copy_blocks([BlockCopy(block, 0, to_host) for block, to_host in moves])
    assert torch.equal(cuda.cache[:3], before[[1, 1, 0]])
