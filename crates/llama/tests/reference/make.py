"""Makes the expected values of the tests, with Hugging Face Transformers in f32 on the CPU.

Run it from this folder, with `torch` and `transformers` installed. It writes `smollm2.json`, `pythia.json`,
and a tiny checkpoint with random weights for each architecture, each with an `expected.json`.
"""

import json
import shutil
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MADE_WITH = f"transformers {transformers.__version__}, torch {torch.__version__}"
TINY = dict(
    vocab_size=48,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=256,
    bos_token_id=1,
    eos_token_id=2,
)
ORIGINAL = dict(original_max_position_embeddings=64, rope_theta=500.0)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
TINY_MODELS = {
    "llama": dict(rope_parameters=LLAMA3, attention_bias=True, mlp_bias=True),
    "mistral": dict(rope_parameters=dict(rope_type="linear", factor=2.0, rope_theta=500.0), sliding_window=128),
    "qwen2": dict(rope_parameters=dict(rope_type="yarn", factor=4.0, **ORIGINAL), tie_word_embeddings=True),
    "qwen3": dict(),
    "smollm3": dict(no_rope_layers=[1, 0], pad_token_id=0, use_sliding_window=True, sliding_window=24, layer_types=["full_attention", "sliding_attention"]),
    "gpt_neox": dict(rope_parameters=dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5), hidden_size=32, num_attention_heads=2),
}


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def rounded(values):
    return [round(value, 5) for value in values.tolist()]


def write(path, **fields):
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in dict(made_with=MADE_WITH, **fields).items()]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def tiny(family, settings):
    torch.manual_seed(0)
    sizes = {name: size for name, size in TINY.items() if family != "gpt_neox" or name not in ("head_dim", "num_key_value_heads")}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn_like(parameter) * 0.25 + ("norm" in name)
    shutil.rmtree(family, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(family, max_shard_size="10KB" if family == "llama" else "1GB")
    Path(family, "generation_config.json").unlink()

    model = AutoModelForCausalLM.from_pretrained(family, dtype=torch.float32)
    tokens = torch.randint(TINY["vocab_size"], (100,)).tolist()
    write(f"{family}/expected.json", tokens=tokens, last_logits=rounded(logits(model, tokens)[-1]))


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = "Explain in two sentences why the sky is blue, and why sunsets are red."
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": prompt}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    all_logits = logits(model, tokens)
    reply = model.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False)[0, len(tokens) :]
    write(
        "smollm2.json",
        prompt=prompt,
        tokens=tokens,
        largest_logit_at_each_position=rounded(all_logits.max(-1).values),
        every_256th_last_logit=rounded(all_logits[-1, ::256]),
        greedy_reply=tokenizer.decode(reply, skip_special_tokens=True),
    )


def sequential_gpt_neox():
    model = AutoModelForCausalLM.from_pretrained("gpt_neox", dtype=torch.float32, use_parallel_residual=False, hidden_act="gelu_new")
    tokens = json.loads(Path("gpt_neox/expected.json").read_text())["tokens"]
    write("gpt_neox/sequential.json", tokens=tokens, last_logits=rounded(logits(model, tokens)[-1]))


def pythia():
    name = "EleutherAI/pythia-160m"
    tokens = AutoTokenizer.from_pretrained(name)(Path("story.txt").read_text())["input_ids"][:48]
    all_logits = logits(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokens)
    write("pythia.json", tokens=tokens, log_probabilities=rounded(all_logits.log_softmax(-1)[range(47), tokens[1:]]))


if __name__ == "__main__":
    for family, settings in TINY_MODELS.items():
        tiny(family, settings)
    sequential_gpt_neox()
    pythia()
    smollm2()
