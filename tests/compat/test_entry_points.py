import pytest

from merlin.loader import ColumnSelector, Dataset, Schema, compat
from merlin.loader.ops import Padding
from merlin.loader.schema.merlin import adopt_schema


@pytest.mark.parametrize("adopt", [adopt_schema, compat.adopt_transforms])
def test_anything_else_is_returned_as_it_is(adopt):
    graph = (["a"] >> Padding(2))["a"] + (ColumnSelector("*") - ["a"])
    for value in (None, "path", Schema(["a"]), Dataset({"a": [1]}), [Padding(2)], graph):
        assert adopt(value) is value
