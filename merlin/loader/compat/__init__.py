"""Accepts merlin-core's objects in place of ours.

Each function returns anything else unchanged. The modules beside this one import merlin-core, so
they are imported only once the user has: until then, none of its objects can exist.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from merlin.loader.schema import Schema


class Origin(NamedTuple):
    """The arguments of `Dataset` that a `merlin.io.Dataset` stands for."""

    source: Any
    engine: str | None
    storage_options: Mapping[str, Any] | None
    schema: Schema | None


def adopt_schema(schema: Any) -> Any:
    if not _is_a(schema, "merlin.schema", "Schema"):
        return schema
    from merlin.loader.compat.schemas import from_merlin

    return from_merlin(schema)


def origin_of(dataset: Any) -> Origin | None:
    if not _is_a(dataset, "merlin.io", "Dataset"):
        return None
    from merlin.loader.compat.datasets import unpack

    return Origin(*unpack(dataset))


def adopt_dataset(dataset: Any) -> Any:
    if not _is_a(dataset, "merlin.io", "Dataset"):
        return dataset
    from merlin.loader.io import Dataset  # It calls this module in turn.

    return Dataset(dataset)


def adopt_transforms(transforms: Any) -> Any:
    if transforms is None or "merlin.dag" not in sys.modules:
        return transforms
    from merlin.loader.compat.graphs import from_merlin

    return from_merlin(transforms)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
