import pytest
import torch
from support import assert_near, assert_same_tokens, dense_attention, part, tensors
from turboquant import QuantizedKv

AGED = "k8v8+aged=k2.5v2+age=64"


def test_an_ageing_cache_reads_old_pages_narrow_and_the_rest_wide(device):
    inputs = tensors(1500, device)
    sinks = torch.tensor([3.0, 4, 5, 6])
    aged = QuantizedKv(2, 64, AGED, sink_logits=sinks)
    wide, narrow = QuantizedKv(2, 64, "k8v8"), QuantizedKv(2, 64, "k2.5v2")
    for kv in (aged, wide, narrow):
        kv.set_left_padding([0, 100])
        kv.forward(*part(inputs, 0, 1499))
    output, *_ = [kv.forward(*part(inputs, 1499, 1500)) for kv in (aged, wide, narrow)]
    for own, recent, old in zip(*(kv.dequantize() for kv in (aged, wide, narrow)), strict=True):
        for sequence, edge in enumerate([1408, 100 + 1280]):
            assert torch.equal(own[sequence, :, :edge], old[sequence, :, :edge])
            assert torch.equal(own[sequence, :, edge:], recent[sequence, :, edge:])
    keys, values = (side[:1] for side in aged.dequantize())
    expected = dense_attention(inputs[0][:1, :, -1:], keys, values, sinks=sinks)
    assert_near(output[:1], expected, 1e-2)
    assert aged.memory().used_bytes < 0.65 * wide.memory().used_bytes


def test_an_ageing_cache_is_taken_back_and_compiled(device):
    inputs = tensors(340, device)
    kv, cold = QuantizedKv(2, 64, AGED, max_tokens=400), QuantizedKv(2, 64, AGED)
    kv.keep_history()
    kv.forward(*inputs)
    kv.roll_back(25)
    cold.forward(*part(inputs, 0, 315))
    forward = torch.compile(kv.forward, fullgraph=True, backend="aot_eager")
    for token in range(315, 325):
        chunk = part(inputs, token, token + 1)
        assert_near(forward(*chunk), cold.forward(*chunk), 1e-2)
    assert_same_tokens(kv, cold)


def test_a_latent_is_both_key_and_value(device):
    queries, rope, latent = (
        torch.randn(2, heads, 200, dim).to(device) for heads, dim in ((2, 288), (1, 32), (1, 256))
    )
    kv = QuantizedKv(1, 32, "k8v4", value_dim=256, is_latent=True)
    output = kv.forward(queries, rope, latent)
    rope, latent = kv.dequantize()
    expected = dense_attention(queries[:, :, -1:], torch.cat([latent, rope], 3), latent, 288**-0.5)
    assert_near(output[:, :, -1:], expected, 1e-2)


def test_a_prompt_in_pieces_keeps_its_spans_whole():
    inputs, spans = tensors(1200), [[(1000, 1100)], [(900, 1010)]]
    pieces, whole = (QuantizedKv(2, 64, sliding_window=200, is_shared=own) for own in (False, True))
    expected = whole.forward(*inputs, spans)
    assert_near(pieces.forward(*inputs, spans), expected, 1e-5)
    assert_near(whole.attend_causal(*inputs), expected, 1e-5)
    with pytest.raises(ValueError, match="is_shared"):
        pieces.attend_causal(*inputs)
    for bad, message in [
        ([[(5, 9), (8, 12)], []], "apart"),
        ([[]], "each of 2"),
        ([[(0, 1100)], []], "in a row"),
    ]:
        with pytest.raises(ValueError, match=message):
            pieces.forward(*inputs, bad)
    assert len(pieces) == 1200
