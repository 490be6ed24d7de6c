"""One attention layer of a Transformers cache."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from ._eager import eager
from ._kv import QuantizedKv

NAME = "turboquant"

_NOT_TENSORS = (
    "a turboquant.QuantizedCache has no dense keys or values to give. Load the model with "
    f'attn_implementation="{NAME}". If you did, this model reads its cache outside its attention '
    "function, which is not supported"
)


class Kind(NamedTuple):
    """What a model's config says of one layer."""

    window: int | None
    is_chunked: bool
    """Whether that is the size of its chunks, and does not slide."""
    is_shared: bool
    """Whether later layers read its cache."""


class NewTokens:
    """What `update` returns for the keys and for the values.

    The attention function is not given the cache, and the format wants the queries too. So this
    carries the layer there, and anything that takes it for a tensor fails.
    """

    def __init__(self, layer: "QuantizedLayer", keys: Tensor, values: Tensor) -> None:
        self.layer, self.new_keys, self.new_values = layer, keys, values
        self.is_stored = False

    def to(self, device: torch.device) -> "NewTokens":
        """A layer that shares this one's cache asks for it on its own device."""
        if device != self.new_keys.device:
            raise ValueError(f"a layer on {device} cannot share a cache on {self.new_keys.device}")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_TENSORS)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(_NOT_TENSORS)

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(_NOT_TENSORS)


class QuantizedLayer(CacheLayerMixin):
    """Its cache is made by its first tokens, so a rank of a parallel model has only its own heads."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, format: str, kind: Kind, max_tokens: int | None) -> None:
        CacheLayerMixin.__init__(self)
        self.format, self.kind, self.max_tokens = format, kind, max_tokens
        self.is_sliding = kind.window is not None
        self.is_first = False
        self.kv: QuantizedKv | None = None
        self.padding: list[int] = []
        self._keeps_history = False

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.max_tokens is not None

    def forward(
        self,
        queries: Tensor,
        tokens: NewTokens,
        scale: float | None,
        soft_cap: float | None,
        sink_logits: Tensor | None,
        spans: list[list[tuple[int, int]]] | None,
    ) -> Tensor:
        kv = self.kv
        if kv is None:
            kv = self._open(tokens.new_keys, tokens.new_values, scale, soft_cap, sink_logits)
        keys, values = tokens.new_keys, tokens.new_values
        # Under autocast, RoPE widens the queries and keys but not the values.
        if not queries.dtype == keys.dtype == values.dtype:
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        if tokens.is_stored:
            if (scale, soft_cap) != self._scoring or sink_logits is not None:
                raise ValueError(
                    "layers that share a cache need one scale and soft cap, and no sinks"
                )
            return kv.attend_causal(queries, keys, values)
        tokens.is_stored = True
        return kv.forward(queries, keys, values, spans)

    @eager
    def _open(
        self,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        soft_cap: float | None,
        sink_logits: Tensor | None,
    ) -> QuantizedKv:
        self.kv = kv = QuantizedKv(
            keys.shape[1],
            keys.shape[3],
            self.format,
            value_dim=values.shape[3],
            scale=scale,
            sliding_window=None if self.kind.is_chunked else self.kind.window,
            attention_chunk=self.kind.window if self.kind.is_chunked else None,
            is_shared=self.kind.is_shared,
            soft_cap=soft_cap,
            sink_logits=sink_logits,
            max_tokens=self.max_tokens,
        )
        self._scoring = (scale, soft_cap)
        kv._checks_replays = self.is_first
        kv.set_left_padding(self.padding)
        kv.keep_history(self._keeps_history)
        self.is_initialized = True
        return kv

    def set_left_padding(self, padding: list[int]) -> None:
        if self.kv is not None:
            self.kv.set_left_padding(padding)
        self.padding = padding

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing: the scale and the other settings come only with the attention call."""

    def update(  # type: ignore[override]
        self, key_states: Tensor, value_states: Tensor, *arguments: object, **keywords: object
    ) -> tuple[NewTokens, NewTokens]:
        tokens = NewTokens(self, key_states, value_states)
        return tokens, tokens

    def get_seq_length(self) -> int | Tensor:  # type: ignore[override]
        if self.kv is None:
            return 0
        if self.is_compileable and (torch.compiler.is_compiling() or _is_capturing(self.kv)):
            return self.kv.len_on_device()
        return len(self.kv)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_tokens or int(self.get_seq_length()) + query_length, 0

    def get_max_length(self) -> int:
        return self.max_tokens or -1

    def reset(self) -> None:
        self.padding, self._keeps_history = [], False
        if self.kv is not None:
            self.kv.reset()
            self.kv.keep_history(False)

    def activate_past_recording(self, **options: int) -> None:
        self._keeps_history = True
        if self.kv is not None:
            self.kv.keep_history()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"expected minus the tokens to remove, got {tokens_to_remove}")
        if self.kv is not None:
            self.kv.roll_back(-int(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.kv is not None:
            self.kv.select(beam_idx)
            self.padding = self.kv._count.padding

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.kv is not None:
            self.reorder_cache(torch.arange(self.kv.shape[0])[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.kv is not None:
            self.reorder_cache(torch.arange(self.kv.shape[0]).repeat_interleave(repeats))


class HybridLayer(LinearAttentionLayer, QuantizedLayer):  # type: ignore[override]
    """One that has a recurrent state beside its attention."""

    def __init__(self, format: str, kind: Kind, max_tokens: int | None, states: int) -> None:
        QuantizedLayer.__init__(self, format, kind, max_tokens)
        LinearAttentionLayer.__init__(self, number_of_states=states)

    is_compileable = QuantizedLayer.is_compileable
    get_seq_length = QuantizedLayer.get_seq_length
    get_max_length = QuantizedLayer.get_max_length
    batch_select_indices = QuantizedLayer.batch_select_indices
    batch_repeat_interleave = QuantizedLayer.batch_repeat_interleave

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        QuantizedLayer.reset(self)

    def activate_past_recording(self, **options: int) -> None:
        LinearAttentionLayer.activate_past_recording(self, **options)
        QuantizedLayer.activate_past_recording(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        QuantizedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)  # type: ignore[arg-type]
        QuantizedLayer.reorder_cache(self, beam_idx)


def _is_capturing(kv: QuantizedKv) -> bool:
    device = kv.device
    return device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
