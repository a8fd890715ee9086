"""Several data sets, end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from merlin.loader.dataset.contents import Contents
from merlin.loader.schema import Schema
from merlin.loader.schema.merging import merged_column
from merlin.loader.sources.source import Source
from merlin.loader.sources.specs import ColumnSpec
from merlin.loader.sources.views.chain import Chain


class Joined(NamedTuple):
    """The rows of `parts`, and the columns that all have. `odd` are those that only some have."""

    parts: Sequence[Contents]
    source: Chain
    schema: Schema
    odd: list[str]

    def refuse_odd_columns(self) -> None:
        if self.odd:
            raise ValueError(
                f"Only some of the data sets have the columns {self.odd[:10]}. Choose the others "
                "with columns=. For a column of weights, give each sample(..., weight=), with the "
                "share 1 to keep all its rows."
            )

    def with_options(
        self, specs: Mapping[str, ColumnSpec], schema: Schema, own_fills: bool
    ) -> dict[str, ColumnSpec]:
        """`specs` with the parts' rules for cells and, with `own_fills`, their fills."""
        result = {}
        for name, spec in specs.items():
            theirs = [part.specs[name] for part in self.parts if name in part.specs]
            result[name] = replace(spec, cells=theirs[0].cells)
            if own_fills and (filled := [one for one in theirs if one.fill is not None]):
                if name in schema:
                    _refuse_other_fills(name, [one.fill for one in filled])
                is_named = any(one.fill_is_named for one in filled)
                result[name] = replace(result[name], fill=filled[0].fill, fill_is_named=is_named)
        return result


def join(parts: Sequence[Contents]) -> Joined:
    labels = [f"data set {number} of the list" for number in range(len(parts))]
    parts = _typed_alike(parts)
    schemas = [part.schema for part in parts]
    names = dict.fromkeys(name for schema in schemas for name in schema.column_names)
    odd = [name for name in names if not all(name in schema for schema in schemas)]
    columns = [merged_column([one[name] for one in schemas]) for name in names if name not in odd]
    return Joined(parts, Chain(list(map(_final_rows, parts)), labels), Schema(columns), odd)


def _typed_alike(parts: Sequence[Contents]) -> list[Contents]:
    """Ids that are digits in one text file and text in another are text, as in a list of paths."""
    texts = {
        name
        for part in parts
        for name, spec in part.specs.items()
        if spec.cells and spec.dtype == object
    }

    def as_text(spec: ColumnSpec) -> bool:
        is_guess = spec.cells and spec.cells.is_inferred and spec.kind == spec.stored.arrow_type
        return bool(spec.name in texts and is_guess and pa.types.is_integer(spec.kind))

    return [
        replace(
            part,
            schema=Schema(
                one.with_dtype(object) if as_text(part.specs[one.name]) else one
                for one in part.schema
            ),
        )
        for part in parts
    ]


def _refuse_other_fills(name: str, fills: Sequence[Any]) -> None:
    """A column has one fill, since a request's null can only be given one."""
    if any(one != fills[0] and str(one) != str(fills[0]) for one in fills):  # NaN is not itself.
        raise ValueError(
            f"The data sets fill the nulls of column {name!r} with different values, {fills}. "
            "Choose one for all of them, with Dataset([...], fill_null=...)."
        )


def _final_rows(part: Contents) -> Source:
    typed = part.typed()
    return part.source if part.final_fields == part.source.fields else typed
