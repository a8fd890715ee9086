"""Writes a checkpoint, from any number of processes.

They fill one draft, which the leader then renames to the next `save-N`. That rename is the commit,
so a save that is killed leaves the earlier ones whole.
"""

import contextlib
import itertools
import json
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from merlin.loader.arguments import check_integer
from merlin.loader.arrays import Tensor, to_numpy
from merlin.loader.errors import UsageWarning
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.checkpoint.folder import (
    FORMAT,
    VERSION,
    Folder,
    Saved,
    mark,
    remove,
    save_names,
    saved_in,
)
from merlin.loader.sharded.checkpoint.processes import Gather, Together, gather_alone, run_alone
from merlin.loader.sharded.placement import PlacedTable, Placement
from merlin.loader.sources.parquet.writer import by_decoded_size, write_file
from merlin.loader.storage.atomic import claim, flush, naming, read_steadily
from merlin.loader.storage.drafts import draft_folder
from merlin.loader.storage.file import local_path
from merlin.loader.storage.manifest import MANIFEST, Manifest, Record, records_of, write_manifest
from merlin.loader.storage.npy import write_npy

ShardArray = tuple[PlacedTable, str, int, Tensor]
"""A table, the name of one of its arrays, a shard, and an array that starts with those rows."""


def save(
    folder: Folder,
    placement: Placement,
    step: int,
    pieces: Iterable[ShardArray],
    *,
    keep: int | None = None,
    leader: bool = True,
    together: Together = run_alone,
    gather: Gather = gather_alone,
) -> None:
    """Write the pieces that this process holds. Between them, processes give each piece once.

    Every process calls this, and one is the `leader`. Without `keep`, the last save's holds.
    """
    root, spoiled, own = local_path(folder, "A checkpoint"), set[str](), list[str]()

    def prepare() -> None:
        if keep is not None:
            check_integer("keep", keep, 1)
        if leader:
            _earlier(root, placement)
            own.append(cleanup.enter_context(draft_folder(root / "save")).name)

    def write() -> None:
        if not draft.is_dir():
            raise FileNotFoundError(f"{draft} is missing. All processes must save to one folder.")
        paths = [_write_array(draft, placement, *piece, spoiled) for piece in pieces]
        if leader:
            paths += [_write_ids(draft, placement, each) for each in placement.tables.values()]
        # The records are too long to gather, so they reach the leader through the folder.
        files = records_of(filter(None, paths))
        with naming(report := draft / f"{uuid.uuid4().hex}.report"):
            report.write_text(json.dumps({"files": files, "finite": not spoiled}))

    def commit() -> None:
        if leader:
            _commit(draft, placement, int(step), keep)

    with contextlib.ExitStack() as cleanup:
        together(prepare)
        draft = root / max(gather("".join(own)))  # Only the leader has a name to give.
        together(write)
        together(commit)
    if spoiled:
        warnings.warn(
            f"The tables {sorted(spoiled)} hold values that are NaN or infinite, as a huge "
            f"gradient can cause. They were saved, but {root} also keeps its last checkpoint "
            "without any, if it has one. Load that with step=, and give the optimizer a clipvalue.",
            UsageWarning,
            stacklevel=3,
        )


def _earlier(root: Path, placement: Placement) -> list[Saved]:
    """The folder's checkpoints, unless they are another model's, which a save would delete."""
    found = read_steadily(root, lambda: saved_in(root), save_names)
    if found and placement.tables.keys().isdisjoint(theirs := found[0].manifest["tables"]):
        raise FileExistsError(
            f"{root} holds a checkpoint of the tables {list(theirs)}, which saving "
            f"{list(placement.tables)} there would replace. Give these a folder of their own."
        )
    return found


def _commit(draft: Path, placement: Placement, step: int, keep: int | None) -> None:
    root = draft.parent
    earlier = _earlier(root, placement)
    keep = int(keep or (earlier[0].manifest["keep"] if earlier else 1))
    header = {"format": FORMAT, "version": VERSION, "step": step, "keep": keep}
    write_manifest(draft / MANIFEST, header | _describe(draft, placement))
    # A number can be taken by a folder of the user's, or by another job's save.
    for number in itertools.count(earlier[0].number + 1 if earlier else 0):
        if claim(draft, root / f"save-{number}"):
            break
    flush(root)
    mark(root)
    remove(root, _surplus(saved_in(root), keep))


def _surplus(found: list[Saved], keep: int) -> list[Saved]:
    """All but the latest `keep` that differ, and the last one that is finite."""
    distinct: dict[str, Saved] = {}
    for each in found:
        # The step alone would not do: it starts again after a load of the weights only.
        contents = [each.step, each.manifest["tables"], each.manifest["files"]]
        distinct.setdefault(json.dumps(contents, sort_keys=True), each)
    kept = [*list(distinct.values())[:keep], *[each for each in found if each.is_finite][:1]]
    return [each for each in found if each not in kept]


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
    write_npy(path, map(read, table.blocks(rows)), "<f4", table.width(name))
    return path


def _write_ids(draft: Path, placement: Placement, table: PlacedTable) -> Path | None:
    if table.ids is None:
        return None
    path, ids = draft / f"{_stem(placement, table)}.ids.parquet", pa.table({"id": table.ids.values})
    with naming(path):
        write_file(path, ids.schema, by_decoded_size([ids]))
    return path


def _describe(draft: Path, placement: Placement) -> Manifest:
    files, finite = dict[str, Record](), True
    for path in list(draft.glob("*.report")):
        report = json.loads(path.read_bytes())
        files |= report["files"]
        finite &= report["finite"]
        path.unlink()

    def file(table: PlacedTable, ending: str) -> dict[str, Any]:
        if (name := f"{_stem(placement, table)}.{ending}") not in files:
            raise FileNotFoundError(
                f"{draft / name} is missing. All processes must save to one folder."
            )
        return {"file": name}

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
    return {"finite": finite, "tables": tables, "files": dict(sorted(files.items()))}
