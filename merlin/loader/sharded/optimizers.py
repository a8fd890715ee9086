"""Sparse optimizers. Each is a description: the engines hold the slots and count the steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from merlin.loader.arrays import Array
from merlin.loader.kernels import update

LearningRate = float | Callable[[Any], Any]
"""A number, or a function of the step: the number of updates made before this one."""

Rule = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class Optimizer:
    """What engines need from an optimizer. `step` may be a number or a traced scalar."""

    learning_rate: LearningRate = 0.001

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            self._rate(0)

    @property
    def slots(self) -> dict[str, float]:
        """The name and initial value of each array that is kept beside the weights."""
        return {}

    def formula(self, step: Any) -> tuple[Rule, tuple[Any, ...]]:
        """The rule from `kernels.update`, and its constants at this step."""
        raise NotImplementedError

    def update(self, arrays: Sequence[Array], gradient: Array, step: Any) -> tuple[Array, ...]:
        """New rows of the weights and slots, from distinct rows and their summed gradients."""
        rule, constants = self.formula(step)
        return rule(arrays[0], gradient, *arrays[1:], *constants)

    def _rate(self, step: Any) -> Any:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        if not isinstance(rate, Real) and getattr(rate, "shape", None) == ():
            try:
                rate = rate.__float__()
            except Exception:  # It is traced, and has no value to check. Each library says so anew.
                return rate
        if not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
            self._refuse("learning_rate", "finite and at least 0", rate)
        return float(rate)

    def _require(self, name: str, allowed: str, accepts: Callable[[float], bool]) -> None:
        value = getattr(self, name)
        if not (isinstance(value, Real) and math.isfinite(value) and accepts(float(value))):
            self._refuse(name, allowed, value)

    def _refuse(self, name: str, allowed: str, value: object) -> None:
        raise ValueError(f"{type(self).__name__}'s {name} must be {allowed}, got {value!r}.")


@dataclass(frozen=True)
class SGD(Optimizer):
    """`w -= lr g`."""

    learning_rate: LearningRate = 0.01

    def formula(self, step: Any) -> tuple[Rule, tuple[Any, ...]]:
        return update.sgd, (self._rate(step),)


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """`a += g²; w -= lr g / √a`."""

    initial_accumulator_value: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("initial_accumulator_value", "above 0", lambda value: value > 0)

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulators": self.initial_accumulator_value}

    def formula(self, step: Any) -> tuple[Rule, tuple[Any, ...]]:
        return update.adagrad, (self._rate(step),)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Lazy Adam: a row's moments move only in the steps that look it up.

    The bias correction follows the global step. TPUs apply none: `bias_correction=False`.
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    bias_correction: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beta_1", "beta_2"):
            self._require(name, "at least 0 and below 1", lambda value: 0 <= value < 1)
        self._require("epsilon", "above 0", lambda value: value > 0)

    @property
    def slots(self) -> dict[str, float]:
        return {"momenta": 0.0, "velocities": 0.0}

    def formula(self, step: Any) -> tuple[Rule, tuple[Any, ...]]:
        rate = self._rate(step)
        if self.bias_correction:
            rate = rate * _warmed(self.beta_2, step + 1) ** 0.5 / _warmed(self.beta_1, step + 1)
        return update.adam, (rate, 1 - self.beta_1, 1 - self.beta_2, self.epsilon)


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal, whose `l1` drives weights to exactly zero."""

    learning_rate_power: float = -0.5
    l1: float = 0.0
    l2: float = 0.0
    initial_accumulator_value: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("learning_rate_power", "at most 0", lambda value: value <= 0)
        for name in ("l1", "l2"):
            self._require(name, "at least 0", lambda value: value >= 0)
        self._require("initial_accumulator_value", "above 0", lambda value: value > 0)

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulators": self.initial_accumulator_value, "linears": 0.0}

    def formula(self, step: Any) -> tuple[Rule, tuple[Any, ...]]:
        return update.ftrl, (self._rate(step), -self.learning_rate_power, self.l1, self.l2)

    def _rate(self, step: Any) -> Any:
        rate = super()._rate(step)
        if isinstance(rate, float) and rate == 0:
            self._refuse("learning_rate", "above 0, since the update divides by it", rate)
        return rate


def _warmed(beta: float, steps: Any) -> Any:
    """`1 - beta**steps`. A traced step makes it float32, where that form loses its digits."""
    if beta and hasattr(steps, "__array_namespace__"):
        return -steps.__array_namespace__().expm1(steps * math.log(beta))
    return 1 - beta**steps
