from collections.abc import Callable, Sequence

import torch

COUNT_PLANES: int
MAX_TOKENS: int
SPARE_TOKENS: int

def layer_formats(name_or_path: str, layers: int) -> list[str]: ...

class Layout:
    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        window: int | None,
        chunk: int | None,
        is_latent: bool,
        tier: int,
    ) -> None: ...
    @property
    def tiers(self) -> int: ...
    @property
    def is_ring(self) -> bool: ...
    def unmasked(self, tokens: int) -> int: ...
    def recent(self, tokens: int) -> int: ...
    @property
    def format(self) -> str: ...
    @property
    def page_words(self) -> int: ...
    @property
    def exact_elements(self) -> int: ...
    def pages_for(self, tokens: int, chunk: int) -> int: ...
    def used_bytes(self, tokens: int, dtype: torch.dtype) -> int: ...
    def returns_exactly(self, intact: int, length: int) -> bool: ...

class Layer:
    def __init__(
        self,
        layout: Layout,
        softmax: tuple[float, float | None, float | None],
        profile: str | None,
        device: torch.device,
        is_hip: bool,
        build: str,
    ) -> None: ...
    def run(
        self,
        action: str,
        memory: Sequence[torch.Tensor],
        tensors: Sequence[torch.Tensor | None],
        starts: Sequence[int],
        contexts: Sequence[int],
        spans: Sequence[int],
        stream: int,
        allocate: Callable[[int], torch.Tensor],
    ) -> None: ...
