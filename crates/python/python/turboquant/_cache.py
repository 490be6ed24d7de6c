"""A Transformers cache whose attention layers are quantized."""

import os

from transformers import PreTrainedConfig, cache_utils

from . import _native
from ._layer import NAME, HybridLayer, Kind, QuantizedLayer
from ._results import Memory

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class QuantizedCache(cache_utils.Cache):
    """The cache of a model that was loaded with `attn_implementation="turboquant"`.

    `format` is a name, or a format file with one for each layer. Without `max_tokens` it grows. With
    that, the first tokens allocate it whole, and `generate` compiles the model's step on a GPU.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        format: str | os.PathLike[str] = "k4v4",
        *,
        max_tokens: int | None = None,
    ) -> None:
        if config.is_encoder_decoder:
            raise ValueError("a QuantizedCache serves decoder-only models, with no cross-attention")
        self._config = config.get_text_config(decoder=True)
        layers = cache_utils.DynamicCache(config=config).layers
        formats = _native.layer_formats(os.fspath(format), len(layers))
        types, _ = cache_utils.get_layer_types_and_kwargs(self._config)
        has_readers = len(layers) < self._config.num_hidden_layers
        for index, (layer, own) in enumerate(zip(layers, formats, strict=True)):
            # Layers with no cache of their own come last, and each reads the last cache of its type.
            is_shared = has_readers and types[index] not in types[index + 1 :]
            is_chunked = types[index] == "chunked_attention"
            kind = Kind(getattr(layer, "sliding_window", None), is_chunked, is_shared)
            if type(layer) in _ATTENTION:
                layers[index] = QuantizedLayer(own, kind, max_tokens)
            elif isinstance(layer, _HYBRID) and type(layer) in _HYBRID:
                layers[index] = HybridLayer(own, kind, max_tokens, layer.number_of_states)
            elif isinstance(layer, cache_utils.DynamicLayer):
                raise ValueError(
                    f"layer {index} needs a {type(layer).__name__}, which is not supported"
                )
        super().__init__(layers=layers)
        self.max_tokens = max_tokens
        self.quantized_layers = [layer for layer in layers if isinstance(layer, QuantizedLayer)]
        if not self.quantized_layers:
            raise ValueError("this model has no attention layer, and so no keys or values to cache")
        self.quantized_layers[0].is_first = True

    def memory(self) -> Memory:
        """That of all its attention layers."""
        parts = [layer.kv.memory() for layer in self.quantized_layers if layer.kv is not None]
        return Memory(*(sum(field) for field in zip(*parts, strict=True)))

    def get_query_offset(self, layer_idx: int = 0) -> "QuantizedCache":  # type: ignore[override]
        """Transformers hands this to the mask function, which has no other way to find the cache."""
        if self._config._attn_implementation != NAME:
            raise ValueError(
                f'a turboquant.QuantizedCache needs a model with attn_implementation="{NAME}", and '
                f"must be made from that model's own config; this one has "
                f"{self._config._attn_implementation!r}"
            )
        return self
