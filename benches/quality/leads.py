"""Simulates two changes to the encoder that the format does not have, on a model's keys at 2.5 bits.

usage: leads.py ROPE_THETA LAYER.safetensors...   (files from `turboquant generate --dump-qkv`)
It prints each layer's squared error with the change, as a share of the error without it. It needs numpy.
"""

import re
import sys
from pathlib import Path

import numpy as np

from tensors import from_bf16, read_bf16

PAGE, OFFSET_TOKENS = 128, 16
GAINS = np.linspace(0.8, 1.2, 9)


def pair_table():
    source = (Path(__file__).parent / "../../crates/core/src/codebook/frozen.rs").read_text()
    words = re.findall("0x[0-9a-f]+", re.search(r"POINTS_32[^=]*= \[(.*?)\]", source, re.S)[1])
    return from_bf16(np.array([int(word, 16) for word in words], "<u4").view("<u2")).reshape(-1, 2)


def squared_error(vectors, gains=(1,)):
    dim, points = vectors.shape[-1], pair_table()
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, dim)))[0]
    rotated = (vectors.reshape(-1, dim) @ rotation).astype("f4")
    norms = np.linalg.norm(rotated, axis=1, keepdims=True)

    def error(gain):
        pairs = (rotated * (gain * dim**0.5) / norms).reshape(-1, 2)
        decoded = points[(pairs @ points.T - (points**2).sum(1) / 2).argmax(1)].reshape(-1, dim)
        return ((decoded * norms / np.linalg.norm(decoded, axis=1, keepdims=True) - rotated) ** 2).sum(1)

    return np.min([error(gain) for gain in gains], axis=0).sum()


def less_offsets(keys):
    heads, tokens, dim = keys.shape
    pages = keys[:, : tokens // PAGE * PAGE].reshape(heads, -1, PAGE, dim)
    return pages - pages[:, :, :OFFSET_TOKENS].mean(2, keepdims=True)


def before_rope(keys, theta):
    _, tokens, dim = keys.shape
    angles = np.arange(tokens)[:, None] * theta ** (-np.arange(0, dim, 2) / dim)
    turned = (keys[..., : dim // 2] + 1j * keys[..., dim // 2 :]) * np.exp(-1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


if __name__ == "__main__":
    for path in sys.argv[2:]:
        keys = read_bf16(path, "k")
        plain = squared_error(less_offsets(keys))
        gains = squared_error(less_offsets(keys), GAINS)
        mean = squared_error(less_offsets(before_rope(keys, float(sys.argv[1]))))
        print(f"{Path(path).stem}: a search over gains {gains / plain:.3f}, a mean before RoPE {mean / plain:.3f}")
