"""KL of several families of model through the Python package, beside Transformers' 4-bit cache.

usage: families.py TEXT > results/families.json
It needs optimum-quanto, which is that cache's default backend.
"""

import json
import pathlib
import random
import sys
from collections.abc import Iterator

import torch
import transformers
import turboquant

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-160m",
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
CONTEXT, WINDOWS = 1024, 2
# The peer attends exactly over the tokens of a call, so the scored half goes in short ones.
CHUNK = 16
RUN = 32


def shuffled(tokens: list[int], together: int, choices: random.Random) -> list[int]:
    pieces = [tokens[start : start + together] for start in range(0, len(tokens), together)]
    choices.shuffle(pieces)
    return [token for piece in pieces for token in piece]


def windows_of(name: str, text: str) -> torch.Tensor:
    """Those of the text, and then one for recall made from each, as `turboquant eval` makes them."""
    tokenizer, choices = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
    tokens, start = tokenizer.encode(text, add_special_tokens=False), tokenizer.encode("")
    places = [
        (2 * index + 1) * (len(tokens) // CONTEXT) // (2 * WINDOWS) for index in range(WINDOWS)
    ]
    windows = [tokens[place * CONTEXT :][:CONTEXT] for place in places]
    for window in windows[:WINDOWS]:
        first = shuffled(window[: CONTEXT // 2], 4, choices)
        windows.append(first + shuffled(first, CONTEXT // 16, choices))
    return torch.tensor([start + window[len(start) :] for window in windows])


@torch.no_grad()
def predictions(
    model: transformers.PreTrainedModel, windows: torch.Tensor, cache: transformers.Cache
) -> Iterator[torch.Tensor]:
    attention = "turboquant" if isinstance(cache, turboquant.QuantizedCache) else "sdpa"
    prompt, scored = windows[:, :-1].tensor_split([CONTEXT // 2 - 1], 1)
    model.set_attn_implementation(attention)
    model(prompt, past_key_values=cache, logits_to_keep=1)
    for chunk in scored.split(CHUNK, 1):
        # The caches take turns.
        model.set_attn_implementation(attention)
        yield model(chunk, past_key_values=cache).logits.log_softmax(2)


def estimate(divergences: torch.Tensor) -> tuple[float, float]:
    runs = divergences.reshape(-1, RUN).mean(1)
    return float(runs.mean()), float(runs.std() / len(runs) ** 0.5)


def rows_of(name: str, text: str) -> Iterator[dict[str, str | float]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    caches: dict[str, transformers.Cache] = {
        "exact": transformers.DynamicCache(config=model.config),
        "k4v4": turboquant.QuantizedCache(model.config, "k4v4"),
        "quanto": transformers.QuantizedCache("quanto", model.config, nbits=4),
    }
    windows = windows_of(name, text)
    steps = zip(*(predictions(model, windows, cache) for cache in caches.values()), strict=True)
    parts = [(exact.exp() * (exact - torch.stack(others))).sum(3) for exact, *others in steps]
    for cache, divergences in zip(list(caches)[1:], torch.cat(parts, 2), strict=True):
        figures = (*estimate(divergences[:WINDOWS]), *estimate(divergences[WINDOWS:]))
        fields = ("kl", "kl_error", "recall_kl", "recall_kl_error")
        yield {"model": name, "cache": cache, **dict(zip(fields, figures, strict=True))}


if __name__ == "__main__":
    whole = pathlib.Path(sys.argv[1]).read_text(encoding="utf-8")
    print(json.dumps([row for name in MODELS for row in rows_of(name, whole)], indent=1))
