"""One layer's cache over torch tensors."""

import copy
import dataclasses
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native, _ops
from ._chunk import Chunk, Span, flat_spans
from ._count import Count
from ._eager import eager
from ._history import DEPTH, History
from ._results import Memory, Partial
from ._settings import Settings, engine_of, layout_of
from ._storage import Storage

_PIECE = 4 * DEPTH
"""Where pages are a ring a prompt goes in pieces, so that the ring stays short."""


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
        attention_chunk: int | None = None,
        is_latent: bool = False,
        is_shared: bool = False,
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
            "attention_chunk": attention_chunk,
            "max_tokens": max_tokens,
        }.items():
            if size is not None and not 1 <= size <= _native.MAX_TOKENS:
                raise ValueError(f"expected {name} from 1 to {_native.MAX_TOKENS}, got {size}")
        settings = Settings(
            format,
            kv_heads,
            head_dim,
            value_dim,
            (head_dim + is_latent * value_dim) ** -0.5 if scale is None else float(scale),
            sliding_window,
            attention_chunk,
            is_latent,
            None if soft_cap is None else float(soft_cap),
            sparse_values,
            None if profile is None else os.fspath(profile),
        )
        self.max_tokens = max_tokens
        self.settings = dataclasses.replace(settings, format=settings.layout().format)
        self._texts = self.settings.texts()
        # Another layer reads the whole of a prompt after this one has, so its pages must all stay.
        self._ring_tokens = _native.MAX_TOKENS if is_shared else _PIECE
        self._most_tokens = _PIECE if self._layout.is_ring and not is_shared else None
        self._sink_logits = None
        if sink_logits is not None:
            self._sink_logits = sink_logits.detach().float().reshape(1, -1, 1, 1).clone()
        self._tiers: list[Storage] = []
        self._history: History | None = None
        self._reserved = 0
        self._is_captured = False
        # Of a model's layers, one is enough to stop a graph that passes `max_tokens`.
        self._checks_replays = True
        self.reset()

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: Sequence[Sequence[tuple[int, int]]] | None = None,
    ) -> Tensor:
        """Appends `keys` and `values`, and returns the causal attention of their `queries`.

        `spans` has, for each sequence, the start and end of any of these tokens that attend both ways.
        """
        return self._extend(Chunk(queries, keys, values, flat_spans(spans, keys)), False).output

    def attend_causal(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """For a layer that shares this cache: `forward` of the latest tokens again, with no append."""
        chunk = Chunk(queries, keys, values, self._last_spans)
        chunk.check()
        if chunk.tokens != self._last_tokens:
            raise ValueError(
                f"expected the {self._last_tokens} tokens of the latest append, got {chunk.tokens}"
            )
        if chunk.tokens > (self._most_tokens or chunk.tokens):
            raise ValueError(
                "the first of these tokens are gone: make the cache with is_shared=True"
            )
        return self._read(queries, chunk, "reread", False).output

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
        if self.settings.sliding_window or self.settings.attention_chunk:
            raise ValueError("a sliding window or a chunk cannot be split by tokens among caches")
        return self._attend(queries, True)

    @eager
    def dequantize(self) -> tuple[Tensor, Tensor]:
        """The keys and the values just as `attend` reads them. Any padding is zero."""
        storage, length = self._filled(), len(self)
        lengths = self._count.lengths(storage.batch)
        # Chunks start at each sequence's own positions.
        tokens = max(
            1, *map(self._layout.unmasked, lengths if self.settings.attention_chunk else [length])
        )
        starts = self._count.starts(storage.batch, length - tokens, tokens)
        (keys, values), *others = (
            _ops.dequantize(*tier.buffers(), text, starts, tokens)
            for text, tier in self._each_tier()
        )
        for old_keys, old_values in others:
            recent = torch.tensor([self._layout.recent(own) for own in lengths]).view(-1, 1, 1, 1)
            is_old = (torch.arange(tokens, 0, -1)[:, None] > recent).to(keys.device)
            keys, values = old_keys.where(is_old, keys), old_values.where(is_old, values)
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
        if self._tiers:
            self._make_room(self._tiers[0].exact, tokens)

    @eager
    def reset(self) -> None:
        """Removes every token. The memory is used again by tokens of the same batch and dtype."""
        self._count, self._awaits_queries = Count(), False
        self._set_padding([])
        self._last_tokens = 0
        self._last_spans: tuple[Span, ...] = ()
        for tier in self._tiers:
            tier.counts.zero_()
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
            self._layout.returns_exactly(max(own - count.spare, 0), max(own - tokens, 0))
            for own in count.lengths(storage.batch)
        )
        if not (is_shallow or history.reaches(length)):
            raise ValueError(
                f"cannot take back {tokens} tokens: the cache can undo only the last {count.spare}. "
                f"After `keep_history()` it can undo up to {DEPTH} of those that follow"
            )
        history.cut(length)
        self._last_tokens = 0
        if is_shallow:
            for tier in self._tiers:
                tier.counts[0].sub_(tokens).clamp_(min=0)
            count.move_to(length)
            return
        checkpoint, self._history = history.checkpoints[-1], None
        for tier, (exact, counts) in zip(self._tiers, checkpoint.tiers, strict=True):
            tier.exact.copy_(exact)
            tier.counts.copy_(counts)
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
        sequences = sequences.to(storage.exact.device)
        self._tiers = [
            tier.selected(
                sequences, layout_of(text).pages_for(self._count.length, self._ring_tokens)
            )
            for text, tier in self._each_tier()
        ]
        self._last_tokens = 0
        self._set_padding(padding)
        self._forget_history()

    @eager
    def to(self, device: torch.device | str) -> "QuantizedKv":
        """A copy with the same bytes. On the same device, the two then go on apart."""
        len(self)
        other = copy.copy(self)
        other._count, other._is_captured = copy.copy(self._count), False
        other._tiers = []
        other._forget_history()
        if self._tiers:
            other._adopt([tier.copied(torch.device(device)) for tier in self._tiers])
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
        if not self._tiers or self._count.has_padding_left:
            return torch.tensor(len(self), device=self.device)
        return self._tiers[0].length()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of its keys. The batch is 0 while it is empty."""
        length = len(self)
        batch = self._filled().batch if length else 0
        return batch, self.settings.kv_heads, length, self.settings.key_dim

    @property
    def device(self) -> torch.device | None:
        return self._tiers[0].exact.device if self._tiers else None

    def memory(self) -> Memory:
        if not self._tiers:
            return Memory()
        own, dtype = self.settings, self._tiers[0].exact.dtype
        lengths = self._count.lengths(self._tiers[0].batch) if len(self) else []
        seen = sum(map(self._layout.unmasked, lengths))
        return Memory(
            sum(
                layout_of(text).used_bytes(length, dtype)
                for text in self._texts
                for length in lengths
            ),
            sum(tier.nbytes for tier in self._tiers),
            seen * own.kv_heads * (own.key_dim + own.value_dim) * dtype.itemsize,
        )

    def __repr__(self) -> str:
        return f"QuantizedKv({self.settings.format}, shape={self.shape}, device={self.device})"

    @property
    def _layout(self) -> _native.Layout:
        return layout_of(self._texts[0])

    def _each_tier(self) -> list[tuple[str, Storage]]:
        return list(zip(self._texts, self._tiers, strict=True))

    def _extend(self, chunk: Chunk, has_sums: bool) -> Partial:
        chunk.check()
        storage = self._in_graph(chunk.keys)
        if storage is None or self.max_tokens is None:
            result = self._extend_counted(chunk, has_sums)
        else:
            result = self._extend_in_graph(storage, self.max_tokens, chunk, has_sums)
        self._last_tokens, self._last_spans = chunk.tokens, chunk.spans
        return result

    def _extend_in_graph(
        self, storage: Storage, max_tokens: int, chunk: Chunk, has_sums: bool
    ) -> Partial:
        if self._checks_replays:
            has_room = storage.length() + chunk.tokens <= max_tokens
            torch._assert_async(has_room, "the cache has passed its max_tokens")
        contexts, starts = [max_tokens] * storage.batch, [0] * storage.batch
        parts = [
            self._launch(piece, starts, contexts, True, has_sums)
            for piece in chunk.pieces(self._most_tokens, chunk.tokens)
        ]
        self._count.is_stale = True
        self._forget_history()
        return _joined(parts)

    @eager
    def _extend_counted(self, chunk: Chunk, has_sums: bool) -> Partial:
        self._make_room(chunk.keys, len(self) + chunk.tokens)
        history, parts = self._history, []
        unrecorded = chunk.tokens
        if history is not None:
            unrecorded = max(chunk.tokens - DEPTH, 0, *(end for _, _, end in chunk.spans))
        first_recorded = self._count.length + unrecorded
        for piece in chunk.pieces(self._most_tokens, unrecorded):
            if history is None or self._count.length < first_recorded:
                parts.append(self._store(piece, True, has_sums))
                if history is not None:
                    history.checkpoints.clear()
            else:
                history.prepare(self._count, self._tiers)
                parts.append(self._store(piece, True, has_sums))
                history.record(piece)
        return _joined(parts)

    def _store(self, chunk: Chunk, attends: bool, has_sums: bool) -> Partial:
        storage, count = self._allocated(), self._count
        starts = count.starts(storage.batch, count.length, chunk.tokens)
        contexts = count.lengths(storage.batch, chunk.tokens)
        result = self._launch(chunk, starts, contexts, attends, has_sums)
        count.move_to(count.length + chunk.tokens)
        return result

    def _launch(
        self, chunk: Chunk, starts: list[int], contexts: list[int], attends: bool, has_sums: bool
    ) -> Partial:
        if attends and chunk.queries is not None:
            result = self._attention(chunk.queries, chunk, starts, contexts, "forward", has_sums)
        else:
            for text, tier in self._each_tier():
                _ops.append(*tier.buffers(), *chunk.tensors(), text, starts, contexts)
            result = Partial(chunk.keys[:, :, :0], chunk.keys[:, :, :0])
        self._awaits_queries = chunk.queries is None
        return result

    def _attention(
        self,
        queries: Tensor,
        chunk: Chunk | None,
        starts: list[int],
        contexts: list[int],
        action: str,
        has_sums: bool,
    ) -> Partial:
        """Over every tier. A learned sink counts once."""
        attend, has_sums = _ops.attention_for(queries), has_sums or len(self._tiers) > 1
        inputs = (queries, None, None) if chunk is None else chunk.tensors()
        spans = [] if chunk is None else [edge for span in chunk.spans for edge in span]
        call = (starts, contexts, spans, action, has_sums)
        result = Partial(
            *attend(*self._tiers[0].buffers(), *inputs, self._sink_logits, self._texts[0], *call)
        )
        for old in self._tiers[1:]:
            result = Partial(*attend(*old.buffers(), *inputs, None, self._texts[1], *call, *result))
        return result

    def _read(self, queries: Tensor, chunk: Chunk | None, action: str, has_sums: bool) -> Partial:
        """Attention that appends nothing. Any `chunk` has the latest tokens."""
        storage, tokens = self._in_graph(queries), 0 if chunk is None else chunk.tokens
        if storage is None or self.max_tokens is None:
            batch, count = self._filled().batch, self._count
            starts, contexts = (
                count.starts(batch, count.length - tokens, tokens),
                count.lengths(batch),
            )
        else:
            starts, contexts = [0] * storage.batch, [self.max_tokens] * storage.batch
        return self._attention(queries, chunk, starts, contexts, action, has_sums)

    def _attend(self, queries: Tensor, has_sums: bool) -> Partial:
        if queries.dim() != 4:
            raise ValueError(
                f"expected queries as [batch, heads, tokens, dim], got {queries.shape}"
            )
        result = self._read(
            queries, None, "attend and keep" if self._awaits_queries else "attend", has_sums
        )
        if self._awaits_queries and self._history is not None:
            self._history.lend(queries)
        self._awaits_queries = False
        return result

    def _in_graph(self, tensor: Tensor) -> Storage | None:
        """Its memory, if this call will be replayed with no host to count its tokens."""
        is_ready = self.max_tokens is not None and not self._count.has_padding_left
        if torch.compiler.is_compiling():
            return self._tiers[0] if is_ready and self._tiers else None
        if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        if not (is_ready and self._tiers):
            raise ValueError(
                "to be captured, a cache needs max_tokens, its memory, and to be past any padding"
            )
        self._is_captured = True
        return self._tiers[0]

    def _make_room(self, like: Tensor, tokens: int) -> None:
        """An empty cache takes its batch size, dtype and device from `like`."""
        self._check_budget(tokens)
        batch, ring = like.shape[0], self._ring_tokens
        if len(self._count.padding) not in (0, batch):
            raise ValueError(f"got a batch of {batch}, and padding for {len(self._count.padding)}")
        wanted = self.max_tokens or max(tokens, self._reserved)
        if not self._tiers or (len(self) == 0 and _kind(self._tiers[0].exact) != _kind(like)):
            self._adopt(
                [
                    Storage.empty(
                        text,
                        batch,
                        layout_of(text).pages_for(wanted, ring),
                        like.dtype,
                        like.device,
                    )
                    for text in self._texts
                ]
            )
        for index, (text, tier) in enumerate(self._each_tier()):
            if layout_of(text).pages_for(tokens, ring) > tier.pages.shape[0]:
                # Each step reads all the pages anyway, so copying them often costs next to nothing.
                pages = layout_of(text).pages_for(max(wanted, len(self) * 33 // 32), ring)
                self._tiers[index] = tier.grown(pages)

    def _adopt(self, tiers: list[Storage]) -> None:
        device = tiers[0].exact.device
        for text in self._texts:
            engine_of(text, device)
        self._tiers = tiers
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
        for tier in self._tiers:
            tier.least_padding.fill_(min(padding, default=0))

    def _forget_history(self) -> None:
        if self._history is not None:
            self._history = History()

    def _filled(self) -> Storage:
        if len(self) == 0:
            raise ValueError("the cache is empty: append tokens first")
        return self._allocated()

    def _allocated(self) -> Storage:
        return self._tiers[0]


def _kind(tensor: Tensor) -> tuple[int, torch.dtype, torch.device]:
    return tensor.shape[0], tensor.dtype, tensor.device


def _joined(parts: list[Partial]) -> Partial:
    if len(parts) == 1:
        return parts[0]
    outputs = torch.cat([part.output.transpose(1, 2) for part in parts], 1).transpose(1, 2)
    return Partial(outputs, torch.cat([part.log_sum_exp for part in parts], 2))
