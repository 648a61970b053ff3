"""Tensor files as other tools write them, with tensors that no spec can read beside those that it can."""

import io
import json

import numpy as np

UNSUPPORTED_SAFETENSORS = {"scales": ("F8_E8M0", 4), "packed": ("F4", 2), "spectrum": ("C64", 32), "new": ("X9", 5)}
"""By key, the element type and the byte count of four elements."""


def make_checkpoint(tensors, metadata=None):
    """Return a `.safetensors` file of `UNSUPPORTED_SAFETENSORS`, followed by the float32 arrays in `tensors`."""
    entries = {key: (name, [4], bytes(size)) for key, (name, size) in UNSUPPORTED_SAFETENSORS.items()}
    entries |= {key: ("F32", array.shape, array.astype("<f4").tobytes()) for key, array in tensors.items()}
    header, data = {"__metadata__": metadata or {}}, b""
    for key, (element_type, shape, raw) in entries.items():
        header[key] = {"dtype": element_type, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def make_npz(tensors, save=np.savez):
    """Return a `.npz` file of strings, objects, complex numbers and an odd number of bytes, followed by `tensors`."""
    file = io.BytesIO()
    unused = {"labels": ["a"], "config": {"layers": 2}, "spectrum": np.ones(2, "c8"), "odd": np.ones(3, "i1")}
    save(file, **unused, **tensors)
    return file.getvalue()


def make_compressed_npz(tensors):
    return make_npz(tensors, np.savez_compressed)


FILE_WRITERS = {"model.safetensors": make_checkpoint, "plain.npz": make_npz, "compressed.NPZ": make_compressed_npz}
