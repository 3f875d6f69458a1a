"""Opens and closes the daemon's state folder, with the files, batches and responses in it.

Each of those has an *owner*, which stands for an API key, or for the key's name if it has one. No
owner sees another's.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

from camshaft.errors import ConfigError
from camshaft.frontend.apis.api import Api
from camshaft.frontend.apis.keys import Allowance, owner_of_key
from camshaft.frontend.batches.stored.batches import StoredBatches
from camshaft.frontend.batches.stored.files import StoredFiles
from camshaft.frontend.batches.stored.folder import FolderInUseError, StateFolder, StorageError
from camshaft.frontend.batches.stored.identity import Identities
from camshaft.frontend.conversations.responses import StoredResponses

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SWEEPS = 3600


class Storage:
    def __init__(self, path: Path, max_file_bytes: int, max_bytes: int) -> None:
        self._folder = StateFolder(path, max_bytes)
        self.files = StoredFiles(self._folder, max_file_bytes)
        self.batches = StoredBatches(self._folder, self.files)
        self.responses = StoredResponses(self._folder)
        self._sweeping: asyncio.Task[None] | None = None
        self._new_owners: dict[str, str] = {}

    async def recover(self) -> None:
        """Recover from the last run. Call it before the model loads, to report problems at once."""
        try:
            if self._folder.exists():
                await self._folder.open(may_exist=True)
                await self.files.recover()
                await self.responses.recover()
                await self.batches.recover()
        except FolderInUseError as error:
            logger.warning("Files, batches and responses on the disk are turned off. %s", error)
        except StorageError as error:
            raise ConfigError(
                f"{error} The folder is {self._folder.path}, and is left alone."
            ) from None

    async def set_keys(self, keys: Mapping[str, Allowance]) -> None:
        """Give each named key what it stored while it had no name, or in format 1.

        Call after `recover`, and whenever the keys have been read again. It never raises.
        """
        owners = ((owner_of_key(key), allowance.owner) for key, allowance in keys.items())
        self._new_owners = {old: new for old, new in owners if old != new}
        await self._change_owners()

    async def start(self, api: Api) -> None:
        identities = Identities(api.engines)
        for model in api.engines.models:
            if model.engine:  # now, while its files are sure to be those that were loaded
                await identities.of(model)
        self.batches.start(api, identities)
        self.responses.start(api.engines, identities)
        self._sweeping = asyncio.create_task(self._sweep())

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        await self.batches.stop()
        await self.responses.close()
        await self._folder.close()

    async def _change_owners(self) -> None:
        with contextlib.suppress(StorageError):  # the next sweep tries again
            for old_owner, new_owner in self._new_owners.items():
                await self.responses.change_owner(old_owner, new_owner)
            query = "SELECT owner FROM files UNION SELECT owner FROM batches"
            for (old,) in await self._folder.read(query):
                if new := self._new_owners.get(old):
                    await self.batches.change_owner(old, new)
                    await self.files.change_owner(old, new)

    async def _sweep(self) -> None:
        while True:
            with contextlib.suppress(StorageError):
                await self.files.remove_expired()
            await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)
            await self._change_owners()
