"""The length of every row's list in one column, read once and kept."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from merlin.loader.columns.backends import HOST
from merlin.loader.dataset.contents import Contents
from merlin.loader.dataset.reader import Reader
from merlin.loader.events.engine import progress
from merlin.loader.kernels.memory import HostArray
from merlin.loader.schema import ColumnSchema, Schema
from merlin.loader.sources.source import Source, located
from merlin.loader.sources.specs import ColumnSpec
from merlin.loader.storage.cache import convert_once
from merlin.loader.threads import stream_in_threads

_VERSION = 1  # Raise it whenever the same input would give another file.
_FILE, _DTYPE = "lengths", np.dtype("<u4")
_READ_BYTES = 1 << 25
_HELD_ROWS = 1 << 24


class ListLengths:
    """They are in the cache folder, unless the data has no files and not too many rows."""

    def __init__(self, contents: Contents, column: ColumnSchema) -> None:
        source, (spec,) = contents.source, contents.readable([column])
        self._starts = list(accumulate(source.group_rows, initial=0))
        groups = partial(_by_group, source, spec, contents.reader(Schema([column])).uncached())
        self._kept: Path | HostArray
        if not source.files() and self._starts[-1] <= _HELD_ROWS:
            self._kept = np.concatenate([np.zeros(0, _DTYPE), *groups()])
            return

        def write(folder: Path) -> None:
            with (folder / _FILE).open("wb") as file:
                file.writelines(map(np.ndarray.tobytes, groups()))

        read_as = repr([spec.shape, spec.length, spec.fill])
        settings = repr([_VERSION, source.version([spec.name]), self._starts, read_as])
        self._kept = convert_once("lengths", settings, write, contents.cache_dir) / _FILE

    def of(self, group: int, start: int, stop: int) -> HostArray:
        first = self._starts[group] + start
        if isinstance(self._kept, np.ndarray):
            return self._kept[first : first + stop - start]
        return np.fromfile(self._kept, _DTYPE, stop - start, offset=first * _DTYPE.itemsize)


def _by_group(source: Source, spec: ColumnSpec, reader: Reader) -> Iterator[HostArray]:
    def read(group: int) -> HostArray:
        if (lengths := _from_spans(source, spec, group)) is None:
            row_bytes = max(reader.row_bytes, int(reader.row_bytes_by_group[group]))
            batches = reader.stream(group, max(1, _READ_BYTES // row_bytes))
            lists = (HOST.as_lists(batch[spec.name].cpu(), 1) for batch in batches)
            lengths = np.concatenate([np.diff(each.offsets) for each in lists])
        return np.minimum(lengths, spec.length or np.iinfo(_DTYPE).max).astype(_DTYPE)

    groups = [group for group, rows in enumerate(source.group_rows) if rows]
    with progress(f"Measuring {spec.name}", sum(source.group_rows), len(groups)) as bar:
        for lengths in stream_in_threads(
            read, groups, source.concurrency or min(4, pa.cpu_count())
        ):
            yield lengths
            bar.update()


def _from_spans(source: Source, spec: ColumnSpec, group: int) -> HostArray | None:
    """Histories and sequences know their lengths without their values."""
    with located(source, group):
        found = source.resolve(group).innermost()
        (name,) = found.stored_names([spec.name])
        lengths = found.leaf.list_lengths(found.number, name) if name else None
    return lengths if lengths is None or found.rows is None else lengths[found.rows]
