import copy

import pytest
import torch
import transformers
import turboquant
from support import FAMILIES, assert_near, exact_cache, model_of, prompts

# `k16v16` keeps 11 bits of each key and value.
BOUND = 2e-3
# For its prompts, eager attention's beams win each place by 6e-3 or more.
CLEAR_SEED = 13
LOGITS = dict(max_new_tokens=30, output_logits=True, return_dict_in_generate=True)


def both(family, device="cpu"):
    return model_of(family, device=device), model_of(family, "eager", device)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_left_padded_batch_gives_what_eager_attention_does(device, family):
    (model, eager), inputs = both(family, device), prompts([90, 3, 55], device)
    cache = exact_cache(model)
    given = model.generate(**inputs, past_key_values=cache, **LOGITS)
    expected = eager.generate(**inputs, **LOGITS)
    assert torch.equal(given.sequences, expected.sequences)
    assert_near(torch.stack(given.logits), torch.stack(expected.logits), BOUND)
    assert cache.get_seq_length() == 119 and cache.memory().used_bytes > 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_beams(device, family):
    model, eager = both(family, device)
    options = dict(num_beams=3, num_return_sequences=3, max_new_tokens=25)

    def check(beams, scores):
        mask = torch.ones_like(beams)
        mask[:, :70] = inputs["attention_mask"].repeat_interleave(3, 0)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        expected = eager(beams, mask, positions).logits[:, -1]
        for own, other in zip(scores, expected, strict=True):
            assert_near(own - own.mean(), other - other.mean(), BOUND)
        return scores

    # Every beam's every step is checked on all prompts. The whole search can be only where no two
    # candidates are as close as the rounding: the first has two that are 2e-4 apart.
    for has_clear_winners in (False, True):
        if has_clear_winners:
            torch.manual_seed(CLEAR_SEED)
        inputs, cache = prompts([70, 50], device), exact_cache(model)
        given = model.generate(**inputs, past_key_values=cache, logits_processor=[check], **options)
        if has_clear_winners or device == "cpu":
            assert torch.equal(given, eager.generate(**inputs, **options))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_assisted_decoding_leaves_the_cache_of_plain_decoding(device, family):
    model, inputs = model_of(family, device=device), prompts([300], device)
    assistant = model_of("llama", "eager", device, seed=5)
    assistant.generation_config.update(
        num_assistant_tokens=24,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0,
    )
    # Two plans may round differently, and a code can turn on that.
    format = "k4v4" if device == "cpu" else "k16v16"
    plain, assisted = (turboquant.QuantizedCache(model.config, format) for _ in range(2))
    expected = model.generate(**inputs, past_key_values=plain, **LOGITS)
    given = model.generate(**inputs, past_key_values=assisted, assistant_model=assistant, **LOGITS)
    assert torch.equal(given.sequences, expected.sequences)
    assert_near(torch.stack(given.logits), torch.stack(expected.logits), BOUND)


def test_a_prompt_in_chunks_and_a_copy_of_its_cache(device):
    (model, eager), inputs = both("gemma3_text", device), prompts([90, 20], device)
    cache = exact_cache(model)
    first = model.generate(**inputs, past_key_values=cache, prefill_chunk_size=32, max_new_tokens=5)
    assert torch.equal(first, eager.generate(**inputs, max_new_tokens=5))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
    turn = dict(input_ids=torch.cat([first, first[:, -7:]], 1), attention_mask=mask)
    expected = eager.generate(**turn, max_new_tokens=5)
    for own in (copy.deepcopy(cache), cache):
        assert torch.equal(model.generate(**turn, past_key_values=own, max_new_tokens=5), expected)
    cache.reset()
    other = prompts([5, 9, 7], device)
    given = model.generate(**other, past_key_values=cache, max_new_tokens=5)
    assert torch.equal(given, eager.generate(**other, max_new_tokens=5))


def test_a_format_file_gives_each_layer_its_own(tmp_path):
    model, file = model_of("llama"), tmp_path / "format.toml"
    file.write_text('version = 1\nlayers = ["k8v8", "k3v3+window=32"]\n')
    cache = turboquant.QuantizedCache(model.config, file)
    model(**prompts([50]), past_key_values=cache)
    assert [layer.kv.settings.format for layer in cache.layers] == ["k8v8", "k3v3+window=32"]


def test_autocast():
    (model, eager), inputs = both("llama"), prompts([50])
    with torch.autocast("cpu", torch.bfloat16):
        given = model(**inputs, past_key_values=exact_cache(model)).logits
    assert_near(given, eager(**inputs).logits, 3e-2)


def test_a_dense_mask_that_is_causal_is_honoured():
    (model, eager), tokens = both("llama"), prompts([30])["input_ids"]
    mask = torch.full((1, 1, 30, 30), torch.finfo().min).triu(1)
    given = model(tokens, attention_mask=mask, past_key_values=exact_cache(model)).logits
    assert_near(given, eager(tokens).logits, BOUND)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(attention_mask=torch.tensor([[1, 1, 1, 0]])), "padding_side"),
        (dict(attention_mask=torch.tensor([[1, 0, 1, 1]])), "cannot honour"),
        (dict(attention_mask=torch.ones(1, 3)), r"mask of \[batch, 4\]"),
        (dict(attention_mask=torch.ones(1, 1, 4, 4, dtype=torch.bool).tril(1)), "cannot honour"),
        (dict(attention_mask=torch.eye(4, dtype=torch.bool)[None, None]), "cannot honour"),
        (dict(attention_mask=torch.full((1, 1, 4, 4), -1e9).triu(1) - 1), "adds a bias"),
        (dict(output_attentions=True), "attention weights"),
        (dict(is_causal=False), "cannot honour|only causal"),
        (dict(cu_seq_lens_q=torch.tensor([0, 2, 4])), "cu_seq_lens_q"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    model = model_of("llama")
    cache = exact_cache(model)
    with pytest.raises(ValueError, match=message):
        model(prompts([4])["input_ids"], past_key_values=cache, **options)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_spans_attend_both_ways(device, family):
    inputs = prompts([90, 70], device)
    blocks = torch.full((2, 90), -1, device=device)
    blocks[0, 3:30], blocks[0, 30:34], blocks[1, 60:] = 0, 1, 0
    masks = transformers.masking_utils
    create = (
        masks.create_causal_mask if family == "llama" else masks.create_sliding_window_causal_mask
    )

    def run(model, cache, blocks):
        embeddings = model.get_input_embeddings()(inputs["input_ids"])
        mask = create(
            model.config, embeddings, inputs["attention_mask"], cache, block_sequence_ids=blocks
        )
        output = model(inputs_embeds=embeddings, attention_mask=mask, past_key_values=cache)
        return output.logits[inputs["attention_mask"].bool()]

    model, eager = both(family, device)
    expected = run(eager, None, blocks)
    assert_near(run(model, exact_cache(model), blocks), expected, BOUND)
    assert (run(eager, None, None) - expected).norm() > 20 * BOUND * expected.norm()


def test_layers_that_share_a_cache_are_counted_once(device):
    (model, eager), inputs = both("gemma4_text", device), prompts([1300], device)
    cache = exact_cache(model)
    assert_near(model(**inputs, past_key_values=cache).logits, eager(**inputs).logits, BOUND)
    assert cache.memory().dense_bytes == (40 + 1300) * 2 * 128 * 4


def test_padding_cannot_change_for_stored_tokens():
    model = model_of("llama")
    cache = exact_cache(model)
    model(**prompts([4]), past_key_values=cache)
    with pytest.raises(ValueError, match="padding differs"):
        model(torch.tensor([[5]]), torch.tensor([[0, 1, 1, 1, 1]]), past_key_values=cache)


def test_a_full_cache_is_an_error():
    model = model_of("llama")
    cache = exact_cache(model, max_tokens=12)
    with pytest.raises(ValueError, match="13 tokens do not fit"):
        model.generate(**prompts([10]), past_key_values=cache, max_new_tokens=9)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_cache_without_the_attention_is_refused(attention):
    model = model_of("llama", attention)
    with pytest.raises(ValueError, match='attn_implementation="turboquant"'):
        model.generate(**prompts([4]), past_key_values=exact_cache(model), max_new_tokens=1)
    # With a mask of its own, nothing asks the cache for one.
    mask = torch.zeros(1, 1, 4, 4)
    with pytest.raises(AttributeError, match='attn_implementation="turboquant"'):
        model(prompts([4])["input_ids"], mask, past_key_values=exact_cache(model))


def test_the_attention_without_the_cache_is_dense_or_refused():
    (model, eager), inputs = both("gemma3_text"), prompts([60, 9])
    given, expected = (own.generate(**inputs, **LOGITS).logits for own in (model, eager))
    assert_near(torch.stack(given), torch.stack(expected), 1e-5)
    for family in ("gemma2", "gpt_oss"):
        with pytest.raises(ValueError, match="QuantizedCache"):
            model_of(family)(**inputs)


def test_training_is_refused():
    model = model_of("llama", attention_dropout=0.1).train()
    with pytest.raises(ValueError, match="dropout"):
        model(**prompts([4]), past_key_values=exact_cache(model))
