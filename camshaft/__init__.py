"""Camshaft: an LLM inference engine for interactive and bulk work on the same hardware.

The names in `__all__` are the public interface. So is `camshaft.ray`; the rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from camshaft.errors import (
    CamshaftError,
    ConfigError,
    DaemonError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    ModelError,
    OverloadedError,
    QueueTimeoutError,
)

if TYPE_CHECKING:
    from camshaft.frontend.async_llm import AsyncLLM
    from camshaft.frontend.llm import LLM, connect
    from camshaft.frontend.lora_request import LoRARequest
    from camshaft.frontend.outputs import (
        ChatOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        RequestMetrics,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
        ToolCall,
    )
    from camshaft.frontend.pooling_params import PoolingParams
    from camshaft.frontend.sampling_params import RequestOutputKind, SamplingParams
    from camshaft.frontend.structured_outputs import StructuredOutputsParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "CamshaftError",
    "ChatOutput",
    "CompletionOutput",
    "ConfigError",
    "DaemonError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineDeadError",
    "GenerationError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "OverloadedError",
    "PoolingParams",
    "QueueTimeoutError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "ToolCall",
    "connect",
]

# Loaded on first use, because the engine core and the workers import this package too.
_FRONTEND_MODULES = {
    "AsyncLLM": "async_llm",
    "LLM": "llm",
    "connect": "llm",
    "LoRARequest": "lora_request",
    "ChatOutput": "outputs",
    "CompletionOutput": "outputs",
    "ToolCall": "outputs",
    "Logprob": "outputs",
    "RequestMetrics": "outputs",
    "RequestOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "PoolingParams": "pooling_params",
    "RequestOutputKind": "sampling_params",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "structured_outputs",
}


def __getattr__(name: str) -> Any:
    if name not in _FRONTEND_MODULES:
        raise AttributeError(f"module 'camshaft' has no attribute {name!r}")
    return getattr(import_module(f"camshaft.frontend.{_FRONTEND_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
