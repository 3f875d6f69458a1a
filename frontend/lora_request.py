"""Names the LoRA adapter that a request in Python runs with."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from camshaft.frontend.requests import checks


@dataclass
class LoRARequest:
    """As in vLLM. Without `lora_path`, `lora_name` is that of an adapter which the engine serves.

    Adapters are told apart by their contents, so `lora_int_id` has no effect.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str = ""  # peft's folder, or a name on the hub

    def __post_init__(self) -> None:
        checks.text("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 0)
        given = self.lora_path
        given = checks.text(
            "lora_path", os.fspath(given) if isinstance(given, os.PathLike) else given
        )
        self.lora_path = absolute_if_local(given)


def check_lora_request(given: object) -> LoRARequest | None:
    """Return a copy, which the caller can't change while its request waits."""
    if given is not None and not isinstance(given, LoRARequest):
        checks.refuse("lora_request", given, "a LoRARequest")
    return given and replace(given)


def absolute_if_local(source: str) -> str:
    """A daemon has a working directory of its own."""
    is_local = source and os.path.exists(path := os.path.expanduser(source))  # noqa: PTH110, PTH111
    return str(Path(path).absolute()) if is_local else source
