"""Chooses the device and the back end, and refuses settings that don't suit them."""

import os
from typing import Any

from camshaft.errors import ConfigError
from camshaft.system.gpus import check_triton_can_build, find_gpus, has_usable_gpu

_GPU_DEFAULTS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}


def check_gpus(count: int) -> None:
    find_gpus(count)
    check_triton_can_build()


def choose_device(given: dict[str, Any], runs_here: bool = True) -> dict[str, Any]:
    """Resolves "auto" for `device` and `backend`, and fills in the defaults that depend on them."""
    device = given.get("device", "auto")
    backend = given.get("backend", "auto")
    if device == "auto":
        wants_gpu = backend == "cuda" or (backend == "auto" and has_usable_gpu())
        device = "cuda" if wants_gpu else "cpu"
    backend = device if backend == "auto" else backend
    if device == "cuda":
        if backend != "cuda":
            raise ConfigError(f"The backend {backend!r} runs only on the CPU. Leave it out.")
        if runs_here:
            check_gpus(given.get("tensor_parallel_size", 1))
        given = _GPU_DEFAULTS | given
    elif backend == "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ConfigError('The backend "cuda" runs on the CPU only with TRITON_INTERPRET=1.')
    if given.get("kv_offloading_size") and backend != "cuda":
        raise ConfigError(
            "kv_offloading_size needs a GPU. On the CPU, raise kv_cache_memory_bytes."
        )
    for name in ("quantization", "kv_cache_dtype"):
        if given.get(name) not in (None, "auto") and backend != "cpu":
            raise ConfigError(
                f"{name}={given[name]!r} works only on the CPU back end, not on {backend!r}. "
                'Leave it out, or use device="cpu" with the default backend.'
            )
    if backend == "reference" and given.get("batch_invariant"):
        raise ConfigError('The backend "reference" can\'t be batch_invariant. Leave one out.')
    if backend == "cuda" and os.environ.get("VLLM_BATCH_INVARIANT") == "1":
        given = {"batch_invariant": True} | given
    return given | {"device": device, "backend": backend}
