"""Lets a pickle find a class or function that has moved since an earlier release wrote it.

A pickle names each class by its module. When one moves or is renamed, add a line to `MOVED`.
Nothing is imported until a pickle asks for it.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_PACKAGE = "merlin.loader."

MOVED: dict[str, str] = {
    # Arrays, columns and tables
    "arrays.tensorflow.take": "arrays.take",
    "tables.device.DeviceTable": "tables.adapters.framework.FrameworkTable",
    "tables.jax._JaxVectors": "tables.adapters.jax._JaxVectors",
    "tables.keras._HostVectors": "tables.adapters.keras._HostVectors",
    "tables.keras._take": "tables.adapters.keras._take",
    "tables.numpy.NpyFileTable": "tables.adapters.numpy.NpyFileTable",
    "tables.numpy.NumpyTable": "tables.adapters.numpy.NumpyTable",
    "tables.on_device.DeviceArrayTable": "tables.adapters.cupy.CupyTable",
    "tables.shards._Shards": "tables.adapters.framework._Shards",
    "tables.tensorflow.TensorFlowVectors": "tables.adapters.tensorflow.TensorFlowVectors",
    "tables.torch._TorchVectors": "tables.adapters.torch._TorchVectors",
    # Graphs and operators
    "ops.bucketize._Boundaries": "old_operators.Boundaries",
    "ops.categorify._Coding": "old_operators.Coding",
    # Sharded tables
    "sharded.array_router.ArrayRouter": "sharded.routing.array_router.ArrayRouter",
    "sharded.routed.Routed": "sharded.routing.router.Routed",
    "sharded.routed.Routes": "sharded.routing.partitions.Routes",
    "sharded.routed.Span": "sharded.routing.partitions.FeatureSpan",
    "sharded.router.Destination": "sharded.routing.router.TableRouting",
    "sharded.router.Router": "sharded.routing.router.Router",
    "sharded.stacked.StackedTable": "sharded.live_table.StackedTable",
    "sharded.storage.MappedFiles": "sharded.numpy.embedding.MappedFiles",
    "sharded.storage.in_memory": "sharded.numpy.embedding.in_memory",
    "sharded.table.ShardedTable": "sharded.numpy.table.ShardedTable",
    "sharded.torch.requests.Request": "sharded.torch.requests.ShardRuns",
}
"""Old name to new name, both within `merlin.loader`."""

_OLD_MODULES = {_PACKAGE + name.rpartition(".")[0] for name in MOVED}


def _find(module: str, name: str) -> object:
    new = MOVED.get(f"{module}.{name}".removeprefix(_PACKAGE))
    if new is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, name = new.rpartition(".")
    return getattr(importlib.import_module(_PACKAGE + home), name)


class _OldModules(Loader):
    """Imports a module of `MOVED`, empty if it is gone, and has it answer to its old names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__)
        if (spec := module.__spec__) and spec.loader_state:
            module.__loader__ = spec.loader = spec.loader_state
            spec.loader_state.exec_module(module)


sys.meta_path.insert(0, _OldModules())
