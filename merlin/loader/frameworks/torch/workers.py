"""Lets a loader and its copies in a `DataLoader`'s workers agree on the position.

Nothing tells the loader that its workers have begun a pass, and nothing tells persistent workers
that it was moved. So they all write to a small file, from which each works out the position.
"""

import atexit
import json
import multiprocessing
import os
import tempfile
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from merlin.loader.errors import PerformanceWarning
from merlin.loader.pipeline.passes import Pass
from merlin.loader.pipeline.position import Cursor
from merlin.loader.pipeline.runtime import LoaderRuntime


@dataclass
class _Placement:
    """A position that the loader was put at."""

    number: int
    state: Any = None  # Only persistent workers need it: others were copied from the loader.
    skipped_epochs: int = 0  # Those that the loader itself went on to read.
    epochs: int = 0  # Those of the workers' passes since then.


@dataclass
class WorkersPass:
    placement: _Placement
    earlier_epochs: int  # Since the placement.
    epochs: int
    running: int  # The workers that have not yet given their last batch.


@dataclass
class WorkerLog:
    """Shared by a loader, its views and its workers. Any other copy gets a log of its own."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    placement: int = 0
    inherited: list[Any] = field(default_factory=list)  # What the original had when it was copied.
    _origin: Cursor | None = None  # In a worker, where the placement put the cursor.
    _is_detached: bool = False

    # In the loader's own process

    def latest_pass(self) -> WorkersPass | None:
        """The workers' latest pass, if they began one since the loader was last placed."""
        passes = _replay(self._read(os.getpid())).values()
        ours = [each for each in passes if each.placement.number == self.placement]
        return ours[-1] if ours else None

    def placed(self, state: Callable[[], Any], skipped_epochs: int = 0) -> None:
        """Have the workers' next pass begin that many epochs after `state()`."""
        self.placement += 1
        with suppress(FileNotFoundError):
            self._path(os.getpid()).stat()  # Without the file there are no workers to tell.
            self._write(os.getpid(), "placed", self.placement, state(), skipped_epochs)

    # In a worker

    def detach(self) -> None:
        """The worker's own code has placed its copy, which therefore follows no other."""
        self._is_detached = True

    def begin(
        self, worker: Any, epochs: int, runtime: LoaderRuntime, restore: Callable[[Any], None]
    ) -> None:
        """Move `runtime` to where this pass begins, which is the same in all of its workers."""
        current = runtime.own_pass()
        if self._is_detached or (self._origin and current and not current.started):  # A peek's.
            return
        runtime.stop()
        self._write(_parent(), "began", _group(worker), worker.id, self.placement, epochs)
        lines = self._read(_parent())
        turn = sum(line[:3] == ["began", _group(worker), worker.id] for line in lines)
        ours = _replay(lines)[_group(worker), turn]
        if ours.placement.number != self.placement and ours.placement.state:
            restore(ours.placement.state)
            runtime.skip_epochs(ours.placement.skipped_epochs)
            self.placement, self._origin = ours.placement.number, None
        self._origin = self._origin or replace(runtime.cursor)
        vars(runtime.cursor).update(vars(self._origin))
        runtime.skip_epochs(ours.earlier_epochs)

    def reported(self, current: Pass, worker: Any) -> Iterator[Any]:
        """Tell of the end ahead of the last batch, after which a trainer may ask for no more."""
        for item in current:
            if not current.epochs_left:
                self._finish(worker)
            yield item
            del item
        if not current.started:
            self._finish(worker)

    def _finish(self, worker: Any) -> None:
        if not self._is_detached:
            self._write(_parent(), "finished", _group(worker), worker.id)

    def _path(self, owner: int) -> Path:
        return Path(tempfile.gettempdir(), f"merlin-loader-passes-{owner}-{self.name}")

    def _read(self, owner: int) -> list[Any]:
        with suppress(FileNotFoundError), self._path(owner).open() as log:
            return self.inherited + [json.loads(line) for line in log if line.endswith("\n")]
        return self.inherited

    def _write(self, owner: int, *line: Any) -> None:
        with self._path(owner).open("a") as log:
            log.write(json.dumps(line) + "\n")  # One write, which is atomic.

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen():
            return WorkerLog, (self.name, self.placement, self.inherited)
        return WorkerLog, (uuid.uuid4().hex, self.placement, self._read(os.getpid()))


def check_worker(worker: Any, epochs: int, runtime: LoaderRuntime) -> None:
    cursor = runtime.cursor
    if runtime.config.program.defers:
        raise ValueError(
            "A DataLoader's worker has only a copy of a table that is being trained, whose vectors "
            "would never change. Iterate the loader directly, or pass num_workers=0."
        )
    if cursor.seed_fn and (cursor.drawn_seed is None or epochs > 1):
        raise ValueError(
            "DataLoader workers would each call seed_fn, and could disagree on the order. Use "
            "seed=, or call set_epoch() before each epoch."
        )
    if worker.id == 0:
        warnings.warn(
            "This loader is running in DataLoader workers, but its own threads are faster: iterate "
            "it directly.",
            PerformanceWarning,
            stacklevel=2,
        )


def _replay(lines: list[Any]) -> dict[tuple[str, int], WorkersPass]:
    """Passes can overlap, and can have one seed. A worker that signs again begins another."""
    passes: dict[tuple[str, int], WorkersPass] = {}
    turns: Counter[tuple[str, int]] = Counter()
    placement = _Placement(-1)
    for line in lines:
        match line:
            case ["placed", number, state, epochs]:
                placement = _Placement(number, state, epochs)
            case ["began", group, worker, number, epochs]:
                turns[group, worker] += 1
                if (key := (group, turns[group, worker])) not in passes:
                    placement = placement if placement.number >= number else _Placement(number)
                    workers = int(group.partition("/")[2])
                    passes[key] = WorkersPass(placement, placement.epochs, epochs, workers)
                    placement.epochs += epochs
            case ["finished", group, worker]:
                passes[group, turns[group, worker]].running -= 1
    return passes


def _group(worker: Any) -> str:
    """PyTorch adds the worker's number to the pass's seed."""
    return f"{worker.seed - worker.id}/{worker.num_workers}"


def _parent() -> int:
    parent = multiprocessing.parent_process()
    return (parent and parent.pid) or os.getpid()


@atexit.register
def _remove_files() -> None:
    with suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"merlin-loader-passes-{os.getpid()}-*"):
            path.unlink()
