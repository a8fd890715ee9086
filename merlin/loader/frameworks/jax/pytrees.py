"""Makes columns and `Batch` pytrees.

JAX rebuilds trees around tracers and placeholders, so nothing here may check its leaves.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from jax.tree_util import DictKey, GetAttrKey, register_pytree_with_keys

from merlin.loader.arrays import Strings
from merlin.loader.columns import Batch, ListColumn, ScalarColumn


def register() -> None:
    _register_column(ScalarColumn, ("values", "valid"))
    _register_column(ListColumn, ("values", "valid", "offsets"))
    register_pytree_with_keys(Batch, _flatten_batch, _unflatten_batch)


def _register_column(kind: Any, fields: tuple[str, ...]) -> None:
    def flatten(column: Any) -> tuple[list[Any], None]:
        return [(GetAttrKey(field), getattr(column, field)) for field in fields], None

    def unflatten(_: None, children: Any) -> Any:
        values, *rest = children
        if isinstance(values, np.ndarray) and values.dtype == object:
            values = Strings.from_numpy(values)
        return kind.unchecked(values, *rest)

    register_pytree_with_keys(kind, flatten, unflatten)


def _flatten_batch(batch: Batch) -> tuple[list[Any], Any]:
    """`rng` is left behind: it would make each batch a new structure, to be compiled again."""
    children = [(DictKey(name), batch[name]) for name in batch]
    return [*children, (GetAttrKey("extras"), batch.extras)], tuple(batch)


def _unflatten_batch(names: tuple[str, ...], children: Any) -> Batch:
    *columns, extras = children
    rows = 0
    with suppress(AttributeError, IndexError, TypeError):  # A leaf need not have a shape.
        rows = len(columns[0])
    return Batch.unchecked(dict(zip(names, columns, strict=True)), rows, extras=extras)
