"""API keys: reads them, and says which priorities and which tenant each one gets."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from camshaft.config import BULK_PRIORITY
from camshaft.errors import ConfigError
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import Priority

SERVICE_TIERS = {
    "priority": -10,
    "fast": -10,
    "ultrafast": -10,
    "default": 0,
    "scale": 0,
    "flex": BULK_PRIORITY,
}


class Allowance(msgspec.Struct, frozen=True):
    """What goes with one API key: its priorities, its tenant, and the owner of what it stores."""

    default: int = 0
    most_urgent: int = checks.INT32[0]
    tenant: str = "anonymous"  # it shows in /metrics, so it never holds a key
    # Unlike the tenant, it stays the same if keys are reordered, or a named key's text changes.
    owner: str = ""


def owner_of_key(key: str) -> str:
    """Name the owner of the files, batches and responses that an unnamed key stores."""
    return hashlib.sha256(b"camshaft owner " + key.encode()).hexdigest()


def _owner_of_name(name: str) -> str:
    # This is hashed too, because a name may hold its key.
    return hashlib.sha256(b"camshaft name " + name.encode()).hexdigest()


def read_keys(plain: Iterable[str], key_file: Path | None) -> dict[str, Allowance]:
    """Read all of a daemon's keys: those of `--api-key`, and those of `--api-key-file`."""
    keys = plain_keys(plain)
    return keys | read_key_file(key_file, keys) if key_file else keys


def plain_keys(keys: Iterable[str]) -> dict[str, Allowance]:
    """Allow each key any priority, and make it a tenant named by its place in the list."""
    return {
        key: Allowance(tenant=f"key:{number}", owner=owner_of_key(key))
        for number, key in enumerate(keys, 1)
    }


class _Key(msgspec.Struct, forbid_unknown_fields=True):
    key: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
    default_priority: Priority | None = None
    most_urgent_priority: Priority | None = None


def read_key_file(path: Path, others: Mapping[str, Allowance] = {}) -> dict[str, Allowance]:
    """Read a TOML file that has a table for each client.

    No client gets the tenant of one of the `others`, and no error message quotes a key.
    """
    try:
        tables = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"Can't read the keys in {path}: {error}") from None
    allowances: dict[str, Allowance] = {}
    keys = [str(table.get("key")) for table in tables.values() if isinstance(table, dict)]
    taken = {allowance.tenant for key, allowance in others.items() if key not in keys}
    for number, (client, table) in enumerate(tables.items(), 1):
        try:
            given = msgspec.convert(table, _Key)
            default = given.default_priority
            limit = given.most_urgent_priority
            default = max(limit or 0, 0) if default is None else default
            if limit is not None and default < limit:
                raise ValueError("default_priority is more urgent than most_urgent_priority")
            if given.key in allowances:
                raise ValueError("another client has the same key")
        except (ValueError, msgspec.ValidationError) as error:
            raise ConfigError(f"[{client}] in {path} is not valid: {error}.") from None
        name = client
        if f"key:{name}" in taken or any(key in name for key in keys):
            name = f"file-{number}"
            while name in tables:
                name += "_"
        allowances[given.key] = Allowance(
            default, default if limit is None else limit, f"key:{name}", _owner_of_name(client)
        )
    if not allowances:
        raise ConfigError(f"{path} holds no keys, which would leave the server open.")
    return allowances
