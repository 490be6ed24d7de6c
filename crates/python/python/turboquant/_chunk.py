"""The tokens of one call."""

import dataclasses
import itertools

from torch import Tensor


@dataclasses.dataclass
class Chunk:
    queries: Tensor | None
    keys: Tensor
    values: Tensor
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
        return Chunk(queries, self.keys[:, :, start:end], self.values[:, :, start:end])

    def pieces(self, most: int | None, cut: int) -> list["Chunk"]:
        """Those before `cut` have at most so many tokens, and the rest is one."""
        if (most is None or self.tokens <= most) and cut in (0, self.tokens):
            return [self]
        ends = sorted({*range(0, cut, most or self.tokens), cut, self.tokens})
        return [self.part(start, end) for start, end in itertools.pairwise(ends)]

    def copied(self) -> "Chunk":
        queries = None if self.queries is None else self.queries.clone()
        return Chunk(queries, self.keys.clone(), self.values.clone())
