"""What one layer is set to do, and the engine that does it."""

import dataclasses
import functools
import json
import math
import os

import torch

from . import _native


@dataclasses.dataclass(frozen=True)
class Settings:
    """The operations take them as text, so a compiled graph serves any cache that has the same."""

    format: str
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    sliding_window: int | None
    attention_chunk: int | None
    is_latent: bool
    soft_cap: float | None
    sparse_values: float | None
    profile: str | None
    tier: int = 0
    """An ageing format has a recent one, and then an old one."""

    def __post_init__(self) -> None:
        if not math.isfinite(self.scale):
            raise ValueError(f"expected a finite scale, got {self.scale}")
        if self.soft_cap is not None and not 0 < self.soft_cap < math.inf:
            raise ValueError(f"expected a finite soft cap above 0, got {self.soft_cap}")
        if self.is_latent and self.sparse_values is not None:
            raise ValueError("sparse values cannot go with a latent")

    def layout(self) -> _native.Layout:
        shape = (self.kv_heads, self.key_dim, self.value_dim)
        masks = (self.sliding_window, self.attention_chunk)
        return _native.Layout(self.format, shape, *masks, self.is_latent, self.tier)

    def texts(self) -> list[str]:
        """That of each tier."""
        fields = dataclasses.asdict(self)
        return [json.dumps({**fields, "tier": tier}) for tier in range(self.layout().tiers)]


@functools.cache
def parse(text: str) -> Settings:
    return Settings(**json.loads(text))


@functools.cache
def layout_of(text: str) -> _native.Layout:
    return parse(text).layout()


@functools.cache
def engine_of(text: str, device: torch.device) -> _native.Layer:
    own, library = parse(text), os.stat(_native.__file__)
    return _native.Layer(
        layout_of(text),
        (own.scale, own.soft_cap, own.sparse_values),
        own.profile,
        device,
        torch.version.hip is not None,
        f"python-{library.st_size:x}-{library.st_mtime_ns:x}",
    )
