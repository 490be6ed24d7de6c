"""Times PyTorch's attention on a dense bf16 cache, by the method that `sweep` uses for ours."""

import argparse
import math
import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
COLD_BYTES = 512 << 20
CALLS = 20
SAMPLES = 21


def time_us(call, calls):
    """The median time of `call(index)`, from replays of a graph of `calls` calls."""
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            call(index)
    samples = []
    for _ in range(5 + SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(samples[5:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["32x8192"], metavar="BATCHxCONTEXT")
    arguments = parser.parse_args()
    heads, kv_heads, dim = 32, 8, 128

    def normal(*shape):
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    for size in arguments.sizes:
        batch, context = map(int, size.split("x"))
        copies = math.ceil(COLD_BYTES / (4 * batch * kv_heads * context * dim))
        caches = [normal(2, batch, kv_heads, context, dim) for _ in range(copies)]
        queries = normal(batch, heads, 1, dim)
        # A group's heads can also be passed as several queries of one head. Either may be faster.
        forms = {"grouped": queries, "packed": queries.view(batch, kv_heads, -1, dim)}
        print(f"Decode {size} on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        for name, backend in BACKENDS.items():
            for form, rows in forms.items():

                def call(index):
                    scaled_dot_product_attention(rows, *caches[index % copies], enable_gqa=True)

                with sdpa_kernel(backend):
                    median = time_us(call, math.ceil(CALLS / copies) * copies)
                print(f"  {median:8.1f} us  {name}, {form}")


if __name__ == "__main__":
    main()
