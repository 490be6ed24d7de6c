"""Whether the expert that a token took in the layer below says how many bits its cache needs.

usage: experts.py TEXT > results/experts.json

To second order, a format's KL is a sum over tokens of (gradient · error)², where the gradient is that of the
likelihood of tokens drawn from the model itself. That gives each token's key and value a cost in each
layer. Formats are fitted to those costs on half of the windows, and their KL is measured on the other half.

A page has one format, so the tokens of each are coded together. Pages left part empty are not counted.
"""

import json
import pathlib
import sys

import torch
import transformers
import turboquant
from torch import Tensor

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT, WINDOWS = 1024, 12
SINKS, EXACT_WINDOW = 4, 16
WIDTHS = torch.tensor([2, 2.5, 3, 3.5, 4])
# Of each width on Gaussian data, from docs/format.md, over that of 3 bits.
ERRORS = torch.tensor([0.1109, 0.0568, 0.0293, 0.0150, 0.00769]) / 0.0293
# Each format's bits and errors, `[formats, sides]`.
BITS, FORMAT_ERRORS = (torch.cartesian_prod(each, each) for each in (WIDTHS, ERRORS))
NAMES = [f"k{keys:g}v{values:g}" for keys, values in BITS.tolist()]
UNIFORM, MEAN_BITS = NAMES.index("k3v3"), 3
EXPERTS = 32
RUN = 32


class Probe:
    """Attention whose coded vectors have the errors of `formats`, which is `[layers, experts]`.

    With none, those of 3 bits are added with a factor of zero, to take gradients by.
    """

    def __init__(self, formats: Tensor | None) -> None:
        self.formats = formats
        self.factors: list[Tensor] = []
        self.experts = [torch.zeros(CONTEXT, dtype=torch.long)]

    def run(self, model: transformers.PreTrainedModel, window: Tensor) -> Tensor:
        transformers.AttentionInterface.register("probe", self)
        model.set_attn_implementation("probe")
        routers = [module for name, module in model.named_modules() if name.endswith(".router")]
        hooks = [
            router.register_forward_hook(lambda _, __, chosen: self.experts.append(chosen[0][:, 0]))
            for router in routers
        ]
        logits: Tensor = model(window[None], use_cache=False, logits_to_keep=CONTEXT // 2).logits
        for hook in hooks:
            hook.remove()
        return logits[0].log_softmax(1)

    def __call__(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float,
        **_: object,
    ) -> tuple[Tensor, None]:
        if self.formats is None:
            errors = errors_of(query, key, value, torch.full((CONTEXT,), UNIFORM))
            self.factors.append(torch.zeros_like(errors[..., :1], requires_grad=True))
            errors = errors * self.factors[-1]
        else:
            own = self.formats[len(self.experts) - 1, self.experts[-1]]
            errors = errors_of(query, key, value, own)
        group = query.shape[1] // key.shape[1]
        key, value, key_error, value_error = (
            side.repeat_interleave(group, 1) for side in (key, value, *errors)
        )
        behind = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        is_coded = behind >= EXACT_WINDOW
        logits = (query @ key.mT + query @ key_error.mT * is_coded) * scaling
        weights = logits.masked_fill(behind < 0, -torch.inf).softmax(3)
        return (weights @ value + weights * is_coded @ value_error).transpose(1, 2), None


@torch.no_grad()
def errors_of(query: Tensor, key: Tensor, value: Tensor, formats: Tensor) -> Tensor:
    """Those of the keys and the values, where each token after the sinks has its own format."""
    exact = torch.stack([key, value])
    coded = exact.clone()
    for own in formats[SINKS:].unique():
        tokens = SINKS + (formats[SINKS:] == own).nonzero()[:, 0]
        # More tokens push the last ones out of the exact window.
        padded = tokens[torch.arange(len(tokens) + EXACT_WINDOW) % len(tokens)]
        kv = turboquant.QuantizedKv(key.shape[1], key.shape[3], f"{NAMES[own]}+sinks=0")
        kv.forward(query[:, :, padded], key[:, :, padded], value[:, :, padded])
        coded[:, :, :, tokens] = torch.stack(kv.dequantize())[:, :, :, : len(tokens)]
    return coded - exact


def costs_of(model: transformers.PreTrainedModel, window: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's share of the KL at 3 bits, `[layers, tokens, sides]`, and its first expert below."""
    probe = Probe(None)
    predicted = torch.distributions.Categorical(logits=probe.run(model, window))
    gradients = torch.autograd.grad(predicted.log_prob(predicted.sample()).sum(), probe.factors)
    costs = torch.stack(gradients).square().sum((2, 3, 5)) / CONTEXT
    return costs.mT, torch.stack(probe.experts[:-1])


def fitted(costs: Tensor, experts: Tensor, most: int | None) -> Tensor:
    """Each layer's format for each expert, with the `most` in a layer, for the least KL at the mean bits."""
    members = torch.nn.functional.one_hot(experts, EXPERTS).float().mT
    counts = members.sum(2, keepdim=True)
    # A rare expert leans on its layer's mean, as if it had 16 more tokens that cost that.
    means = (members @ costs + 16 * costs.mean(1, keepdim=True)) / (counts + 16)
    every = torch.arange(len(NAMES))
    sets = every[None] if most is None else torch.combinations(every, most)

    def at(price: float) -> Tensor:
        losses = counts * (means @ FORMAT_ERRORS.T + price * BITS.sum(1))
        allowed = sets[losses[..., sets].amin(3).sum(1).argmin(1)]
        chosen = losses.gather(2, allowed[:, None].expand(-1, EXPERTS, -1)).argmin(2)
        return allowed.gather(1, chosen)

    fits = (at(price) for price in torch.logspace(-12, -4, 2000).tolist())
    return next(fit for fit in fits if BITS[fit.gather(1, experts)].mean() <= MEAN_BITS)


def main(text: str) -> list[dict[str, object]]:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL).encode(text))
    windows = tokens.unfold(0, CONTEXT, len(tokens) // WINDOWS)
    parts = zip(*(costs_of(model, window) for window in windows[::2]), strict=True)
    costs, experts = (torch.cat(part, 1) for part in parts)
    model.set_attn_implementation("sdpa")
    exact = model(windows[1::2], logits_to_keep=CONTEXT // 2).logits.log_softmax(2)

    def score(name: str, formats: Tensor) -> dict[str, object]:
        runs, bits = [], []
        for window, expected in zip(windows[1::2], exact, strict=True):
            probe = Probe(formats)
            kl = (expected.exp() * (expected - probe.run(model, window))).sum(1)
            runs.append(kl.view(-1, RUN).mean(1))
            bits.append(BITS[formats.gather(1, torch.stack(probe.experts[:-1]))].mean())
        of_runs = torch.cat(runs)
        row = {
            "fitted_to": name,
            "bits": float(torch.stack(bits).mean()),
            "formats_in_a_layer": sum(len(own.unique()) for own in formats) / len(formats),
            "kl": float(of_runs.mean()),
            "kl_error": float(of_runs.std() / len(of_runs) ** 0.5),
        }
        return {**row, "layers": [NAMES[own] for own in formats[:, 0]]} if name == "layers" else row

    return [
        score("nothing", torch.full((len(costs), EXPERTS), UNIFORM)),
        score("layers", fitted(costs, experts, 1)),
        score("experts, two formats in a layer", fitted(costs, experts, 2)),
        score("experts, any formats", fitted(costs, experts, None)),
    ]


if __name__ == "__main__":
    print(json.dumps(main(pathlib.Path(sys.argv[1]).read_text(encoding="utf-8")), indent=1))
