"""The gradient of the anchor: the one small parameter that stands for the tables in a model.

No loss depends on the anchor. While the tables hold gradients, its `grad` is a `Probe`. Whatever
scales or clears a model's gradients does the same to the probe, from which the tables read it.
A change that is not plainly one of those is an error.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

_UNIT = 2.0**-12  # Hardly shows in a sum of squared gradients, and yet float16 holds it.
_FLOAT16_STEP = 2.0**-24  # Between its smallest numbers.
_TOLERANCE = 2.0**-7  # The precision of bfloat16.

_ALIASES = (Tensor.data.__get__, Tensor.detach)  # type: ignore[attr-defined]
_ASSIGNMENTS = (Tensor.data.__set__, Tensor.copy_)  # type: ignore[attr-defined]
_CLEARS = (Tensor.zero_, Tensor.fill_, Tensor.mul_, torch._foreach_zero_, torch._foreach_mul_)
_CLAMPS = (Tensor.clamp, Tensor.clip, torch.clamp, torch.clip)
_CLAMPS_IN_PLACE = (Tensor.clamp_, Tensor.clip_, torch.clamp_, torch.clip_)
_LINEAR = (
    *("add", "sub", "neg", "mul", "div", "true_divide", "__rmul__", "nan_to_num", "clone"),
    *("to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda", "contiguous"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "detach", "__get__", "zeros_like"),
)
_MEASURES = ("norm", "linalg_norm", "abs", "square", "pow", "__pow__", "max", "amax", "std", "var")

_REMEDY = (
    " The tables can follow scaling, clamping, clearing and torch.nn.utils.clip_grad_norm_. For "
    "anything else leave that parameter out: those of model.named_parameters() whose names do "
    "not end in 'anchor' are the dense ones."
)
_CHANGED = (
    "The gradient of the sharded tables' parameter 'anchor' was changed in a way that they cannot "
    "repeat, such as by adding to it, putting an earlier one back, or rounding it away." + _REMEDY
)
_MEASURED = (
    "The gradient of the sharded tables' parameter 'anchor' was measured and then scaled, as in "
    "clipping by hand. But its size is not that of the tables' gradients." + _REMEDY
)


class Owner(Protocol):
    """What a probe passes on, since its own values could not answer for the tables."""

    def norm(self, order: float) -> float: ...

    def clip(self, limit: float) -> None: ...

    def check_overflow(self) -> bool: ...


def new_anchor(device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(3, dtype=torch.float32, device=device))


def check_unset(gradient: Tensor | None) -> None:
    """While an anchor has no probe, a gradient on it stands for nothing."""
    if gradient is not None and any(abs(each) > 0 for each in gradient.tolist()):
        raise RuntimeError(_CHANGED)


def limit_in(gradient: Tensor | None) -> float:
    """What a probe was clamped to, if the user has put the clamped copy in its place."""
    if not isinstance(gradient, Copy) or gradient.bound == math.inf:
        return math.inf
    if math.isnan(gradient.bound):
        raise RuntimeError(_CHANGED)
    return gradient.bound * abs(float(gradient.plain[0]))


class Copy(Tensor):
    """What is worked out from a probe. It remembers what its small values are unable to show."""

    plain: Tensor
    bound: float  # Of clamping, as a multiple of the first value. NaN after an unknown operation.

    @classmethod
    def of(cls, result: Any, func: Any, before: Tensor, bound: float, limit: float) -> Any:
        """The `result` of `func`, given the values and the `bound` from `before` it."""
        if not isinstance(result, Tensor) or result.shape != before.shape:
            return result
        if func in _CLAMPS + _CLAMPS_IN_PLACE:  # The limit is not meant for these values.
            result.copy_(before)
            bound = min(bound, float(limit / before[0].double().abs()))
        elif func.__name__ not in _LINEAR and func.__name__.removesuffix("_") not in _LINEAR:
            bound = math.nan
        copy = result.as_subclass(cls)
        copy.plain, copy.bound = result, bound
        return copy

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if Probe in types:
            return NotImplemented
        if not isinstance(first, Copy):
            return _call(func, args, kwargs)
        before = first.plain.clone()
        result = _call(func, args, kwargs)
        copy = cls.of(result, func, before, first.bound, _limit_of(func, args, kwargs))
        if result is first.plain:
            first.bound = copy.bound
            return first
        return copy


class Probe(Tensor):
    """`[unit, ratio * unit, 0]`. Every operation is made on `plain`, which shares its memory.

    Only scaling keeps both the ratio and the zero. Each backward pass has another ratio, so that
    a gradient that was kept from an earlier one shows too.
    """

    plain: Tensor
    owner: Callable[[], Owner | None]
    ratio: float
    is_used: bool  # By more than clearing, so that zeros may be what is left of its values.
    measured: float | None  # Its first value, when the user took its size.

    @classmethod
    def of(cls, owner: Owner, anchor: Tensor) -> "Probe":
        plain = torch.zeros_like(anchor)
        probe = plain.as_subclass(cls)
        probe.plain, probe.owner = plain, weakref.ref(owner)
        return probe

    def reset(self, passes: int) -> None:
        self.ratio = -1.25 - passes * math.sqrt(2) % 1
        self.plain.copy_(torch.tensor([_UNIT, self.ratio * _UNIT, 0]))
        self.is_used, self.measured = False, None

    def factor_in(self, gradient: Tensor | None) -> float:
        """What this was multiplied by to give `gradient`. 0 if it has been cleared."""
        if gradient is None:
            return 0.0
        first, second, zero = values = gradient.tolist()
        if not all(map(math.isfinite, values)):
            return math.nan
        if not any(values) and not self.is_used:
            return 0.0
        is_rounded_away = second % _FLOAT16_STEP == 0 and abs(first) * _TOLERANCE < _FLOAT16_STEP
        is_scaled = math.isclose(second, first * self.ratio, rel_tol=2 * _TOLERANCE)
        if zero or is_rounded_away or not is_scaled:
            raise RuntimeError(_CHANGED)
        if not math.isclose(first, self.measured or first, rel_tol=_TOLERANCE):
            raise RuntimeError(_MEASURED)
        return float(first) / _UNIT

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first, *rest = args or [None]
        if func in _ALIASES:
            return first  # So that what is done to `grad.data` is heard of.
        operands = first if isinstance(first, list | tuple) else [first]
        probes = [
            (place, each, each.plain.clone())
            for place, each in enumerate(operands)
            if isinstance(each, Probe) and func.__name__ not in ("__get__", "tolist", "zeros_like")
        ]
        result, limit = _call(func, args, kwargs), _limit_of(func, args, kwargs)
        for place, probe, before in probes:
            if (owner := probe.owner()) is None:
                continue
            if before.any():
                probe.is_used = func not in _CLEARS or bool(probe.plain.any())
            if func in (torch.linalg.vector_norm, torch._foreach_norm):  # `clip_grad_norm_`
                norm = owner.norm(rest[0] if rest else kwargs.get("ord", 2))
                (result if isinstance(result, Tensor) else result[place]).fill_(norm)
            elif func.__name__ in _MEASURES:  # Not answered, since one rank alone may be logging.
                probe.measured = probe.measured or float(before[0])
            elif func in _ASSIGNMENTS:
                owner.clip(limit_in(rest[0]))
            elif func in _CLAMPS_IN_PLACE:  # `clip_grad_value_`, in its two forms
                probe.plain.copy_(before)
                owner.clip(limit)
            elif func in (torch._foreach_clamp_min_, torch._foreach_clamp_max_):
                probe.plain.copy_(before)
                owner.clip(rest[0] if func is torch._foreach_clamp_max_ else math.inf)
            elif func is torch._amp_foreach_non_finite_check_and_unscale_:  # `GradScaler`
                probe.measured = None
                rest[0].clamp_(min=float(owner.check_overflow()))
        if not isinstance(first, Probe) or not probes:
            return result
        return first if result is first.plain else Copy.of(result, func, before, math.inf, limit)


def _limit_of(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    limit = args[2] if len(args) > 2 else kwargs.get("max")
    return float(limit) if func in _CLAMPS + _CLAMPS_IN_PLACE and limit is not None else math.inf


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*_plain(args), **{name: _plain(each) for name, each in kwargs.items()})


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.plain if isinstance(value, Probe | Copy) else value
