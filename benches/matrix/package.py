"""Times the Python package for `peers.py`: one layer's decode, and `generate` on a whole model."""

import contextlib
import functools
import gc
import math
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
import transformers
import turboquant
from torch.nn.attention import SDPBackend, sdpa_kernel

Timing = dict[str, float]
Forms = dict[str, list[Callable[[], Timing]]]
Measure = Callable[[Callable[[turboquant.QuantizedKv], object], Sequence[object], str], Timing]

WARM_UP_STEPS = 8
STEPS = 41


def normal(request: SimpleNamespace, heads: int, tokens: int) -> torch.Tensor:
    shape = (request.batch, heads, tokens, request.dim)
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def decode(
    request: SimpleNamespace, cold_bytes: int, check: Callable[..., None], measure: Measure
) -> Forms:
    if request.work != "decode" or request.queries != 1:
        raise ValueError("it is timed only on a decode of one query")
    kv = turboquant.QuantizedKv(
        request.kv_heads, request.dim, request.format, max_tokens=request.context
    )
    kv.append(*(normal(request, request.kv_heads, request.context) for _ in range(2)))
    queries = normal(request, request.heads, 1)
    check(kv.attend(queries), queries, *kv.dequantize(), 1e-2)
    copies = min(math.ceil(cold_bytes / kv.memory().used_bytes), 256)
    caches = [kv.to("cuda") for _ in range(copies)]
    return {"graph": [lambda: measure(lambda own: own.attend(queries), caches, "decode")]}


class Clock(transformers.StoppingCriteria):
    """`generate` asks it after every step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) == WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def generate(request: SimpleNamespace) -> Forms:
    size, room = SimpleNamespace(**request.generate), request.context + WARM_UP_STEPS + STEPS
    config = transformers.AutoConfig.for_model(
        "llama",
        num_hidden_layers=size.layers,
        hidden_size=size.hidden_size,
        intermediate_size=size.intermediate_size,
        vocab_size=size.vocab_size,
        num_attention_heads=request.heads,
        num_key_value_heads=request.kv_heads,
        head_dim=request.dim,
        max_position_embeddings=room,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    tokens = torch.randint(size.vocab_size, (request.batch, request.context + 1), device="cuda")

    @torch.no_grad()
    def fill(cache: transformers.Cache) -> None:
        """A prompt this long would take most of the run, so all but its first token is noise."""
        model(tokens[:, :1], past_key_values=cache)
        keys, values = (normal(request, request.kv_heads, request.context - 1) for _ in range(2))
        for index, layer in enumerate(cache.layers):
            if (kv := getattr(layer, "kv", None)) is not None:
                kv.append(keys, values)
            else:
                cache.update(keys, values, index)

    def run(
        attention: str, make: Callable[..., transformers.Cache], backend: SDPBackend | None = None
    ) -> Timing:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        model.set_attn_implementation(attention)
        cache, clock = make(config=model.config), Clock()
        fill(cache)
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                past_key_values=cache,
                max_new_tokens=WARM_UP_STEPS + STEPS,
                stopping_criteria=[clock],
            )
        if cache.get_seq_length() != room:
            raise ValueError(f"its cache has {cache.get_seq_length()} tokens, and not {room}")
        ends = torch.tensor(clock.times[WARM_UP_STEPS - 1 :], dtype=torch.float64)
        low, median, high = (round(1e6 * float(ends.diff().quantile(q / 4)), 1) for q in (1, 2, 3))
        peak = torch.cuda.max_memory_allocated() - weights
        return {"median_us": median, "low_us": low, "high_us": high, "peak_bytes": peak}

    ours = functools.partial(turboquant.QuantizedCache, format=request.format)
    static = functools.partial(transformers.StaticCache, max_cache_len=room)
    return {
        "turboquant": [lambda: run("turboquant", ours)],
        "turboquant, compiled": [
            lambda: run("turboquant", functools.partial(ours, max_tokens=room))
        ],
        "DynamicCache": [
            functools.partial(run, "sdpa", transformers.DynamicCache, backend)
            for backend in (None, SDPBackend.FLASH_ATTENTION)
        ],
        "StaticCache, compiled": [lambda: run("sdpa", static)],
    }
