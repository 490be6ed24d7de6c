"""Under `torchrun`, this file is also the program of each rank."""

import os
import subprocess
import sys

import torch
import turboquant
from support import assert_near, model_of, prompts
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig


def generate(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="turboquant", **options
    )
    cache = turboquant.QuantizedCache(model.config, "k4v4")
    torch.manual_seed(0)
    outputs = dict(max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
    result = model.generate(**prompts([150, 100]), past_key_values=cache, **outputs)
    return result.sequences, torch.stack(result.logits), cache.layers[0].kv.dequantize()[1]


def test_each_of_two_ranks_caches_its_own_heads(tmp_path):
    model_of("llama", "eager").save_pretrained(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = dict(os.environ, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    subprocess.run(
        [*torchrun, *loopback, __file__, tmp_path], env=environment, check=True, timeout=300
    )
    tokens, logits, values = generate(tmp_path)
    for rank in range(2):
        own_tokens, own_logits, own_values = torch.load(tmp_path / f"{rank}.pt")
        assert torch.equal(own_tokens, tokens)
        assert_near(own_logits, logits, 2e-3)
        assert_near(own_values, values[:, rank : rank + 1], 2e-3)


if __name__ == "__main__":
    results = generate(sys.argv[1], distributed_config=DistributedConfig(tp_size=2))
    torch.save(results, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
