"""A quantized KV cache for PyTorch and Transformers.

Importing it registers `attn_implementation="turboquant"`.
"""

from . import _attention
from ._cache import QuantizedCache
from ._kv import QuantizedKv
from ._results import Memory, Partial

__all__ = ["Memory", "Partial", "QuantizedCache", "QuantizedKv"]

_attention.register()
