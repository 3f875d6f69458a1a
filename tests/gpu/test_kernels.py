"""Every Triton kernel against the reference back end."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.steps import NOT_FINITE, Admission, BlockCopy, Step
from camshaft.workers.backends.batch import Samples
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.backend import CudaBackend
from camshaft.workers.backends.cuda.matrices import look_up
from camshaft.workers.backends.cuda.ops import StepInputs
from camshaft.workers.backends.cuda.sampler import SamplingPlan, sample
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.tiles import Tiles
from camshaft.workers.backends.cuda.transfers import allocate_host_tier, upload
from camshaft.workers.backends.interface import Activation, Attention, Experts, Norm
from camshaft.workers.backends.reference import ReferenceBackend
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.capacity import CacheSize
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.slots import SlotTables
from tests.support.gguf_models import PACKED_ON_GPU, random_matrix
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
    return [
        kind(config, shape, Communicator(), CacheGroups())
        for kind in (CudaBackend, ReferenceBackend)
    ]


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
    ids=[
        "whole contexts",
        "split contexts",
        "a window, and a row that overflows a tile",
    ],
)
def test_attention_over_chunks_decodes_and_drafts(device, dtype, shape, window, extras, programs):
    cuda, reference = backends(device, dtype, **shape)
    cuda.tiles, mixer = Tiles(False, programs, 0), cuda.shape.layers[1].mixer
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
        builder = BatchBuilder()
        for slot, count in enumerate(counts):
            builder.add(slot, computed[slot], computed[slot] + count, [])
            computed[slot] += count
        batch = reference.batch = builder.build()
        places = tables.blocks[batch.slots, batch.positions // 16] * 16 + batch.positions % 16
        columns = batch.slots, batch.positions, places, batch.split_queries(heads // kv_heads, tile)
        slots, positions, places, bounds = (torch.from_numpy(c).to(device) for c in columns)
        query_bounds = {heads // kv_heads: bounds}
        cuda.inputs = StepInputs(
            None, slots, positions, positions, None, [places], None, query_bounds, tile, None, []
        )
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


@pytest.mark.parametrize("type_name", PACKED_ON_GPU)
def test_a_quantized_matrix_stays_packed_and_keeps_the_files_values(device, type_name):
    cuda, _ = backends(device, "float32")
    stored = random_matrix(type_name, 19, 512 if "K" in type_name else 480)
    matrix = cuda.load_matrix([stored])
    assert (
        matrix.parts[0].rows.nbytes
        <= (1.25 if type_name == "Q2_K" else 1.1) * stored.records.nbytes
    )
    rows = look_up(torch.arange(19, dtype=torch.int32, device=device), matrix, torch.float32)
    np.testing.assert_allclose(rows.cpu(), stored.dequantize(), rtol=0, atol=1e-7)


@pytest.mark.parametrize("rows", [3, 70])
def test_a_product_of_mixed_types_with_a_share_that_cuts_through_blocks(device, dtype, rows):
    cuda, reference = backends(device, dtype)
    types = "Q4_K", "Q4_K", "Q6_K", "Q8_0", "IQ4_XS"
    parts = [random_matrix(name, 35, 256, seed) for seed, name in enumerate(types)]
    parts = [replace(part, inputs=range(70, 250)) for part in parts]
    x, bias = torch.randn(rows, 180).to(cuda.dtype), torch.randn(175).numpy()
    matrix = cuda.load_matrix(parts, bias)
    assert [part.outputs for part in matrix.parts] == [70, 35, 35, 35]
    theirs = reference.linear(x.float(), reference.load_matrix(parts, bias))
    assert_close(cuda.linear(x.to(device), matrix), theirs, dtype)


def test_quantized_experts(device, dtype):
    cuda, reference = backends(device, dtype)
    x, logits = (torch.randn(5, width).to(cuda.dtype) for width in (256, 3))
    gate, up = (random_matrix("Q4_K", 3 * 32, 256, seed) for seed in range(2))

    def mix(ops, *inputs):
        down = ops.load_experts([random_matrix("Q8_0", 3 * 256, 32)], 3)
        matrices = ops.load_parameter(np.ones(3)), ops.load_experts([gate, up], 3), down
        return ops.mix_experts(*inputs, Experts(3, 2, True, *matrices, Activation(1, 0)))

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
    tokens, scores = sample(logits.to(device, copy=True), plan, given, on_device)
    assert tokens.tolist() == expected.tokens.tolist() and tokens[1] == NOT_FINITE
    for name in ("logprobs", "ranks", "top_logprobs"):
        ours, theirs = scores[name].cpu().numpy(), getattr(expected, name)
        np.testing.assert_allclose(np.delete(ours, 1, 0), np.delete(theirs, 1, 0), atol=1e-4)
    with_ties = logits[::7].sort(descending=True, stable=True).indices[:, :5]
    assert scores["top_tokens"][::7].tolist() == with_ties.tolist()


def test_blocks_go_to_the_host_and_back_in_order(device):
    cuda, _ = backends(device, "float16")
    cuda.prepare(SlotTables(1, 16, 16), CacheSize(3, 16, CacheGroups(), host_blocks=1))
    with torch.inference_mode():
        before = cuda.cache.normal_().clone()
    moves = [(0, True), (2, False), (1, True), (0, False)]
    cuda.copy_blocks([BlockCopy(block, 0, to_host) for block, to_host in moves])
    assert torch.equal(cuda.cache[:3], before[[1, 1, 0]])


def test_the_host_tier_pins_exactly_its_size(device, monkeypatch):
    runtime = mock.Mock(wraps=torch.cuda.cudart()) if device == "cuda" else mock.Mock()
    if device == "cpu":
        runtime.cudaHostRegister.return_value = 0
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    blocks = allocate_host_tier((1025, 1024), torch.float16, is_pinned=True)
    address = blocks.data_ptr()
    runtime.cudaHostRegister.assert_called_once_with(address, 1025 * 2048, 0)
    assert device == "cpu" or blocks.is_pinned()
    del blocks
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_a_gpu_that_is_full_or_taken_gives_one_line(monkeypatch):
    busy = RuntimeError("CUDA error: device(s) is/are busy or unavailable\nFor debugging, ...")
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=busy))
    with pytest.raises(ConfigError, match=r"GPU 0 can't be opened \(.*unavailable\)\. Another"):
        backends("cuda", "float16")
    cuda, _ = backends("cpu", "float16")
    monkeypatch.setattr(torch.Tensor, "to", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(ConfigError, match="The GPU has no room for the weights"):
        cuda.load_matrix([random_matrix("F32", 4, 4)])
