"""Times PyTorch's attention on a dense bf16 cache, vLLM's TurboQuant kernels, and those of `fp8.py` and `package.py`.

`turboquant bench` runs it as `peers.py JOB ANSWERS`. The method is the one used for our own kernels:
check the result, then replay a graph of calls that cycle through copies of the cache. Each kernel is
tried in every form that it has, and answers with its best.
"""

import functools
import importlib.metadata
import json
import math
import sys
import time
import warnings
from types import SimpleNamespace

COLD_BYTES = 512 << 20
CALLS = 20
SAMPLES = 21
WARM_UP_SECONDS = 0.03


def normal(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def measure(call, caches, work):
    """The quartiles of the time of `call(cache)`."""
    rounds = math.ceil(CALLS / len(caches)) if work in ("decode", "step") else 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for cache in caches * rounds:
            call(cache)

    def sample():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return round(start.elapsed_time(end) * 1e3 / (rounds * len(caches)), 2)

    warm_until = time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < warm_until:
        sample()
    samples = sorted(sample() for _ in range(SAMPLES))
    low, median, high = (samples[(SAMPLES - 1) * quarter // 4] for quarter in (1, 2, 3))
    return {"median_us": median, "low_us": low, "high_us": high}


def check(output, queries, keys, values, bound):
    """Compares the last head of the last sequence with causal attention in f32."""
    logits = queries[-1, -1].float() @ keys[-1, -1].float().T / math.sqrt(keys.shape[3])
    rows, length = logits.shape
    seen = torch.ones_like(logits, dtype=torch.bool).tril(length - rows)
    expected = logits.masked_fill(~seen, -math.inf).softmax(1) @ values[-1, -1].float()
    error = ((output[-1, -1].float() - expected).norm() / expected.norm()).item()
    if not error < bound:
        raise ValueError(f"its result is off by {error:.1e}")


def attention_forms(queries, kv_heads, is_prompt):
    """For each of PyTorch's kernels, the ways to get causal attention that ends at the last key."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.bias import causal_lower_right

    batch, _, tokens, dim = queries.shape
    # A group's heads can also be passed as more queries of one head.
    packed = queries.view(batch, kv_heads, -1, dim)

    def sdpa(backend, rows, keys, values):
        mask = causal_lower_right(tokens, keys.shape[2]) if tokens > 1 and not is_prompt else None
        with sdpa_kernel(backend):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(rows, keys, values, mask, is_causal=is_prompt, enable_gqa=True).reshape(queries.shape)

    def cudnn_in_two_parts(rows, keys, values):
        """PyTorch gives cuDNN only masks that start at the first key, so the chunk is apart."""
        attend = torch.ops.aten._scaled_dot_product_cudnn_attention
        old = attend(rows, keys[:, :, :-tokens], values[:, :, :-tokens], None, True)
        new = attend(queries, keys[:, :, -tokens:], values[:, :, -tokens:], None, True, 0.0, True)
        old_sum, new_sum = (part[1].reshape(batch, -1, tokens, 1) for part in (old, new))
        share = (new_sum - old_sum).sigmoid().to(queries.dtype)
        return old[0].reshape(queries.shape).lerp(new[0], share)

    flash, cudnn = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
    both = (queries, packed)
    if tokens == 1:
        return {
            name: [functools.partial(sdpa, backend, rows) for rows in both]
            for name, backend in (("flash", flash), ("cudnn", cudnn))
        }
    if is_prompt:
        return {
            name: [functools.partial(sdpa, backend, queries)]
            for name, backend in (("flash", flash), ("cudnn", cudnn))
        }
    return {
        "flash": [functools.partial(sdpa, flash, queries)],
        "cudnn": [functools.partial(cudnn_in_two_parts, rows) for rows in both],
    }


def pytorch(request):
    """Its version, and for each kernel the functions that time its forms."""
    length = request.context + (request.queries if request.work == "prefill" else 0)
    appended = {"decode": 0, "store": length}.get(request.work, request.queries)
    shape = (2, request.batch, request.kv_heads, length, request.dim)
    caches = [normal(*shape) for _ in range(min(math.ceil(COLD_BYTES / 2 / math.prod(shape)), 256))]
    chunk = normal(*shape[:3], appended, request.dim)
    queries = normal(request.batch, request.heads, request.queries, request.dim)

    def append(cache):
        if appended:
            cache[:, :, :, -appended:].copy_(chunk)

    def time_form(form):
        def call(cache):
            append(cache)
            return form(cache[0], cache[1])

        check(call(caches[0]), queries, *caches[0], 1e-2)
        return measure(call, caches, request.work)

    if request.work == "store":
        return torch.__version__, {"copy": [lambda: measure(append, caches, request.work)]}
    return torch.__version__, {
        kernel: [functools.partial(time_form, form) for form in forms]
        for kernel, forms in attention_forms(queries, request.kv_heads, request.work == "prompt").items()
    }


def vllm(request):
    """The same, for the format that it calls `turboquant_4bit_nc`."""
    from vllm import __version__
    from vllm.model_executor.layers.quantization.turboquant.centroids import get_centroids
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig
    from vllm.v1.attention.ops.triton_turboquant_decode import triton_turboquant_decode_attention
    from vllm.v1.attention.ops.triton_turboquant_store import triton_turboquant_store

    if request.work not in ("decode", "store") or request.queries != 1:
        raise ValueError("it is timed only on a store, or a decode of one query")
    config = TurboQuantConfig.from_cache_dtype("turboquant_4bit_nc", request.dim)
    widths = (config.key_mse_bits, config.key_packed_size, config.effective_value_quant_bits)
    centroids = get_centroids(request.dim, config.centroid_bits).cuda().float()
    midpoints = (centroids[1:] + centroids[:-1]) / 2
    signs = [[(-1) ** (i & j).bit_count() for j in range(request.dim)] for i in range(request.dim)]
    hadamard = torch.tensor(signs, device="cuda") / math.sqrt(request.dim)

    page_tokens = 16
    pages = math.ceil(request.context / page_tokens)
    table = torch.randperm(request.batch * pages, device="cuda").int().view(request.batch, pages)
    positions = torch.arange(request.context, device="cuda")
    slots = (table[:, positions // page_tokens] * page_tokens + positions % page_tokens).int()
    lengths = torch.full((request.batch,), request.context, device="cuda", dtype=torch.int32)
    tokens = normal(2, request.batch, request.context, request.kv_heads, request.dim)
    queries = normal(request.batch, request.heads, 1, request.dim)

    def store(cache):
        for keys, values, places in zip(*tokens, slots):
            triton_turboquant_store(keys, values, cache, places, hadamard, midpoints, *widths)

    shape = (table.numel(), page_tokens, request.kv_heads, config.slot_size_aligned)
    filled = torch.zeros(shape, device="cuda", dtype=torch.uint8)
    store(filled)
    caches = [filled.clone() for _ in range(min(math.ceil(COLD_BYTES / filled.numel()), 256))]

    def time_decode(splits):
        def call(cache):
            return triton_turboquant_decode_attention(
                queries[:, :, 0], cache, table, lengths, hadamard, centroids, request.dim**-0.5,
                *widths, norm_correction=True, PiT=hadamard, max_num_kv_splits=splits,
            )  # fmt: skip

        # Four bits put an output about 15% off.
        check(call(filled)[:, :, None], queries, *tokens.transpose(2, 3), 0.3)
        return measure(call, caches, request.work)

    if request.work == "store":
        forms = [lambda: measure(store, caches, request.work)]
    else:
        forms = [functools.partial(time_decode, splits) for splits in (32, 128)]
    return __version__, {"turboquant": forms}


def on_fp8(request):
    """The same, for a library of `fp8.py`."""
    import fp8

    version = importlib.import_module(request.library).__version__
    case = fp8.Case(request)
    caches = [case.cache.clone() for _ in range(min(math.ceil(COLD_BYTES / case.cache.numel()), 256))]
    stored = case.last_sequence()

    def time_form(form):
        output = form.call(caches[0]).fill_(math.nan)
        # Its output is checked after the replays, which a launch that missed the graph would not have written.
        timing = measure(form.call, caches, request.work)
        check(output, case.queries, *stored, form.bound)
        return timing

    forms = getattr(fp8, f"{request.library}_forms")(case)
    return version, {"FP8": [functools.partial(time_form, form) for form in forms]}


def through_package(request):
    """The same, for our own cache in `package.py`."""
    import package

    if request.library == "package":
        return importlib.metadata.version("turboquant"), package.decode(request, COLD_BYTES, check, measure)
    return f"{package.transformers.__version__} on PyTorch {torch.__version__}", package.generate(request)


def first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0]


def best_of(forms):
    timings, reason = [], None
    for form in forms:
        try:
            timings.append(form())
        except Exception as error:
            reason = first_line(error)
            print(f"peers: a form was skipped: {reason}", file=sys.stderr)
    if timings:
        return {"measured": min(timings, key=lambda timing: timing["median_us"])}
    return {"skipped": reason}


def open_device(name, index):
    global torch
    import torch

    names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    if not names or (index is None and name not in names):
        raise ValueError(f"PyTorch does not see {name}")
    torch.cuda.set_device(names.index(name) if index is None else index)
    torch.manual_seed(1)


def answers_to(job, request):
    try:
        open_device(job["device_name"], job["device_index"])
        libraries = {"pytorch": pytorch, "vllm": vllm, "package": through_package, "transformers": through_package}
        library = libraries.get(request["library"], on_fp8)
        version, kernels = library(SimpleNamespace(**request))
    except Exception as error:
        yield {"version": None, "kernel": "any", "time": {"skipped": first_line(error)}}
    else:
        for kernel, forms in kernels.items():
            outcome = best_of(forms)
            peak_bytes = outcome.get("measured", {}).pop("peak_bytes", None)
            yield {"version": version, "kernel": kernel, "time": outcome, "peak_bytes": peak_bytes}


def main(job_path, answers_path):
    warnings.simplefilter("ignore")
    with open(job_path, encoding="utf-8") as file:
        job = json.load(file)
    with open(answers_path, "w", encoding="utf-8") as answers:
        for request in job["requests"]:
            for answer in answers_to(job, request):
                print(json.dumps({"request": request, **answer}), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
