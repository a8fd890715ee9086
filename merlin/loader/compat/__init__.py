"""Accepts merlin-core's objects in place of ours.

Each function returns anything else unchanged. The modules beside this one import merlin-core, so
they are imported only when one of its objects shows up.
"""

import sys
from typing import Any


def adopt_schema(schema: Any) -> Any:
    if not _is_a(schema, "merlin.schema", "Schema"):
        return schema
    from merlin.loader.compat.schemas import from_merlin

    return from_merlin(schema)


def adopt_dataset(dataset: Any) -> Any:
    return dataset


def adopt_transforms(transforms: Any) -> Any:
    return transforms


def _is_a(value: object, module: str, *names: str) -> bool:
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))
