"""A workflow's output as a source of rows, which are computed whenever they are read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin.loader.arrays import Strings, Values
from merlin.loader.arrays.deferred import resolved
from merlin.loader.arrow.fields import Field
from merlin.loader.columns import Batch, Column, ScalarColumn
from merlin.loader.columns.batch import Randomness
from merlin.loader.columns.leaves import all_offsets, leaf, map_arrays, nest, valid_values
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.dataset.reader import Reader
from merlin.loader.kernels.memory import HostArray
from merlin.loader.program import Program
from merlin.loader.program.nulls import Held, Holdings, nulls_of, with_null_checks
from merlin.loader.program.passes import prune, sources
from merlin.loader.program.runner import Runner
from merlin.loader.schema import ColumnSchema, Schema, Tags
from merlin.loader.schema.merging import common_history
from merlin.loader.sources.frames import to_arrow
from merlin.loader.sources.source import Source
from merlin.loader.sources.specs import ColumnSpec
from merlin.loader.sources.views.typed import Computed

_BATCH_ROWS = 1 << 16


def transformed(dataset: Dataset, program: Program) -> Dataset:
    source = TransformedSource(dataset, program)
    return Dataset(contents_of(dataset).with_columns(source, source.schema, {}))


class TransformedSource(Computed):
    """Has the groups of `dataset`, and the values that a loader with `program` would give."""

    def __init__(self, dataset: Dataset, program: Program) -> None:
        self._contents = contents_of(dataset)
        # Once they are stored, nulls could not be told from padding.
        self._whole = Runner(with_null_checks(program, _is_padded))
        self._program, needs, nulls = program, sources(program), nulls_of(program)
        self._inputs = {name: needs[value] for name, value in program.outputs.items()}
        stored = (_as_stored(each, nulls[each.name]) for each in program.output_schema)
        self.schema = self._with_summed_up(stored)
        self._rows = self._contents.source
        fields, read = self._contents.fields, program.input_schema
        # After a user's function, every output has every input.
        type_of_input = cache(lambda name: ColumnSpec.of(read[name], fields[name]).kind)
        super().__init__(
            {
                each.name: Field(self._type_of(each, fields, type_of_input), each.shape)
                for each in program.output_schema
            }
        )
        self.inherit(self._rows)
        self.group_rows, self.sorted_by, self.takes_rows = self._rows.group_rows, None, False
        self.seeks = self._rows.seeks and program.rowwise and not self._contents.device
        self._epoch = 0
        self._runners: dict[tuple[str, ...], Runner] = {}

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        schema = pa.schema(map(self.stored_schema.field, names))
        return pa.concat_tables([*self._tables(group, names)] or [schema.empty_table()])

    def stream(self, group: int, names: Sequence[str], rows: int) -> Iterator[pa.Table]:
        for table in self._tables(group, names):
            yield from (table.slice(start, rows) for start in range(0, len(table), rows))

    def take(self, group: int, names: Sequence[str], rows: HostArray) -> pa.Table:
        if not self.seeks:
            return super().take(group, names, rows)
        runner, span = self._runner_for(tuple(names)), range(rows[0], rows[-1] + 1)
        table = self._run(runner, self._reader(runner).read_run(group, span), names)
        return table if len(rows) == len(span) else table.take(rows - span.start)

    def origins(self, group: int) -> HostArray:
        return self._rows.origins(group)

    def redrawn(self, epoch: int) -> Source:
        return self.copy_with(_rows=self._rows.redrawn(epoch), _epoch=epoch)

    def row_bytes(self, names: Sequence[str]) -> float:
        """Lists and strings are taken to be as long as those that they are made from."""
        total = 0.0
        for name in names:
            field = self.fields[name]
            size = field.dtype.itemsize * np.prod([size or 1 for size in field.shape])
            inputs = self._long_inputs([name])
            total += size * max(1, self._rows.row_bytes(inputs) / 8) if inputs else size
        return total

    def row_bytes_by_group(self, names: Sequence[str]) -> HostArray:
        return self._rows.row_bytes_by_group(self._long_inputs(names))

    def identity(self) -> Any:
        return [self._rows.identity(), "workflow", list(self.fields)]

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self._rows.checksums(reads=reads)

    def locate(self, group: int) -> str:
        return f"a workflow's output for {self._rows.locate(group)}"

    def _with_summed_up(self, columns: Iterable[ColumnSchema]) -> Schema:
        """What is made of a history or a label can leak like it, even if that is dropped."""
        schema, inputs = Schema(columns), self._contents.schema
        histories = {each.name: one for each in inputs if (one := each.facts.own_rows)}
        for column in schema if histories else ():
            used = [one for name, one in histories.items() if name in self._inputs[column.name]]
            if used and not column.facts.own_rows:
                schema[column.name] = column.with_facts(summed_up=reduce(common_history, used))
        labels = {each.name: span for each in inputs if (span := each.facts.looks_ahead)}
        for column in schema if labels else ():
            if ahead := [one for name, one in labels.items() if name in self._inputs[column.name]]:
                schema[column.name] = column.with_facts(looks_ahead=max(ahead))
        for column in schema:
            if column.facts.looked_up_by:  # An operator may have changed what a new key gets.
                schema[column.name] = column.with_facts(looked_up_by=(), without_events=None)
        return schema

    def _long_inputs(self, names: Sequence[str]) -> list[str]:
        """What those of `names` that vary in size are made from."""
        varying = (name for name in names if self.fields[name].varies_in_size)
        return sorted({source for name in varying for source in self._inputs[name]})

    def _tables(self, group: int, names: Sequence[str]) -> Iterator[pa.Table]:
        """Batches are cut and seeded alike at every read, so random operators repeat themselves."""
        runner = self._runner_for(tuple(names))
        for part, rows in enumerate(self._reader(runner).stream(group, _BATCH_ROWS)):
            seeded = Batch.unchecked(rows.by_name, rows.num_rows, Randomness((group, part)))
            yield self._run(runner, seeded, names)

    def _reader(self, runner: Runner) -> Reader:
        reader = self._contents.reader(runner.program.input_schema).in_epoch(self._epoch)
        return reader.uncached()  # The output has its own cache, and writers must see the files.

    def _run(self, runner: Runner, rows: Batch, names: Sequence[str]) -> pa.Table:
        batch = runner.run(rows)
        return pa.table({name: self._stored(name, batch[name]) for name in names})

    def _runner_for(self, names: tuple[str, ...]) -> Runner:
        if not self._program.rowwise:  # Its operators draw from one generator, in turn.
            return self._whole
        if names not in self._runners:
            narrowed = prune(self._program, {name: self._program.outputs[name] for name in names})
            self._runners[names] = Runner(with_null_checks(narrowed, _is_padded))
        return self._runners[names]

    def _stored(self, name: str, column: Column) -> pa.Array:
        """What is not valid is stored as a null, unless that would be read as another value."""
        column = map_arrays(column, resolved).cpu()
        values, valid = leaf(column).stored, valid_values(column)
        if valid is not None:
            valid = valid | ~_holds(values, self.schema[name].facts.fill)
        array = to_arrow(nest(ScalarColumn.unchecked(values, valid), all_offsets(column)))
        return array.cast(self.stored_schema.field(name).type)

    def _type_of(
        self,
        column: ColumnSchema,
        fields: Mapping[str, Field],
        type_of_input: Callable[[str], pa.DataType],
    ) -> pa.DataType:
        """A batch does not tell times from integers, or bytes from text. Its inputs do."""
        inputs = self._inputs[column.name]
        kinds = list(map(type_of_input, inputs))
        is_computed = self._program.outputs[column.name] in self._program.makers
        if not is_computed and pa.types.is_temporal(kinds[0]):
            return kinds[0]
        if column.dtype == object:
            is_bytes = pa.large_binary() in kinds and pa.large_string() not in kinds
            is_own = column.name in inputs and fields[column.name].arrow_type == pa.large_binary()
            return pa.large_binary() if is_bytes or is_own else pa.large_string()
        return pa.from_numpy_dtype(column.dtype)


def _is_padded(column: ColumnSchema) -> bool:
    return column.facts.is_padded


def _as_stored(column: ColumnSchema, nulls: Holdings) -> ColumnSchema:
    """`column`, whose `fill` gives back what lay under its nulls and padding."""
    facts = column.facts
    if facts.is_padded:
        fill = facts.fill if facts.padding is None else facts.padding
        return column.with_facts(fill=fill, is_fill_general=False)
    is_general = Tags.TARGET in column.tags and any(h is not Held.NAMED for h in nulls.values())
    return column.with_facts(is_fill_general=is_general and facts.fill is not None)


def _holds(values: Values, fill: Any) -> HostArray:
    """Where `values` has what a null is read as."""
    if isinstance(values, Strings):
        text = values.to_arrow()
        same = pc.equal(text, pa.scalar(fill or "").cast(text.type))
        return np.asarray(same.to_numpy(zero_copy_only=False)).reshape(values.shape)
    is_nan = values.dtype.kind == "f" and (fill is None or np.isnan(fill))
    return np.asarray(np.isnan(values) if is_nan else values == values.dtype.type(fill or 0))
