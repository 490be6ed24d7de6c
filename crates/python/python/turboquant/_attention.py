"""The attention function that Transformers calls."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ._layer import NAME, NewTokens
from ._masks import make_mask, spans_of

_NOT_FOR_ATTENTION = (
    "position_ids",
    "cache_position",
    "logits_to_keep",
    "token_type_ids",
    "labels",
)
"""Tensors that models pass on to every layer. Any other might change the result."""


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | NewTokens,
    value: Tensor | NewTokens,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,  # noqa: ANN401
) -> tuple[Tensor, None]:
    if options.get("output_attentions"):
        raise ValueError('turboquant has no attention weights to give; "eager" attention has')
    if not isinstance(key, NewTokens):
        # Such as an image encoder's layer, or a call with some other cache or none.
        if softcap is not None or s_aux is not None or isinstance(value, NewTokens):
            raise ValueError(
                f'this model\'s soft cap or learned sinks need, with attn_implementation="{NAME}", '
                "past_key_values=turboquant.QuantizedCache(model.config)"
            )
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, **options
        )

    if dropout:
        raise ValueError("turboquant has no dropout: it is for inference, so call model.eval()")
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("a turboquant.QuantizedCache serves only causal attention")
    if options.get("sliding_window") not in (None, key.layer.kind.window):
        raise ValueError(
            f"this layer attends in a window of {options['sliding_window']}, and its config gives it "
            f"one of {key.layer.kind.window}"
        )
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _NOT_FOR_ATTENTION:
            raise ValueError(f"turboquant cannot apply this model's `{name}` to its attention")
    spans = spans_of(key, attention_mask, query.shape[2])
    return key.layer.forward(query, key, scaling, softcap, s_aux, spans).transpose(1, 2), None
