"""Checks that a checkpoint is whole and fits the tables, and then reads it shard by shard."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded import matching
from merlin.loader.sharded.checkpoint.manifest import (
    MANIFEST,
    Folder,
    checksum,
    find_entries,
    local_folder,
)
from merlin.loader.sharded.layouts import intersect, positions
from merlin.loader.sharded.matching import Match
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, Rows


class Checkpoint:
    """A saved checkpoint that has been found whole and to fit `placement`, before any change.

    The options are those of every engine's `load`. Only the files that `shards` need are checked,
    by default those of all shards. `counts` is what becomes `last_load`.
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
        self._root, entries = find_entries(local_folder(folder))
        self._owner = f"The checkpoint in {Path(folder)}"
        self._steps = [each["step"] for each in entries]
        if step is not None and check_integer("step", step, 0) not in self._steps:
            raise ValueError(
                f"{Path(folder)} has no checkpoint of step {step}, only of {self._steps}. Save "
                "with a larger keep= to have more."
            )
        self._entry = entries[0 if step is None else self._steps.index(step)]
        shards = range(placement.shards) if shards is None else list(shards)
        try:
            self.step = 0 if weights_only else int(self._entry["step"])
            self._matches = {name: self._match(one) for name, one in placement.tables.items()}
            self._pieces = {
                (table.name, name): self._checked_pieces(table, name, shards)
                for table in placement.tables.values()
                for name in table.array_names
            }
        except (KeyError, TypeError) as error:
            raise ValueError(f"{self._root / MANIFEST} is damaged: {error!r}.") from error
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
        # A file is mapped anew for each block, so that its pages do not stay in this process.
        for piece in pieces if rows else ():
            held = range(*piece["rows"])
            if match.targets is None:
                shared = intersect(intersect(rows, held), range(match.same))
                for part in (shared[block] for block in table.blocks(shared)):
                    values = self._open(piece, width)[positions(part, held)]
                    yield positions(part, rows), values
                continue
            targets = match.targets[held.start : held.stop : held.step]
            for block in table.blocks(held):
                chosen, places = table.layout.held_by(shard, targets[block])
                if len(chosen):
                    yield places, self._open(piece, width)[block].take(chosen, axis=0)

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
        with pq.ParquetFile(self._verified(saved["ids"])) as file:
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
            self._open(piece, width)
            held = range(*piece["rows"])
            if any(rows if match.targets is not None else intersect(rows, held) for rows in own):
                self._verified(piece)
        return pieces

    def _verified(self, file: dict[str, Any]) -> Path:
        path: Path = self._root / file["file"]
        if self._entry["version"] > 1 and checksum(path) != file["crc32"]:
            others = [step for step in self._steps if step != self._entry["step"]]
            remedy = f", or pass step= to load one of the steps {others}" if others else ""
            raise ValueError(
                f"{path} is damaged: its checksum is not the one that it was saved with. Restore "
                f"it from a copy{remedy}."
            )
        return path

    def _open(self, piece: dict[str, Any], width: int) -> HostArray:
        path, shape = self._root / piece["file"], (len(range(*piece["rows"])), width)
        try:
            values: HostArray = np.lib.format.open_memmap(path, "r")
        except (EOFError, ValueError) as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from error
        if values.shape != shape or values.dtype != "<f4":
            raise ValueError(
                f"{path} should hold float32 {shape}, not {values.dtype} {values.shape}."
            )
        return np.asarray(values)
