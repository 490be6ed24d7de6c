"""What a cache's calls return."""

from typing import NamedTuple

import torch


class Partial(NamedTuple):
    """One part of a softmax whose other tokens are in other caches."""

    output: torch.Tensor
    log_sum_exp: torch.Tensor
    """float32, `[batch, heads, tokens, 1]`."""

    def merge(self, other: "Partial") -> "Partial":
        """Attention over the tokens of both."""
        share = torch.sigmoid(other.log_sum_exp - self.log_sum_exp)
        output = torch.lerp(self.output.float(), other.output.float(), share)
        total = torch.logaddexp(self.log_sum_exp, other.log_sum_exp)
        return Partial(output.to(self.output.dtype), total)


class Memory(NamedTuple):
    """The size of a cache, and of what it replaces."""

    used_bytes: int = 0
    """What its tokens fill."""
    allocated_bytes: int = 0
    """What it holds, with the room for later tokens."""
    dense_bytes: int = 0
    """The same tokens in a dense cache of their own dtype."""
