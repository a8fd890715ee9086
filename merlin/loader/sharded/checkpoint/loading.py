"""Checks that a checkpoint is whole and fits the tables, and then reads it shard by shard."""

import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import matching
from merlin.loader.sharded.checkpoint.folder import Folder, Saved, save_names, to_load
from merlin.loader.sharded.checkpoint.processes import Gather, Together
from merlin.loader.sharded.layouts import intersect, positions
from merlin.loader.sharded.matching import Match
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, Rows
from merlin.loader.storage.atomic import read_steadily
from merlin.loader.storage.file import local_path
from merlin.loader.storage.manifest import MANIFEST, matches
from merlin.loader.storage.mapped import MappedFile

_HEADER_BYTES = 4096
_ATTEMPTS = 5


class Checkpoint:
    """A saved checkpoint that has been found whole and to fit `placement`, before any change.

    The options are those of every engine's `load`. Only the files that `shards` need are checked,
    by default those of all shards. They stay mapped, so a later save cannot take them away.
    `counts` is what becomes `last_load`.
    """

    def __init__(
        self,
        folder: Folder,
        placement: Placement,
        weights_only: bool = False,
        *,
        strict: bool = True,
        step: int | None = None,
        shards: Iterable[int] | None = None,
    ) -> None:
        check_choice("strict", strict, (False, True))
        self._strict, self._weights_only = strict, weights_only
        root = local_path(folder, "A checkpoint")
        step = None if step is None else check_integer("step", step, 0)
        shards = list(range(placement.shards) if shards is None else shards)
        self._owner = f"The checkpoint in {root}"

        def find() -> None:
            found = to_load(root, latest=step is None)
            self.saved, self._steps = _choose(root, found, step), [each.step for each in found]
            self._entry, tables = self.saved.manifest, placement.tables.values()
            # All at once, and before the slow work, during which a save could delete them.
            self._files = {name: _mapped(self.saved.folder / name) for name in self._entry["files"]}
            try:
                self._matches = {table.name: self._match(table) for table in tables}
                self._pieces = {
                    (table.name, name): self._checked_pieces(table, name, shards)
                    for table in tables
                    for name in table.array_names
                }
            except (KeyError, TypeError) as error:
                raise ValueError(
                    f"{self.saved.folder / MANIFEST} is damaged: {error!r}."
                ) from error

        read_steadily(root, find, save_names)
        self.step = 0 if weights_only else self.saved.step
        self.counts = {name: match.counts for name, match in self._matches.items()}

    def read(self, table: PlacedTable, array_name: str, shard: int) -> Iterator[Rows]:
        """A `RowValues` that gives every row. Each file is read from front to back."""
        rows, match = table.layout.rows(shard), self._matches[table.name]
        pieces, width = self._pieces[table.name, array_name], table.width(array_name)
        if not pieces:
            match = matching.by_row(table.layout.size, 0)
        for block in table.blocks(rows):
            if len(new := match.new_among(rows[block])):
                yield block.start + new, table.initial(array_name, rows[block])[new]
        for piece in pieces if rows else ():
            held, file = range(*piece["rows"]), self._file(piece)
            values = self._values(piece, width)
            if match.targets is None:
                shared = intersect(intersect(rows, held), range(match.same))
                for part in (shared[block] for block in table.blocks(shared)):
                    yield positions(part, rows), values[positions(part, held)]
                    file.release()
                continue
            targets = match.targets[held.start : held.stop : held.step]
            for block in table.blocks(held):
                chosen, places = table.layout.held_by(shard, targets[block])
                if len(chosen):
                    yield places, values[block].take(chosen, axis=0)
                    file.release()

    def _match(self, table: PlacedTable) -> Match:
        tables, ids, owner = self._entry["tables"], table.ids, self._owner
        size = table.layout.size if ids is None else len(ids)
        if table.name not in tables:
            if self._strict:
                raise ValueError(
                    f"{owner} has no table {table.name!r}, only {list(tables)}. Pass strict=False "
                    "to start it afresh."
                )
            return matching.by_row(size, 0)
        saved = tables[table.name]
        shape, own = (saved["vocabulary_size"], saved["dim"]), (table.layout.size, table.dim)
        if shape[1] != own[1] or (ids is None and self._strict and shape != own):
            remedy = " Pass strict=False to load the rows that both have." * (shape[1] == own[1])
            raise ValueError(
                f"{owner} holds table {table.name!r} with shape {shape}, not {own}.{remedy}"
            )
        if ids is not None and "ids" in saved:
            return self._match_ids(table, saved)
        if ids is not None and shape[0] != size:
            raise ValueError(
                f"{owner} has no ids for table {table.name!r}, and its {shape[0]} rows are not one "
                f"for each of the {size} ids. Load it into a table without ids, and pass those "
                "weights and their ids to set_weights."
            )
        return matching.by_row(size, shape[0])

    def _match_ids(self, table: PlacedTable, saved: dict[str, Any]) -> Match:
        assert table.ids is not None
        unknown_row = saved["ids"]["unknown_row"]
        count = saved["vocabulary_size"] - unknown_row
        with pq.ParquetFile(pa.BufferReader(self._verified(saved["ids"]).buffer)) as file:
            if file.metadata.num_rows != count:
                raise ValueError(f"{self._owner} lacks an id for each row of {table.name!r}.")
            groups = (file.read_row_group(i)["id"] for i in range(file.num_row_groups))
            try:
                match = matching.by_id(table.ids, groups, count, unknown_row)
            except TypeError as error:
                raise ValueError(f"{self._owner} does not fit {table.name!r}: {error}") from error
        if self._strict and (match.counts.added or match.counts.dropped):
            raise ValueError(
                f"{self._owner} has other ids for table {table.name!r}: {match.counts.added:,} are "
                f"new, and {match.counts.dropped:,} saved ones are gone. Pass strict=False to keep "
                f"the {match.counts.kept:,} that both have, and initialise the new ones."
            )
        return match

    def _checked_pieces(
        self, table: PlacedTable, array_name: str, shards: Iterable[int]
    ) -> list[dict[str, Any]]:
        """The files of one array that `shards` read from, or none if the array starts afresh."""
        saved, match = self._entry["tables"].get(table.name), self._matches[table.name]
        if saved is None:
            return []
        was_frozen = list(saved["arrays"]) == [WEIGHTS]
        if array_name != WEIGHTS and (self._weights_only or (was_frozen and not self._strict)):
            return []
        width = 1 if array_name in saved.get("row_slots", ()) else table.dim
        if array_name not in saved["arrays"] or width != table.width(array_name):
            raise ValueError(
                f"{self._owner} has no slot {array_name!r} of width {table.width(array_name)} for "
                f"table {table.name!r}, so it comes from another optimizer. Pass "
                "weights_only=True to start the slots afresh."
            )
        pieces: list[dict[str, Any]] = saved["arrays"][array_name]
        if sum(len(range(*piece["rows"])) for piece in pieces) != saved["vocabulary_size"]:
            raise ValueError(f"{self._owner} lacks rows of the {array_name} of {table.name!r}.")
        own = [table.layout.rows(shard) for shard in shards]
        for piece in pieces:
            self._values(piece, width)
            held = range(*piece["rows"])
            if any(rows if match.targets is not None else intersect(rows, held) for rows in own):
                self._verified(piece)
        return pieces

    def _file(self, piece: dict[str, Any]) -> MappedFile:
        """A file that is missing matters only now that it is needed."""
        if (file := self._files[piece["file"]]) is None:
            raise FileNotFoundError(
                f"{self.saved.folder / piece['file']} is missing. Copy the whole folder again."
            )
        return file

    def _verified(self, piece: dict[str, Any]) -> MappedFile:
        file = self._file(piece)
        if not matches(self._entry["files"][piece["file"]], file.blocks()):
            others = [step for step in self._steps if step != self.saved.step]
            remedy = f", or pass step= to load one of the steps {others}" if others else ""
            raise ValueError(
                f"{file.path} is damaged: its checksum is not the one that it was saved with. "
                f"Restore it from a copy{remedy}."
            )
        return file

    def _values(self, piece: dict[str, Any], width: int) -> HostArray:
        file, shape = self._file(piece), (len(range(*piece["rows"])), width)
        start = io.BytesIO(file.buffer[:_HEADER_BYTES].to_pybytes())
        try:
            np.lib.format.read_magic(start)
            found, is_by_column, dtype = np.lib.format.read_array_header_1_0(start)
            if found == shape and dtype == "<f4" and not is_by_column:
                count = shape[0] * width
                return np.frombuffer(file.buffer, dtype, count, start.tell()).reshape(shape)
        except (EOFError, ValueError) as error:
            raise ValueError(f"{file.path} is cut short or damaged: {error}") from error
        raise ValueError(f"{file.path} should hold float32 {shape}, not {dtype} {found}.")


def open_together(
    folder: Folder, placement: Placement, *, together: Together, gather: Gather, **options: Any
) -> Checkpoint:
    """One checkpoint on every process, though another job may save while they look for it."""
    found: list[Checkpoint] = []
    for _ in range(_ATTEMPTS):
        together(lambda: found.append(Checkpoint(folder, placement, **options)))
        own = found.pop()
        contents = repr([own.saved.step, own.saved.manifest["files"]]).encode()
        if len(set(seen := gather(f"step {own.saved.step} ({zlib.crc32(contents):08x})"))) == 1:
            return own
    raise RuntimeError(
        f"The processes found different checkpoints: {sorted(set(seen))}. All must load from one "
        "folder, with the same step=."
    )


def _choose(root: Path, found: list[Saved], step: int | None) -> Saved:
    if step is None and not found[0].is_finite:
        finite = [each for each in found if each.is_finite]
        remedy = "No earlier checkpoint there is without them."
        if finite:
            remedy = f"The last without them is step {finite[0].step}: load {finite[0].folder}."
        raise ValueError(
            f"{found[0].folder} holds values that are NaN or infinite. {remedy} To load this one "
            f"all the same, pass step={found[0].step}."
        )
    for each in found:
        if step in (None, each.step):
            return each
    raise ValueError(
        f"{root} has no checkpoint of step {step}, only of {[each.step for each in found]}. Save "
        "with a larger keep= to have more."
    )


def _mapped(path: Path) -> MappedFile | None:
    try:
        return MappedFile(path)
    except FileNotFoundError:
        return None
