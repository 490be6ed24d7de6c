"""One layer's cache over torch tensors."""

import copy
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native, _ops
from ._chunk import Chunk
from ._count import Count
from ._eager import eager
from ._history import DEPTH, History
from ._results import Memory, Partial
from ._settings import Settings, engine_of, layout_of
from ._storage import Storage

_PIECE = 4 * DEPTH
"""Under a sliding window a prompt goes in pieces, so that the ring of pages stays short."""


class QuantizedKv:
    """One layer's keys and values, quantized, and attention over them.

    Tensors are `[batch, heads, tokens, dim]`, in float32, float16 or bfloat16, with any strides.
    Queries and keys come after their position encoding, and the query heads are any multiple of the
    KV heads. The first tokens fix the batch size, the dtype and the device. A call that is refused
    raises `ValueError`, and changes nothing.

    With `max_tokens` the memory never moves, which `torch.compile` and CUDA graphs need.
    """

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        format: str = "k4v4",
        *,
        value_dim: int | None = None,
        scale: float | None = None,
        sliding_window: int | None = None,
        soft_cap: float | None = None,
        sink_logits: Tensor | None = None,
        max_tokens: int | None = None,
        sparse_values: float | None = None,
        profile: str | os.PathLike[str] | None = None,
    ) -> None:
        value_dim = head_dim if value_dim is None else value_dim
        sizes = {"kv_heads": kv_heads, "head_dim": head_dim, "value_dim": value_dim}
        for name, size in {
            **sizes,
            "sliding_window": sliding_window,
            "max_tokens": max_tokens,
        }.items():
            if size is not None and not 1 <= size <= _native.MAX_TOKENS:
                raise ValueError(f"expected {name} from 1 to {_native.MAX_TOKENS}, got {size}")
        self.settings = Settings(
            _native.Layout(format, kv_heads, head_dim, value_dim, sliding_window).format,
            kv_heads,
            head_dim,
            value_dim,
            head_dim**-0.5 if scale is None else float(scale),
            sliding_window,
            None if soft_cap is None else float(soft_cap),
            sparse_values,
            None if profile is None else os.fspath(profile),
        )
        self.max_tokens = max_tokens
        self._text = self.settings.text()
        self._most_tokens = None if sliding_window is None else _PIECE
        self._sink_logits = None
        if sink_logits is not None:
            self._sink_logits = sink_logits.detach().float().reshape(1, -1, 1, 1).clone()
        self._storage: Storage | None = None
        self._history: History | None = None
        self._reserved = 0
        self._is_captured = False
        # Of a model's layers, one is enough to stop a graph that passes `max_tokens`.
        self._checks_replays = True
        self.reset()

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Appends `keys` and `values`, and returns the causal attention of their `queries`."""
        return self._extend(Chunk(queries, keys, values), False).output

    def forward_partial(self, queries: Tensor, keys: Tensor, values: Tensor) -> Partial:
        """`forward`, as one part of a softmax whose other tokens are in other caches."""
        return self._extend(Chunk(queries, keys, values), True)

    def append(self, keys: Tensor, values: Tensor) -> None:
        """Appends only. Queries tell a format which errors matter, so give a prompt to `forward`."""
        self._extend(Chunk(None, keys, values), False)

    def attend(self, queries: Tensor) -> Tensor:
        """Attention with queries that stand after the last token, and so each see all of them."""
        return self._attend(queries, False).output

    def attend_partial(self, queries: Tensor) -> Partial:
        """`attend`, as one part of a softmax whose other tokens are in other caches."""
        if self.settings.sliding_window is not None:
            raise ValueError("a sliding window cannot be split by tokens among caches")
        return self._attend(queries, True)

    @eager
    def dequantize(self) -> tuple[Tensor, Tensor]:
        """The keys and the values just as `attend` reads them. Any padding is zero."""
        storage, length = self._filled(), len(self)
        tokens = min(length, self.settings.sliding_window or length)
        starts = self._count.starts(storage.batch, length - tokens, tokens)
        keys, values = _ops.dequantize(*storage.buffers(), self._text, starts, tokens)
        return keys, values

    @eager
    def set_left_padding(self, padding: Sequence[int]) -> None:
        """The first `padding[i]` tokens of sequence `i` are never read, and their outputs are zero.

        `len` counts them, and `reset` ends this. It cannot change for tokens that are stored.
        """
        padding, length = [int(count) for count in padding], len(self)
        if any(count < 0 for count in padding):
            raise ValueError(f"expected no negative padding, got {padding}")
        stored = [min(count, length) for count in padding]
        if length and stored != self._count.starts(self._allocated().batch, 0, length):
            raise ValueError("the padding differs from that of the tokens that are in the cache")
        if padding != self._count.padding:
            self._set_padding(padding)

    @eager
    def allocate(self, batch: int, dtype: torch.dtype, device: torch.device | str) -> None:
        """Makes the memory that the first tokens would, so that even they can be in a graph."""
        self._make_room(torch.empty(batch, 0, dtype=dtype, device=device), 1)

    @eager
    def reserve(self, tokens: int) -> None:
        """Makes room, so that appends up to `tokens` in all allocate no cache memory."""
        self._check_budget(tokens)
        self._reserved = tokens
        if self._storage is not None:
            self._make_room(self._storage.exact, tokens)

    @eager
    def reset(self) -> None:
        """Removes every token. The memory is used again by tokens of the same batch and dtype."""
        self._count, self._awaits_queries = Count(), False
        self._set_padding([])
        if self._storage is not None:
            self._storage.counts.zero_()
        self._forget_history()

    def keep_history(self, is_kept: bool = True) -> None:
        """Keeps the latest tokens as they were given, so that `roll_back` reaches 256 and not 16."""
        self._history = (self._history or History()) if is_kept else None

    @eager
    def roll_back(self, tokens: int) -> None:
        """Takes back the last `tokens`. The cache is then just as if it had never had them."""
        length, count = len(self) - tokens, self._count
        if not 0 <= length <= count.length:
            raise ValueError(f"cannot take back {tokens} of {count.length} tokens")
        if tokens == 0:
            return
        storage, history = self._allocated(), self._history or History()
        is_shallow = all(
            layout_of(self._text).returns_exactly(max(own - count.spare, 0), max(own - tokens, 0))
            for own in count.lengths(storage.batch)
        )
        if not (is_shallow or history.reaches(length)):
            raise ValueError(
                f"cannot take back {tokens} tokens: the cache can undo only the last {count.spare}. "
                f"After `keep_history()` it can undo up to {DEPTH} of those that follow"
            )
        history.cut(length)
        if is_shallow:
            storage.counts[0].sub_(tokens).clamp_(min=0)
            count.move_to(length)
            return
        checkpoint, self._history = history.checkpoints[-1], None
        storage.exact.copy_(checkpoint.exact)
        storage.counts.copy_(checkpoint.counts)
        count.set(checkpoint.length, checkpoint.spare)
        for chunk in checkpoint.chunks:
            self._store(chunk, False, False)
            if chunk.lent is not None:
                self._attend(chunk.lent, False)
        self._history = history

    @eager
    def select(self, sequences: Tensor) -> None:
        """Makes the batch these of its sequences, in this order, as beam search does."""
        if len(self) == 0:
            return
        storage, old = self._allocated(), self._count.padding
        padding = [old[index] for index in sequences.tolist()] if any(old) else []
        used_pages = layout_of(self._text).pages_for(self._count.length, _PIECE)
        self._storage = storage.selected(sequences.to(storage.exact.device), used_pages)
        self._set_padding(padding)
        self._forget_history()

    @eager
    def to(self, device: torch.device | str) -> "QuantizedKv":
        """A copy with the same bytes. On the same device, the two then go on apart."""
        len(self)
        other = copy.copy(self)
        other._count, other._is_captured = copy.copy(self._count), False
        other._forget_history()
        if self._storage is not None:
            other._adopt(self._storage.copied(torch.device(device)))
        return other

    @eager
    def __len__(self) -> int:
        """Tokens in each sequence. After a graph has appended some, this waits for the device."""
        count = self._count
        if (self._is_captured or count.is_stale) and not count.has_padding_left:
            count.move_to(int(self._allocated().length()))
        count.is_stale = False
        return count.length

    def len_on_device(self) -> Tensor:
        """The same as a tensor, which follows a graph's replays. It is the next token's position."""
        if self._storage is None or self._count.has_padding_left:
            return torch.tensor(len(self), device=self.device)
        return self._storage.length()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of its keys. The batch is 0 while it is empty."""
        length = len(self)
        batch = self._filled().batch if length else 0
        return batch, self.settings.kv_heads, length, self.settings.key_dim

    @property
    def device(self) -> torch.device | None:
        return None if self._storage is None else self._storage.exact.device

    def memory(self) -> Memory:
        if self._storage is None:
            return Memory()
        own, dtype = self.settings, self._storage.exact.dtype
        lengths = self._count.lengths(self._storage.batch) if len(self) else []
        seen = sum(min(length, own.sliding_window or length) for length in lengths)
        return Memory(
            sum(layout_of(self._text).used_bytes(length, dtype) for length in lengths),
            self._storage.nbytes,
            seen * own.kv_heads * (own.key_dim + own.value_dim) * dtype.itemsize,
        )

    def __repr__(self) -> str:
        return f"QuantizedKv({self.settings.format}, shape={self.shape}, device={self.device})"

    def _extend(self, chunk: Chunk, has_sums: bool) -> Partial:
        chunk.check()
        storage = self._in_graph(chunk.keys)
        if storage is None or self.max_tokens is None:
            return self._extend_counted(chunk, has_sums)
        if self._checks_replays:
            has_room = storage.length() + chunk.tokens <= self.max_tokens
            torch._assert_async(has_room, "the cache has passed its max_tokens")
        contexts, starts = [self.max_tokens] * storage.batch, [0] * storage.batch
        parts = [
            self._launch(storage, piece, starts, contexts, True, has_sums)
            for piece in chunk.pieces(self._most_tokens, chunk.tokens)
        ]
        self._count.is_stale = True
        self._forget_history()
        return _joined(parts)

    @eager
    def _extend_counted(self, chunk: Chunk, has_sums: bool) -> Partial:
        self._make_room(chunk.keys, len(self) + chunk.tokens)
        history, parts = self._history, []
        unrecorded = chunk.tokens if history is None else max(chunk.tokens - DEPTH, 0)
        first_recorded = self._count.length + unrecorded
        for piece in chunk.pieces(self._most_tokens, unrecorded):
            if history is None or self._count.length < first_recorded:
                parts.append(self._store(piece, True, has_sums))
                if history is not None:
                    history.checkpoints.clear()
            else:
                history.prepare(self._count, self._allocated())
                parts.append(self._store(piece, True, has_sums))
                history.record(piece)
        return _joined(parts)

    def _store(self, chunk: Chunk, attends: bool, has_sums: bool) -> Partial:
        storage, count = self._allocated(), self._count
        starts = count.starts(storage.batch, count.length, chunk.tokens)
        contexts = count.lengths(storage.batch, chunk.tokens)
        result = self._launch(storage, chunk, starts, contexts, attends, has_sums)
        count.move_to(count.length + chunk.tokens)
        return result

    def _launch(
        self,
        storage: Storage,
        chunk: Chunk,
        starts: list[int],
        contexts: list[int],
        attends: bool,
        has_sums: bool,
    ) -> Partial:
        call = (self._text, starts, contexts)
        if attends and chunk.queries is not None:
            inputs = (*storage.buffers(), *chunk.tensors(), self._sink_logits)
            result = Partial(*_ops.attention_for(chunk.queries)(*inputs, *call, False, has_sums))
        else:
            _ops.append(*storage.buffers(), *chunk.tensors(), *call)
            result = Partial(chunk.keys[:, :, :0], chunk.keys[:, :, :0])
        self._awaits_queries = chunk.queries is None
        return result

    def _attend(self, queries: Tensor, has_sums: bool) -> Partial:
        if queries.dim() != 4:
            raise ValueError(
                f"expected queries as [batch, heads, tokens, dim], got {queries.shape}"
            )
        storage = self._in_graph(queries)
        if storage is None or self.max_tokens is None:
            storage = self._filled()
            contexts = self._count.lengths(storage.batch)
        else:
            contexts = [self.max_tokens] * storage.batch
        inputs = (*storage.buffers(), queries, None, None, self._sink_logits)
        call = (self._text, [0] * storage.batch, contexts, self._awaits_queries, has_sums)
        result = Partial(*_ops.attention_for(queries)(*inputs, *call))
        if self._awaits_queries and self._history is not None:
            self._history.lend(queries)
        self._awaits_queries = False
        return result

    def _in_graph(self, tensor: Tensor) -> Storage | None:
        """Its memory, if this call will be replayed with no host to count its tokens."""
        is_ready = self.max_tokens is not None and not self._count.has_padding_left
        if torch.compiler.is_compiling():
            return self._storage if is_ready else None
        if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        if not is_ready or self._storage is None:
            raise ValueError(
                "to be captured, a cache needs max_tokens, its memory, and to be past any padding"
            )
        self._is_captured = True
        return self._storage

    def _make_room(self, like: Tensor, tokens: int) -> None:
        """An empty cache takes its batch size, dtype and device from `like`."""
        self._check_budget(tokens)
        layout, storage, batch = layout_of(self._text), self._storage, like.shape[0]
        if len(self._count.padding) not in (0, batch):
            raise ValueError(f"got a batch of {batch}, and padding for {len(self._count.padding)}")
        wanted = self.max_tokens or max(tokens, self._reserved)
        if storage is None or (len(self) == 0 and _kind(storage.exact) != _kind(like)):
            pages = layout.pages_for(wanted, _PIECE)
            self._adopt(Storage.empty(self._text, batch, pages, like.dtype, like.device))
        elif layout.pages_for(tokens, _PIECE) > len(storage.pages):
            # Each step reads all the pages anyway, so copying them often costs next to nothing.
            wanted = max(wanted, len(self) * 33 // 32)
            self._storage = storage.grown(layout.pages_for(wanted, _PIECE))

    def _adopt(self, storage: Storage) -> None:
        device = storage.exact.device
        engine_of(self._text, device)
        self._storage = storage
        self._set_padding(self._count.padding)
        if self._sink_logits is not None:
            self._sink_logits = self._sink_logits.to(device)
            torch._dynamo.mark_static_address(self._sink_logits, guard=False)

    def _check_budget(self, tokens: int) -> None:
        most = self.max_tokens or _native.MAX_TOKENS
        if tokens > most:
            raise ValueError(f"{tokens} tokens do not fit in a cache of at most {most}")

    def _set_padding(self, padding: list[int]) -> None:
        self._count.pad(padding)
        if self._storage is not None:
            self._storage.least_padding.fill_(min(padding, default=0))

    def _forget_history(self) -> None:
        if self._history is not None:
            self._history = History()

    def _filled(self) -> Storage:
        if len(self) == 0:
            raise ValueError("the cache is empty: append tokens first")
        return self._allocated()

    def _allocated(self) -> Storage:
        assert self._storage is not None
        return self._storage


def _kind(tensor: Tensor) -> tuple[int, torch.dtype, torch.device]:
    return tensor.shape[0], tensor.dtype, tensor.device


def _joined(parts: list[Partial]) -> Partial:
    if len(parts) == 1:
        return parts[0]
    outputs = torch.cat([part.output.transpose(1, 2) for part in parts], 1).transpose(1, 2)
    return Partial(outputs, torch.cat([part.log_sum_exp for part in parts], 2))
