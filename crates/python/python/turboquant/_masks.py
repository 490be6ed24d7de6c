"""Transformers' masks. The kernels take none, so each is checked to be one that they apply."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._cache import QuantizedCache
from ._eager import eager
from ._layer import Kind, NewTokens

_UNSUPPORTED = (
    "turboquant cannot honour this attention mask: it applies causal masks, with the layer's "
    "sliding window or chunks, spans that attend both ways, and padding only on the left"
)

Spans = list[list[tuple[int, int]]]


def make_mask(q_offset: object = 0, **arguments: Any) -> Tensor | None:  # noqa: ANN401
    """For our cache, gives the layers their padding, and returns a tensor that only marks the mask.

    That is empty, and its last two dimensions say whether it is chunked, and its window or zero.
    """
    if not isinstance(q_offset, QuantizedCache):
        dense: Tensor | None = masking_utils.sdpa_mask(q_offset=q_offset, **arguments)
        return dense
    cache, window = q_offset, arguments.get("local_size")
    if arguments["attention_mask"] is not None:
        _set_padding(cache, arguments["attention_mask"], arguments["q_length"])
    for is_chunked in (False, True):
        if _is_plain(arguments["mask_function"], window, is_chunked):
            marks = (0, 0, int(is_chunked), window or 0)
            return torch.empty(marks, dtype=torch.bool, device=arguments["device"])
    return _evaluate(cache, arguments)


def spans_of(new: NewTokens, mask: object, tokens: int) -> Spans | None:
    """Those of each sequence's new tokens. It raises an error if the rest of the mask is not the layer's."""
    kind = new.layer.kind
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[0] == 0:
        if mask.shape[2:] != (int(kind.is_chunked), kind.window or 0):
            raise ValueError(
                f"the mask has a window or chunks of {mask.shape[3] or None}, and the config gives "
                f"this layer {kind}"
            )
        return None
    return None if mask is None else _spans_of_dense(new, mask, tokens)


def _is_plain(function: Callable[..., object], window: int | None, is_chunked: bool) -> bool:
    if window is None:
        return function is masking_utils.causal_mask_function
    if is_chunked:
        expected = masking_utils.chunked_causal_mask_function(window, torch.empty(0))
    else:
        expected = masking_utils.sliding_window_causal_mask_function(window)
    return _shape_of(function) == _shape_of(expected)


def _shape_of(value: object) -> object:
    """Masks are closures, and two are the same if their code and what it holds are."""
    if isinstance(value, tuple):
        return tuple(_shape_of(part) for part in value)
    if isinstance(value, FunctionType):
        return value.__code__, tuple(
            _shape_of(cell.cell_contents) for cell in value.__closure__ or ()
        )
    return value if isinstance(value, int) else None


@eager
def _set_padding(cache: QuantizedCache, mask: Tensor, tokens: int) -> None:
    length = int(cache.quantized_layers[0].get_seq_length()) + tokens
    if length > (cache.max_tokens or length):
        raise ValueError(f"{length} tokens do not fit in a cache of at most {cache.max_tokens}")
    if mask.dim() != 2 or mask.shape[1] < length:
        raise ValueError(f"expected an attention mask of [batch, {length}], got {list(mask.shape)}")
    padding = _left_padding(mask[:, :length])
    if padding != cache.quantized_layers[0].padding:
        for layer in cache.quantized_layers:
            layer.set_left_padding(padding)


def _left_padding(is_token: Tensor) -> list[int]:
    """It waits for the device, once."""
    has_gap = (is_token[:, :-1] > is_token[:, 1:]).any(1)
    padding: list[int] = (~is_token).sum(1).masked_fill(has_gap, -1).tolist()
    if -1 in padding:
        raise ValueError(f'{_UNSUPPORTED}. Set the tokenizer\'s padding_side="left"')
    return padding


@eager
def _evaluate(cache: QuantizedCache, arguments: dict[str, Any]) -> Tensor | None:
    """A mask with an overlay may still come to a plain one, as where a prompt has no image."""
    first = int(cache.quantized_layers[0].get_seq_length())
    whole = {"kv_length": first + arguments["q_length"], "q_offset": first}
    never_skipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Tensor | None = masking_utils.sdpa_mask(**{**arguments, **whole, **never_skipped})
    return mask


@eager
def _spans_of_dense(new: NewTokens, mask: object, tokens: int) -> Spans | None:
    if not (isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[2] == tokens):
        raise ValueError(_UNSUPPORTED)
    is_seen = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool and not (is_seen | (mask <= -1e4)).all():
        raise ValueError(f"{_UNSUPPORTED}. This one adds a bias")
    layer, batch = new.layer, len(new.new_keys)
    first = int(layer.get_seq_length()) - tokens * new.is_stored
    if mask.shape[3] < first + tokens:
        raise ValueError(_UNSUPPORTED)
    own = torch.arange(1, tokens + 1, device=mask.device)
    ends = (is_seen[:, :1, :, first : first + tokens] * own).amax(3).maximum(own)
    padding = torch.tensor(layer.padding or [0], device=mask.device).view(-1, 1, 1, 1)
    position = torch.arange(mask.shape[3], device=mask.device)
    start = _first_seen(layer.kind, (first + own)[:, None] - padding) + padding
    is_token = (first + own)[:, None] > padding
    expected = (position >= start) & (position < first + ends[..., None])
    if not ((is_seen == expected) | ~is_token).all():
        raise ValueError(_UNSUPPORTED)
    if (ends == own).all():
        return None
    return [
        _spans_with(row)
        for row in ends.where(is_token[..., 0], own)[:, 0].expand(batch, -1).tolist()
    ]


def _first_seen(kind: Kind, visible: Tensor) -> Tensor:
    if kind.window is None:
        return torch.zeros_like(visible)
    if kind.is_chunked:
        return (visible - 1).clamp(min=0) // kind.window * kind.window
    return (visible - kind.window).clamp(min=0)


def _spans_with(ends: list[int]) -> list[tuple[int, int]]:
    """From where each token's sight ends."""
    spans, start = [], 0
    while start < len(ends):
        end = ends[start]
        if set(ends[start:end]) != {end}:
            raise ValueError(_UNSUPPORTED)
        if end > start + 1:
            spans.append((start, end))
        start = end
    return spans
