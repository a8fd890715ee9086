"""Nulls and padding have a code that no value has, in every operator that gives codes."""

import numpy as np
import pytest

from merlin.loader import ops
from tests.graph.running import load, make_loader, with_nulls

CODERS = [
    (ops.Bucketize([5]), "x", 2),
    (ops.HashBucket(3), "x", 3),
    (ops.HashBucket(3, null_code=7), "x", 7),
    (ops.HashedCross(3, "cross", columns=["x", "other"]), "cross", 3),
    (ops.Categorify([0, 7], start=0), "x", 2),
    (ops.Categorify([0, 7], start=0, unknown=0), "x", 2),
    (ops.TimeParts("hour", unit="s"), "x_hour", 24),
    (ops.TimeParts("weekday", unit="s"), "x_weekday", 7),
    (ops.TimeParts("month", unit="s"), "x_month", 0),
]


@pytest.mark.parametrize(("operator", "name", "code"), CODERS)
@pytest.mark.parametrize("dtype", ["int64", "uint64"], ids=["fused", "not fused"])
def test_nulls_and_padding_hold_a_code_of_their_own(operator, name, code, dtype):
    data = {"x": [[0, None], [7]], "other": [1, 1]}
    padded = ["x"] >> ops.Cast(dtype) >> ops.Padding(2)
    graph = (padded + "other" if name == "cross" else padded) >> operator
    result = load(data, graph)[name]
    assert [row[1] for row in with_nulls(result)] == [None, None]
    assert result.values[:, 1].tolist() == [code, code]
    assert code not in result.values[:, 0]
    assert code <= make_loader(data, graph).output_schema[name].int_domain.max


def test_the_type_must_have_room_for_it():
    with pytest.raises(ValueError, match="hold 256 for nulls"):
        ops.Bucketize(np.arange(255), out_dtype="uint8")
