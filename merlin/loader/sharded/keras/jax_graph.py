"""JAX's part in routing within a compiled step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from merlin.loader.arrays import Tensor
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.jax.callbacks import tell_host
from merlin.loader.sharded.keras.graph_routing import Fault, Items
from merlin.loader.sharded.keras.tables import is_exporting
from merlin.loader.sharded.routing.router import TableRouting


@dataclass(frozen=True)
class JaxGraph:
    """See `Graph`."""

    mesh: Any

    @property
    def integer(self) -> str:
        return str(jax.dtypes.canonicalize_dtype(np.int64))

    def unpack(self, value: Any) -> Items | tuple[Tensor, list[Tensor]]:
        if not isinstance(value, jax.Array):
            raise TypeError(
                f"In a compiled step, ids and weights must be dense arrays or flat lists, got "
                f"{value!r}. Route others with Preprocess."
            )
        return value, []

    def search(self, table: TableRouting, ids: Tensor) -> Tensor:
        assert table.ids is not None
        own = table.ids.values.astype(ids.dtype)
        if not len(own):
            return jnp.full_like(ids, -1)
        order = np.argsort(own).astype(ids.dtype)
        known = jnp.asarray(own[order])
        places = jnp.searchsorted(known, ids).clip(max=len(own) - 1)
        return jnp.where(known[places] == ids, jnp.asarray(order)[places], -1)

    def checked(self, weights: Tensor, faults: Sequence[Fault]) -> Tensor:
        if not faults:
            return weights
        found = jnp.array([each.found for each in faults])
        if is_exporting():  # An exported program cannot raise.
            return jnp.where(found.any(), jnp.nan, weights)
        examples = jnp.array([0 if each.example is None else each.example for each in faults])
        refusal = _Refusal(
            tuple(f.before + ("" if f.example is None else "\0") + f.after for f in faults)
        )
        details = jnp.array([found.argmax(), examples[found.argmax()]])
        return weights + tell_host(self.mesh, refusal, found.any(), details)


@dataclass(frozen=True)
class _Refusal:
    """Equal ones share their compiled code. A null character stands for a message's example."""

    messages: tuple[str, ...]

    def __call__(self, details: HostArray, device: int) -> None:
        number, example = details
        raise ValueError(self.messages[number].replace("\0", str(example)))
