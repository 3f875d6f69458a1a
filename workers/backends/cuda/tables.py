"""The device's copies of the token and block tables, updated by patches in each upload."""

import numpy as np
import torch
from torch import Tensor

from camshaft.workers.backends.cuda.transfers import Arrays
from camshaft.workers.slots import SlotTables


class DeviceTables:
    """Mirrors `SlotTables`, with one more slot for the rows that only pad a batch.

    That slot's block table points at `spare_block`, which no request gets.
    """

    def __init__(self, host: SlotTables, spare_block: int, device: torch.device) -> None:
        self.host = host
        self._changes = host.watch()
        self.spare_slot = len(host.tokens)
        self.tokens, self.blocks = (
            torch.zeros(len(table) + 1, table.shape[1], dtype=torch.int32, device=device)
            for table in (host.tokens, host.blocks)
        )
        self.blocks[self.spare_slot] = spare_block

    def take_patches(self) -> Arrays:
        """Return what has changed on the host since the last call, as flat indexes and values."""
        host = self.host
        admitted, slots, indexes = self._changes
        width = host.tokens.shape[1]
        spans = [np.arange(host.states[slot].length) + slot * width for slot in set(admitted)]
        tokens = np.concatenate([np.empty(0, np.int64), *spans])
        blocks = np.array(slots, np.int64) * host.blocks.shape[1] + np.array(indexes, np.int64)
        for column in self._changes:
            column.clear()
        return {
            "token_places": tokens,
            "tokens": host.tokens.ravel()[tokens],
            "block_places": blocks,
            "blocks": host.blocks.ravel()[blocks],
        }

    def apply(self, patches: dict[str, Tensor]) -> None:
        if len(patches["tokens"]):
            self.tokens.view(-1)[patches["token_places"]] = patches["tokens"]
        if len(patches["blocks"]):
            self.blocks.view(-1)[patches["block_places"]] = patches["blocks"]

    def resolve_tokens(self, slots: Tensor, positions: Tensor, given: Tensor) -> Tensor:
        """Return and record each row's token: the host's if it knew one, else the sampled one."""
        tokens = torch.where(given >= 0, given, self.tokens[slots, positions])
        self.tokens[slots, positions] = tokens
        return tokens
