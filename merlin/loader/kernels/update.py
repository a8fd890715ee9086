"""The optimizers' formulas, and a sparse update that applies them to the rows of a batch.

A formula is `f(weight, gradient, *slots, *constants) -> (weight, *slots)`. It uses only operators,
so it runs as it is on the arrays of any framework, and is compiled here for numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from merlin.loader.kernels.compiler import inline, kernel, prefetch_span
from merlin.loader.kernels.hashing import scramble
from merlin.loader.kernels.memory import HostArray, empty

_AHEAD = 8


def _power(base: Any, exponent: Any) -> Any:
    return base**exponent


def _compiled_power(base, exponent):  # type: ignore[no-untyped-def]
    return lambda base, exponent: np.sqrt(base) if exponent == 0.5 else base ** np.float32(exponent)


def sgd(weight: Any, gradient: Any, rate: Any) -> tuple[Any, ...]:
    return (weight - rate * gradient,)


def adagrad(weight: Any, gradient: Any, accumulator: Any, rate: Any) -> tuple[Any, ...]:
    accumulator = accumulator + gradient * gradient
    return weight - rate * gradient / _power(accumulator, 0.5), accumulator


def rowwise_adagrad(
    weight: Any, gradient: Any, accumulator: Any, rate: Any, mean_square: Any
) -> tuple[Any, ...]:
    accumulator = accumulator + mean_square
    return weight - rate / _power(accumulator, 0.5) * gradient, accumulator


def adam(
    weight: Any,
    gradient: Any,
    momentum: Any,
    velocity: Any,
    rate: Any,
    momentum_share: Any,
    velocity_share: Any,
    epsilon: Any,
) -> tuple[Any, ...]:
    momentum = momentum + (gradient - momentum) * momentum_share
    velocity = velocity + (gradient * gradient - velocity) * velocity_share
    return weight - rate * momentum / (_power(velocity, 0.5) + epsilon), momentum, velocity


def ftrl(
    weight: Any,
    gradient: Any,
    accumulator: Any,
    linear: Any,
    rate: Any,
    exponent: Any,
    l1: Any,
    l2: Any,
) -> tuple[Any, ...]:
    before = _power(accumulator, exponent)
    accumulator = accumulator + gradient * gradient
    after = _power(accumulator, exponent)
    linear = linear + gradient - (after - before) * weight / rate
    # x + |x| is 2 max(x, 0), so this is twice clip(linear, -l1, l1) - linear, with exact zeros.
    below, above = -linear - l1, linear - l1
    shrunk = (below + abs(below)) - (above + abs(above))
    curvature = after / rate + l2 + l2
    return shrunk / (curvature + curvature), accumulator, linear


_FORMULAS = (sgd, adagrad, rowwise_adagrad, adam, ftrl)
_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM = range(4)

overload(_power, jit_options={"forceinline": True})(_compiled_power)
for _formula in _FORMULAS:
    register_jitable(error_model="numpy", forceinline=True)(_formula)


@dataclass(frozen=True)
class Rule:
    """A formula, with the clipping before it and the weight decay after it.

    With `decays`, there is one more constant than the formula takes: the share of its weights that
    a row loses.
    """

    formula: Callable[..., tuple[Any, ...]]
    clipvalue: float | None = None
    decays: bool = False

    def __call__(self, weight: Any, gradient: Any, *rest: Any, xp: Any) -> tuple[Any, ...]:
        """New rows of the weights and slots. `xp` has `clip` and `mean` for these arrays."""
        arguments = list(rest[:-1] if self.decays else rest)
        if self.clipvalue is not None:
            gradient = xp.clip(gradient, -self.clipvalue, self.clipvalue)
        if self.formula is rowwise_adagrad:
            arguments.append(xp.mean(gradient * gradient, axis=-1, keepdims=True))
        updated, *slots = self.formula(weight, gradient, *arguments)
        return updated - rest[-1] * weight if self.decays else updated, *slots


def update_rows(
    arrays: list[HostArray],
    entries: tuple[HostArray, HostArray, HostArray],
    starts: HostArray,
    counts: HostArray,
    gradients: HostArray,
    rule: Rule,
    constants: tuple[float, ...],
) -> None:
    """Sum `weight * gradients[source, bag]` by row, and apply `rule` once to each such row.

    `arrays` are one shard's weights and slots. `entries` are rows, bags and weights, of which
    slice `source` sent `counts[source]`, from `starts[source]` on. Trusts them all.
    """
    rows, bags, weights = entries
    total = int(counts.sum())
    buckets = empty((2 << total.bit_length(),), np.int32)
    buckets.fill(-1)
    heads, links = empty((total, 2), np.int64), empty((total, 3), np.int32)
    sent = (rows, bags, weights.view(np.int32))
    touched = _chain_by_row(sent, starts, counts, gradients.shape[1], buckets, heads, links)
    table, first, second = (*arrays, arrays[0][:0], arrays[0][:0])[:3]
    own, decay = (constants[:-1], constants[-1]) if rule.decays else (constants, 0)
    numbers = tuple(map(np.float32, (*own, 0, 0, 0)[:4]))
    options = _FORMULAS.index(rule.formula), np.float32(rule.clipvalue or 0), np.float32(decay)
    flat = gradients.reshape(-1, table.shape[1])
    _update(table, first, second, heads[:touched], links, flat, options, numbers)


@kernel
def _chain_by_row(
    entries: tuple[HostArray, HostArray, HostArray],
    starts: HostArray,
    counts: HostArray,
    slice_bags: int,
    buckets: HostArray,
    heads: HostArray,
    links: HostArray,
) -> int:
    """Fill `heads` with (row, last link) and `links` with (previous link, bag, weight's bits)."""
    rows, bags, weights = entries
    mask, touched, link = len(buckets) - 1, 0, 0
    for source in range(len(starts)):
        for i in range(starts[source], starts[source] + counts[source]):
            bucket = np.int64(scramble(np.uint64(rows[i]))) & mask
            while buckets[bucket] >= 0 and heads[buckets[bucket], 0] != rows[i]:
                bucket = (bucket + 1) & mask
            if buckets[bucket] < 0:
                buckets[bucket] = touched
                heads[touched, 0], heads[touched, 1] = rows[i], -1
                touched += 1
            head = buckets[bucket]
            links[link, 0], heads[head, 1] = heads[head, 1], link
            links[link, 1], links[link, 2] = source * slice_bags + bags[i], weights[i]
            link += 1
    return touched


@inline
def _prefetch_row(array: HostArray, row: int) -> None:
    if len(array):
        prefetch_span(int(np.int64(array.ctypes.data)) + row * array.strides[0], array.strides[0])


@kernel
def _update(
    table: HostArray,
    first: HostArray,
    second: HostArray,
    heads: HostArray,
    links: HostArray,
    gradients: HostArray,
    options: tuple[int, np.float32, np.float32],
    constants: Any,
) -> None:
    dim, weights, rate = table.shape[1], links.view(np.float32), constants[0]
    rule, limit, decay = options
    total, lost = np.empty(dim, np.float32), np.empty(dim, np.float32)
    for i in range(len(heads)):
        later = heads[min(i + _AHEAD, len(heads) - 1), 0]
        _prefetch_row(table, later)
        _prefetch_row(first, later)
        _prefetch_row(second, later)
        row, link = np.uint64(heads[i, 0]), heads[i, 1]
        for j in range(dim):
            total[j] = 0
        while link >= 0:
            bag, weight = np.uint64(links[link, 1]), weights[link, 2]
            for j in range(dim):
                total[j] += weight * gradients[bag, j]
            link = links[link, 0]
        if limit:
            for j in range(dim):
                total[j] = min(max(total[j], -limit), limit)
        if decay:
            for j in range(dim):
                lost[j] = decay * table[row, j]
        if rule == _SGD:
            for j in range(dim):
                (table[row, j],) = sgd(table[row, j], total[j], rate)
        elif rule == _ADAGRAD:
            for j in range(dim):
                table[row, j], first[row, j] = adagrad(table[row, j], total[j], first[row, j], rate)
        elif rule == _ROWWISE_ADAGRAD:
            squares = np.float32(0)
            for j in range(dim):
                squares += total[j] * total[j]
            shared = first[row, 0], rate, squares / np.float32(dim)
            for j in range(dim):
                table[row, j], accumulator = rowwise_adagrad(table[row, j], total[j], *shared)
            first[row, 0] = accumulator
        elif rule == _ADAM:
            for j in range(dim):
                old = table[row, j], total[j], first[row, j], second[row, j]
                table[row, j], first[row, j], second[row, j] = adam(*old, *constants)
        else:
            for j in range(dim):
                old = table[row, j], total[j], first[row, j], second[row, j]
                table[row, j], first[row, j], second[row, j] = ftrl(*old, *constants)
        if decay:
            for j in range(dim):
                table[row, j] -= lost[j]
