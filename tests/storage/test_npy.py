import io

import numpy as np
import pytest

from merlin.loader.storage.npy import write_npy


@pytest.mark.parametrize("rows", [0, 1, 12_345])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
def test_blocks_give_the_bytes_that_numpy_saves(tmp_path, rows, dtype):
    matrix = np.asfortranarray(np.arange(rows * 3.0).reshape(rows, 3))
    blocks = (matrix[start : start + 1000] for start in range(0, rows, 1000))
    write_npy(tmp_path / "a.npy", blocks, dtype, 3)
    np.save(expected := io.BytesIO(), np.ascontiguousarray(matrix, dtype))
    assert (tmp_path / "a.npy").read_bytes() == expected.getvalue()
