"""Ties sharded tables to PyTorch's optimizers, gradient scalers and wrappers of models.

PyTorch has a hook for the step of any optimizer, but none for making an optimizer or a parallel
module, or for scaling a loss. So those three methods are wrapped, once the first tables are made.
They do as they did for whatever has no tables in it.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from itertools import count
from threading import Lock
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.optim.swa_utils import AveragedModel


class Tables(Protocol):
    """`optimizers` are those that hold the `anchor`."""

    anchor: torch.nn.Parameter
    optimizers: WeakSet[Optimizer]

    def offer(self) -> None: ...

    def withdraw(self) -> None: ...

    def step_with(self, optimizer: Optimizer) -> None: ...

    def pass_over(self) -> None: ...


_TABLES: WeakValueDictionary[int, Tables] = WeakValueDictionary()
# By the tables' id. An optimizer may step others within its step, and only the outermost counts.
_STEPPING: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
_SCALED: WeakKeyDictionary[GradScaler, int] = WeakKeyDictionary()  # The last backward pass.
_INSTALLING = Lock()  # `cache` alone lets two threads in at once.


def follow(tables: Tables) -> None:
    with _INSTALLING:
        _install()
    _TABLES[id(tables)] = tables
    _STEPPING.pop(id(tables), None)


def current_backward() -> int:
    """The number of the backward pass that calls this."""
    return torch._C._current_graph_task_id()


def scaler_of(backward: int) -> GradScaler | None:
    """The scaler that scaled the loss of this backward pass."""
    scalers = filter(None, (reference() for reference in _SCALED.keyrefs()))
    return next((scaler for scaler in scalers if _SCALED[scaler] == backward), None)


@cache
def _install() -> None:
    # As torch.compiler.disable, but without the seconds that importing the compiler takes.
    untraced: Any = torch._disable_dynamo  # type: ignore[attr-defined]
    register_optimizer_step_pre_hook(untraced(_before_step))
    register_optimizer_step_post_hook(untraced(_after_step))
    register_module_module_registration_hook(_refuse_averaging)
    for owner, name, wrapper in [
        (Optimizer, "add_param_group", _add_param_group),
        (GradScaler, "scale", untraced(_scale)),
        (DistributedDataParallel, "__init__", _make_parallel),
    ]:
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(method: Callable[..., Any], wrapper: Any) -> Callable[..., Any]:
    return wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))


def _by_anchor() -> dict[int, Tables]:
    """From a copy of the references, since another thread may be making tables."""
    alive = (reference() for reference in _TABLES.valuerefs())
    return {id(tables.anchor): tables for tables in alive if tables is not None}


def _held_by(groups: Iterable[dict[str, Any]]) -> list[Tables]:
    """In the order of the parameters, which is the same on every rank."""
    known = _by_anchor()
    parameters = (each for group in groups for each in group["params"]) if known else ()
    return [known[id(each)] for each in parameters if id(each) in known]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The optimizer sees no gradient on an anchor, so it never changes one."""
    held = _held_by(optimizer.param_groups)
    for tables in held:
        tables.optimizers.add(optimizer)
        _STEPPING.setdefault(id(tables), optimizer)
        tables.withdraw()
    if held and callable(kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_run_closure, kwargs["closure"], held)}
    if held and len(args) > 1 and callable(args[1]):
        return (optimizer, partial(_run_closure, args[1], held), *args[2:]), kwargs
    return None


def _run_closure(closure: Callable[[], Any], held: list[Tables]) -> Any:
    for tables in held:
        tables.offer()
    loss = closure()
    for tables in held:
        tables.withdraw()
    return loss


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for tables in _held_by(optimizer.param_groups):
        if optimizer.state:  # torch.distributed.checkpoint wants an entry for every parameter.
            optimizer.state.setdefault(tables.anchor, {})
        if _STEPPING.get(id(tables)) is optimizer:
            del _STEPPING[id(tables)]
            tables.step_with(optimizer)
    for tables in _by_anchor().values():
        tables.pass_over()


def _add_param_group(method: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    method(optimizer, *args, **kwargs)
    for tables in _held_by(optimizer.param_groups[-1:]):
        tables.optimizers.add(optimizer)
        optimizer.register_load_state_dict_pre_hook(_with_anchors)


def _with_anchors(optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    """The state of an optimizer that was saved before tables had anchors, with places for them."""
    known, state = _by_anchor(), dict(stored["state"])
    groups = [dict(group) for group in stored["param_groups"]]
    keys = count(-1, -1)  # Stored ones count up from 0.
    for own, group in zip(optimizer.param_groups, groups, strict=False):
        places = [place for place, each in enumerate(own["params"]) if id(each) in known]
        for place in places if len(group["params"]) + len(places) == len(own["params"]) else ():
            group["params"] = _inserted(group["params"], place, key := next(keys))
            if names := group.get("param_names"):
                name = own["param_names"][place] if "param_names" in own else "anchor"
                group["param_names"] = _inserted(names, place, name)
            if state:
                state[key] = optimizer.state.get(own["params"][place], {})
    return stored | {"state": state, "param_groups": groups}


def _inserted(items: list[Any], place: int, item: Any) -> list[Any]:
    return [*items[:place], item, *items[place:]]


def _scale(method: Any, scaler: GradScaler, outputs: Any) -> Any:
    """Lets tables that are in no optimizer find out that their gradients are scaled."""

    def note(_: object) -> None:
        _SCALED[scaler] = current_backward()

    scaled = method(scaler, outputs)
    for each in scaled if isinstance(scaled, list | tuple) else [scaled]:
        if scaler.is_enabled() and isinstance(each, Tensor) and each.grad_fn is not None:
            each.grad_fn.register_prehook(note)  # One on the tensor would warn when it is saved.
    return scaled


def _refuse_averaging(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if not isinstance(parent, AveragedModel) or child is None:
        return
    known = _by_anchor()
    if any(id(each) in known and each.requires_grad for each in child.parameters()):
        raise ValueError(
            "AveragedModel averages parameters, and the rows of sharded tables are none, so its "
            "copy of them would never change. Give it only the dense part of the model, and feed "
            "that the activations of the trained tables."
        )


def _make_parallel(method: Any, parallel: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """Autograd never gives an anchor a gradient, so the ranks must not wait for one."""
    known = _by_anchor()
    if anchors := [name for name, each in module.named_parameters() if id(each) in known]:
        ignored = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *anchors}
        parallel._set_params_and_buffers_to_ignore_for_model(module, sorted(ignored))
    method(parallel, module, *args, **kwargs)
