"""Rewrites the tables and the chart of docs/quality.md, and the table of docs/serving.md, from results/."""

import json
import math
import re
from pathlib import Path

HERE = Path(__file__).parent
DOCS = HERE / "../../docs"
EXACT = "+sinks=4+window=16"
ORDER = ["k8v8", "k8v4", "k4v4", "k3.5v2.5", "k3v3", "k2.5v2", "paper", "vllm", "turbo", "polar", "q"]
LEADS = ["k2.5v2", "k3v2", "k2.5v2+page=32", "k2.5v2+window=128", "fitted.toml", "fitted-window-128.toml"]


def load(name):
    return json.loads((HERE / f"results/{name}.json").read_text())


def by_format(*names):
    return {row["format"]: row for name in names for row in load(name)}


def table(headings, rows):
    lines = [headings, ["-"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines).replace("| - ", "|-")


def kl(row):
    places = max(2, 1 - math.floor(math.log10(row["kl"])))
    return f"{row['kl']:.{places}f} ± {max(row['kl_error'], 10**-places):.{places}f}"


def scores(row):
    return [f"{row['perplexity']:.2f}", kl(row), f"{100 * row['top1']:.1f}"]


def quality(runs, names):
    headings, exact = ["Format", "Bits"], ["exact", "16"]
    for run in runs:
        row = run[names[0]]
        headings += [f"Perplexity at {row['context']:,}", "KL", "Same top, %"]
        exact += [f"{row['exact_perplexity']:.2f}", "0", "100"]
    label = lambda name: f"`{name.replace(EXACT, '')}`" + (" with our window" if EXACT in name else "")
    cells = lambda name: [label(name), f"{runs[0][name]['page_bits_per_value']:.2f}", *(cell for run in runs for cell in scores(run[name]))]
    return table(headings, [exact, *map(cells, names)])


def in_order(names):
    family = lambda name: next(index for index, start in enumerate(ORDER) if name.startswith(start))
    return sorted(names, key=lambda name: (family(name), name.replace(EXACT, " ")))


def chart(run, names):
    width, height, left, top = 760, 460, 60, 20
    x = lambda bits: left + (bits - 2) / 7 * (width - left - 20)
    y = lambda value: top + (0.3 - math.log10(value)) / 5.3 * (height - top - 50)
    text = lambda x, y, words, more="": f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    for power in range(-5, 1):
        parts.append(f'<path d="M{left} {y(10**power):.0f}H{width - 20}" stroke="#ddd"/>')
        parts.append(text(left - 6, y(10**power) + 4, f"{10**power:.{-power}f}", 'text-anchor="end"'))
    parts += [text(x(bits), height - 32, bits, 'text-anchor="middle"') for bits in range(2, 10)]
    parts.append(text(width / 2, height - 10, "Bits per value, against KL from the exact model in nats", 'text-anchor="middle"'))
    kinds = [("ours", "#0b63c5"), ("published, with our window", "#d98200"), ("published", "#666")]
    kind = lambda name: 0 if name.startswith("k") else 1 if EXACT in name else 2
    taken = []
    for name in sorted(names, key=lambda name: (kind(name), -run[name]["page_bits_per_value"])):
        row, colour = run[name], kinds[kind(name)][1]
        at = (x(row["page_bits_per_value"]), y(max(row["kl"], 1e-5)))
        parts.append(f'<circle cx="{at[0]:.0f}" cy="{at[1]:.0f}" r="4" fill="{colour}"><title>{name}</title></circle>')
        # Crowded points keep their name as a tooltip only.
        if kind(name) != 1 and all(abs(at[0] - other[0]) > 70 or abs(at[1] - other[1]) > 11 for other in taken):
            taken.append(at)
            parts.append(text(at[0] + 7, at[1] + 4, name, f'fill="{colour}"'))
    for index, (name, colour) in enumerate(kinds):
        parts.append(text(left + 10, height - 96 + 16 * index, name, f'fill="{colour}" font-weight="bold"'))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">'
    return "\n".join([head, *parts, "</svg>\n"])


def needles():
    rows = load("needle")
    found = lambda row, key: f"{sum(needle[key] for needle in row['needles'])} of {row['questions']}"
    exact = ["exact", found(rows[0], "exact_found"), f"{rows[0]['exact_perplexity']:.2f}"]
    own = [[f"`{row['format']}`", found(row, "found"), f"{row['perplexity']:.2f}"] for row in rows]
    return table(["Format", "Found", "Perplexity of the code"], [exact, *own])


def recall():
    cells = lambda row: [row["data"], row["bits"], row["index"], row["bytes"], *(f"{share:.3f}" for share in row["recall"].values())]
    return table(["Vectors", "Bits", "Index", "Bytes", "Recall 1@1", "1@4", "1@16"], map(cells, load("recall")["rows"]))


def replay():
    def cells(row):
        waits = [f"{row[key]:.3f}" for key in ["first_token_seconds", "first_token_p90_seconds"]]
        return [f"{row['memory_bytes'] / 2**30:.2f}", row["format"], f"{100 * row['hit_rate']:.1f}", *waits, f"{row['tokens_per_second']:,.0f}"]

    headings = ["Memory, GiB", "Cache", "Hit rate, %", "Median first token, s", "90th percentile", "Tokens/s"]
    return table(headings, map(cells, load("replay-h100")))


def update(page, **tables):
    text = (DOCS / page).read_text()
    for name, content in tables.items():
        text, count = re.subn(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", lambda match: f"{match[1]}{content}\n{match[2]}", text, flags=re.S)
        assert count == 1, name
    (DOCS / page).write_text(text)


if __name__ == "__main__":
    small = [by_format(f"135m-{context}", f"chase-{context}") for context in [1024, 4096]]
    medium, large = [by_format(f"360m-{context}") for context in [1024, 4096]], [by_format("3b-1024")]
    recipes = in_order(name for name in small[0] if name not in LEADS[1:])
    (DOCS / "quality.svg").write_text(chart(small[0], recipes))
    update(
        "quality.md",
        small=quality(small, recipes),
        medium=quality(medium, in_order(medium[0])),
        large=quality(large, in_order(large[0])),
        leads=quality(small, LEADS),
        needles=needles(),
        recall=recall(),
    )
    update("serving.md", replay=replay())
