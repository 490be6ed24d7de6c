"""The custom operations.

All that they read or write is in their tensors, and the lengths are counted there. So a graph of
one replays correctly as the sequences grow, and over the buffers of another cache.

`starts` has each sequence's first token in the tensors, after any padding. `contexts` has the
lengths to plan the launches for, on which the result does not depend. `spans` has a sequence, a start
and an end for each span of tokens that attend both ways.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._settings import engine_of, parse

_MEMORY = ("pages", "exact", "counts")
_NO_LOGIT = -1e30


def _run(
    action: str,
    memory: Sequence[Tensor],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    settings: str,
    starts: Sequence[int],
    contexts: Sequence[int],
    spans: Sequence[int] = (),
) -> None:
    device, stream = memory[0].device, 0
    if device.type == "cuda":
        stream = torch._C._cuda_getCurrentRawStream(device.index)
    else:
        inputs = [None if tensor is None else tensor.contiguous() for tensor in inputs]

    def allocate(size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    tensors = [*inputs, *outputs]
    engine_of(settings, device).run(
        action, memory, tensors, starts, contexts, spans, stream, allocate
    )


def _results(queries: Tensor, settings: str, has_sums: bool) -> tuple[Tensor, Tensor]:
    """The output has its tokens before its heads in memory, as the next projection takes it."""
    batch, heads, tokens, _ = queries.shape
    output = queries.new_empty(batch, tokens, heads, parse(settings).value_dim).transpose(1, 2)
    return output, queries.new_empty(batch, heads, tokens, int(has_sums), dtype=torch.float32)


def _attend(
    pages: Tensor,
    exact: Tensor,
    counts: Tensor,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    sink_logits: Tensor | None,
    settings: str,
    starts: Sequence[int],
    contexts: Sequence[int],
    spans: Sequence[int],
    action: str,
    has_sums: bool,
    recent: Tensor | None = None,
    recent_sums: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """To "forward" is to append the keys and values and attend causally, and to "reread" the same with
    no append. To "attend" takes none, and each query sees every token. "attend and keep" also gives the
    last token its query. An old tier adds to the recent one's results.
    """
    output, sums = _results(queries, settings, has_sums)
    if recent is not None and recent_sums is not None:
        output.copy_(recent)
        sums.copy_(recent_sums)
    elif any(starts):
        output.zero_()
        sums.fill_(_NO_LOGIT)
    inputs, outputs = (queries, keys, values, sink_logits), (output, sums if has_sums else None)
    _run(action, (pages, exact, counts), inputs, outputs, settings, starts, contexts, spans)
    return output, sums


_attend_operation = torch.library.custom_op("turboquant::attend", _attend, mutates_args=_MEMORY)


def attention_for(queries: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    """The dispatcher costs a step more than its launches do, so plain inference goes around it."""
    is_plain = not (
        torch.compiler.is_compiling() or torch.is_grad_enabled() or type(queries) is not Tensor
    )
    return _attend if is_plain else _attend_operation


@_attend_operation.register_fake
def _(
    pages: Tensor,
    exact: Tensor,
    counts: Tensor,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    sink_logits: Tensor | None,
    settings: str,
    starts: Sequence[int],
    contexts: Sequence[int],
    spans: Sequence[int],
    action: str,
    has_sums: bool,
    recent: Tensor | None = None,
    recent_sums: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _results(queries, settings, has_sums)


@torch.library.custom_op("turboquant::append", mutates_args=_MEMORY)
def append(
    pages: Tensor,
    exact: Tensor,
    counts: Tensor,
    queries: Tensor | None,
    keys: Tensor,
    values: Tensor,
    settings: str,
    starts: Sequence[int],
    contexts: Sequence[int],
) -> None:
    """Any queries only tell the format which errors matter."""
    inputs = (queries, keys, values, None)
    _run("append", (pages, exact, counts), inputs, (None, None), settings, starts, contexts)


def _dense(exact: Tensor, settings: str, tokens: int) -> tuple[Tensor, Tensor]:
    own = parse(settings)
    shape = (exact.shape[0], own.kv_heads, tokens)
    return exact.new_zeros(*shape, own.key_dim), exact.new_zeros(*shape, own.value_dim)


@torch.library.custom_op("turboquant::dequantize", mutates_args=())
def dequantize(
    pages: Tensor, exact: Tensor, counts: Tensor, settings: str, starts: Sequence[int], tokens: int
) -> tuple[Tensor, Tensor]:
    """The keys and the values of the last `tokens`."""
    dense, memory = _dense(exact, settings, tokens), (pages, exact, counts)
    for side, output in zip(("keys", "values"), dense, strict=True):
        _run(side, memory, (None,) * 4, (output, None), settings, starts, [tokens] * len(starts))
    return dense


@dequantize.register_fake
def _(
    pages: Tensor, exact: Tensor, counts: Tensor, settings: str, starts: Sequence[int], tokens: int
) -> tuple[Tensor, Tensor]:
    return _dense(exact, settings, tokens)


@torch.library.custom_op("turboquant::length", mutates_args=())
def length(counts: Tensor, least_padding: Tensor) -> Tensor:
    """As plain arithmetic, Inductor may put this off until a later call has changed `counts`."""
    return counts[0].amax() + least_padding


@length.register_fake
def _(counts: Tensor, least_padding: Tensor) -> Tensor:
    return torch.empty_like(least_padding)
