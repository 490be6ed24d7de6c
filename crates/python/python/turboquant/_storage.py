"""The tensors that hold one tier of a layer's tokens."""

import dataclasses

import torch
from torch import Tensor

from . import _native, _ops
from ._settings import layout_of, parse


@dataclasses.dataclass
class Storage:
    pages: Tensor
    """`[pages, batch, words]`, so that a longer cache starts with the same bytes."""
    exact: Tensor
    """`[batch, elements]`, in the dtype of the tokens."""
    counts: Tensor
    """`[planes, batch, kv_heads]`. The first plane has the lengths, without any padding."""
    least_padding: Tensor

    def __post_init__(self) -> None:
        # Compiled graphs then use these very buffers, where they would copy an input.
        for tensor in self._tensors():
            torch._dynamo.mark_static_address(tensor, guard=False)

    @classmethod
    @torch.inference_mode(False)
    def empty(
        cls, settings: str, batch: int, pages: int, dtype: torch.dtype, device: torch.device
    ) -> "Storage":
        layout, heads = layout_of(settings), parse(settings).kv_heads
        return cls(
            torch.zeros(pages, batch, layout.page_words, dtype=torch.int32, device=device),
            torch.zeros(batch, layout.exact_elements, dtype=dtype, device=device),
            torch.zeros(_native.COUNT_PLANES, batch, heads, dtype=torch.int32, device=device),
            torch.zeros((), dtype=torch.int64, device=device),
        )

    @property
    def batch(self) -> int:
        return self.exact.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.pages, self.exact, self.counts

    def length(self) -> Tensor:
        """With any padding, once some sequence is past its own."""
        length: Tensor = _ops.length(self.counts, self.least_padding)
        return length

    @torch.inference_mode(False)
    def grown(self, pages: int) -> "Storage":
        padding = (0, 0, 0, 0, 0, pages - len(self.pages))
        return dataclasses.replace(self, pages=torch.nn.functional.pad(self.pages, padding))

    @torch.inference_mode(False)
    def copied(self, device: torch.device) -> "Storage":
        return Storage(*(tensor.to(device, copy=True) for tensor in self._tensors()))

    @torch.inference_mode(False)
    def selected(self, sequences: Tensor, used_pages: int) -> "Storage":
        """As many sequences stay in the same buffers, which a graph may hold."""
        exact, counts = self.exact[sequences], self.counts[:, sequences].contiguous()
        if len(sequences) != self.batch:
            return Storage(self.pages[:, sequences].contiguous(), exact, counts, self.least_padding)
        self.pages[:used_pages] = self.pages[:used_pages, sequences]
        self.exact.copy_(exact)
        self.counts.copy_(counts)
        return self

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.pages, self.exact, self.counts, self.least_padding
