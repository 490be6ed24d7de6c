"""Reads bf16 tensors, which numpy has no type for."""

import json
import struct

import numpy as np


def from_bf16(halves):
    return (halves.astype("<u4") << 16).view("<f4")


def read_bf16(path, name):
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        entry = json.loads(file.read(length))[name]
    assert entry["dtype"] == "BF16", entry["dtype"]
    halves = np.fromfile(path, "<u2", np.prod(entry["shape"]), offset=8 + length + entry["data_offsets"][0])
    return from_bf16(halves).reshape(entry["shape"])
