"""Spark's long sparse vectors, whose values mean nothing without their indices."""

from collections.abc import Collection

import pyarrow.compute as pc

from merlin.loader.arrow.nested import whole_array
from merlin.loader.arrow.packed_vectors import MAX_EXPANDED, VECTOR_MEMBERS
from merlin.loader.arrow.sizes import innermost
from merlin.loader.sources.source import Source, map_groups


def refuse_bare_values(source: Source, names: Collection[str]) -> None:
    """For the columns `names`, which are about to be read."""
    for vector in (name.removesuffix(".values") for name in names if name.endswith(".values")):
        members = [source.fields.get(f"{vector}.{member}") for member in VECTOR_MEMBERS]
        if f"{vector}.indices" in names or not all(one and one.is_readable for one in members):
            continue
        if (size := _largest(source, f"{vector}.size")) > MAX_EXPANDED:
            raise ValueError(
                f"Column {vector!r} has sparse vectors of {size:,} numbers. Those of more than "
                f"{MAX_EXPANDED:,} are not filled with zeros, so '{vector}.values' has only the "
                f"numbers at '{vector}.indices'. Read that column too."
            )


def _largest(source: Source, name: str) -> int:
    def of(group: int) -> int:
        return int(pc.max(innermost(whole_array(source.read(group, [name])[name]))).as_py() or 0)

    return max(map_groups(source, of).values(), default=0)
