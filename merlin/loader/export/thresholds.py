"""Keeps buckets exact after a logarithm, whose last bit differs from one library to the next.

A learned boundary is one of the data's own values, so that bit would decide the bucket of every
row that has it. The boundaries are therefore moved to before the logarithm, or the exponential.
"""

import numpy as np

from merlin.loader.columns.convert import DType
from merlin.loader.export.translation import Translation
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Step, calculation, logic, numbers
from merlin.loader.program.elementwise import Elementwise

_INEXACT = numbers.Log1p, calculation.Logarithm, calculation.Exponential
_SHIFTS = numbers.Add, numbers.Subtract, calculation.Plus, calculation.Minus
_SCALES = numbers.Multiply, numbers.Divide, calculation.Times, calculation.Quotient
_ONLY_ON_NULLS = numbers.Fill, logic.Settle


def thresholds(bucket: Step, graph: Translation) -> tuple[Step, HostArray] | None:
    """The inexact step before it, and for each boundary the least operand that reaches it."""
    steps, value = list[Step](), bucket.reads[0]
    while not (steps and isinstance(steps[0].instruction, _INEXACT)):
        if (step := graph.maker(value)) is None or not _never_falls(step):
            return None
        steps, value = [step, *steps], step.reads[0]
    boundaries, dtype = bucket.constants[0], value.dtype
    infinity = int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}"))
    # Floats in order are integers in order, so a bisection takes a step for each bit.
    low, high = np.full(len(boundaries), -infinity), np.full(len(boundaries), infinity)
    for _ in range(8 * dtype.itemsize):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        reaches = _through(steps, _floats(middle, dtype)) >= boundaries
        low, high = np.where(reaches, low, middle + 1), np.where(reaches, middle, high)
    found = _floats(high, dtype)
    return steps[0], found[_through(steps, found) >= boundaries]


def _never_falls(step: Step) -> bool:
    kind, constants = type(step.instruction), step.constants
    if len(step.reads) != 1 or any(each.ndim for each in constants):
        return False
    if not step.reads[0].dtype.kind == step.makes[0].dtype.kind == "f":
        return False
    if kind in (*_SHIFTS, *_SCALES):
        return bool(np.isfinite(constants[0]) and (kind in _SHIFTS or constants[0] > 0))
    return kind in (*_INEXACT, *_ONLY_ON_NULLS, numbers.Clamp, numbers.Convert, calculation.Floor)


def _floats(places: HostArray, dtype: DType) -> HostArray:
    sizes = np.abs(places).astype(f"i{dtype.itemsize}").view(dtype)
    return np.where(places < 0, -sizes, sizes)


def _through(steps: list[Step], x: HostArray) -> HostArray:
    """What a loader computes, but minus infinity below the domain of a logarithm."""
    for step in steps:
        instruction = step.instruction
        assert isinstance(instruction, Elementwise)
        if not isinstance(instruction, _ONLY_ON_NULLS):
            is_below = (x <= -1) & isinstance(instruction, _INEXACT[:2])
            with np.errstate(all="ignore"):
                x = instruction.on_host(x, *step.constants)
            x = np.where(is_below, x.dtype.type(-np.inf), x)
    return x
