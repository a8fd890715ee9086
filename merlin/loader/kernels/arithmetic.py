"""Runs short chains of arithmetic over many columns, in one call and one pass over memory.

A block of one column is widened to int64 or float64, goes through its chain while it is in the
cache, and is stored where it belongs. Arithmetic in float32 is done in float64 and then rounded,
which gives the same bits for a subtraction or a division. A value that needs a closer look, such
as one that is an error, only makes the call fail: the operators' own code then takes over.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from merlin.loader.kernels.compiler import array_at, inline, kernel, prefetch, subroutine
from merlin.loader.kernels.hashing import hash_integer
from merlin.loader.kernels.lookup import find_into
from merlin.loader.kernels.machine import record_type
from merlin.loader.kernels.memory import HostArray, empty

# What an instruction does. Those up to `SCALE` leave values that are not valid as they are.
(
    CLIP_INTEGERS,  # To `integers`.
    CLIP_FLOATS,  # To `floats`.
    LOG,  # log(1 + x), as float32.
    SCALE,  # (x - floats[0]) / floats[1], as float32 if `integers[0]`.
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
    BLANK,  # Values that are not valid become `integers[0]`.
) = range(17)

TYPES = tuple(map(np.dtype, (np.int32, np.int64, np.float32, np.float64)))
"""Those that a column is read and written as."""
_INT32, _INT64, _FLOAT32, _FLOAT64 = range(4)

CHAIN = record_type(
    *("source", "source_type", "valid", "count"),  # `valid` is 0 if all values are.
    *("target", "target_type", "stride", "place"),  # Its `place` among the stacked.
    *("first", "stop"),  # Its instructions.
)
_INSTRUCTION = np.dtype([("code", np.int64), ("integers", np.int64, 2), ("floats", np.float64, 2)])
_BLOCK = 128  # So that the rows of a stack stay in the first cache while they are filled.
_FEW_BOUNDARIES = 32
_LN_2 = float(np.log(2))
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))


class Instruction(NamedTuple):
    code: int
    integers: tuple[int, int] = (0, 0)
    floats: tuple[float, float] = (0, 0)
    keeps: Any = None  # What an address among `integers` points into.


def as_records(instructions: Sequence[Instruction]) -> HostArray:
    return np.array([one[:3] for one in instructions], _INSTRUCTION)


def run_chains(chains: HostArray, instructions: HostArray) -> bool:
    """Whether every `CHAIN` has been run. If not, their targets hold anything."""
    integers, spare = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64)
    valid = np.empty(_BLOCK, np.bool_)
    longest = int(chains["count"].max(initial=0))
    return _run(chains, instructions, longest, integers, integers.view(np.float64), spare, valid)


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


@kernel
def _run(
    chains: HostArray,
    instructions: HostArray,
    longest: int,
    integers: HostArray,
    floats: HostArray,
    spare: HostArray,
    valid: HostArray,
) -> bool:
    """`integers` and `floats` are the same memory."""
    for start in range(0, longest, _BLOCK):
        for number in range(len(chains)):
            chain = chains[number]
            count = min(_BLOCK, chain["count"] - start)
            if count <= 0:
                continue
            _load(chain, start, count, integers, floats, valid)
            for at in range(chain["first"], chain["stop"]):
                if instructions[at]["code"] == BLANK and not chain["valid"]:
                    continue
                if _apply(instructions[at], count, integers, floats, spare, valid):
                    return False
            _store(chain, start, count, integers, floats)
    return True


@subroutine
def _load(
    chain: Any, start: int, count: int, integers: HostArray, floats: HostArray, valid: HostArray
) -> None:
    kind = chain["source_type"]
    width = 4 if kind in (_INT32, _FLOAT32) else 8
    source = chain["source"] + start * width
    # The processor does not follow dozens of columns at once by itself.
    for ahead in range(source + _BLOCK * width, source + 2 * _BLOCK * width, 64):
        prefetch(ahead)
    if kind == _INT32:
        _copy(array_at(source, (count,), np.int32), integers, count, 1)
    elif kind == _FLOAT32:
        _copy(array_at(source, (count,), np.float32), floats, count, 1)
    else:
        _copy(array_at(source, (count,), np.int64), integers, count, 1)
    if chain["valid"]:
        _copy(array_at(chain["valid"] + start, (count,), np.bool_), valid, count, 1)
    else:
        for i in range(count):
            valid[i] = True


@subroutine
def _store(chain: Any, start: int, count: int, integers: HostArray, floats: HostArray) -> None:
    kind, stride = chain["target_type"], chain["stride"]
    width = 4 if kind in (_INT32, _FLOAT32) else 8
    target = chain["target"] + start * stride * width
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
def _apply(
    instruction: Any, count: int, n: HostArray, x: HostArray, spare: HostArray, valid: HostArray
) -> bool:
    """Whether it failed. `n` and `x` are the block, as integers and as floats."""
    code, failed = instruction["code"], False
    first, second = instruction["integers"][0], instruction["integers"][1]
    low, high = instruction["floats"][0], instruction["floats"][1]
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
    elif code == SCALE:
        for i in range(count):
            centred = np.float64(np.float32(x[i] - low)) if first else x[i] - low
            score = np.float64(np.float32(centred / high)) if first else centred / high
            failed |= (abs(score) == np.inf) & valid[i]
            x[i] = score if valid[i] else x[i]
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
            failed |= not fits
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
