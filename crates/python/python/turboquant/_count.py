"""What the host knows of a cache's tokens."""

from ._native import SPARE_TOKENS


class Count:
    def __init__(self) -> None:
        self.padding: list[int] = []
        """Of each sequence, or none."""
        self.is_stale = False
        """Whether a compiled graph has appended since `length` was set."""
        self.set(0, SPARE_TOKENS)

    def set(self, length: int, spare: int) -> None:
        self.length = length
        """With any padding."""
        self.spare = min(spare, SPARE_TOKENS) if length else SPARE_TOKENS
        """How many tokens can be taken back before the exact window lacks one."""
        # Not a property, or a compiled graph would depend on the length.
        self.has_padding_left = max(self.padding, default=0) > length

    def move_to(self, length: int) -> None:
        self.set(length, max(self.spare + length - self.length, 0))

    def pad(self, padding: list[int]) -> None:
        self.padding = padding
        self.set(self.length, self.spare)

    def starts(self, batch: int, first: int, tokens: int) -> list[int]:
        """Where each sequence's own begin, among so many tokens from position `first`."""
        if first >= max(self.padding, default=0):
            return [0] * batch
        return [min(max(count - first, 0), tokens) for count in self.padding or [0] * batch]

    def lengths(self, batch: int, added: int = 0) -> list[int]:
        """Each sequence's own tokens, once so many more have come."""
        end = self.length + added
        return [end - count if count < end else 0 for count in self.padding or [0] * batch]
