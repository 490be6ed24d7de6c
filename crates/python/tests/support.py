import math

import torch
import transformers
import turboquant

SIZES = dict(
    vocab_size=98,
    hidden_size=128,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    initializer_range=0.08,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
HYBRID = dict(SIZES, sliding_window=40, layer_types=["sliding_attention", "full_attention"])
FAMILIES = {
    "llama": SIZES,
    "qwen3": SIZES,
    "mistral": dict(SIZES, sliding_window=40),
    "gemma2": dict(HYBRID, attn_logit_softcapping=1.0, query_pre_attn_scalar=32),
    "gemma3_text": dict(HYBRID, query_pre_attn_scalar=32),
    "gpt_oss": dict(HYBRID, num_local_experts=2, num_experts_per_tok=2),
    "gpt2": dict(SIZES, num_attention_heads=2, scale_attn_by_inverse_layer_idx=True),
    "llama4_text": dict(
        SIZES,
        attention_chunk_size=40,
        no_rope_layers=[1, 0],
        moe_layers=[],
        intermediate_size_mlp=64,
    ),
    "gemma4_text": dict(
        HYBRID,
        num_hidden_layers=4,
        layer_types=2 * HYBRID["layer_types"],
        num_kv_shared_layers=2,
        global_head_dim=64,
        vocab_size_per_layer_input=98,
        hidden_size_per_layer_input=8,
        initializer_range=0.02,
    ),
    "lfm2": dict(SIZES, layer_types=["conv", "full_attention"]),
    "falcon_h1": dict(
        SIZES, mamba_d_ssm=32, mamba_n_heads=4, mamba_d_head=8, mamba_d_state=8, mamba_chunk_size=32
    ),
}


def model_of(family, attention="turboquant", device="cpu", seed=0, **changes):
    config = transformers.AutoConfig.for_model(family, **{**FAMILIES[family], **changes})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(3, 1)
        # Gemma 4 has no softmax scale, but learns one here.
        if family == "gemma4_text" and name.endswith("q_norm.weight"):
            parameter.data /= 8
    return model.eval().requires_grad_(False).to(device)


def exact_cache(model, **options):
    return turboquant.QuantizedCache(model.config, "k16v16", **options)


def prompts(lengths, device="cpu"):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, 97, mask.shape) * mask
    return dict(input_ids=tokens.to(device), attention_mask=mask.long().to(device))


def tensors(tokens, device="cpu", batch=2, dtype=torch.float32):
    """Queries, keys and values, as the transposed views that a model makes."""
    return [
        torch.randn(batch, tokens, heads, 64).to(device, dtype).transpose(1, 2)
        for heads in (4, 2, 2)
    ]


def part(inputs, start, end):
    return [tensor[:, :, start:end] for tensor in inputs]


def dense_attention(queries, keys, values, scale=0.125, window=None, soft_cap=None, sinks=None):
    keys, values = (side.double().repeat_interleave(2, 1) for side in (keys, values))
    logits = queries.double() @ keys.mT * scale
    if soft_cap:
        logits = soft_cap * (logits / soft_cap).tanh()
    position = torch.arange(keys.shape[2], device=keys.device)
    behind = position[-queries.shape[2] :, None] - position
    logits = logits.masked_fill((behind < 0) | (behind >= (window or math.inf)), -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(logits).view(-1, 1, 1).expand_as(logits[..., :1])], 3)
    return logits.softmax(3)[..., : keys.shape[2]] @ values


def assert_near(given, expected, bound):
    assert given.shape == expected.shape
    error = (given.double() - expected.double()).norm() / expected.double().norm()
    assert error < bound


def assert_same_tokens(cache, other):
    for side, expected in zip(cache.dequantize(), other.dequantize(), strict=True):
        assert torch.equal(side, expected)
