import numpy as np
import pytest

from merlin.loader import Batch


@pytest.mark.parametrize("rows", [[2**63 + 1, 1], [[2**63 + 1, 1], [2]]])
def test_python_integers_above_int64_stay_exact(rows):
    column = Batch({"ids": rows})["ids"]
    assert (column.dtype, column.to_list()) == (np.uint64, rows)


@pytest.mark.parametrize("rows", [[2**63 + 1, -1], [2**64]])
def test_integers_that_no_type_holds_are_refused(rows):
    with pytest.raises(ValueError, match="64 bits"):
        Batch({"ids": rows})
