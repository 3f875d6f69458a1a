"""Chooses the number formats that the kernels compute with, from the settings and the CPU."""

from typing import Literal, NamedTuple

from camshaft.config import EngineConfig
from camshaft.workers.backends.cpu.codegen.attention_span import PageLayout
from camshaft.workers.backends.cpu.codegen.host import MULTIPLIES_BFLOAT16, MULTIPLIES_INT16

CacheName = Literal["float32", "float16", "int16", "int8"]
_ITEM_BYTES = {"float32": 4, "float16": 2, "int16": 2, "int8": 1}


class Arithmetic(NamedTuple):
    """The formats of weights and of the KV cache. Sums are always float32 or exact integers."""

    linear: Literal["float32", "bfloat16", "int16", "int8"]  # for matrices stored as floats
    cache: CacheName
    expands_quantized: bool  # to float32, rather than multiply them as bytes

    def page_layout(self, head_dim: int) -> PageLayout:
        return PageLayout(head_dim, _ITEM_BYTES[self.cache], self.cache.startswith("int"))


def choose_arithmetic(config: EngineConfig) -> Arithmetic:
    """Resolve the settings. `auto` is the fastest choice that keeps perplexity within 0.1%.

    x86 multiplies int16 twice as fast as float32, and as fast as bfloat16, which is less exact.
    """
    chosen = Arithmetic("float32", "float32", config.dtype in ("float32", "float"))
    if config.dtype == "auto" and MULTIPLIES_INT16:
        chosen = chosen._replace(linear="int16", cache="int16")
    elif config.dtype == "bfloat16" and MULTIPLIES_BFLOAT16:
        chosen = chosen._replace(linear="bfloat16", cache="int16")
    if config.quantization == "int8":
        chosen = chosen._replace(linear="int8", expands_quantized=False)
    if config.kv_cache_dtype != "auto":
        chosen = chosen._replace(cache=config.kv_cache_dtype)
    return chosen
