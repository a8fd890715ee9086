"""Guards plain ids against JAX's 32-bit mode, in which a wider id can become another's.

Keras cuts a model's inputs before any layer sees them, and a compiled step calls no layer at all.
So the methods that take data are wrapped, once the first layer is made. They check the data of a
model that has such a layer, and do as they did for any other.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from traceback import walk_stack
from typing import Any

import jax
import keras
import numpy as np

from merlin.loader.sharded.keras.inputs import is_routed
from merlin.loader.sharded.routing.router import Router, TableRouting

_METHODS = "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"
_REMEDY = (
    "Feed it from one of our loaders, pass the layer the result of preprocess, or call "
    "jax.config.update('jax_enable_x64', True)."
)


def check_call(router: Router, inputs: Mapping[str, Any]) -> None:
    """Refuse wide ids that were given to the layer, or to a layer or model that is calling it."""
    if is_routed(inputs) or not _is_narrow():
        return
    _check_batch([router], inputs)
    for frame, _ in walk_stack(None):
        if frame.f_code.co_name == "__call__" and "original_args" in frame.f_code.co_varnames:
            given = frame.f_locals
            for each in (*given.get("original_args", ()), given["original_kwargs"].get("inputs")):
                _check_batch([router], each)


def check_table_fits(table: TableRouting) -> None:
    """Keras has by now cut plain ids to JAX's widest type, without a word."""
    ids, limits = table.ids, np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    fits = table.layout.shards * table.layout.height < limits.max
    if ids is not None and (ids.are_strings or limits.bits < 64):
        fits &= not ids.are_strings and bool((ids.values.astype(limits.dtype) == ids.values).all())
    if not fits:
        raise TypeError(
            f"The ids of table {table.name!r} do not fit JAX's {limits.dtype}, so the layer cannot "
            "take them plain. Pass it the result of preprocess, or use the Preprocess operator."
        )


@cache
def guard_models() -> None:
    for name in _METHODS:
        setattr(keras.Model, name, _guarded(getattr(keras.Model, name)))


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @wraps(method)
    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        held = (getattr(layer, "_router", None) for layer in model._flatten_layers())
        if not _is_narrow() or not (routers := [one for one in held if isinstance(one, Router)]):
            return method(model, *args, **kwargs)
        call = signature.bind(model, *args, **kwargs)
        for name in call.arguments.keys() & {"x", "validation_data"}:
            data = call.arguments[name]
            if name == "validation_data" and isinstance(data, tuple | list):
                _check_batch(routers, data[0])
            else:
                call.arguments[name] = _checked(routers, data)
        return method(*call.args, **call.kwargs)

    return guarded


def _checked(routers: list[Router], data: Any) -> Any:
    """Any form of `x`. Of what Keras reads by itself, only the types can be checked."""
    if any(kind.__module__.startswith("merlin.loader.") for kind in type(data).__mro__):
        return data
    if isinstance(data, Iterator):
        return _checked_steps(routers, data)
    if isinstance(data, keras.utils.PyDataset):
        _check_batch(routers, _inputs_of(data[0]), by_type=True)
    elif hasattr(data, "__iter__") and not (hasattr(data, "shape") or keras.tree.is_nested(data)):
        _check_batch(routers, _inputs_of(next(iter(data), None)), by_type=True)
    else:
        _check_batch(routers, data)
    return data


def _checked_steps(routers: list[Router], steps: Iterator[Any]) -> Iterator[Any]:
    for step in steps:
        _check_batch(routers, _inputs_of(step))
        yield step


def _inputs_of(step: Any) -> Any:
    return step[0] if isinstance(step, tuple | list) else step


def _check_batch(routers: list[Router], inputs: Any, by_type: bool = False) -> None:
    """The inputs that are named like features. If there are none, any may become one."""
    entries = dict(inputs) if isinstance(inputs, Mapping) else {"inputs": inputs}
    if any(isinstance(each, Mapping) and is_routed(each) for each in (entries, *entries.values())):
        return
    tables = {
        key: table
        for router in routers
        for table in router.tables
        for name, _ in table.features
        for key in (name, f"{name}__values")
    }
    for name in [key for key in entries if key in tables] or entries:
        for ids in keras.tree.flatten(entries[name]):
            if hasattr(ids, "__array__") and not isinstance(ids, jax.Array | keras.KerasTensor):
                _check_ids(name, np.asarray(ids), tables.get(name), by_type)


def _check_ids(name: str, ids: Any, table: TableRouting | None, by_type: bool) -> None:
    if ids.dtype.kind not in "iu" or ids.itemsize < 8:
        return
    narrow = jax.dtypes.canonicalize_dtype(ids.dtype)
    if (lost := ids.astype(narrow) != ids).any() or by_type:
        if table is not None:
            check_table_fits(table)
        found = f"{ids[lost][0]}, which does" if lost.any() else f"{ids.dtype} ids, which may"
        raise OverflowError(
            f"Input {name!r} of a DistributedEmbedding holds {found} not fit {narrow}, and JAX is "
            f"in 32-bit mode. {_REMEDY}"
        )


def _is_narrow() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.int64) != np.int64)
