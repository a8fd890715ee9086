"""The gradient of the anchor: the one small parameter that stands for the tables in a model.

No loss depends on the anchor. While the tables hold gradients, its `grad` is a `Probe`. Whatever
scales or clears a model's gradients does the same to the probe, from which the tables read it.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

_UNIT = 2.0**-40  # Too small to show in sums of gradients that users write themselves.
_LIMIT = "_tables_limit"  # On a copy of a probe that has been clamped.
_CLAMPS = (Tensor.clamp, Tensor.clip, torch.clamp, torch.clip)
_CLAMPS_IN_PLACE = (Tensor.clamp_, Tensor.clip_, torch.clamp_, torch.clip_)


class Owner(Protocol):
    """What a probe passes on, since its own values could not answer for the tables."""

    def norm(self, order: float) -> float: ...

    def clip(self, limit: float) -> None: ...

    def check_overflow(self) -> bool: ...


def new_anchor(device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(2, dtype=torch.float32, device=device))


def factor_in(gradient: Tensor | None) -> float:
    """What a probe has been multiplied by. 0 if it has been cleared."""
    scaled, zero = (0.0, 0.0) if gradient is None else gradient.tolist()
    if abs(zero) > 0:
        raise RuntimeError(
            "Something was added to the gradient of the sharded tables' parameter 'anchor'. The "
            "tables can follow only scaling, clipping and clearing, so leave that parameter out."
        )
    return float(scaled) / _UNIT


def limit_in(gradient: Tensor | None) -> float:
    """What a probe was clamped to, if the user has put the clamped copy in its place."""
    return float(getattr(gradient, _LIMIT, torch.inf))


class Probe(Tensor):
    """`[unit, 0]`. Every operation is made on `plain`, which shares its memory."""

    plain: Tensor
    owner: Callable[[], Owner | None]

    @classmethod
    def of(cls, owner: Owner, device: torch.device) -> "Probe":
        plain = torch.tensor([_UNIT, 0], dtype=torch.float32, device=device)
        probe = plain.as_subclass(cls)
        probe.plain, probe.owner = plain, weakref.ref(owner)
        return probe

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*_plain(args), **{name: _plain(each) for name, each in kwargs.items()})
        first, *rest = args or [None]
        for place, probe in enumerate(first if isinstance(first, list | tuple) else [first]):
            if not isinstance(probe, Probe) or (owner := probe.owner()) is None:
                continue
            if func in (torch.linalg.vector_norm, torch._foreach_norm):  # `clip_grad_norm_`
                norm = owner.norm(rest[0] if rest else kwargs.get("ord", 2))
                (result if isinstance(result, Tensor) else result[place]).fill_(norm)
            elif func == Tensor.data.__get__:  # type: ignore[attr-defined]
                return probe  # So that clipping by hand, with `grad.data.clamp_`, is heard of.
            elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
                owner.clip(limit_in(rest[0]))
            elif func in _CLAMPS:
                setattr(result, _LIMIT, _upper_bound(rest, kwargs))
            elif func in _CLAMPS_IN_PLACE:  # `clip_grad_value_`, in its two forms
                owner.clip(_upper_bound(rest, kwargs))
            elif func is torch._foreach_clamp_max_:
                owner.clip(rest[0])
            elif func is torch._amp_foreach_non_finite_check_and_unscale_:  # `GradScaler`
                rest[0].clamp_(min=float(owner.check_overflow()))
        return first if isinstance(first, Probe) and result is first.plain else result


def _upper_bound(bounds: list[Any], named: dict[str, Any]) -> float:
    bound = bounds[1] if len(bounds) > 1 else named.get("max")
    return torch.inf if bound is None else float(bound)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.plain if isinstance(value, Probe) else value
