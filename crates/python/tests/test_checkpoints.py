import json
import os
import pathlib
import subprocess

import pytest
import torch
import turboquant
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOLLM2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"
ROOT = pathlib.Path(__file__).parents[3]
CONTEXT = 1024


@pytest.mark.skipif("TURBOQUANT_BIN" not in os.environ, reason="TURBOQUANT_BIN names no command")
@pytest.mark.parametrize("name", [SMOLLM2, PYTHIA])
def test_kl_agrees_with_eval(device, name, tmp_path):
    # On the CPU both write the same codes. On a GPU they round differently, so that each draws its
    # own errors, and the KL of one window then varies by a tenth.
    files, windows = [ROOT / "LICENSE-APACHE"], 1
    if device != "cpu":
        files, windows = sorted(ROOT.glob("docs/**/*.md")), 32
    text = tmp_path / "text.txt"
    text.write_bytes(b"".join(file.read_bytes() for file in files))
    flags = f"--json --device {device} --dtype f32 --format k4v4 --context {CONTEXT}"
    command = [os.environ["TURBOQUANT_BIN"], "eval", "--model", name, "--text", text]
    command += [*flags.split(), "--windows", str(windows)]
    expected = json.loads(subprocess.check_output(command))[0]["kl"]

    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="turboquant", dtype=torch.float32
    ).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text.read_text("utf-8"), return_tensors="pt").input_ids.to(device)

    @torch.no_grad()
    def kl(index):
        start = (2 * index + 1) * (tokens.shape[1] // CONTEXT) // (2 * windows) * CONTEXT
        window = tokens[:, start : start + CONTEXT - 1]
        # `eval` measures from `k16v16`, whose own rounding shows on Pythia.
        caches = (turboquant.QuantizedCache(model.config, name) for name in ("k16v16", "k4v4"))
        exact, own = (
            model(window, past_key_values=cache, logits_to_keep=CONTEXT // 2).logits.log_softmax(2)
            for cache in caches
        )
        return (exact.exp() * (exact - own)).sum(2).mean().item()

    assert sum(map(kl, range(windows))) / windows == pytest.approx(expected, rel=0.1)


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
