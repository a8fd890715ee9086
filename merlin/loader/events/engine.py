"""Where the work on a log runs and is kept: threads or a Dask cluster, DuckDB, and the cache."""

import importlib.util
import json
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import pyarrow as pa

from merlin.loader.arguments import parse_bytes
from merlin.loader.cluster import check_client, map_on_cluster
from merlin.loader.events.stopping import interruptible, map_until_stopped
from merlin.loader.extras import install_command
from merlin.loader.progress import Bar
from merlin.loader.storage.cache import convert_once
from merlin.loader.storage.file import Location

Item = TypeVar("Item")
Result = TypeVar("Result")

DEFAULT_MEMORY_LIMIT = "1GB"
_VERSION = 5  # Raise it whenever the same input would give other files.
_LEAST_BYTES = 64 * 10**6
_THREAD_BYTES = 500 * 10**6  # With this much, a part of a narrow log is sorted without spilling.
_QUIET_ROWS = 10**6


@dataclass(frozen=True)
class EventEngine:
    """`threads` tasks run at a time in this process, each within `task_bytes`.

    No result may depend on any of these, which differ between machines.
    """

    cache_dir: Location | None
    client: Any
    threads: int
    task_bytes: int

    @classmethod
    def of(cls, cache_dir: Location | None, client: Any, memory_limit: int | str) -> Self:
        limit = parse_bytes("memory_limit", memory_limit)
        if limit < _LEAST_BYTES:
            raise ValueError(f"memory_limit must be at least '64MB', got {memory_limit!r}.")
        if client is None:
            threads = max(1, min(pa.cpu_count(), limit // _THREAD_BYTES))
            return cls(cache_dir, None, threads, limit // threads)
        check_client(client)
        return cls(cache_dir, client, 1, limit)

    def once(self, settings: Sequence[object], build: Callable[[Path], object]) -> Path:
        """The folder that `build` fills, unless the cache has one for these `settings`."""
        text = json.dumps([_VERSION, *settings], default=str)
        return convert_once("events", text, build, self.cache_dir)

    def map(
        self,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        folder: Path,
        bar: Bar,
        *,
        here: bool = False,
    ) -> list[Result]:
        """Run tasks that work in `folder`, on the cluster if there is one and not `here`."""
        bar.reset(len(items))
        if self.client is None or here:
            lock = threading.Lock()

            def run(item: Item) -> Result:
                result = task(item)
                with lock:
                    bar.update()
                return result

            return map_until_stopped(run, items, self.threads)
        results, there = [], partial(_on_worker, task, folder)
        with closing(map_on_cluster(self.client, there, items, len(items))) as done:
            for result in done:
                results.append(result)
                bar.update()
        return results


def _on_worker(task: Callable[[Item], Result], folder: Path, item: Item) -> Result:
    if not folder.is_dir():
        raise OSError(
            f"A Dask worker cannot see {folder}. Open the Dataset with a cache_dir= that every "
            "machine has at the same path."
        )
    return task(item)


def progress(label: str, rows: int, total: int = 0) -> Bar:
    """A bar over `total` steps, which stays hidden if the log has few `rows`."""
    return Bar(label, total, "part", shown=False if rows < _QUIET_ROWS else None)


def require_duckdb() -> None:
    if importlib.util.find_spec("duckdb") is None:
        raise ImportError(f"To sort events, run: {install_command('events')}")


def sort_batches(
    batches: pa.RecordBatchReader, keys: int, rows: int, memory_bytes: int, folder: Path
) -> Iterator[pa.RecordBatch]:
    """Sort by the first `keys` columns, and give the others, about `rows` at a time.

    What does not fit in `memory_bytes` spills into `folder`. DuckDB is told of columns only by
    their positions, so no name or value of the user's is ever part of a query.
    """
    require_duckdb()
    import duckdb

    columns = [f"#{position + 1}" for position in range(len(batches.schema))]
    with tempfile.TemporaryDirectory(dir=folder) as spill:
        config: dict[str, Any] = {
            "threads": 1,  # Parts are sorted side by side, so that writing them is parallel too.
            "memory_limit": f"{memory_bytes}B",
            "temp_directory": spill,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "arrow_large_buffer_size": True,
        }
        with duckdb.connect(config=config) as connection, interruptible(connection.interrupt):
            connection.execute("SET enable_progress_bar = false")
            # Given the reader itself, DuckDB would have pyarrow.dataset read ahead without limit.
            relation = connection.from_arrow(batches.__arrow_c_stream__())
            relation = relation.order(", ".join(columns[:keys])).project(", ".join(columns[keys:]))
            try:
                yield from relation.to_arrow_reader(rows)
            except (duckdb.Error, OSError, MemoryError) as error:
                error.add_note(
                    f"While sorting events within {memory_bytes / 1e6:,.0f} MB. If memory ran out, "
                    "raise memory_limit=, or leave wide columns out with columns=."
                )
                raise
