"""How the data set that a workflow was fitted on read each column, applied to later data sets."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from merlin.loader.arrow.fields import Field, is_text
from merlin.loader.arrow.sizes import innermost
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.errors import UsageWarning
from merlin.loader.graph.samples import samplers
from merlin.loader.request.inputs import Input, magnitudes
from merlin.loader.schema import Schema
from merlin.loader.sources.frames import to_arrow
from merlin.loader.sources.specs import ColumnSpec
from merlin.loader.sources.text.cells import leading_zeros


def inputs_of(dataset: Dataset, schema: Schema) -> dict[str, Input]:
    contents = contents_of(dataset)
    inputs = {column.name: Input.of(contents, column) for column in schema}
    moments = [each for each in inputs.values() if each.holds_moments]
    for name, times in _first_times(dataset, moments).items():
        inputs[name] = replace(inputs[name], times=magnitudes(times))
    return inputs


def read_as(inputs: Iterable[Input], dataset: Dataset) -> Dataset:
    """`dataset`, with the types, units, zones, lengths and fills of `inputs` for those it has."""
    contents, schema = contents_of(dataset), Schema(dataset.schema)
    specs, as_integers = {}, []
    for each in inputs:
        if each.name not in schema:
            continue
        own, history = contents.opened[each.name], schema[each.name].facts.history
        if (length := each.spec.length) and history and (history.length or math.inf) <= length:
            length = None  # It needs no cutting, so the page decoder can take it.
        zone = None if getattr(own.stored.arrow_type, "tz", None) else each.spec.zone
        spec = ColumnSpec.as_stored(each.name, _field_in(contents, each), each.spec.fill, own.cells)
        schema[each.name], specs[each.name] = each.column, replace(spec, zone=zone, length=length)
        if each.times and pa.types.is_integer(own.stored.arrow_type):
            as_integers.append(each)
        if own.fill is not None and own.declared(each.column).fill not in (None, spec.fill):
            warnings.warn(
                f"The data set's fill_null is not used: column {each.name!r} gets "
                f"{spec.fill!r}, as it did when the workflow was fitted.",
                UsageWarning,
                stacklevel=2,
            )
    later = Dataset(contents.read_as(specs, schema))
    for each, times in zip(as_integers, _first_times(later, as_integers).values(), strict=True):
        try:
            each.check_unit(times)
        except ValueError as error:
            raise ValueError(f"Column {each.name!r} of the data set: {error}") from None
    return later


def _first_times(dataset: Dataset, inputs: list[Input]) -> dict[str, pa.Array]:
    """The integers that stand for the times of the first rows."""
    if not inputs:
        return {}
    schema = Schema(each.column for each in inputs)
    samples, _ = samplers(dataset, schema)
    first = samples(schema.column_names)[0]
    return {name: innermost(to_arrow(column)) for name, column in first.items()}


def _field_in(contents: Contents, each: Input) -> Field:
    """How to read a column from a later data set. Raises if it would give other values."""
    name, stored, cells = each.name, each.spec.stored, each.spec.cells
    field, ours = contents.fields[name], stored.arrow_type
    theirs, rules = field.arrow_type, contents.opened[name].cells
    if pa.types.is_null(theirs) or field.problem:
        return field
    remedy = None
    if len(field.shape) != len(each.spec.shape):
        remedy = "Give its rows the same number of axes."
    elif cells and (rules or is_text(theirs)) and cells.is_hex != bool(rules and rules.is_hex):
        remedy = f"Give both data sets dtypes={{{name!r}: 'hex'}}, or neither."
    elif cells and rules and not set(cells.null_values) <= set(rules.null_values):
        remedy = f"Read it with null_values={list(cells.null_values)} too."
    elif cells and cells.time_format and not pa.types.is_temporal(theirs):
        remedy = f"Read it with time_format={{{name!r}: {cells.time_format!r}}} too."
    elif cells and cells.is_inferred and pa.types.is_integer(ours) and is_text(theirs):
        remedy = leading_zeros(name)
    elif is_text(ours) and not (is_text(theirs) or pa.types.is_integer(theirs)):
        # Only integers are printed as they were written: "12e3" and "1.50" are not.
        remedy = f"Read it with dtypes={{{name!r}: str}}."
        if contents.opened[name].is_declared and is_text(contents.opened[name].kind):
            remedy = "Store it as text: these values no longer show how they were written."
    elif pa.types.is_temporal(theirs) and not pa.types.is_temporal(ours):
        remedy = "Store it with the same type."
    elif getattr(theirs, "tz", None) and not each.spec.zone:
        remedy = "Store its times without a zone, as the clocks of the training data showed them."
    if remedy:
        raise ValueError(
            f"Column {name!r} was {stored.column_type()} when the workflow was fitted, "
            f"and this data set's {field.column_type()} would give other values. {remedy}"
        )
    return replace(field, arrow_type=ours, conflict=None) if pa.types.is_temporal(ours) else field
