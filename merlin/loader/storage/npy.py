"""Writes a matrix as a `.npy` file without holding it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from merlin.loader.storage.atomic import naming


def write_npy(path: Path, blocks: Iterable[ArrayLike], dtype: DTypeLike, width: int) -> None:
    """Write `blocks` of rows one after another.

    The file is not mapped, so a full disk is an ordinary error.
    """
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (0, width)}
    with naming(path), open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        rows = 0
        for block in blocks:
            block = np.ascontiguousarray(block, dtype)
            file.write(block.data)
            rows += len(block)
        file.seek(0)  # NumPy pads a header so that the number of rows can grow in place.
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, width)})
