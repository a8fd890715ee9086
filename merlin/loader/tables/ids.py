"""What counts as an id beside integers and strings: booleans and whole floats, but not codes."""

import numpy as np

from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.backends import HOST
from merlin.loader.schema import ColumnSchema


def described_as_ids(column: ColumnSchema) -> ColumnSchema:
    """The schema of what `as_ids` makes of the column."""
    is_converted = column.dtype is not None and column.dtype.kind in "bf"
    return column.with_dtype(np.int64) if is_converted else column


def as_ids(values: ScalarColumn, name: str) -> ScalarColumn:
    """Host booleans and floats as int64. NaN is a null, since pandas holds missing ids so."""
    if values.dtype.kind not in "bf":
        return values
    data, valid = values.numbers, values.valid
    if data.dtype.kind == "f":
        if not (present := HOST.valid_values(values) & ~np.isnan(data)).all():
            data, valid = np.where(present, data, data.dtype.type(0)), present
        exact = 2.0 ** (np.finfo(data.dtype).nmant + 1)
        if len(wrong := data[(data != np.floor(data)) | (np.abs(data) >= exact)]):
            raise _not_an_id(name, wrong[0])
    return ScalarColumn.unchecked(data.astype(np.int64), valid)


def _not_an_id(name: str, value: np.floating) -> ValueError:
    problem = (
        "may have been rounded. Store the ids as integers; in pandas, as the type 'Int64'."
        if float(value).is_integer()
        else "is not whole. Ids are integers or strings: for a quantity, use Bucketize."
    )
    return ValueError(
        f"Column {name!r} is {value.dtype} and has the value {value}, which {problem}"
    )


def refuse_codes(column: ColumnSchema, what: str, remedy: str) -> None:
    """Codes that are looked up among raw ids find those of other items, or none."""
    if column.facts.is_coded:
        raise ValueError(
            f"Column {column.name!r} holds the codes of Categorify, but {what} takes raw ids. "
            f"{remedy} If these codes are meant, give the operator takes_codes=True."
        )
