"""Keeping the host's bookkeeping out of compiled graphs."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def eager(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`torch.compiler.disable`, with the types that it drops."""
    return cast(Callable[Parameters, Result], torch.compiler.disable(function))
