"""The device's copies of the token and block tables, which are patched before each step."""

import numpy as np
import torch
from torch import Tensor

from camshaft.workers.backends.cuda.transfers import upload
from camshaft.workers.slots import SlotTables


class DeviceTables:
    """Mirrors `SlotTables`. Rows that only pad a batch get a spare slot, and a spare KV place."""

    def __init__(
        self, host: SlotTables, spare_place: int, has_states: bool, device: torch.device
    ) -> None:
        self.host = host
        self.spare_slot = len(host.tokens)
        self.spare_place = spare_place
        self.has_states = has_states
        self._changes = host.watch()
        self.tokens, self.blocks = (
            torch.zeros(len(table) + 1, table.shape[1], dtype=torch.int32, device=device)
            for table in (host.tokens, host.blocks)
        )

    def update(self) -> None:
        """Copy what has changed on the host since the last call."""
        host = self.host
        admitted, slots, indexes = self._changes
        width = host.tokens.shape[1]
        spans = [np.arange(host.states[slot].length) + slot * width for slot in set(admitted)]
        tokens = np.concatenate([np.empty(0, np.int64), *spans])
        blocks = np.array(slots, np.int64) * host.blocks.shape[1] + np.array(indexes, np.int64)
        for column in self._changes:
            column.clear()
        for table, on_host, places in (
            (self.tokens, host.tokens, tokens),
            (self.blocks, host.blocks, blocks),
        ):
            if len(places):
                patch = {"places": places, "values": on_host.ravel()[places]}
                _, [arrived] = upload([patch], table.device)
                table.view(-1)[arrived["places"]] = arrived["values"]

    def resolve_tokens(self, slots: Tensor, positions: Tensor, given: Tensor) -> Tensor:
        """Return and record each row's token: the host's if it knew one, else the sampled one."""
        tokens = torch.where(given >= 0, given, self.tokens[slots, positions])
        self.tokens[slots, positions] = tokens
        return tokens
