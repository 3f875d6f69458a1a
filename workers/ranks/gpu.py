"""Opens a rank's GPU, with clear errors for when it is taken or full."""

import contextlib
from collections.abc import Iterator

import torch

from camshaft.errors import ConfigError


def open_gpu(device: torch.device) -> None:
    try:
        torch.cuda.set_device(device)
        torch.cuda.mem_get_info()  # this makes the context
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"GPU {device.index} can't be opened ({cause}). Another program may have filled it, or "
            "have it in exclusive use. Choose another with CUDA_VISIBLE_DEVICES."
        ) from None


@contextlib.contextmanager
def making_room_for(what: str, remedy: str) -> Iterator[None]:
    """Turn the GPU's out-of-memory error into a `ConfigError` that names a remedy."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"The GPU has no room for {what}. Free some memory, or {remedy}."
        ) from None
