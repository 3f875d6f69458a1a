"""A layer of experts. No shape depends on the routing, so nothing waits and graphs can hold it."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv

from camshaft.workers.backends.cuda.kernels import rowwise
from camshaft.workers.backends.cuda.matrices import ExpertTiles, multiply
from camshaft.workers.backends.interface import Experts

_COLUMNS = 1024


def mix_experts(
    x: Tensor,
    router_logits: Tensor,
    experts: Experts,
    activate: Callable[[Tensor], Tensor],
    tile_rows: int,
) -> Tensor:
    target = torch.empty_like(x)
    if not len(x):
        return target
    logits = router_logits.float()
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, : experts.chosen]
    if experts.normalizes:
        weights = logits.gather(1, chosen).softmax(-1)
    else:
        weights = logits.softmax(-1).gather(1, chosen)
    tiles = _group_by_expert(chosen.flatten(), experts.count, tile_rows)
    inner = activate(multiply(x, experts.gate_and_up, tile_rows, tiles))
    results = multiply(inner, experts.down, tile_rows, tiles)
    rowwise.add_choices[len(x), cdiv(x.shape[1], _COLUMNS)](
        results, weights * experts.scales[chosen], target, experts.chosen, x.shape[1], _COLUMNS
    )
    return target


def _group_by_expert(choices: Tensor, count: int, rows: int) -> ExpertTiles:
    in_order, order = choices.sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(count + 1, device=choices.device))
    tiles_of = (bounds.diff() + rows - 1) // rows
    tiles_through = tiles_of.cumsum(0)
    most_tiles = len(choices) // rows + min(count, len(choices))
    numbers = torch.arange(most_tiles, device=choices.device)
    experts = torch.searchsorted(tiles_through, numbers, right=True).clamp(max=count - 1)
    starts = bounds[experts] + (numbers - (tiles_through - tiles_of)[experts]) * rows
    return ExpertTiles(order, experts, starts, bounds[experts + 1])
