"""Decode attention on a paged FP8 cache, by FlashInfer's XQA and by a Triton kernel.

`peers.py` checks and times the forms that these offer. The cache is E4M3 with no scale, which
normal data does not need, in shuffled pages.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

PAGE_TOKENS = 64
# The fewest rows of one of Triton's matrix products.
TRITON_ROWS = 16


class Request(Protocol):
    work: str
    batch: int
    context: int
    queries: int
    heads: int
    kv_heads: int
    dim: int


@dataclass
class Form:
    """One way to launch a kernel, from a cache to its output."""

    call: Callable[[Tensor], Tensor]
    # The relative error that it may have, against attention over the stored values.
    bound: float


class Case:
    """Seeded queries, and one cache of `[2, pages, kv_heads, PAGE_TOKENS, dim]`."""

    def __init__(self, request: Request) -> None:
        if (request.work, request.queries, request.context % PAGE_TOKENS) != ("decode", 1, 0):
            raise ValueError("it is timed only on a decode of one query, over whole pages of 64")
        self.request = request
        self.pages = request.context // PAGE_TOKENS
        shape = (2, request.batch * self.pages, request.kv_heads, PAGE_TOKENS, request.dim)
        normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        self.cache = normal(shape).to(torch.float8_e4m3fn)
        self.queries = normal(request.batch, request.heads, 1, request.dim)
        self.table = torch.randperm(shape[1], device="cuda").int().view(request.batch, -1)
        self.streams = request.batch * request.kv_heads
        self.compute_units = torch.cuda.get_device_properties("cuda").multi_processor_count

    def last_sequence(self) -> Tensor:
        """Its keys and values, `[2, 1, kv_heads, context, dim]`."""
        own = self.cache.view(torch.uint8)[:, self.table[-1].long()].view(self.cache.dtype)
        return own.to(torch.bfloat16).transpose(1, 2).flatten(2, 3)[:, None]

    def splits(self, blocks_per_unit: tuple[int, ...]) -> list[int]:
        """The splits of a stream that give each compute unit about so many thread blocks."""
        wanted = (count * self.compute_units // self.streams for count in blocks_per_unit)
        return sorted({max(1, min(splits, self.pages // 2)) for splits in wanted})


def flashinfer_forms(case: Case) -> Iterator[Form]:
    """XQA's two kernels, with and without dependent launch. One does its arithmetic in FP8."""
    from flashinfer.xqa import get_xqa_module

    request, half = case.request, torch.bfloat16
    group = request.heads // request.kv_heads
    module = get_xqa_module(half, case.cache.dtype, PAGE_TOKENS, request.dim, group, False, half, 1)
    queries = case.queries.transpose(1, 2)
    lengths = torch.full((request.batch, 1), request.context, device="cuda", dtype=torch.int32)
    workspace = torch.zeros(256 << 20, device="cuda", dtype=torch.uint8)

    def form(in_fp8: bool, claimed_units: int, is_dependent: bool) -> Form:
        output = torch.full_like(queries, math.nan)
        semaphores = torch.zeros(1 << 16, device="cuda", dtype=torch.int32)

        def call(cache: Tensor) -> Tensor:
            keys, values = cache.transpose(2, 3)
            module.xqa(
                in_fp8, claimed_units, request.kv_heads, 0, 1.0, output, 1.0, queries, None,
                keys, values, None, None, case.table, request.context, lengths, request.batch,
                1.0, semaphores, workspace, is_dependent, 1, None, None,
            )  # fmt: skip
            return output.transpose(1, 2)

        return Form(call, 0.1 if in_fp8 else 0.02)

    # It takes its splits from the compute units that it is told of. The FP8 kernel fills 3 in 4.
    for in_fp8, is_dependent in product((True, False), repeat=2):
        blocks = (splits * case.streams for splits in case.splits((1, 2, 3, 6, 12)))
        claims = {math.ceil(count / 0.75) if in_fp8 else count for count in blocks}
        for claimed_units in sorted(claims | {case.compute_units}):
            yield form(in_fp8, claimed_units, is_dependent)


@triton.jit(do_not_specialize=["pages", "pages_per_split"])
def attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    pages: tl.tensor,
    pages_per_split: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    page_tokens: tl.constexpr,
    block_rows: tl.constexpr,
) -> None:
    split, stream = tl.program_id(0), tl.program_id(1)
    channel, row = tl.arange(0, dim), tl.arange(0, block_rows)
    head, is_row = stream * group + row, row < group
    query = tl.load(queries + head[:, None] * dim + channel, mask=is_row[:, None], other=0.0)
    query = query.to(tl.float16)
    within = (stream % kv_heads * page_tokens + tl.arange(0, page_tokens))[:, None] * dim + channel
    own_table = table + stream // kv_heads * pages

    reference = tl.full((block_rows,), -1e30, tl.float32)
    total = tl.zeros((block_rows,), tl.float32)
    sums = tl.zeros((block_rows, dim), tl.float32)
    start = split * pages_per_split
    for page in range(start, tl.minimum(start + pages_per_split, pages)):
        first = tl.load(own_table + page).to(tl.int64) * (kv_heads * page_tokens * dim)
        key = tl.load(keys + first + within).to(tl.float16)
        value = tl.load(values + first + within).to(tl.float16)
        exponents = tl.dot(query, tl.trans(key)) * (1.4426950408889634 * dim**-0.5)
        raised = tl.maximum(reference, tl.max(exponents, 1))
        kept, weights = tl.exp2(reference - raised), tl.exp2(exponents - raised[:, None])
        total = kept * total + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.float16), value, kept[:, None] * sums)
        reference = raised

    part = head * tl.num_programs(0) + split
    tl.store(means + part[:, None] * dim + channel, sums / total[:, None], mask=is_row[:, None])
    tl.store(log_totals + part, reference + tl.log2(total), mask=is_row)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    means: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    dim: tl.constexpr,
    most_splits: tl.constexpr,
) -> None:
    head, channel = tl.program_id(0), 32 * tl.program_id(1) + tl.arange(0, 32)
    split = tl.arange(0, most_splits)
    part, is_split = head * splits + split, split < splits
    log_total = tl.load(log_totals + part, mask=is_split, other=-1e30)
    share = tl.exp2(log_total - tl.max(log_total, 0))
    mean = tl.load(means + part[:, None] * dim + channel, mask=is_split[:, None], other=0.0)
    merged = tl.sum(share[:, None] * mean, 0) / tl.sum(share, 0)
    tl.store(output + head * dim + channel, merged.to(tl.bfloat16))


def triton_forms(case: Case) -> Iterator[Form]:
    """Flash decoding on f16 tensor cores, at several depths of its pipeline."""
    request = case.request
    rows, group = request.batch * request.heads, request.heads // request.kv_heads

    def form(wanted_splits: int, warps: int, stages: int) -> Form:
        pages_per_split = math.ceil(case.pages / wanted_splits)
        splits = math.ceil(case.pages / pages_per_split)
        means = torch.empty(rows, splits, request.dim, device="cuda")
        log_totals = torch.empty(rows, splits, device="cuda")
        output = torch.full_like(case.queries, math.nan)
        block_rows = max(TRITON_ROWS, triton.next_power_of_2(group))
        most_splits = max(32, triton.next_power_of_2(splits))

        def call(cache: Tensor) -> Tensor:
            attend_split[splits, case.streams](
                case.queries, cache[0], cache[1], case.table, means, log_totals, case.pages,
                pages_per_split, request.kv_heads, group, request.dim, PAGE_TOKENS, block_rows,
                num_warps=warps, num_stages=stages,
            )  # fmt: skip
            merge_splits[rows, request.dim // 32](
                means, log_totals, output, splits, request.dim, most_splits
            )
            return output

        return Form(call, 0.02)

    for sizes in product(case.splits((2, 4, 8, 15)), (2, 4), (3, 5)):
        yield form(*sizes)
