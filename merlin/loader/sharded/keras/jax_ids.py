"""Guards plain ids against JAX's 32-bit mode, in which a wider id can become another's."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import keras
import numpy as np

from merlin.loader.errors import UsageWarning
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.keras.inputs import is_routed
from merlin.loader.sharded.routing.router import Features, Router, TableRouting

_REMEDY = (
    "Pass the layer the result of preprocess, use the Preprocess operator, or call "
    "jax.config.update('jax_enable_x64', True)."
)


class NarrowingCheck:
    """Refuses wide ids that are still on the host, and warns once if it is too late to tell."""

    def __init__(self, router: Router) -> None:
        self._router, self._may_warn = router, True

    def check(self, inputs: Mapping[str, Any], features: Features) -> None:
        if is_routed(inputs) or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
            return
        names = self._router.select(features)
        for table in self._router.tables:
            for name in (name for name, _ in table.features if name in names):
                for ids in jax.tree.leaves(inputs.get(f"{name}__values", inputs.get(name))):
                    if isinstance(ids, jax.Array):
                        self._warn(table, name)
                    elif hasattr(ids, "__array__") and not isinstance(ids, keras.KerasTensor):
                        _check_values_fit(table, name, np.asarray(ids))

    def _warn(self, table: TableRouting, name: str) -> None:
        if self._may_warn and table.ids is not None:
            check_table_fits(table)
            self._may_warn = False
            warnings.warn(
                f"Feature {name!r} reaches the layer in 32 bits. If it held a wider id, JAX has "
                f"cut that, and it may read another id's row of table {table.name!r}. {_REMEDY} "
                "Ids from merlin.loader.jax.Loader are safe, since it refuses wider ones.",
                UsageWarning,
                stacklevel=1,
            )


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


def _check_values_fit(table: TableRouting, name: str, ids: HostArray) -> None:
    narrow = jax.dtypes.canonicalize_dtype(ids.dtype) if ids.dtype.kind in "iu" else ids.dtype
    if narrow != ids.dtype and (lost := ids.astype(narrow) != ids).any():
        check_table_fits(table)
        raise OverflowError(
            f"Feature {name!r} of table {table.name!r} holds {ids[lost][0]}, which does not fit "
            f"{narrow}, and JAX is in 32-bit mode. {_REMEDY}"
        )
