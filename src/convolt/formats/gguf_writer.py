"""Writes GGUF files with the `gguf` package."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from convolt.formats.dtypes import DType

_ARCHITECTURE_KEY = "general.architecture"


def write_gguf(
    file: BinaryIO,
    metadata: Mapping[str, str | int],
    tensors: Mapping[str, tuple[NDArray[Any], tuple[int, ...], DType]],
) -> None:
    """Writes `metadata`, which must name the architecture, and then the tensors.

    Each tensor is given as its dense data, its shape in NumPy's order and its type.
    """
    import gguf

    writer: Any = gguf.GGUFWriter(None, str(metadata[_ARCHITECTURE_KEY]))
    for key, value in metadata.items():
        if key != _ARCHITECTURE_KEY:
            kind = gguf.GGUFValueType.STRING if isinstance(value, str) else gguf.GGUFValueType.UINT32
            writer.add_key_value(key, value, kind)
    for name, (data, shape, dtype) in tensors.items():
        # Told of uint8 data, the package would look the type up, and it lacks q2_0, pq2_0 and ptq1_0.
        writer.add_tensor_info(name, shape, np.dtype(np.void), data.nbytes, raw_dtype=dtype.gguf_id)

    writer.fout, writer.state = [file], gguf.WriterState.EMPTY  # in place of a file that it opens by name
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_padding(file, file.tell())
    for data, _, _ in tensors.values():
        # The package's own call goes through `ndarray.tofile`, whose error does not say that a disk is full.
        file.write(data.reshape(-1).view(np.uint8).data)
        writer.write_padding(file, data.nbytes)
