"""Rewrites the tables of quality and of serving in docs/ from results/."""

import json
import math
import re
from pathlib import Path

HERE = Path(__file__).parent
DOCS = HERE / "../../docs"
EXACT = "+sinks=4+window=16"
ORDER = ["paper", "vllm", "turbo", "polar", "q"]


def load(name):
    return json.loads((HERE / f"results/{name}.json").read_text())


def by_format(*names):
    return {row["format"]: row for name in names for row in load(name)}


def table(headings, rows):
    lines = [headings, ["-"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines).replace("| - ", "|-")


def kl(row, key="kl"):
    places = max(2, 1 - math.floor(math.log10(row[key])))
    return f"{row[key]:.{places}f} ± {max(row[key + '_error'], 10**-places):.{places}f}"


def label(name):
    return f"`{name.replace(EXACT, '')}`" + (" with our window" if EXACT in name else "")


def with_recall(*names):
    rows = [row for name in names for row in load(name)]
    floors = [f"{rows[0][key]:.4f}" for key in ["kl_floor", "recall_kl_floor"]]
    cells = lambda row: [label(row["format"]), f"{row['page_bits_per_value']:.2f}", kl(row), kl(row, "recall_kl"), f"{row['perplexity']:.2f}", f"{100 * row['top1']:.1f}"]
    exact = ["exact, and rounding alone", "16", *floors, f"{rows[0]['exact_perplexity']:.2f}", "100"]
    return table(["Format", "Bits", "KL", "KL on recall", "Perplexity", "Same top, %"], [exact, *map(cells, rows)])


def ageing():
    cells = lambda row: [label(row["format"]), f"{row['bits_per_value']:.2f}", kl(row), kl(row, "recall_kl")]
    return table(["Format", "Bits in all", "KL", "KL on recall"], map(cells, load("ageing")))


def experts():
    rows = load("experts")
    cells = lambda row: [row["fitted_to"], f"{row['formats_in_a_layer']:g}", f"{row['bits']:.2f}", kl(row)]
    layers = " ".join(f"`{name}`" for name in rows[1]["layers"])
    return table(["Fitted to", "Formats in a layer", "Bits", "KL"], map(cells, rows)) + f"\n\nThe format fitted to the layers is, from the first: {layers}."


def faults():
    return table(["Fault", "KL", "KL on recall"], [[row["fault"], f"{row['kl']:.4f}", f"{row['recall_kl']:.4f}"] for row in load("faults")])


def scores(row):
    recall = [kl(row, "recall_kl")] if row.get("recall_kl") else []
    return [f"{row['perplexity']:.2f}", kl(row), *recall, f"{100 * row['top1']:.1f}"]


def quality(runs, names):
    headings, exact = ["Format", "Bits"], ["exact", "16"]
    for run in runs:
        row = run[names[0]]
        divergences = ["KL", "KL on recall"] if row.get("recall_kl") else ["KL"]
        headings += [f"Perplexity at {row['context']:,}", *divergences, "Same top, %"]
        exact += [f"{row['exact_perplexity']:.2f}", *["0"] * len(divergences), "100"]
    cells = lambda name: [label(name), f"{runs[0][name]['page_bits_per_value']:.2f}", *(cell for run in runs for cell in scores(run[name]))]
    return table(headings, [exact, *map(cells, names)])


def in_order(names):
    family = lambda name: next(index for index, start in enumerate(ORDER) if name.startswith(start))
    return sorted(names, key=lambda name: (family(name), name.replace(EXACT, " ")))


def answers(name):
    rows = []
    for row in load(name):
        task = [row["task"]] if "task" in row else []
        if row["format"] == "k4v4":
            rows.append([*task, "exact", f"{100 * row['exact_accuracy']:.1f}", "0", "0"])
        change = f"{100 * (row['accuracy'] - row['exact_accuracy']):+.1f} ± {100 * row['change_error']:.1f}"
        rows.append([*task, label(row["format"]), f"{100 * row['accuracy']:.1f}", change, f"{row['nats_lost']:.3f} ± {row['nats_lost_error']:.3f}"])
    return table([*["Task"] * len(task), "Format", "Right, %", "Change", "Nats lost"], rows)


def recall():
    cells = lambda row: [row["data"], row["bits"], row["index"], row["bytes"], *(f"{share:.3f}" for share in row["recall"].values())]
    return table(["Vectors", "Bits", "Index", "Bytes", "Recall 1@1", "1@4", "1@16"], map(cells, load("recall")["rows"]))


def replay(name):
    def cells(row):
        waits = [f"{row[key]:.3f}" for key in ["first_token_seconds", "first_token_p90_seconds"]]
        return [f"{row['memory_bytes'] / 2**30:.2f}", row["format"], f"{100 * row['hit_rate']:.1f}", *waits, f"{row['tokens_per_second']:,.0f}"]

    headings = ["Memory, GiB", "Cache", "Hit rate, %", "Median first token, s", "90th percentile", "Tokens/s"]
    return table(headings, map(cells, load(name)))


def families():
    def cells(row):
        cache = "`k4v4`" if row["cache"] == "k4v4" else "Transformers' own"
        return [row["model"].split("/")[1], cache, *(f"{row[key]:.4f} ± {row[key + '_error']:.4f}" for key in ["kl", "recall_kl"])]

    return table(["Model", "Cache", "KL", "KL on recall"], map(cells, load("families")))


def update(page, **tables):
    text = (DOCS / page).read_text()
    for name, content in tables.items():
        text, count = re.subn(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", lambda match: f"{match[1]}{content}\n{match[2]}", text, flags=re.S)
        assert count == 1, name
    (DOCS / page).write_text(text)


if __name__ == "__main__":
    recipes = [by_format(f"recipes-{context}") for context in [1024, 4096]]
    update("quality.md", small=with_recall("135m", "vllm-as-shipped"), pythia=with_recall("pythia"), ageing=ageing(), families=families())
    update(
        "reference/comparisons.md",
        **{name: with_recall(name) for name in ["360m", "3b"]},
        experts=experts(),
        faults=faults(),
        recipes=quality(recipes, in_order(recipes[0])),
        needles=answers("needles"),
        lambada=answers("lambada"),
        recall=recall(),
    )
    update("performance.md", replay=replay("replay"), long=replay("replay-long"))
