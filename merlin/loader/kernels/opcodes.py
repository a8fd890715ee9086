"""What the fused kernel, in `arithmetic.py`, can be told to do.

An operation works on a block of values in its register, and on its other operands in those that
follow. A register holds booleans, int64, float32 or float64.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from merlin.loader.kernels.machine import record_type
from merlin.loader.kernels.memory import ALIGNMENT, HostArray, address

(
    # Of two operands. The result is null if either is.
    ADD,  # These four fail if integers overflow, or with `first` if finite floats do.
    SUBTRACT,
    MULTIPLY,  # With `second`, the second operand is the same throughout.
    DIVIDE,  # Integers are rounded down.
    REMAINDER,  # Of integers.
    EQUAL,
    NOT_EQUAL,
    LESS,
    LESS_EQUAL,
    GREATER,
    GREATER_EQUAL,
    # Of any number. A *table* is `second` values of the register's type, at the address `first`.
    ABSOLUTE,
    CLIP,  # To a table of two.
    BUCKET,  # Among a table of boundaries.
    IS_IN,  # A table.
    # Of floats.
    FLOOR,
    ROOT,
    NAN_TO_NULL,
    LOG,  # log(1 + x), of float32.
    WIDEN,  # From float32 to float64.
    ROUND,  # From float64 to float32.
    TRUNCATE,  # From float64 to integers.
    # Of integers.
    TO_FLOAT32,
    TO_FLOAT64,
    CHECK_RANGE,  # Fails outside `first` and `second`.
    CHECK_VALID,  # Likewise, whatever the nulls hold.
    HASH,  # To `range(first)`.
    FIND,  # In the `second` slots of an index, at the address `first`.
    INDEX,  # Likewise, in a direct table.
    CODE,  # Rows count from `first`, and unknown ids become `second`.
    # Of booleans.
    TO_INTEGERS,
    NOT,
    # These see nulls.
    AND,
    OR,
    IS_NULL,
    ONLY,  # Null unless the second operand is true.
    CHOOSE,  # The first operand where the third is true, and else the second.
    COALESCE,
    BLANK,  # Nulls get the second operand's values, and stay null.
    # These move no values.
    ALL_VALID,
    ALL_NULL,
    CONSTANT,  # A table that is repeated, and is stored with a block's worth more.
    LOAD,  # The source `first`.
) = range(43)

TYPES = tuple(map(np.dtype, (np.bool_, np.int32, np.int64, np.float32, np.float64)))
"""Those that a column is read and written as. An operation's `kind` is a place among them."""
BOOL, INT32, INT64, FLOAT32, FLOAT64 = range(5)
BLOCK = 1024
"""The most values in a register."""
_RECORD = record_type("code", "first", "second", "register", "kind", "spares_nulls")


class Operation(NamedTuple):
    code: int
    first: int = 0
    second: int = 0
    register: int = 0
    kind: int = INT64  # That of what it reads.
    spares_nulls: bool = False  # They go on holding what they held.
    keeps: Any = None  # What an address points into.


def held_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a register holds such values."""
    return np.dtype(np.int64) if dtype.kind in "iu" else dtype


def with_table(code: int, values: ArrayLike, dtype: np.dtype[Any]) -> Operation:
    given = np.asarray(values, dtype).ravel()
    room = np.empty(len(given) + ALIGNMENT, held_as(dtype))
    table = room[-address(room) % ALIGNMENT // room.itemsize :][: len(given)]
    table[:] = given
    return Operation(code, address(table), len(table), keeps=table)


def constant(values: ArrayLike, dtype: np.dtype[Any], register: int = 1) -> Operation:
    """A number, or an array that is repeated along the last axes."""
    period = np.size(values)
    table = with_table(CONSTANT, np.resize(np.asarray(values, dtype), period + BLOCK), dtype)
    return table._replace(second=period, register=register, kind=TYPES.index(held_as(dtype)))


def with_constants(operation: Operation, dtype: np.dtype[Any], *values: Any) -> list[Operation]:
    """An operation on two operands, of which the second may be a constant."""
    is_uniform = bool(values) and np.size(values[0]) == 1
    return [*(constant(each, dtype) for each in values), operation._replace(second=is_uniform)]


def as_records(operations: Sequence[Operation]) -> HostArray:
    return np.array([one[:-1] for one in operations], _RECORD)
