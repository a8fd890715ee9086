"""Which rows a workflow has counted, so that `partial_fit` counts none of them again.

Files and tables are known by what they hold, since a retry may find them in another place. Rows are
known by their places there, since filters and splits may deal one file out over several calls.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from merlin.loader.cluster import check_client, map_on_cluster
from merlin.loader.dataset.contents import Contents
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sources.parquet.source import ParquetSource
from merlin.loader.sources.source import Group, Leaf, Source, map_groups
from merlin.loader.sources.views.subsets import Masked
from merlin.loader.threads import map_in_threads

_PROBES, _PROBE_BYTES = 8, 1 << 15

Bits = bytes | None
"""One for each row of a group, or None for all of them. Those after the end are 0."""


@dataclass(frozen=True)
class Ledger:
    groups: Mapping[str, Bits] = field(default_factory=dict)

    @classmethod
    def from_arrow(cls, table: pa.Table) -> Self:
        return cls(dict(zip(table["group"].to_pylist(), table["rows"].to_pylist(), strict=True)))

    def to_arrow(self) -> pa.Table:
        rows = pa.array(self.groups.values(), pa.large_binary())
        return pa.table({"group": pa.array(self.groups, pa.string()), "rows": rows})

    def add(self, rows: Contents, client: Any = None) -> tuple[Self, Source]:
        """The ledger that also has `rows`, and those of them that this one lacks."""
        source = rows.source
        if rows.unsorted is None:
            ledger, new = self._add_stored(source, client)
        else:
            ledger, new = self._add_sorted(source, rows.unsorted, client)
        is_all_new = all(bits is None for bits in new.values())
        return ledger, source if is_all_new else _Picked(source, new)

    def _add_stored(self, source: Source, client: Any) -> tuple[Self, dict[int, Bits]]:
        stored = map_groups(source, lambda group: _Stored(source.resolve(group).innermost()))
        names = _leaf_names(list(stored.values()), source.concurrency, client)
        groups, new = dict(self.groups), dict[int, Bits]()
        for group, each in stored.items():
            key = f"{names[each.place]}/{each.number}"
            earlier = _unpacked(self.groups.get(key, b""), each.size)
            new[group] = _packed(~earlier[_unpacked(each.rows, each.size)])
            groups[key] = _packed(
                _unpacked(groups.get(key, b""), each.size) | _unpacked(each.rows, each.size)
            )
        return type(self)(groups), new

    def _add_sorted(
        self, source: Source, unsorted: Source, client: Any
    ) -> tuple[Self, dict[int, Bits]]:
        """Sorting deals a file's rows over all groups, so each is traced to where it came from."""
        is_given = np.zeros(sum(unsorted.group_rows), bool)
        map_groups(source, lambda group: is_given.put(source.origins(group), True))
        pieces = np.split(is_given, np.cumsum(unsorted.group_rows)[:-1])
        given = _Picked(unsorted, dict(enumerate(map(_packed, pieces))))
        ledger, new = self._add_stored(given, client)
        if all(bits is None for bits in new.values()):
            return ledger, {}
        is_new = is_given.copy()
        is_new[is_given] = np.concatenate(
            [_unpacked(b, given.group_rows[g]) for g, b in new.items()]
        )
        return ledger, map_groups(source, lambda group: _packed(is_new[source.origins(group)]))


class _Stored:
    """Where the rows of a group are stored. It holds them as bits, as there may be billions."""

    def __init__(self, group: Group) -> None:
        self.leaf, self.number = group.leaf, group.number
        self.size = group.leaf.group_rows[group.number]
        self.rows: Bits = None
        self.partition = _partition_of(group)
        self.place = _file_of(group.leaf) or id(group.leaf), self.partition
        if group.rows is not None:
            is_kept = np.zeros(self.size, bool)
            is_kept[group.rows] = True
            self.rows = _packed(is_kept)


class _Picked(Masked):
    def __init__(self, whole: Source, kept: Mapping[int, Bits]) -> None:
        sizes = enumerate(whole.group_rows)
        counts = [int(_unpacked(kept[at], size).sum()) if at in kept else 0 for at, size in sizes]
        super().__init__(whole, counts)
        self._bits, self._sizes = kept, whole.group_rows

    def _mask(self, number: int) -> HostArray:
        return _unpacked(self._bits[number], self._sizes[number])

    def _rule(self) -> Any:
        return ["picked", self.group_rows]


def _leaf_names(stored: Sequence[_Stored], concurrency: int, client: Any) -> dict[object, str]:
    """Equal files that come together are different rows, so they are numbered."""
    places: dict[object, _Stored] = {each.place: each for each in stored}
    leaves = [each.leaf for each in places.values()]
    if client is None:
        digests = map_in_threads(_digest, leaves, concurrency or min(8, pa.cpu_count()))
    else:
        check_client(client)
        ahead = 2 * max(1, sum(client.nthreads().values()))
        digests = list(
            map_on_cluster(client, lambda at: _digest(leaves[at]), range(len(leaves)), ahead)
        )
    names, seen = {}, Counter[str]()
    for (place, each), digest in zip(places.items(), digests, strict=True):
        name = hashlib.sha256((digest + each.partition).encode()).hexdigest()[:32]
        names[place] = f"{name}-{seen[name]}"
        seen[name] += 1
    return names


def _partition_of(group: Group) -> str:
    """Equal files in other partitions are other rows. A path shows it from whichever root."""
    folders = [name for name in (_file_of(group.leaf) or "").split("/")[:-1] if "=" in name]
    values = ((name, one) for name, one in group.constants.items() if isinstance(one, pa.Scalar))
    return "/".join(folders or sorted(f"{name}={one}" for name, one in values if one.is_valid))


def _file_of(leaf: Leaf) -> str | None:
    """The name of the file that `leaf` is. Other leaves may only draw on files."""
    files = leaf.files()
    return files[0].file.name if files and files[0] is leaf else None


def _digest(leaf: Leaf) -> str:
    """Of all of a table's values. Of a large file, reading some of its bytes must do."""
    digest = hashlib.sha256(str(list(leaf.group_rows)).encode())
    if not _file_of(leaf):
        names = sorted(name for name, each in leaf.fields.items() if not each.problem)
        digest.update(json.dumps(leaf.version(names), default=str).encode())
        return digest.hexdigest()
    if isinstance(leaf, ParquetSource) and leaf.text_checksum is not None:
        return f"{leaf.text_checksum}:{digest.hexdigest()}"  # The converted bytes vary by pyarrow.
    file = leaf.files()[0].file
    last = max(0, file.size - _PROBE_BYTES)
    starts = sorted({last * probe // (_PROBES - 1) for probe in range(_PROBES)})
    with file.open([(start, min(start + _PROBE_BYTES, file.size)) for start in starts]) as opened:
        for start in starts:
            opened.seek(start)
            digest.update(opened.read(_PROBE_BYTES))
    return f"{file.size}:{digest.hexdigest()}"


def _packed(mask: HostArray) -> Bits:
    return None if mask.all() else np.packbits(mask).tobytes().rstrip(b"\0")


def _unpacked(bits: Bits, size: int) -> HostArray:
    if not bits:
        return np.full(size, bits is None)
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=size).view(bool)
