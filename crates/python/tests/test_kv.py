import copy
import itertools
import random

import pytest
import torch
from support import assert_near, assert_same_tokens, dense_attention, part, tensors
from turboquant import QuantizedKv, _native


def in_chunks(kv, inputs, ends):
    chunks = itertools.pairwise([0, *ends])
    return torch.cat([kv.forward(*part(inputs, start, end)) for start, end in chunks], 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_it_attends_over_what_it_has_stored(device, dtype):
    inputs, kv = tensors(300, device, dtype=dtype), QuantizedKv(2, 64)
    outputs = in_chunks(kv, inputs, [280, 285, 299, 300])
    assert (outputs.dtype, kv.shape, int(kv.len_on_device())) == (dtype, (2, 2, 300, 64), 300)
    assert_near(outputs, dense_attention(*inputs), 0.15)
    expected = dense_attention(inputs[0][:, :, -1:], *kv.dequantize())
    assert_near(outputs[:, :, -1:], expected, 1e-2)
    assert_near(kv.attend(inputs[0][:, :, -1:]), expected, 1e-2)


def test_the_softmax_has_every_option(device):
    inputs, sinks = tensors(2500, device), torch.randn(4) + 4
    options = dict(scale=0.3, soft_cap=2.0)
    kv = QuantizedKv(2, 64, "k16v16", sliding_window=70, sink_logits=sinks, **options)
    expected = dense_attention(*inputs, window=70, sinks=sinks, **options)
    assert_near(in_chunks(kv, inputs, [10, 2499, 2500]), expected, 3e-3)
    assert_near(kv.dequantize()[0], inputs[1][:, :, -70:], 3e-3)
    assert kv.memory().allocated_bytes < 0.6 * 2 * inputs[1].numel() * 2


def test_a_padded_sequence_gets_what_it_would_alone(device):
    inputs, kv, alone = tensors(200, device), QuantizedKv(2, 64), QuantizedKv(2, 64)
    kv.set_left_padding([30, 75])
    outputs = in_chunks(kv, inputs, [20, 50, 199, 200])
    expected = alone.forward(*(tensor[1:, :, 75:] for tensor in inputs))
    assert_near(outputs[1:, :, 75:], expected, 1e-2)
    assert not outputs[1, :, :75].any() and not outputs[0, :, :30].any()
    assert torch.equal(kv.dequantize()[0][1:, :, 75:], alone.dequantize()[0])
    assert len(kv) == kv.len_on_device() == 200


def test_append_and_attend_are_forward(device):
    inputs, kv, other = tensors(120, device), QuantizedKv(2, 64), QuantizedKv(2, 64)
    for token in range(120):
        queries, keys, values = part(inputs, token, token + 1)
        kv.append(keys, values)
        assert_near(kv.attend(queries), other.forward(queries, keys, values), 1e-2)
    assert_same_tokens(kv, other)


def test_partial_results_merge(device):
    inputs, (old, new) = tensors(100, device), (QuantizedKv(2, 64, "k16v16") for _ in range(2))
    old.append(*part(inputs, 0, 60)[1:])
    chunk = part(inputs, 60, 100)
    merged = new.forward_partial(*chunk).merge(old.attend_partial(chunk[0]))
    assert_near(merged.output, dense_attention(chunk[0], *inputs[1:]), 3e-3)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("seed", range(4))
def test_any_rollback_leaves_what_a_cold_run_makes(device, seed, window):
    choices, padding = random.Random(seed), [0, 7 * seed]
    kv, kept = QuantizedKv(2, 64, sliding_window=window), tensors(0, device)
    kv.keep_history()
    kv.set_left_padding(padding)
    for _ in range(25):
        chunk = tensors(choices.choice([1, 3, 16, 21, 40, 200, 700]), device)
        kv.forward(*chunk)
        kept = [torch.cat(pair, 2) for pair in zip(kept, chunk, strict=True)]
        tokens = choices.randint(0, min(chunk[0].shape[2], 256, len(kv) - 1))
        kv.roll_back(tokens)
        kept = part(kept, 0, kept[0].shape[2] - tokens)
        cold = QuantizedKv(2, 64, sliding_window=window)
        cold.set_left_padding(padding)
        cold.forward(*kept)
        assert_same_tokens(kv, cold)


def test_a_deep_rollback_keeps_the_queries_that_attend_lent(device):
    inputs, kv, cold = tensors(90, device), QuantizedKv(2, 64), QuantizedKv(2, 64)
    kv.keep_history()
    for token in range(90):
        queries, keys, values = part(inputs, token, token + 1)
        kv.append(keys, values)
        kv.attend(queries)
    kv.roll_back(30)
    cold.forward(*part(inputs, 0, 60))
    assert_same_tokens(kv, cold)


def test_with_no_history_a_rollback_reaches_16_tokens(device):
    inputs, kv, cold = tensors(200, device), QuantizedKv(2, 64), QuantizedKv(2, 64)
    kv.forward(*inputs)
    kv.roll_back(10)
    with pytest.raises(ValueError, match="cannot take back 7 tokens.* last 6"):
        kv.roll_back(7)
    kv.roll_back(6)
    cold.forward(*part(inputs, 0, 184))
    assert_same_tokens(kv, cold)


@pytest.mark.parametrize("order", [[2, 0, 0], [1], [0, 2, 1, 1]])
def test_selected_sequences_go_on(device, order):
    inputs, kv, cold = tensors(300, device, batch=3), QuantizedKv(2, 64), QuantizedKv(2, 64)
    kv.set_left_padding([0, 5, 9])
    kv.forward(*part(inputs, 0, 270))
    kv.select(torch.tensor(order))
    inputs = [tensor[order] for tensor in inputs]
    kv.forward(*part(inputs, 270, 300))
    cold.set_left_padding([[0, 5, 9][index] for index in order])
    cold.forward(*inputs)
    assert_same_tokens(kv, cold)
    assert kv.len_on_device() == 300


def test_copies_go_on_apart(device):
    inputs, kv = tensors(100, device), QuantizedKv(2, 64)
    kv.forward(*inputs)
    deep, on_host = copy.deepcopy(kv), kv.to("cpu")
    before = kv.dequantize()[1]
    kv.reset()
    kv.forward(*tensors(90, device))
    assert torch.equal(deep.dequantize()[1], before)
    assert_near(on_host.dequantize()[1], before.cpu(), 1e-5)


def test_a_growing_cache_has_little_spare_room():
    kv, sizes = QuantizedKv(2, 128), set()
    kv.append(*torch.randn(2, 1, 2, 16384, 128, dtype=torch.bfloat16))
    for _ in range(6):
        kv.append(*torch.randn(2, 1, 2, 200, 128, dtype=torch.bfloat16))
        used, allocated, dense = kv.memory()
        assert used <= allocated < 0.3 * dense
        sizes.add(allocated)
    assert 1 < len(sizes) < 4


def test_a_cache_from_inference_mode_goes_on_outside_it():
    kv = QuantizedKv(2, 64)
    with torch.inference_mode():
        kv.forward(*tensors(10))
        kv.forward(*tensors(500))
    kv.forward(*tensors(1))
    assert len(kv) == 511


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q, k, v[..., :32]), r"expected values of shape \[2, 2, 3, 64\]"),
        (lambda q, k, v: (q[:, :3], k, v), "multiple of the 2 KV heads"),
        (lambda q, k, v: (q[:1], k[:1], v[:1]), r"expected keys of shape \[2, 2, 3, 64\]"),
        (lambda q, k, v: (q[:, :, :2], k, v), "expected queries .* with the keys' tokens"),
        (lambda q, k, v: (q, k[0], v), r"as \[batch, heads, tokens, dim\]"),
        (lambda q, k, v: (q, k[0, 0], v), r"as \[batch, heads, tokens, dim\]"),
        (lambda q, k, v: (q.half(), k, v), "expected queries of dtype f32, got f16"),
        (lambda q, k, v: (q, k.double(), v), "got torch.float64"),
        (lambda *inputs: part(inputs, 0, 0), "at least one element"),
        (lambda *inputs: [tensor.repeat(1, 1, 9, 1) for tensor in inputs], "67 tokens do not fit"),
    ],
)
def test_a_refused_call_changes_nothing(device, change, message):
    kv = QuantizedKv(2, 64, max_tokens=60)
    kv.forward(*tensors(40, device))
    before = kv.to(device)
    with pytest.raises(ValueError, match=message):
        kv.forward(*change(*tensors(3, device)))
    assert len(kv) == 40
    assert_same_tokens(kv, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(format="k4v44"), "k4v44"),
        (dict(head_dim=63), "even head dim"),
        (dict(kv_heads=-1), "kv_heads from 1"),
        (dict(scale=float("nan")), "finite scale"),
        (dict(soft_cap=0), "soft cap above 0"),
        (dict(max_tokens=0), "max_tokens from 1"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        QuantizedKv(**{"kv_heads": 2, "head_dim": 64, **options})


def test_a_gradient_is_an_error():
    queries, keys, values = tensors(5)
    output = QuantizedKv(2, 64).forward(queries.requires_grad_(), keys, values)
    with pytest.raises(RuntimeError, match="backward through turboquant.attend"):
        output.sum().backward()


def test_a_panic_is_an_ordinary_exception():
    with pytest.raises(RuntimeError, match="turboquant failed: capacity overflow"):
        _native.layer_formats("k4v4", 2**62)
