"""Runs short chains of arithmetic over many columns, in one call and one pass over memory.

A block of a column is loaded into a register as int64 or float64, goes through its chain while it
is in the cache, and is stored where it belongs. Arithmetic in float32 is done in float64 and then
rounded, which gives the same bits. A value that needs a closer look, such as one that is an error,
only makes its chain fail: `program/fusion.py` then runs that chain's own steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from merlin.loader.kernels.compiler import array_at, inline, kernel, prefetch, stand_in, subroutine
from merlin.loader.kernels.hashing import hash_integer
from merlin.loader.kernels.lookup import find_into
from merlin.loader.kernels.machine import record_type
from merlin.loader.kernels.memory import HostArray, empty

# What an operation does to its register. Those up to `LOG` leave nulls as they are.
(
    # Their second operand is `floats[0]`, or the next register if `integers[1]`. The result is
    # rounded to float32 if `integers[0]`.
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    CLIP_INTEGERS,  # To `integers`.
    CLIP_FLOATS,  # To `floats`.
    LOG,  # log(1 + x), as float32.
    LOAD,  # The source `integers[0]`, whose type is `TYPES[integers[1]]`.
    TO_FLOAT32,
    TO_FLOAT64,
    ROUND,  # From float64 to float32.
    TRUNCATE,  # From floats to integers.
    CHECK_RANGE,  # Fails outside `integers`.
    FILL_INTEGERS,  # With `integers[0]`. Every value is then valid.
    FILL_FLOATS,  # With `floats[0]`, for NaN too.
    HASH,  # To `range(integers[0])`.
    FIND,  # In the `integers[1]` slots of an index, at the address `integers[0]`.
    CODE,  # Rows count from `integers[0]`, and unknown ids become `integers[1]`.
    BUCKET_INTEGERS,  # Among `integers[1]` boundaries, at the address `integers[0]`.
    BUCKET_FLOATS,
    BLANK,  # Nulls get the bits of `integers[0]`.
) = range(21)

TYPES = tuple(map(np.dtype, (np.int32, np.int64, np.float32, np.float64)))
"""Those that a column is read and written as."""
_INT32, _FLOAT32 = 0, 2

CHAIN = record_type(
    *("target", "target_type", "stride", "place"),  # Its `place` among the stacked.
    *("first", "stop"),  # Its operations.
)
_OPERATION = np.dtype(
    [("code", "i8"), ("integers", "i8", 2), ("floats", "f8", 2), ("register", "i8")]
)
_BLOCK = 128  # So that the rows of a stack stay in the first cache while they are filled.
_REGISTER_BYTES = 9 * _BLOCK  # The numbers, and then whether each is valid.
_FAILED = -1
_FEW_BOUNDARIES = 32
_LN_2 = float(np.log(2))
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))


class Operation(NamedTuple):
    code: int
    integers: tuple[int, int] = (0, 0)
    floats: tuple[float, float] = (0, 0)
    register: int = 0  # It may overwrite the next one too.
    keeps: Any = None  # What an address among `integers` points into.


def as_records(operations: Sequence[Operation]) -> HostArray:
    return np.array([one[:4] for one in operations], _OPERATION)


def run_chains(
    chains: HostArray,
    operations: HostArray,
    registers: int,
    sources: Sequence[tuple[int, int]],
    targets: Sequence[tuple[int, int]],
) -> set[int]:
    """Run each `CHAIN`, and give the numbers of the targets that failed, which hold anything.

    A source is the address of its values, and that of its `valid` or 0. A target is an address, and
    how many values each of its chains has.
    """
    memory = np.empty(registers * _REGISTER_BYTES // 8, np.int64)
    places = np.array([number for pair in (*sources, *targets) for number in pair], np.int64)
    loads, stores = places[: 2 * len(sources)], places[2 * len(sources) :]
    if _run(chains, operations, loads, stores, memory):
        return set()
    return set(np.flatnonzero(stores[1::2] == _FAILED).tolist())


def log1p(values: HostArray) -> HostArray:
    """For float32 above -1. It has the bits of `LOG`, on every processor."""
    out = empty(values.shape, np.float32)
    _log1p_each(values.ravel(), out.ravel())
    return out


@kernel
def _log1p_each(values: HostArray, out: HostArray) -> None:
    for i in range(len(values)):
        out[i] = _log1p(np.float64(values[i]))


@inline
def _log1p(x: Any) -> Any:
    """To 12 digits, without a call or a branch, so that a loop over it is vectorised."""
    bits = np.float64(1 + x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # From sqrt(1/2) to sqrt(2).
    excess = mantissa - 1 if exponent else x
    s = excess / (2 + excess)
    z = s * s
    series = 1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z / 13)))))
    result = np.int32(exponent) * _LN_2 + 2 * s * series
    return np.float32(result if (x < np.inf) & (x != 0) else x)


@stand_in(_log1p_each)
def _log1p_in_numpy(values: HostArray, out: HostArray) -> None:
    x = values.astype(np.float64)
    bits = (1 + x).view(np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    excess = np.where(exponent, (bits - (exponent << 52)).view(np.float64) - 1, x)
    s = excess / (2 + excess)
    z, series = s * s, s * s / 13
    for odd in range(11, 1, -2):
        series = z * (1 / odd + series)
    out[:] = np.where((x < np.inf) & (x != 0), exponent * _LN_2 + 2 * s * (1 + series), x)


@kernel
def _run(
    chains: HostArray, operations: HostArray, loads: HostArray, stores: HostArray, memory: HostArray
) -> bool:
    registers: Any = np.int64(memory.ctypes.data)
    longest, is_whole = 0, True
    for at in range(1, len(stores), 2):
        longest = max(longest, stores[at])
    for start in range(0, longest, _BLOCK):
        for number in range(len(chains)):
            chain, has_nulls, failed = chains[number], False, False
            target = 2 * chain["target"]
            count = min(_BLOCK, stores[target + 1] - start)
            if count <= 0:
                continue
            for at in range(chain["first"], chain["stop"]):
                operation = operations[at]
                register = registers + operation["register"] * _REGISTER_BYTES
                if operation["code"] == LOAD:
                    source, kind = 2 * operation["integers"][0], operation["integers"][1]
                    _load(loads[source], loads[source + 1], kind, start, count, register)
                    has_nulls |= loads[source + 1] != 0
                elif has_nulls or operation["code"] != BLANK:
                    failed |= _apply(operation, count, register)
            _store(chain, stores[target], start, count, registers)
            if failed:
                stores[target + 1], is_whole = _FAILED, False
    return is_whole


@stand_in(_run)
def _decline(stores: HostArray) -> bool:
    stores[1::2] = _FAILED
    return False


@inline
def _views(register: int) -> tuple[HostArray, HostArray, HostArray]:
    """Its numbers as integers and as floats, and whether each is valid."""
    return (
        array_at(register, (_BLOCK,), np.int64),
        array_at(register, (_BLOCK,), np.float64),
        array_at(register + 8 * _BLOCK, (_BLOCK,), np.bool_),
    )


@subroutine
def _load(values: int, mask: int, kind: int, start: int, count: int, register: int) -> None:
    integers, floats, valid = _views(register)
    width = 4 if kind in (_INT32, _FLOAT32) else 8
    source = values + start * width
    # The processor does not follow dozens of columns at once by itself.
    for ahead in range(source + _BLOCK * width, source + 2 * _BLOCK * width, 64):
        prefetch(ahead)
    if kind == _INT32:
        _copy(array_at(source, (count,), np.int32), integers, count, 1)
    elif kind == _FLOAT32:
        _copy(array_at(source, (count,), np.float32), floats, count, 1)
    else:
        _copy(array_at(source, (count,), np.int64), integers, count, 1)
    if mask:
        _copy(array_at(mask + start, (count,), np.bool_), valid, count, 1)
    else:
        for i in range(_BLOCK):
            valid[i] = True


@subroutine
def _store(chain: Any, values: int, start: int, count: int, register: int) -> None:
    integers, floats, _ = _views(register)
    kind, stride = chain["target_type"], chain["stride"]
    width = 4 if kind in (_INT32, _FLOAT32) else 8
    target = values + (start * stride + chain["place"]) * width
    # Stacked columns each fetch their share of the next block's rows.
    share = target + (stride + chain["place"]) * _BLOCK * width
    for ahead in range(share, share + _BLOCK * width, 64):
        prefetch(ahead)
    if kind == _INT32:
        _copy(integers, array_at(target, (count * stride,), np.int32), count, stride)
    elif kind == _FLOAT32:
        _copy(floats, array_at(target, (count * stride,), np.float32), count, stride)
    else:
        _copy(integers, array_at(target, (count * stride,), np.int64), count, stride)


@inline
def _copy(source: HostArray, target: HostArray, count: int, stride: int) -> None:
    for i in range(count):
        target[np.uint64(i * stride)] = source[i]


@subroutine
def _apply(operation: Any, count: int, register: int) -> bool:
    """Whether it failed. `n` and `x` are the block, as integers and as floats."""
    (n, x, valid), spare = _views(register), _views(register + _REGISTER_BYTES)[0]
    code, failed = operation["code"], False
    first, second = operation["integers"][0], operation["integers"][1]
    low, high = operation["floats"][0], operation["floats"][1]
    if code <= DIVIDE:
        return _arithmetic(operation, count, register)
    if code == CLIP_INTEGERS:
        for i in range(count):
            n[i] = min(max(n[i], first), second) if valid[i] else n[i]
    elif code == CLIP_FLOATS:
        for i in range(count):
            clipped = low if x[i] < low else high if x[i] > high else x[i]
            x[i] = clipped if valid[i] else x[i]
    elif code == LOG:
        for i in range(count):
            failed |= (x[i] <= -1) & valid[i]
            logarithm = np.float64(_log1p(x[i]))
            x[i] = logarithm if valid[i] else x[i]
    elif code == TO_FLOAT32:
        for i in range(count):
            n[i] = np.float64(np.float32(n[i])).view(np.int64)
    elif code == TO_FLOAT64:
        for i in range(count):
            n[i] = np.float64(n[i]).view(np.int64)
    elif code == ROUND:
        for i in range(count):
            x[i] = np.float32(x[i])
            failed |= abs(x[i]) == np.inf
    elif code == TRUNCATE:
        for i in range(count):
            fits = abs(x[i]) < 2.0**63
            failed |= (not fits) & valid[i]
            spare[i] = np.int64(x[i] if fits else 0)
        _copy(spare, n, count, 1)
    elif code == CHECK_RANGE:
        for i in range(count):
            failed |= (n[i] < first) | (n[i] > second)
    elif code == FILL_FLOATS:
        for i in range(count):
            x[i] = x[i] if valid[i] & (x[i] == x[i]) else low
    elif code in (FILL_INTEGERS, BLANK):
        for i in range(count):
            n[i] = n[i] if valid[i] else first
    elif code == HASH:
        _hash(n, count, first)
    elif code == FIND:
        _copy(n, spare, count, 1)
        keys = array_at(np.int64(spare.ctypes.data), (count,), np.int64)
        find_into(array_at(first, (second, 2), np.int64), keys, n)
    elif code == CODE:
        for i in range(count):
            n[i] = n[i] + first if n[i] >= 0 else second
    elif code == BUCKET_INTEGERS:
        _bucket(n, array_at(first, (second,), np.int64), count, spare)
        _copy(spare, n, count, 1)
    elif code == BUCKET_FLOATS:
        for i in range(count):
            failed |= (x[i] != x[i]) & valid[i]  # It would become a null.
        _bucket(x, array_at(first, (second,), np.float64), count, spare)
        _copy(spare, n, count, 1)
    if code in (FILL_INTEGERS, FILL_FLOATS):
        for i in range(count):
            valid[i] = True
    return failed


@subroutine
def _arithmetic(operation: Any, count: int, register: int) -> bool:
    """Each code gets a loop of its own, which has no branch and so is vectorised."""
    code = operation["code"]
    if code == ADD:
        return _combine(ADD, operation, count, register)
    if code == SUBTRACT:
        return _combine(SUBTRACT, operation, count, register)
    if code == MULTIPLY:
        return _combine(MULTIPLY, operation, count, register)
    return _combine(DIVIDE, operation, count, register)


@inline
def _combine(code: int, operation: Any, count: int, register: int) -> bool:
    (_, x, valid), (_, y, other) = _views(register), _views(register + _REGISTER_BYTES)
    rounds, is_pair = operation["integers"][0], operation["integers"][1]
    constant = operation["floats"][0]
    for i in range(count if is_pair else 0):
        valid[i] &= other[i]
    failed = False
    for i in range(count):
        a, b = x[i], y[i] if is_pair else constant
        if code <= SUBTRACT:
            exact = a + b if code == ADD else a - b
        else:
            exact = a * b if code == MULTIPLY else a / b
        result = np.float64(np.float32(exact)) if rounds else exact
        failed |= (not abs(result) < np.inf) & (abs(a) < np.inf) & valid[i]
        x[i] = result if valid[i] else a
    return failed


@subroutine
def _hash(n: HostArray, count: int, buckets: int) -> None:
    if not 4 <= buckets < 1 << 48:
        for i in range(count):
            n[i] = hash_integer(n[i]) % np.uint64(buckets)
        return
    # No processor divides a vector of integers. Floats guess the quotient, and then its error.
    inverse = 1 / buckets
    for i in range(count):
        bits = hash_integer(n[i])
        rest = np.int64(bits) - np.int64(np.int64(bits >> np.uint64(1)) * (2 * inverse)) * buckets
        rest -= np.int64(rest * inverse) * buckets
        rest += buckets if rest < 0 else 0
        n[i] = rest - buckets if rest >= buckets else rest


@inline
def _bucket(values: HostArray, boundaries: HostArray, count: int, out: HostArray) -> None:
    """Compares with each of a few boundaries. Among many, searches a level at a time."""
    for i in range(count):
        out[i] = 0
    left = len(boundaries)
    if left <= _FEW_BOUNDARIES:
        for boundary in boundaries:
            for i in range(count):
                out[i] += values[i] >= boundary
        return
    while left:
        half = (left + 1) // 2
        for i in range(count):
            reached = values[i] >= boundaries[np.uint64(out[i] + half - 1)]
            out[i] += half * reached
        left //= 2
