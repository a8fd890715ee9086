"""Sums and extremes over windows of events.

The window of row `i` is the events `firsts[i]:stops[i]`, and neither end ever moves back. So each
event enters once and leaves once, however long the windows are. These loops trust their indices.
"""

import math

import numpy as np

from merlin.loader.kernels.compiler import inline, kernel
from merlin.loader.kernels.memory import HostArray

LEFT, ENTERED = 0, 1
"""Where a running sum holds how many events have left its window, and how many have entered."""
_COUNT, _LOW, _HIGH, _NANS, _INFINITIES = 2, 3, 4, 5, 6  # The last is two counts, one a sign.
_ONES = 10  # The lowest digit. Two that stay 0 lie before it.
_SIZE = _ONES + 68
_DIGIT = 2**32 - 1


def running_sum() -> HostArray:
    """The state of `slide_sum` before its first row.

    The sum is exact: a long integer in digits of 32 bits, whose carries wait until it is read. So
    what leaves the window leaves no rounding behind, and the result depends on the window alone.
    """
    state = np.zeros(_SIZE, np.int64)
    state[_LOW] = _SIZE
    return state


@kernel
def slide_sum(
    firsts: HostArray,
    stops: HostArray,
    row: int,
    entering: tuple[HostArray, HostArray, int],
    leaving: tuple[HostArray, HostArray, int],
    is_float: bool,
    state: HostArray,
    out: tuple[HostArray, HostArray, HostArray],
) -> int:
    """Go on from `row`. Returns the row at which other events are needed, or the number of rows.

    Each run of events is the int64 bits of their values, whether they are valid, and the position
    of the first, which is not past the next to enter or leave.
    `out` gets the counts, the sums as floats, and integers' sums modulo 2 ** 64.
    """
    (new, new_valid, new_start), (old, old_valid, old_start) = entering, leaving
    counts, rounded, wrapped = out
    left, entered, digits = state[LEFT], state[ENTERED], np.zeros(_SIZE, np.int64)
    count, low, high = state[_COUNT], state[_ONES], state[_ONES + 1]  # Integers need only these.
    while row < len(firsts):
        first, stop = firsts[row], stops[row]
        if first >= entered:
            left, entered, count, low, high = first, first, 0, 0, 0
            if is_float:
                _clear(state)
        while entered < stop and entered - new_start < len(new):
            at, entered = np.uint64(entered - new_start), entered + 1
            value = new[at] * new_valid[at]
            count, low, high = count + new_valid[at], low + (value & _DIGIT), high + (value >> 32)
            if is_float:
                _add_float(state, value, 1)
        while left < first and left - old_start < len(old):
            at, left = np.uint64(left - old_start), left + 1
            value = old[at] * old_valid[at]
            count, low, high = count - old_valid[at], low - (value & _DIGIT), high - (value >> 32)
            if is_float:
                _add_float(state, value, -1)
        if entered < stop or left < first:
            break
        counts[row] = count
        if is_float:
            rounded[row] = _nearest_float(state, digits)
        else:
            rounded[row] = (high + (low >> 32)) * 2.0**32 + (low & _DIGIT)
            wrapped[row] = (high << 32) + low
        row += 1
    state[LEFT], state[ENTERED], state[_COUNT] = left, entered, count
    if not is_float:
        state[_ONES], state[_ONES + 1] = low, high
    return row


@inline
def _clear(state: HostArray) -> None:
    for at in range(state[_LOW], state[_HIGH] + 1):
        state[at] = 0
    state[_LOW], state[_HIGH] = _SIZE, 0
    state[_NANS] = state[_INFINITIES] = state[_INFINITIES + 1] = 0


@inline
def _add_float(state: HostArray, bits: int, times: int) -> None:
    """The digits count units of 2 ** -1074, of which every finite float is a whole number."""
    exponent, mantissa = (bits >> 52) & 2047, bits & (2**52 - 1)
    if exponent == 2047:
        state[_NANS if mantissa else _INFINITIES + (bits < 0)] += times
    elif exponent or mantissa:
        if exponent:
            exponent, mantissa = exponent - 1, mantissa | 2**52
        at, shift, sign = _ONES + (exponent >> 5), exponent & 31, -times if bits < 0 else times
        upper = mantissa >> (32 - shift)
        state[at] += sign * ((mantissa << shift) & _DIGIT)
        state[at + 1] += sign * (upper & _DIGIT)
        state[at + 2] += sign * (upper >> 32)
        state[_LOW], state[_HIGH] = min(state[_LOW], at), max(state[_HIGH], at + 2)


@inline
def _nearest_float(state: HostArray, digits: HostArray) -> float:
    above, below = state[_INFINITIES], state[_INFINITIES + 1]
    if state[_NANS] or above or below:
        return math.nan if state[_NANS] or (above and below) else math.inf if above else -math.inf
    low, top, sign = state[_LOW], state[_HIGH] + 1, 1
    if _carry(state, low, top, 1, digits) < 0:
        sign = -1
        _carry(state, low, top, -1, digits)
    while top >= low and not digits[top]:
        top -= 1
    if top < low:
        return 0.0
    digits[low - 1] = digits[low - 2] = rest = 0
    for at in range(low, top - 2):
        rest |= digits[at]
    # Both halves are exact, so their sum is the one rounding. Lower digits only break its ties.
    upper = digits[top] * 2.0**32 + (digits[top - 1] & 0xFFFF0000)
    lower = (digits[top - 1] & 0xFFFF) + (digits[top - 2] + 0.5 * (rest != 0)) * 2.0**-32
    return sign * math.ldexp(upper + lower, 32 * (top - 1 - _ONES) - 1074)


@inline
def _carry(state: HostArray, low: int, top: int, sign: int, digits: HostArray) -> int:
    """Write the digits of `sign` times the sum. What is left over is negative if that is."""
    carried = 0
    for at in range(low, top + 1):
        carried += sign * state[at]
        digits[at], carried = carried & _DIGIT, carried >> 32
    return carried


@kernel
def slide_best(
    ranks: HostArray, valid: HostArray, firsts: HostArray, stops: HostArray, out: HostArray
) -> None:
    """For each window, the position of the last of its highest valid `ranks`, or -1.

    The windows may reach beyond both ends of `ranks`.
    """
    waiting, head, tail, entered = np.empty(len(ranks), np.int64), 0, 0, 0  # Their ranks fall.
    for row in range(len(firsts)):
        for at in range(max(entered, firsts[row]), min(stops[row], len(ranks))):
            if valid[at]:
                while tail > head and ranks[waiting[tail - 1]] <= ranks[at]:
                    tail -= 1
                waiting[tail], tail = at, tail + 1
        entered = max(entered, stops[row])
        while head < tail and waiting[head] < firsts[row]:
            head += 1
        out[row] = waiting[head] if head < tail else -1
