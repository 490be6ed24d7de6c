"""Recall of `turboquant search` on a model's embedding table, beside FAISS's product quantizer.

usage: recall.py TURBOQUANT MODEL.safetensors > results/recall.json
It needs numpy and faiss-cpu.
"""

import json
import subprocess
import sys
import tempfile
import time

import faiss
import numpy as np

from tensors import read_bf16

QUERIES = 1000
DEPTHS = [1, 4, 16]


def ours(program, base, queries, bits):
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/base.npy", base)
        np.save(f"{folder}/queries.npy", queries)
        flags = f"--json --device cpu --bits {bits} --top {DEPTHS[-1]}".split()
        files = ["--base", f"{folder}/base.npy", "--queries", f"{folder}/queries.npy"]
        report = json.loads(subprocess.check_output([program, "search", *flags, *files]))
    return np.array(report["ids"]), report["bytes_per_vector"], report["index_seconds"]


def product_quantizer(base, queries, bits):
    start, size = time.time(), base.shape[1] * bits // 8
    index = faiss.IndexPQ(base.shape[1], size, 8, faiss.METRIC_INNER_PRODUCT)
    index.train(base)
    index.add(base)
    seconds = time.time() - start
    return index.search(queries, DEPTHS[-1])[1], size, seconds


def main(program, model):
    table = read_bf16(model, "model.embed_tokens.weight")
    table = table[np.random.default_rng(0).permutation(len(table))]
    rows = []
    for data, vectors in [("as they are", table), ("less their mean", table - table[QUERIES:].mean(0))]:
        queries, base = vectors[:QUERIES], vectors[QUERIES:]
        best = (queries @ base.T).argmax(1)[:, None]
        for bits in [2, 4]:
            results = {"turboquant": ours(program, base, queries, bits), "FAISS PQ": product_quantizer(base, queries, bits)}
            for index, (ids, size, seconds) in results.items():
                recall = {depth: float((ids[:, :depth] == best).any(1).mean()) for depth in DEPTHS}
                rows.append(dict(data=data, index=index, bits=bits, bytes=size, seconds=round(seconds, 2), recall=recall))
    print(json.dumps(dict(faiss=faiss.__version__, rows=rows), indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
