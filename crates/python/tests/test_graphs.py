import pytest
import torch
from support import assert_near, assert_same_tokens, exact_cache, model_of, part, prompts, tensors
from torch._dynamo.utils import counters
from transformers import CompileConfig
from turboquant import QuantizedKv


def started(inputs, tokens, **options):
    kv = QuantizedKv(2, 64, **options)
    kv.set_left_padding([3, 8])
    kv.forward(*part(inputs, 0, tokens))
    return kv


def test_the_operations_agree_with_their_fakes(device):
    inputs = tensors(40, device)
    kv, ops = started(inputs, 40, max_tokens=500), torch.ops.turboquant
    memory, call = kv._tiers[0].buffers(), (kv._texts[0], [0, 0], [40, 40])
    checks = ["test_schema", "test_faketensor"]
    for operation, arguments in [
        (ops.attend, (*memory, *inputs, None, *call, [], "forward", True)),
        (ops.append, (*memory, *inputs, *call)),
        (ops.dequantize, (*memory, kv._texts[0], [0, 0], 20)),
    ]:
        torch.library.opcheck(operation, arguments, test_utils=checks)


def test_one_compiled_graph_serves_every_length_and_cache(device):
    def step(kv, *inputs):
        return kv.len_on_device(), kv.forward(*inputs)

    counters.clear()
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    for prompt in (250, 20):
        inputs = tensors(300, device)
        kv, eager = started(inputs, prompt, max_tokens=300), started(inputs, prompt)
        for token in range(prompt, prompt + 30):
            chunk = part(inputs, token, token + 1)
            position, output = compiled(kv, *chunk)
            assert position == token
            assert_near(output, eager.forward(*chunk), 1e-2)
        assert_same_tokens(kv, eager)
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["cudagraph_skips"] == 0 or device == "cpu"


def test_a_compiled_graph_stops_at_the_budget():
    kv = started(tensors(20), 20, max_tokens=21)
    forward = torch.compile(kv.forward, fullgraph=True, backend="aot_eager")
    forward(*tensors(1))
    with pytest.raises(RuntimeError, match="max_tokens"):
        forward(*tensors(1))


def test_a_growing_cache_breaks_the_graph_and_is_right():
    inputs = tensors(30)
    kv, eager = started(inputs, 25), started(inputs, 25)
    forward = torch.compile(kv.forward, backend="aot_eager")
    for token in range(25, 30):
        chunk = part(inputs, token, token + 1)
        assert torch.equal(forward(*chunk), eager.forward(*chunk))


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_generate_compiles_a_model_whole(device, family):
    model, inputs = model_of(family, device=device), prompts([60, 45], device)
    options = dict(max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    expected = model.generate(**inputs, past_key_values=exact_cache(model), **options)
    config = CompileConfig(fullgraph=True)
    if device == "cpu":
        config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    counters.clear()
    for _ in range(2):
        cache = exact_cache(model, max_tokens=100)
        given = model.generate(**inputs, past_key_values=cache, compile_config=config, **options)
        assert_near(torch.stack(given.logits), torch.stack(expected.logits), 1e-3)
        assert cache.get_seq_length() == 71
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_a_captured_step_follows_the_cache(gpu):
    inputs = tensors(400, gpu, dtype=torch.bfloat16)
    # This scale is of no other test, so its first launch is made during the capture.
    kv, eager = started(inputs, 100, max_tokens=400, scale=0.11), started(inputs, 100, scale=0.11)
    chunk, graph = [tensor.clone() for tensor in part(inputs, 0, 1)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = kv.forward(*chunk)
    assert len(kv) == 100
    for token in range(100, 400):
        torch._foreach_copy_(chunk, part(inputs, token, token + 1))
        graph.replay()
        assert_near(output, eager.forward(*chunk), 1e-2)
    assert_same_tokens(kv, eager)


def test_a_growing_cache_refuses_a_capture(gpu):
    inputs = tensors(20, gpu)
    kv = started(inputs, 20)
    with pytest.raises(ValueError, match="max_tokens"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        kv.forward(*(tensor + 1 for tensor in inputs))


def test_a_call_is_queued_on_the_current_stream_and_does_not_wait(gpu):
    inputs = tensors(101, gpu, dtype=torch.bfloat16)
    kv, chunk = started(inputs, 100), [tensor.clone() for tensor in part(inputs, 100, 101)]
    expected, late = kv.to(gpu).forward(*chunk), [torch.zeros_like(tensor) for tensor in chunk]
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # Loading a kernel and growing torch's pool would wait, so both are done first.
        late[0].copy_(chunk[0] * 1)
        torch.cuda._sleep(2_000_000_000)
        for target, tensor in zip(late, chunk, strict=True):
            target.copy_(tensor)
        output = kv.forward(*late)
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(output, expected)
