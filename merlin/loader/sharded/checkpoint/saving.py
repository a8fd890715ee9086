"""Writes a checkpoint, from any number of processes.

A save writes a new numbered folder of files, and then replaces the manifest, which names them.
That one rename is the commit, so a save that is killed leaves the earlier ones whole.
"""

import json
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arguments import check_integer
from merlin.loader.arrays import Tensor, to_numpy
from merlin.loader.errors import UsageWarning
from merlin.loader.io.parquet.writer import by_decoded_size, write_file
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.checkpoint.manifest import (
    MANIFEST,
    VERSION,
    Entry,
    Folder,
    checksum,
    local_folder,
    read_manifest,
    save_name,
    write_manifest,
)
from merlin.loader.sharded.placement import PlacedTable, Placement
from merlin.loader.storage.atomic import atomic_path, naming
from merlin.loader.storage.npy import write_npy

ShardArray = tuple[PlacedTable, str, int, Tensor]
"""A table, the name of one of its arrays, a shard, and an array that starts with those rows."""


def save(
    folder: Folder,
    placement: Placement,
    step: int,
    pieces: Iterable[ShardArray],
    *,
    keep: int = 1,
    leader: bool = True,
    together: Callable[[Callable[[], None]], None] = lambda action: action(),
) -> None:
    """Write the pieces that this process holds. Between them, processes give each piece once.

    Every process calls this, and one is the `leader`. `together(action)` must run the action, wait
    until every process has, and raise on all of them if it failed on any.
    """
    root = local_folder(folder)
    earlier: list[Entry] = []
    spoiled, kept = set[str](), set[str]()

    def draft() -> Path:
        return root / f"save-{earlier[0]['save'] + 1 if earlier else 0}"

    def prepare() -> None:
        check_integer("keep", keep, 1)
        earlier.extend(read_manifest(root) if (root / MANIFEST).exists() else ())
        if leader:
            shutil.rmtree(draft(), ignore_errors=True)  # What a killed save left.
            draft().mkdir(parents=True)

    def write() -> None:
        paths = [_write_array(draft(), placement, *piece, spoiled) for piece in pieces]
        if leader:
            paths += [_write_ids(draft(), placement, each) for each in placement.tables.values()]
        # The folder is all that the processes share, so their findings reach the leader through it.
        checksums = {path.name: checksum(path) for path in paths if path}
        with naming(report := draft() / f"{uuid.uuid4().hex}.report"):
            report.write_text(json.dumps({"checksums": checksums, "finite": not spoiled}))

    def commit() -> None:
        if leader:
            entries = _to_keep(_describe(draft(), placement, int(step)), earlier, keep)
            write_manifest(root, entries)
            kept.update(map(save_name, entries))
            for old in root.iterdir():
                if old.name not in kept and re.fullmatch(r"save-\d+", old.name):
                    shutil.rmtree(old, ignore_errors=True)

    together(prepare)
    try:
        together(write)
        together(commit)
    except Exception:
        if leader and not kept:  # A full disk gets its room back.
            shutil.rmtree(draft(), ignore_errors=True)
        raise
    if spoiled:
        warnings.warn(
            f"The tables {sorted(spoiled)} hold values that are NaN or infinite, as a huge "
            f"gradient can cause. They were saved, but {root} also keeps its last checkpoint "
            "without any, if it has one. Load that with step=, and give the optimizer a clipvalue.",
            UsageWarning,
            stacklevel=3,
        )


def _to_keep(latest: Entry, earlier: list[Entry], keep: int) -> list[Entry]:
    """The latest `keep` that differ, and in any case the last one that is finite."""

    def contents(entry: Entry) -> str:
        # The step alone would not do: it starts again after a load of the weights only.
        return json.dumps([entry["step"], entry["tables"]]).replace(f"{save_name(entry)}/", "")

    entries = [latest, *(each for each in earlier if contents(each) != contents(latest))]
    finite = next((each for each in entries if each.get("finite", True)), None)
    return [each for place, each in enumerate(entries) if place < keep or each is finite]


def _stem(placement: Placement, table: PlacedTable) -> str:
    # Tables go by number, because a name may hold anything.
    return f"table-{list(placement.tables).index(table.name)}"


def _write_array(
    draft: Path,
    placement: Placement,
    table: PlacedTable,
    name: str,
    shard: int,
    array: Tensor,
    spoiled: set[str],
) -> Path | None:
    """Adds the table's name to `spoiled` if a value is not finite."""

    def read(block: slice) -> HostArray:
        if not np.isfinite(values := to_numpy(array[block])).all():
            spoiled.add(table.name)
        return values

    if not (rows := table.layout.rows(shard)):
        return None
    path = draft / f"{_stem(placement, table)}.{name}.{shard}.npy"
    write_npy(path, map(read, table.blocks(rows)), "<f4", table.width(name), durable=True)
    return path


def _write_ids(draft: Path, placement: Placement, table: PlacedTable) -> Path | None:
    if table.ids is None:
        return None
    path, ids = draft / f"{_stem(placement, table)}.ids.parquet", pa.table({"id": table.ids.values})
    with naming(path), atomic_path(path) as partial:
        write_file(partial, ids.schema, by_decoded_size([ids]))
    return path


def _describe(draft: Path, placement: Placement, step: int) -> Entry:
    checksums, finite = dict[str, int](), True
    for path in list(draft.glob("*.report")):
        report = json.loads(path.read_bytes())
        checksums |= report["checksums"]
        finite &= report["finite"]
        path.unlink()

    def file(table: PlacedTable, ending: str) -> dict[str, Any]:
        if (name := f"{_stem(placement, table)}.{ending}") not in checksums:
            raise FileNotFoundError(
                f"{draft / name} is missing. All processes must save to one folder."
            )
        return {"file": f"{draft.name}/{name}", "crc32": checksums[name]}

    tables: dict[str, Any] = {}
    for table in placement.tables.values():
        held = {shard: table.layout.rows(shard) for shard in table.layout.owners}
        arrays = {
            name: [
                file(table, f"{name}.{shard}.npy") | {"rows": [rows.start, rows.stop, rows.step]}
                for shard, rows in held.items()
            ]
            for name in table.array_names
        }
        saved = {"vocabulary_size": table.layout.size, "dim": table.dim, "arrays": arrays}
        if table.row_slots:
            saved["row_slots"] = list(table.row_slots)
        if table.ids is not None:
            saved["ids"] = file(table, "ids.parquet") | {"unknown_row": table.ids.unknown_row}
        tables[table.name] = saved
    number = int(draft.name.removeprefix("save-"))
    return {"version": VERSION, "save": number, "step": step, "finite": finite, "tables": tables}
