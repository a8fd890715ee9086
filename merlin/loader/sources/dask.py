"""A Dask data frame, whose partitions are computed when they are read."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import dask
import dask.base
import pyarrow as pa

from merlin.loader.arrow.fields import Field, fields_of
from merlin.loader.arrow.flatten import flat_table
from merlin.loader.cluster import making_room, result_of
from merlin.loader.sources.frames import from_pandas
from merlin.loader.sources.memory import MemorySource
from merlin.loader.sources.source import Leaf, Source
from merlin.loader.sources.views.chain import Chain

_MOST_IN_FLIGHT = 16
_forked = False


def open_dask(frame: Any) -> Source:
    """Compute every partition once, to learn its length and its types, and keep none."""
    graph = _Partitions(frame.to_delayed())
    summaries = _compute([dask.delayed(_summarise)(partition) for partition in graph])
    client = _client()
    concurrency = min(_MOST_IN_FLIGHT, max(2, 2 * sum(client.nthreads().values()))) if client else 0
    parts = [
        _Partition(graph, number, concurrency, summary) for number, summary in enumerate(summaries)
    ]
    return Chain(parts, [part.locate(0) for part in parts])


class _Partitions(list[Any]):
    """Graphs often hold lambdas, which plain pickle refuses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_partitions, (cloudpickle.dumps(list(self)),)


def _unpickle_partitions(pickled: bytes) -> _Partitions:
    return _Partitions(cloudpickle.loads(pickled))


class _Summary(NamedTuple):
    rows: int
    fields: Mapping[str, Field]
    stored_schema: pa.Schema
    column_bytes: Mapping[str, float]
    identity: Any
    checksums: list[int]


class _Partition(Leaf):
    def __init__(
        self, graph: _Partitions, number: int, concurrency: int, summary: _Summary
    ) -> None:
        self._graph, self._number, self._summary = graph, number, summary
        self.fields, self.stored_schema = summary.fields, summary.stored_schema
        self.group_rows, self.concurrency = [summary.rows], concurrency

    def read(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._compute(self.stored_names(names), list(names))

    def read_stored(self, group: int, names: Sequence[str]) -> pa.Table:
        return self._compute(self.stored_names(names), None)

    def row_bytes(self, names: Sequence[str]) -> float:
        return sum(self._summary.column_bytes[name] for name in names)

    def identity(self) -> Any:
        return self._summary.identity

    def checksums(self, *, reads: bool = True) -> list[int]:
        return self._summary.checksums

    def locate(self, group: int) -> str:
        return f"partition {self._number} of the Dask frame"

    def _compute(self, stored: list[str], flat: list[str] | None) -> pa.Table:
        select = dask.delayed(partial(_project, stored, flat), name="merlin-read", pure=False)
        return _compute([select(self._graph[self._number])])[0]


def _project(stored: list[str], flat: list[str] | None, partition: Any) -> pa.Table:
    """Runs on a worker, so that only the wanted columns cross the network: the `stored` ones, or
    their members that `flat` names."""
    wanted = set(stored)
    table, problems = from_pandas(partition[[c for c in partition.columns if str(c) in wanted]])
    for name in wanted & problems.keys():
        raise ValueError(f"Column {name!r} cannot be read: {problems[name]}.")
    return flat_table(table, fields_of(table.schema), flat) if flat else table


def _summarise(partition: Any) -> _Summary:
    source = MemorySource(*from_pandas(partition))
    facts = source.fields, source.stored_schema, source.column_bytes, source.identity()
    return _Summary(len(partition), *facts, source.checksums())


def _client() -> Any:
    """The active client. Its threads do not survive a fork, so a child computes by itself."""
    if _forked or "distributed" not in sys.modules:
        return None
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def _compute(tasks: list[Any]) -> list[Any]:
    if client := _client():
        # Cut to what these tasks need, or each read would send the whole frame's graph and data.
        futures = client.compute(list(dask.optimize(*tasks)))
        try:
            with making_room():
                return [result_of(client, future) for future in futures]
        finally:
            for future in futures:
                future.release()
    # A single task is being read by one of the loader's threads, and needs no pool of its own.
    alone = _forked or (len(tasks) == 1 and dask.base.get_scheduler() is None)
    return list(dask.compute(*tasks, scheduler="synchronous" if alone else None))


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
