import json
import os
import pathlib
import subprocess

import pytest
import torch
import turboquant
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOLLM2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"
TEXT = pathlib.Path(__file__).parents[3] / "LICENSE-APACHE"
CONTEXT = 1024


@pytest.mark.skipif("TURBOQUANT_BIN" not in os.environ, reason="TURBOQUANT_BIN names no command")
@pytest.mark.parametrize("name", [SMOLLM2, PYTHIA])
def test_kl_agrees_with_eval(device, name):
    flags = f"--json --device {device} --dtype f32 --format k4v4 --context {CONTEXT} --windows 1"
    command = [os.environ["TURBOQUANT_BIN"], "eval", "--model", name, "--text", TEXT]
    expected = json.loads(subprocess.check_output([*command, *flags.split()]))[0]["kl"]

    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="turboquant", dtype=torch.float32
    ).to(device)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT.read_text(), return_tensors="pt").input_ids
    start = tokens.shape[1] // CONTEXT // 2 * CONTEXT
    window = tokens[:, start : start + CONTEXT - 1].to(device)

    @torch.no_grad()
    def predict(format):
        cache = turboquant.QuantizedCache(model.config, format)
        output = model(window, past_key_values=cache, logits_to_keep=CONTEXT // 2)
        return output.logits.log_softmax(2)

    exact, own = predict("k16v16"), predict("k4v4")
    assert (exact.exp() * (exact - own)).sum(2).mean().item() == pytest.approx(expected, rel=0.1)


def test_the_two_lines_answer_a_question(device):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, attn_implementation="turboquant").to(
        device
    )
    cache = turboquant.QuantizedCache(model.config, "k4v4")
    reply = model.generate(**inputs.to(device), past_key_values=cache, max_new_tokens=10)
    assert "Paris" in tokenizer.decode(reply[0])
