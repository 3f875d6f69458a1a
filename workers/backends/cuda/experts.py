"""A layer of experts. No shape depends on the routing, so nothing waits and graphs can hold it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from camshaft.workers.backends.cuda.kernels.experts import multiply_by_experts
from camshaft.workers.backends.interface import Experts

_FEW_ROWS, _MANY_ROWS, _COLUMNS, _DEPTH = 16, 64, 64, 64  # of a tile


class _Tiles(NamedTuple):
    order: Tensor
    experts: Tensor
    starts: Tensor
    ends: Tensor
    rows: int


def mix_experts(
    x: Tensor, router_logits: Tensor, experts: Experts, activate: Callable[[Tensor], Tensor]
) -> Tensor:
    if not len(x):
        return x.clone()
    logits = router_logits.float()
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, : experts.chosen]
    if experts.normalizes:
        weights = logits.gather(1, chosen).softmax(-1)
    else:
        weights = logits.softmax(-1).gather(1, chosen)
    tiles = _group_by_expert(chosen.flatten(), experts.count)
    inner = activate(_multiply(x, experts.gate_and_up, tiles))
    results = _multiply(inner, experts.down, tiles).view(*chosen.shape, -1)
    return torch.sum(results * (weights * experts.scales[chosen])[..., None], 1).to(x.dtype)


def _group_by_expert(choices: Tensor, count: int) -> _Tiles:
    rows = _FEW_ROWS if len(choices) <= _FEW_ROWS * count else _MANY_ROWS
    in_order, order = choices.sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(count + 1, device=choices.device))
    tiles_of = (bounds.diff() + rows - 1) // rows
    tiles_through = tiles_of.cumsum(0)
    most_tiles = len(choices) // rows + min(count, len(choices))
    numbers = torch.arange(most_tiles, device=choices.device)
    experts = torch.searchsorted(tiles_through, numbers, right=True).clamp(max=count - 1)
    starts = bounds[experts] + (numbers - (tiles_through - tiles_of)[experts]) * rows
    return _Tiles(order, experts, starts, bounds[experts + 1], rows)


def _multiply(x: Tensor, weights: Tensor, tiles: _Tiles) -> Tensor:
    _, outputs, inputs = weights.shape
    target = x.new_empty(len(tiles.order), outputs)
    multiply_by_experts[len(tiles.starts), cdiv(outputs, _COLUMNS)](
        *(x, weights, target, tiles.order, tiles.experts, tiles.starts, tiles.ends),
        *(len(target) // len(x), inputs, outputs, tiles.rows, _COLUMNS, _DEPTH),
        num_stages=2,
    )
    return target
