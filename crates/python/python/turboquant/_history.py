"""Keeping enough of the latest tokens to take them back exactly."""

import dataclasses

from torch import Tensor

from ._chunk import Chunk
from ._count import Count
from ._storage import Storage

DEPTH = 256
"""How far back a history reaches. Its oldest checkpoint is less than four times as far."""


@dataclasses.dataclass
class Checkpoint:
    """What later tokens overwrite. Their codes need no copy: they are written again."""

    length: int
    spare: int
    tiers: list[tuple[Tensor, Tensor]]
    """The exact tokens and the counts of each."""
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    """Those that came after it."""

    def cut(self, length: int) -> None:
        kept, left = [], length - self.length
        for chunk in self.chunks:
            if left > 0:
                kept.append(chunk if chunk.tokens <= left else chunk.part(0, left))
            left -= chunk.tokens
        self.chunks = kept


class History:
    """The last two checkpoints, which are at least `DEPTH` tokens apart."""

    def __init__(self) -> None:
        self.checkpoints: list[Checkpoint] = []

    def prepare(self, count: Count, tiers: list[Storage]) -> None:
        """Before tokens that will be recorded."""
        if not self.checkpoints or count.length - self.checkpoints[-1].length >= DEPTH:
            copies = [(tier.exact.clone(), tier.counts.clone()) for tier in tiers]
            self.checkpoints = [
                *self.checkpoints[-1:],
                Checkpoint(count.length, count.spare, copies),
            ]

    def record(self, chunk: Chunk) -> None:
        self.checkpoints[-1].chunks.append(chunk.copied())

    def lend(self, queries: Tensor) -> None:
        for checkpoint in self.checkpoints[-1:]:
            for chunk in checkpoint.chunks[-1:]:
                chunk.lent = queries[:, :, -1:].clone()

    def reaches(self, length: int) -> bool:
        return any(checkpoint.length <= length for checkpoint in self.checkpoints)

    def cut(self, length: int) -> None:
        self.checkpoints = [own for own in self.checkpoints if own.length <= length]
        for checkpoint in self.checkpoints[-1:]:
            checkpoint.cut(length)
