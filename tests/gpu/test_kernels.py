"""Every Triton kernel against the reference back end."""

import random
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.frontend.model.families import read_shape
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.gguf_tensors import QUANTIZED_TYPES
from camshaft.protocol.steps import NOT_FINITE, Admission, BlockCopy, Step
from camshaft.workers.backends.batch import Samples
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.backend import CudaBackend
from camshaft.workers.backends.cuda.matrices import look_up
from camshaft.workers.backends.cuda.packing import unpack
from camshaft.workers.backends.cuda.sampler import SamplingPlan, sample
from camshaft.workers.backends.cuda.tables import DeviceTables
from camshaft.workers.backends.cuda.tiles import Tiles
from camshaft.workers.backends.cuda.transfers import allocate_host_tier, upload
from camshaft.workers.backends.interface import UNLIMITED, Activation, Attention, Experts, Norm
from camshaft.workers.backends.reference import ReferenceBackend
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.capacity import CacheSize
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.slots import SlotTables
from tests.support.gguf_models import random_matrix
from tests.support.models import TINY_SHAPE
from tests.support.quantized_checkpoints import SAFETENSORS_TYPES
from tests.support.random_sampling import VOCAB, random_sampling

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


@pytest.fixture(params=TOLERANCE)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def backends(device, dtype, batch_invariant=False, **changes):
    shape = read_shape(TINY_SHAPE | {"model_type": "llama"} | changes)
    settings = {"device": device, "dtype": dtype, "batch_invariant": batch_invariant}
    config = EngineConfig(model="none", enforce_eager=True, **settings)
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


def test_the_interpreter_rounds_bfloat16_to_the_nearest(device):
    cuda, _ = backends(device, "bfloat16")
    x, gates = torch.randn(2, 1, 999).bfloat16()
    ours = cuda.multiply_by_sigmoid(x.to(device, copy=True), gates.to(device)).cpu()
    assert (ours != (x.float() * gates.float().sigmoid()).bfloat16()).sum() < 5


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


def attention_rig(cuda, reference, length, computed):
    """Give both back ends the same random KV for three requests, and NaN everywhere else."""
    blocks = 3 * length // 16
    tables = SlotTables(3, length, 16)
    for backend in (cuda, reference):
        backend.prepare(tables, CacheSize(blocks, length, CacheGroups()))
    order = np.random.default_rng(0).permutation(blocks).tolist()
    slots, indexes = np.divmod(range(blocks), length // 16)
    tables.apply(Step(0, [], slots.tolist(), indexes.tolist(), order))
    cache = reference.cache.fill_(torch.nan).flatten(0, 1)
    for slot, count in enumerate(computed):
        places = tables.kv_places(slot, np.arange(count), 0)
        cache[places] = torch.randn(count, cache.shape[1]).to(cuda.dtype).float()
    with torch.inference_mode():
        cuda.cache[:blocks] = reference.cache
        cuda.tables.update()


def attend(cuda, spans, qkv, angles, how, graph_rows=0):
    builder = BatchBuilder()
    for slot, (first, end) in spans.items():
        builder.add(slot, first, end, [])
    batch = builder.build()
    cuda.inputs = cuda.upload_inputs(batch, graph_rows)
    padding = 0, 0, 0, max(graph_rows - len(qkv), 0)
    given = [x if x is None else functional.pad(x, padding).to(cuda.device) for x in (qkv, angles)]
    with torch.inference_mode():
        return batch, cuda.attend(*given, how)[: len(qkv)]


@pytest.mark.parametrize(
    ("shape", "window", "extras", "programs"),
    [
        ({}, 0, True, 1),
        ({}, 0, False, 18),
        ({"head_dim": 80, "num_attention_heads": 20, "num_key_value_heads": 1}, 150, True, 12),
    ],
    ids=["whole contexts", "split contexts", "a window, and a row that overflows a tile"],
)
def test_attention_over_chunks_decodes_and_drafts(device, dtype, shape, window, extras, programs):
    cuda, reference = backends(device, dtype, **shape)
    cuda.tiles, mixer = Tiles(False, programs), cuda.shape.layers[1].mixer
    heads, kv_heads, dim = mixer.num_attention_heads, mixer.num_key_value_heads, mixer.head_dim
    cuda.planners = [cuda._planner(heads, kv_heads, dim, window)]
    norms = [Norm(torch.randn(dim), None, 1e-6) if extras else None for _ in range(2)]
    attention_rig(cuda, reference, 320, computed=[290, 0, 13])
    steps = {0: (290, 296), 1: (0, 1), 2: (13, 18)}, {0: (296, 297), 1: (1, 2), 2: (18, 21)}
    for spans, graph_rows in zip(steps, (0, 8), strict=True):
        positions = torch.cat([torch.arange(*span) for span in spans.values()])
        qkv = torch.randn(len(positions), (heads + 2 * kv_heads) * dim).to(cuda.dtype)
        turns = positions[:, None] * torch.linspace(1, 0, dim // 3)
        angles = 1.1 * torch.cat([turns.cos(), turns.sin()], 1) if extras else None
        how = Attention(1, heads, kv_heads, dim, 0.1, window or UNLIMITED, 0, True, *norms, extras)
        on_device = how._replace(
            query_norm=moved(norms[0], device), key_norm=moved(norms[1], device)
        )
        if extras:
            scores = {"query_growth": 0.2, "growth_period": 9, "score_cap": 2.0, "bias_origin": 320}
            tensors = {"sinks": torch.randn(heads), "bias": torch.randn(heads * 640)}
            how = how._replace(**scores, **tensors)
            on_device = on_device._replace(
                **scores, **{name: its.to(device) for name, its in tensors.items()}
            )
        reference.batch, ours = attend(cuda, spans, qkv, angles, on_device, graph_rows)
        assert_close(ours, reference.attend(qkv.float(), angles, how), dtype)
        assert (cuda.inputs["splits 0"].max() > 1) == (programs > 1)


@pytest.mark.parametrize("start", [250, 2040])  # the number of splits changes soon after each
def test_invariant_attention_has_the_same_bits_however_a_prompt_is_cut(device, start):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12}
    cuda, reference = backends(device, "float32", batch_invariant=True, **heads)
    attention_rig(cuda, reference, 2064, computed=[start, 0, 0])
    qkv, how = torch.randn(12, 48), Attention(1, 2, 1, 12, 0.3)
    reference.batch, whole = attend(cuda, {0: (start, start + 12)}, qkv, None, how)
    assert len(set(cuda.inputs["splits 0"].tolist())) == 2
    assert_close(whole, reference.attend(qkv, None, how), "float32")
    for first, end in pairwise([0, 1, 9, 12]):
        span = {0: (start + first, start + end)}
        assert torch.equal(attend(cuda, span, qkv[first:end], None, how, 8)[1], whole[first:end])


def mix(ops, x, logits, experts, real_rows=None):
    count = torch.tensor([real_rows or len(x)], dtype=torch.int32, device=ops.device)
    ops.inputs = {"real_rows": count}
    x, logits = (each.to(ops.device, getattr(ops, "dtype", torch.float32)) for each in (x, logits))
    return ops.add_experts(x.flip(1), x, logits, experts(ops), 0.5)[:real_rows]


@pytest.mark.parametrize("rows", [1, 70])  # with 70, an expert has several tiles
def test_experts(device, dtype, rows):
    cuda, reference = backends(device, dtype)
    x, logits = (torch.randn(rows + 2, width).to(cuda.dtype) for width in (70, 5))
    logits[:, 0], logits[::2, 1:] = 6, 0  # every row takes the first, and some have ties
    sizes = (5 * 37, 70), (5 * 37, 70), (5 * 70, 37)
    gate, up, down = ((torch.randn(size) / 8).to(cuda.dtype).float().numpy() for size in sizes)

    def experts(ops):
        scales = ops.load_parameter(np.array([1, 200, 300, 400, 100]))
        matrices = ops.load_experts([gate, up], 5), ops.load_experts([down], 5)
        return Experts(5, 2, rows == 1, scales, *matrices, Activation(1, 0))

    theirs = mix(reference, x, logits, experts, rows)
    assert_close(mix(cuda, x, logits, experts, rows), theirs, dtype)
    logits[-1] = torch.nan  # a row that is not a number mustn't disturb the others
    ours = mix(cuda, x, logits, experts)
    assert_close(ours[:rows], theirs, dtype)
    assert ours[-1].isnan().all() and not cuda.expert_counts.any()


@pytest.mark.parametrize("type_name", [*QUANTIZED_TYPES, *SAFETENSORS_TYPES])
def test_a_quantized_matrix_stays_packed_and_keeps_the_files_values(device, type_name):
    cuda, _ = backends(device, "float32")
    stored = random_matrix(type_name, 24, 480 if type_name[-2:] in ("_0", "_1") else 512)
    matrix = cuda.load_matrix([stored])
    assert matrix.parts[0].rows.nbytes <= 1.1 * 24 * 512 * stored.scheme.bytes_per_weight
    rows = look_up(torch.arange(24, dtype=torch.int32, device=device), matrix, torch.float32)
    np.testing.assert_allclose(rows.cpu(), stored.dequantize(), rtol=0, atol=1e-7)
    [(packed, _, (inputs, _, scheme, _), _)] = matrix.parts
    plainly = unpack(packed, scheme, inputs)[:, : rows.shape[1]]
    np.testing.assert_allclose(plainly.cpu(), stored.dequantize(), rtol=0, atol=1e-7)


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


@pytest.mark.parametrize("type_name", ["F32", "Q4_K"])
def test_a_product_split_along_its_inputs_has_the_bits_of_a_whole_one(device, dtype, type_name):
    cuda, reference = backends(device, dtype, batch_invariant=True)
    assert cuda.tiles.slices(3, column_tiles=1, inputs=768) == 3
    parts, bias = [random_matrix(type_name, 35, 768)], torch.randn(35).numpy()
    x, matrix = (torch.randn(70, 768) / 3).to(cuda.dtype), cuda.load_matrix(parts, bias)
    whole, split = (cuda.linear(rows.to(device), matrix) for rows in (x, x[:3]))
    assert_close(whole, reference.linear(x.float(), reference.load_matrix(parts, bias)), dtype)
    assert torch.equal(split, whole[:3])


@pytest.mark.parametrize("up_type", ["Q4_K", "Q5_K"])
def test_quantized_experts(device, dtype, up_type):
    cuda, reference = backends(device, dtype)
    x, logits = (torch.randn(5, width).to(cuda.dtype) for width in (256, 3))
    gate, up = random_matrix("Q4_K", 3 * 32, 256), random_matrix(up_type, 3 * 32, 256, seed=1)

    def experts(ops):
        down = ops.load_experts([random_matrix("Q8_0", 3 * 256, 32)], 3)
        matrices = ops.load_parameter(np.ones(3)), ops.load_experts([gate, up], 3), down
        return Experts(3, 2, True, *matrices, Activation(1, 0))

    assert_close(mix(cuda, x, logits, experts), mix(reference, x, logits, experts), dtype)


def test_the_sampler_chooses_the_reference_tokens(device):
    rng, rows, device = random.Random(0), 100, torch.device(device)
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 2, (rows, 3 * VOCAB))).float()
    logits[:, :20] += 6
    logits[::7] = logits[::7].round()  # ties
    logits[1, 5] = torch.nan
    tables, expected = SlotTables(rows, 32, 16), Samples.allocate(rows, 5)
    on_device, masks = DeviceTables(tables, 0, False, device), {}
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
    on_device.update()
    _, [given] = upload([plan.arrays], device)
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
