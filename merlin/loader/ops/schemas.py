"""How the built-in operators check the columns that they take, and describe those they give."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from merlin.loader.columns.convert import DType, holds
from merlin.loader.schema import ColumnSchema, Tags
from merlin.loader.schema.column_schema import TIME_KIND, TIME_UNIT, TIME_ZONE, value_dtype

IGNORED = -100
"""What a target holds where there is no label. PyTorch's cross-entropy ignores it by default."""


def is_sequence(column: ColumnSchema) -> bool:
    """One vector for each row is no list of items."""
    return len(column.shape) > 1 + (Tags.EMBEDDING in column.tags)


def keeps_last(column: ColumnSchema, keep: str | None) -> bool:
    """Which end of a list stays when it is cut. In time order, the newest items are the last."""
    if keep is not None:
        return keep == "last"
    return column.facts.history is not None or Tags.SEQUENCE in column.tags


def padding_of(column: ColumnSchema) -> Any:
    """What pads its lists by default. In a target, that must not pass for a label."""
    facts = column.facts
    if facts.ignored is not None:
        return facts.ignored
    if Tags.TARGET not in column.tags or column.dtype == object:
        return facts.padding or 0
    is_zero_free = facts.padding == 0 or (facts.is_coded and facts.padding is None)
    return 0 if is_zero_free else IGNORED


def check_numbers(column: ColumnSchema) -> None:
    if column.dtype is not None and column.dtype.kind not in "biuf":
        kind = "strings" if column.dtype.kind == "O" else column.dtype
        raise TypeError(
            f"Column {column.name!r} holds {kind}, not plain numbers. Leave it out with "
            "columns=, or put Cast first."
        )


def check_holds(column: ColumnSchema, value: Any) -> None:
    if column.dtype is not None and not holds(column.dtype, value):
        raise ValueError(
            f"value={value!r} does not fit column {column.name!r}, which is {column.dtype}. "
            "Give a dict with a value for each column, or put Cast first."
        )


def check_out_dtype(out_dtype: DTypeLike | None, kinds: str, what: str) -> DType | None:
    """`out_dtype` as a NumPy type of one of the `kinds`, which `what` puts into words."""
    if out_dtype is None:
        return None
    if (dtype := value_dtype(out_dtype)).kind not in kinds or dtype.itemsize > 8:
        raise TypeError(f"out_dtype must be a type of {what}, got {out_dtype!r}.")
    return dtype


def float_type(dtype: DType | None) -> DType:
    """What arithmetic gives: float64 for float64, and float32 for everything else."""
    return np.dtype(np.float64 if dtype is not None and dtype == np.float64 else np.float32)


def with_new_values(column: ColumnSchema, dtype: DType | None) -> ColumnSchema:
    """`column` without the properties that described its old values."""
    stale = ["domain", "domains", "embedding_sizes"]
    if dtype is None or dtype.kind not in "iu":
        stale += [TIME_UNIT, TIME_ZONE, TIME_KIND]
    properties = {key: value for key, value in column.properties.items() if key not in stale}
    column, facts = replace(column, dtype=dtype, properties=properties), column.facts
    if dtype is None:
        return column
    held = {"fill": facts.fill, "padding": facts.padding}
    lost = [name for name, value in held.items() if value is not None and not holds(dtype, value)]
    return column.with_facts(**dict.fromkeys(lost, blank_value(dtype))) if lost else column


def blank_value(dtype: DType) -> int | str:
    return "" if dtype.kind == "O" else 0


def derived(column: ColumnSchema, name: str, dtype: DTypeLike | None) -> ColumnSchema:
    """A new column with a value for each of `column`'s. It has the same shape and padding."""
    return ColumnSchema(name, None, None, dtype, column.shape).with_facts(**column.facts.layout)


def with_codes(column: ColumnSchema, least: int, most: int, absent: int = 0) -> ColumnSchema:
    """`column` as codes from `least` to `most`. Its nulls and padding hold the code `absent`."""
    if (ignored := column.facts.ignored) is not None:
        raise ValueError(
            f"The {ignored} in the target {column.name!r} would get a code like any id. Encode "
            "the items before MaskItems."
        )
    codes = with_new_values(column, None).with_dtype(np.int64).with_tags(Tags.CATEGORICAL)
    codes = codes.with_facts(fill=absent, padding=absent)
    return codes.with_properties({"domain": {"min": least, "max": most, "name": column.name}})


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A column's name must be a string, got {name!r}.")
    return name


def check_free(
    name: str, taken: Container[str], remedy: str = "Rename or drop one of the two."
) -> None:
    if name in taken:
        raise ValueError(f"There is already a column {name!r}. {remedy}")
