"""Checkpoints that any number of processes write and read, shard by shard.

A save writes a new numbered folder of `.npy` files, and then replaces the manifest, which names
them. That one rename is the commit, so a save that is killed leaves the previous one whole.
"""

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from merlin.loader.arrays import Array, to_numpy
from merlin.loader.io.atomic import atomic_path
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.placement import WEIGHTS, PlacedTable, Placement, initial_values

VERSION = 1
MANIFEST = "sharded-tables.json"

Folder = str | os.PathLike[str]
Piece = tuple[PlacedTable, str, int, Array]
"""A table, the name of one of its arrays, a shard, and an array that starts with those rows."""


def save(
    folder: Folder,
    placement: Placement,
    step: int,
    pieces: Iterable[Piece],
    *,
    leader: bool = True,
    together: Callable[[Callable[[], None]], None] = lambda action: action(),
) -> None:
    """Write the pieces that this process holds. Between them, processes give each piece once.

    Every process calls this, and one is the `leader`. `together(action)` must run the action, wait
    until every process has, and raise on all of them if it failed on any.
    """
    root = Path(folder)

    def draft() -> Path:
        number = _read_manifest(root)["save"] + 1 if (root / MANIFEST).exists() else 0
        return root / f"save-{number}"

    def prepare() -> None:
        if leader:
            shutil.rmtree(draft(), ignore_errors=True)  # What a killed save left.
            draft().mkdir(parents=True)

    def write() -> None:
        target = draft()
        for table, array_name, shard, array in pieces:
            if rows := table.layout.rows(shard):
                path = target / _file_name(placement, table, array_name, shard)
                blocks = (to_numpy(array[block]) for block in table.blocks(rows))
                write_array(path, (len(rows), table.dim), blocks, durable=True)

    def commit() -> None:
        if leader:
            _commit(draft(), placement, step)

    for phase in (prepare, write, commit):
        together(phase)


def write_array(
    path: Path, shape: tuple[int, int], blocks: Iterable[HostArray], *, durable: bool = False
) -> None:
    """Write a float32 `.npy` file without holding it. A full disk is an ordinary error."""
    with open(path, "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            file.write(np.ascontiguousarray(block, "<f4").data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


class Checkpoint:
    """A saved checkpoint that has been found to fit `placement`, before anything is changed.

    With `weights_only`, the slots and the step are those of new tables.
    """

    def __init__(self, folder: Folder, placement: Placement, weights_only: bool = False) -> None:
        self._root, self._weights_only = Path(folder), weights_only
        manifest = _read_manifest(self._root)
        self._tables = manifest["tables"]
        self.step = 0 if weights_only else int(manifest["step"])
        try:
            for table in placement.tables.values():
                self._check(table)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{self._root / MANIFEST} is damaged: {error!r}.") from error

    def read(self, table: PlacedTable, array_name: str, rows: range) -> HostArray:
        """The `Source` of saved values, whatever layout they were saved in."""
        if self._weights_only and array_name != WEIGHTS:
            return initial_values(table, array_name, rows)
        out = np.empty((len(rows), table.dim), np.float32)
        for piece in self._tables[table.name]["arrays"][array_name]:
            held = range(*piece["rows"])
            if shared := _intersect(rows, held):
                values = self._open(piece, table.dim)
                out[_positions(shared, rows)] = values[_positions(shared, held)]
        return out

    def _check(self, table: PlacedTable) -> None:
        owner = f"The checkpoint in {self._root}"
        if table.name not in self._tables:
            raise ValueError(f"{owner} has no table {table.name!r}, only {list(self._tables)}.")
        saved, size = self._tables[table.name], table.layout.size
        if (shape := (saved["vocabulary_size"], saved["dim"])) != (size, table.dim):
            raise ValueError(
                f"{owner} holds table {table.name!r} with shape {shape}, not {(size, table.dim)}."
            )
        for array_name in [WEIGHTS] if self._weights_only else table.array_names:
            if array_name not in saved["arrays"]:
                raise ValueError(
                    f"{owner} has no slot {array_name!r} for table {table.name!r}, so it comes "
                    "from another optimizer. Pass weights_only=True to start the slots afresh."
                )
            pieces = saved["arrays"][array_name]
            for piece in pieces:
                self._open(piece, table.dim)
            if sum(len(range(*piece["rows"])) for piece in pieces) != size:
                raise ValueError(f"{owner} lacks rows of the {array_name} of {table.name!r}.")

    def _open(self, piece: dict[str, Any], dim: int) -> HostArray:
        path, shape = self._root / piece["file"], (len(range(*piece["rows"])), dim)
        try:
            values: HostArray = np.lib.format.open_memmap(path, "r")
        except (EOFError, ValueError) as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from error
        if values.shape != shape or values.dtype != "<f4":
            raise ValueError(
                f"{path} should hold float32 {shape}, not {values.dtype} {values.shape}."
            )
        return values


def _file_name(placement: Placement, table: PlacedTable, array_name: str, shard: int) -> str:
    # Tables go by number, because a name may hold anything.
    return f"table-{list(placement.tables).index(table.name)}.{array_name}.{shard}.npy"


def _commit(draft: Path, placement: Placement, step: int) -> None:
    def piece(table: PlacedTable, array_name: str, shard: int) -> dict[str, Any]:
        path, rows = (
            draft / _file_name(placement, table, array_name, shard),
            table.layout.rows(shard),
        )
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing. All processes must save to one folder.")
        return {"file": f"{draft.name}/{path.name}", "rows": [rows.start, rows.stop, rows.step]}

    tables = {
        table.name: {
            "vocabulary_size": table.layout.size,
            "dim": table.dim,
            "arrays": {
                name: [piece(table, name, shard) for shard in table.layout.owners]
                for name in table.array_names
            },
        }
        for table in placement.tables.values()
    }
    number = int(draft.name.removeprefix("save-"))
    with atomic_path(draft.parent / MANIFEST) as path:
        manifest = {"version": VERSION, "save": number, "step": int(step), "tables": tables}
        path.write_text(json.dumps(manifest, indent=1) + "\n")
    for old in draft.parent.iterdir():
        if old != draft and re.fullmatch(r"save-\d+", old.name):
            shutil.rmtree(old, ignore_errors=True)


def _read_manifest(root: Path) -> dict[str, Any]:
    path = root / MANIFEST
    if not path.exists():
        raise FileNotFoundError(f"{root} holds no finished checkpoint: it has no {MANIFEST}.")
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest["version"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from error
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade merlin-loader to use it.")
    if missing := {"save", "step", "tables"} - set(manifest):
        raise ValueError(f"{path} is damaged: it lacks {sorted(missing)}.")
    return manifest


def _intersect(first: range, second: range) -> range:
    """The rows in both. They repeat with the least common multiple of the two steps."""
    later = first[max(0, -((first.start - second.start) // first.step)) :]
    start = next((row for row in later[: second.step] if row in second), None)
    if start is None:
        return range(0)
    return range(start, min(first.stop, second.stop), math.lcm(first.step, second.step))


def _positions(part: range, whole: range) -> slice:
    return slice(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step)
