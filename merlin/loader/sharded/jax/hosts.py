"""What passes between the hosts and a mesh, which may span several processes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from merlin.loader.arrays import Array
from merlin.loader.sharded.checkpoint.processes import TEXT_BYTES
from merlin.loader.sharded.jax.exchange import by_rows
from merlin.loader.sharded.routing.router import Routed


def checked_mesh(mesh: Any) -> Any:
    if mesh is None:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("shards",))
    if not isinstance(mesh, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}.")
    if len(set(mesh.axis_types)) > 1:
        raise ValueError(f"The mesh's axes must be all Auto or all Explicit, got {mesh}.")
    _, counts = np.unique([each.process_index for each in mesh.devices.flat], return_counts=True)
    if set(counts) != {len(mesh.local_devices)}:
        raise ValueError("The mesh must have as many devices of each process, this one included.")
    return mesh


def local_devices(mesh: Any) -> dict[int, Any]:
    """This process's devices, by the number of the shard that each holds."""
    devices = enumerate(mesh.devices.flat)
    return {shard: each for shard, each in devices if each.process_index == jax.process_index()}


def local_shards(mesh: Any, array: Array) -> Iterator[tuple[int, Array]]:
    """Each local shard's number and block. On a CPU that is a view, sliced without compiling."""
    if isinstance(array, np.ndarray) or not array.sharding.is_equivalent_to(
        by_rows(mesh), array.ndim
    ):
        array = jax.device_put(array, by_rows(mesh))
    blocks = {piece.device: piece.data for piece in array.addressable_shards}
    for shard, device in local_devices(mesh).items():
        yield shard, np.asarray(blocks[device]) if device.platform == "cpu" else blocks[device]


def distribute(mesh: Any, routed: Routed) -> Routed:
    """The global batch, of which `routed` is this process's part."""
    local = len(mesh.local_devices)
    if mesh.is_multi_process and routed.num_rows % local:
        raise ValueError(
            f"A process's batch must split evenly over its {local} devices, but has "
            f"{routed.num_rows} rows. Change batch_size, and pass pad_last or drop_last."
        )
    put = partial(jax.make_array_from_process_local_data, by_rows(mesh))
    buffers = "rows", "bags", "weights", "counts"
    tables = {
        name: replace(routes, **{each: put(getattr(routes, each)) for each in buffers})
        for name, routes in routed.tables.items()
    }
    return Routed(tables, routed.num_rows * mesh.size // local, routed.slice_rows, routed.router)


def together(mesh: Any, action: Callable[[], None]) -> None:
    """Run `action`, wait for the other processes, and raise on all if it failed on any."""
    failure = None
    try:
        action()
    except Exception as error:
        failure = error
    # From one line on every process. Under JAX 0.12.1, processes that compile this collective from
    # different lines wait for each other for ever.
    failed = _any_process(mesh, failure is not None)
    if failure is not None:
        raise failure
    if failed:
        raise RuntimeError("Another process could not save or load. Its own error says why.")


def gather(mesh: Any, text: str) -> list[str]:
    """Every process's `text`, once for each of its devices."""
    if not mesh.is_multi_process:
        return [text]
    own = np.full((len(mesh.local_devices), 1), text, f"S{TEXT_BYTES}").view(np.uint8)
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    rows = jax.device_put(jax.make_array_from_process_local_data(by_rows(mesh), own), everywhere)
    return [row.tobytes().rstrip(b"\0").decode() for row in np.asarray(rows.addressable_data(0))]


def _any_process(mesh: Any, flag: bool) -> bool:
    if not mesh.is_multi_process:
        return flag
    flags = np.full(len(mesh.local_devices), flag)
    return bool(jax.make_array_from_process_local_data(by_rows(mesh), flags).any())
