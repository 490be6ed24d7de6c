"""The tokens of one call."""

import dataclasses
import itertools
from collections.abc import Sequence

from torch import Tensor

Span = tuple[int, int, int]
"""A sequence, and the start and the end of some of its tokens that attend both ways."""


def flat_spans(spans: Sequence[Sequence[tuple[int, int]]] | None, keys: Tensor) -> tuple[Span, ...]:
    """From a list for each sequence."""
    if spans is None:
        return ()
    if len(spans) != len(keys):
        raise ValueError(
            f"expected a list of spans for each of {len(keys)} sequences, got {len(spans)}"
        )
    for own in spans:
        edges = [0, *itertools.chain(*own), *keys.shape[2:3]]
        if edges != sorted(edges):
            raise ValueError(
                f"expected spans that are in order, apart and among the new tokens, got {own}"
            )
    return tuple(
        (index, int(start), int(end)) for index, own in enumerate(spans) for start, end in own
    )


@dataclasses.dataclass
class Chunk:
    queries: Tensor | None
    keys: Tensor
    values: Tensor
    spans: tuple[Span, ...] = ()
    lent: Tensor | None = None
    """With no queries, the one that a later `attend` gave its last token."""

    @property
    def tokens(self) -> int:
        return self.keys.shape[2]

    def tensors(self) -> tuple[Tensor | None, Tensor, Tensor]:
        return self.queries, self.keys, self.values

    def check(self) -> None:
        """Only what cutting it relies on. The engine checks the rest."""
        for name, tensor in zip(("queries", "keys", "values"), self.tensors(), strict=True):
            if tensor is None or (tensor.dim() == 4 and tensor.shape[2:3] == self.keys.shape[2:3]):
                continue
            raise ValueError(
                f"expected {name} as [batch, heads, tokens, dim] with the keys' tokens, "
                f"got {list(tensor.shape)} and keys of {list(self.keys.shape)}"
            )

    def part(self, start: int, end: int) -> "Chunk":
        queries = None if self.queries is None else self.queries[:, :, start:end]
        spans = tuple(
            (own, first - start, last - start)
            for own, first, last in self.spans
            if start <= first < last <= end
        )
        return Chunk(queries, self.keys[:, :, start:end], self.values[:, :, start:end], spans)

    def pieces(self, most: int | None, cut: int) -> list["Chunk"]:
        """Those before `cut` have at most so many tokens, and the rest is one. None ends within a span."""
        if (most is None or self.tokens <= most) and cut in (0, self.tokens):
            return [self]
        ends = [0]
        while ends[-1] < cut:
            end = min(ends[-1] + (most or self.tokens), cut)
            while starts := [first for _, first, last in self.spans if first < end < last]:
                end = min(starts)
            if end <= ends[-1]:
                raise ValueError(f"with a window or ageing, spans may cover {most} tokens in a row")
            ends.append(end)
        return [self.part(*edges) for edges in itertools.pairwise(sorted({*ends, self.tokens}))]

    def copied(self) -> "Chunk":
        queries = None if self.queries is None else self.queries.clone()
        return Chunk(queries, self.keys.clone(), self.values.clone())
