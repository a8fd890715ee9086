"""Sparse optimizers. Each is a description: the engines hold the slots and count the steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from merlin.loader.arguments import check_choice
from merlin.loader.arrays import Tensor
from merlin.loader.kernels import update
from merlin.loader.kernels.update import Rule

LearningRate = float | Callable[[Any], Any]
"""A number, or a function of the step: the number of updates made before this one."""

Formula = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class Optimizer:
    """What engines need from an optimizer. `step` may be a number or a traced scalar."""

    learning_rate: LearningRate = 0.001
    clipvalue: float | None = field(default=None, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            self._rate(0)
        if self.clipvalue is not None:
            self._require("clipvalue", "above 0, or None", lambda value: value > 0)
        self._require("weight_decay", "at least 0", lambda value: value >= 0)

    @property
    def slots(self) -> dict[str, float]:
        """The name and initial value of each array that is kept beside the weights."""
        return {}

    @property
    def row_slots(self) -> tuple[str, ...]:
        """The slots that hold one number for a row, and not one for each weight."""
        return ()

    def formula(self, step: Any) -> tuple[Rule, tuple[Any, ...]]:
        """The rule from `kernels.update`, and its constants at this step."""
        rate = self._rate(step)
        formula, constants = self._formula(rate, step)
        limit = None if self.clipvalue is None else float(self.clipvalue)
        rule = Rule(formula, limit, bool(self.weight_decay))
        return rule, (*constants, rate * self.weight_decay) if rule.decays else constants

    def update(
        self, arrays: Sequence[Tensor], gradient: Tensor, step: Any, *, xp: Any = np
    ) -> tuple[Tensor, ...]:
        """New rows of the weights and slots, from distinct rows and their summed gradients."""
        rule, constants = self.formula(step)
        return rule(arrays[0], gradient, *arrays[1:], *constants, xp=xp)

    def _formula(self, rate: Any, step: Any) -> tuple[Formula, tuple[Any, ...]]:
        raise NotImplementedError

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
    """Plain gradient descent: `w -= lr g`.

    Args:
        learning_rate: a number, or a function of the number of updates made so far.
        clipvalue: clips each entry of a row's summed gradient to this size.
        weight_decay: the rows of an update also lose `learning_rate * weight_decay * weight`.

    Examples:
        >>> from merlin.loader import sharded
        >>> ids = sharded.FeatureConfig("id", sharded.TableConfig("table", 2, 1, initializer=1))
        >>> tables = sharded.ShardedEmbedding([ids], sharded.SGD(0.1))
        >>> tables.apply_gradients({"id": [0]}, {"id": [[2.0]]})
        >>> tables.weights("table").ravel().round(3)
        array([0.8, 1. ], dtype=float32)
    """

    learning_rate: LearningRate = 0.01

    def _formula(self, rate: Any, step: Any) -> tuple[Formula, tuple[Any, ...]]:
        return update.sgd, (rate,)


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Takes smaller steps where gradients have been large: `a += g²; w -= lr g / √a`.

    Args:
        learning_rate: a number, or a function of the number of updates made so far.
        initial_accumulator_value: what each sum of squared gradients starts at. Above 0.
        rowwise: keep one accumulator for a row, which adds the mean of its squared gradients.
        clipvalue: clips each entry of a row's summed gradient to this size.
        weight_decay: the rows of an update also lose `learning_rate * weight_decay * weight`.

    Examples:
        >>> from merlin.loader import sharded
        >>> ids = sharded.FeatureConfig("id", sharded.TableConfig("table", 2, 1, initializer=1))
        >>> optimizer = sharded.Adagrad(0.3, initial_accumulator_value=5)
        >>> tables = sharded.ShardedEmbedding([ids], optimizer)
        >>> tables.apply_gradients({"id": [0]}, {"id": [[2.0]]})
        >>> tables.weights("table").ravel().round(3)
        array([0.8, 1. ], dtype=float32)
    """

    initial_accumulator_value: float = 0.1
    rowwise: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rowwise", self.rowwise, (False, True))
        self._require("initial_accumulator_value", "above 0", lambda value: value > 0)

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulators": self.initial_accumulator_value}

    @property
    def row_slots(self) -> tuple[str, ...]:
        return ("accumulators",) if self.rowwise else ()

    def _formula(self, rate: Any, step: Any) -> tuple[Formula, tuple[Any, ...]]:
        return update.rowwise_adagrad if self.rowwise else update.adagrad, (rate,)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Lazy Adam: a row's moments move only in the steps that look it up.

    Args:
        learning_rate: a number, or a function of the number of updates made so far.
        beta_1: how much of the mean of the gradients each update keeps.
        beta_2: how much of the mean of their squares each update keeps.
        epsilon: added to the root of that mean, before the update divides by it.
        bias_correction: correct both means by the tables' step. TPUs apply no correction.
        clipvalue: clips each entry of a row's summed gradient to this size.
        weight_decay: the rows of an update also lose `learning_rate * weight_decay * weight`.

    Examples:
        >>> from merlin.loader import sharded
        >>> ids = sharded.FeatureConfig("id", sharded.TableConfig("table", 2, 1, initializer=1))
        >>> tables = sharded.ShardedEmbedding([ids], sharded.Adam(0.1))
        >>> tables.apply_gradients({"id": [0]}, {"id": [[2.0]]})
        >>> tables.weights("table").ravel().round(3)
        array([0.9, 1. ], dtype=float32)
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

    def _formula(self, rate: Any, step: Any) -> tuple[Formula, tuple[Any, ...]]:
        if self.bias_correction:
            rate = rate * _warmed(self.beta_2, step + 1) ** 0.5 / _warmed(self.beta_1, step + 1)
        return update.adam, (rate, 1 - self.beta_1, 1 - self.beta_2, self.epsilon)


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal, whose `l1` drives weights to exactly zero.

    Args:
        learning_rate: above 0: a number, or a function of the number of updates made so far.
        learning_rate_power: how the rate falls as squared gradients add up. 0 keeps it fixed.
        l1: the strength of L1 regularisation.
        l2: the strength of L2 regularisation.
        initial_accumulator_value: what each sum of squared gradients starts at. Above 0.
        clipvalue: clips each entry of a row's summed gradient to this size.
        weight_decay: the rows of an update also lose `learning_rate * weight_decay * weight`.

    Examples:
        >>> from merlin.loader import sharded
        >>> ids = sharded.FeatureConfig("id", sharded.TableConfig("table", 2, 1, initializer=1))
        >>> tables = sharded.ShardedEmbedding([ids], sharded.FTRL(1.0, l1=5))
        >>> tables.apply_gradients({"id": [0]}, {"id": [[2.0]]})
        >>> tables.weights("table").ravel().round(3)
        array([0., 1.], dtype=float32)
    """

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

    def _formula(self, rate: Any, step: Any) -> tuple[Formula, tuple[Any, ...]]:
        return update.ftrl, (rate, -self.learning_rate_power, self.l1, self.l2)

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
