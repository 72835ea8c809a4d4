"""Writes GGUF files with the format's own library."""

import gguf
import numpy as np


def write_gguf(path, architecture, tensors, layout=None, integers=None):
    """Writes a GGUF file. Each tensor is an array, or a pair of blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture)
    if layout:
        writer.add_tensor_data_layout(layout)
    for key, value in (integers or {}).items():
        writer.add_int32(key, value)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
