"""Transformers' masks. The kernels take none, so each is checked to be one that they apply."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._cache import QuantizedCache
from ._eager import eager
from ._layer import QuantizedLayer

_UNSUPPORTED = (
    "turboquant cannot honour this attention mask: it applies causal masks, with the layer's "
    "sliding window, and with padding only on the left"
)


def make_mask(q_offset: object = 0, **arguments: Any) -> Tensor | None:  # noqa: ANN401
    """For our cache, gives the layers their padding, and returns a tensor that only marks the mask.

    That is empty, and its last dimension is the sliding window, or zero.
    """
    if not isinstance(q_offset, QuantizedCache):
        dense: Tensor | None = masking_utils.sdpa_mask(q_offset=q_offset, **arguments)
        return dense
    cache, window = q_offset, arguments.get("local_size")
    if arguments["attention_mask"] is not None:
        _set_padding(cache, arguments["attention_mask"], arguments["q_length"])
    if not _is_plain(arguments["mask_function"], window):
        return _evaluate(cache, arguments)
    return torch.empty(0, 0, 0, window or 0, dtype=torch.bool, device=arguments["device"])


def check_mask(layer: QuantizedLayer, mask: object, tokens: int) -> None:
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[0] == 0:
        if mask.shape[3] != (layer.window or 0):
            raise ValueError(
                f"the mask has a sliding window of {mask.shape[3] or None}, and the config gives "
                f"this layer one of {layer.window}"
            )
    elif mask is not None:
        _check_dense(layer, mask, tokens)


def _is_plain(function: Callable[..., object], window: int | None) -> bool:
    if window is None:
        return function is masking_utils.causal_mask_function
    return _shape_of(function) == _shape_of(
        masking_utils.sliding_window_causal_mask_function(window)
    )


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
def _check_dense(layer: QuantizedLayer, mask: object, tokens: int) -> None:
    length = int(layer.get_seq_length()) + tokens
    if not (isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[2] == tokens):
        raise ValueError(_UNSUPPORTED)
    is_seen = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool and not (is_seen | (mask <= -1e4)).all():
        raise ValueError(f"{_UNSUPPORTED}. This one adds a bias")
    if mask.shape[3] < length:
        raise ValueError(_UNSUPPORTED)
    position = torch.arange(mask.shape[3], device=mask.device)
    behind = position[length - tokens : length, None] - position
    expected = (behind >= 0) & (behind < (layer.window or length))
    padding = torch.tensor(layer.padding or [0], device=mask.device).view(-1, 1, 1, 1)
    if not (is_seen == (expected & (position >= padding))).all():
        raise ValueError(_UNSUPPORTED)
