"""Finds ranks that divide an epoch in different ways, which loses some rows and repeats others.

Each rank leaves a note in its process group's store when it begins or finishes an epoch, and reads
those of its two neighbours. Nobody waits, so a neighbour may be ahead or behind, and may have used
a loader by itself. Only notes that none of this explains are an error.
"""

import hashlib
import json
import os
import traceback
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.pipeline.environment import torch_distributed
from merlin.loader.pipeline.position import Cursor

_REMEMBERED = 64
_REMEDIES = {
    "data": "Give every rank the same data, which the loader divides, or pass global_size=1.",
    "seed": "Give every rank the same seed, without its rank added, or a seed_fn that agrees.",
    "the length of runs": "Give every rank the same columns and buffer_size, and the same state.",
    "epoch": "Restore every rank, and call set_epoch() with the same epoch on all of them.",
}

_made: Counter[str] = Counter()  # The loaders that each place in the program has made.
_finished: dict[str, bool] = {}  # For the epochs that this process began last, by their digests.


class Agreement:
    """For one loader. Its counterparts on other ranks are those made by the same calls."""

    def __init__(self, fingerprint: Callable[[], str]) -> None:
        stack = traceback.walk_stack(None)
        place = _digest([(frame.f_code.co_name, line) for frame, line in stack])
        _made[place] += 1
        self._name = f"{place}-{_made[place]}"
        self._fingerprint, self._process = fingerprint, os.getpid()

    @classmethod
    def of(cls, size: int, rank: int, fingerprint: Callable[[], str]) -> "Agreement | None":
        """None unless the loader's ranks are those of the process group."""
        group = torch_distributed()
        is_ours = size > 1 and group and (group.get_world_size(), group.get_rank()) == (size, rank)
        return cls(fingerprint) if is_ours else None

    def check(self, config: LoaderConfig, cursor: Cursor, *, finished: bool) -> None:
        if self._process != os.getpid() or not torch_distributed():
            return  # A fork must not use its parent's connection.
        ours = self._describe(config, cursor)
        _finished.pop(digest := _digest(ours), None)
        _finished[digest] = finished
        if len(_finished) > _REMEMBERED:
            del _finished[next(iter(_finished))]
        for rank, (theirs, seen) in self._exchange(config, [ours, _finished]).items():
            are_strangers = digest not in seen and _digest(theirs) not in _finished
            was_left = finished and seen.get(digest) is False and theirs != ours
            if are_strangers or was_left:
                name = next(name for name in ours if ours[name] != theirs[name])
                raise ValueError(
                    f"The ranks disagree on {name}, so they lose some rows and repeat others: rank "
                    f"{config.rank} has {ours[name]}, and rank {rank} has {theirs[name]}. "
                    + _REMEDIES.get(name, f"Give every rank the same {name}.")
                )

    @cached_property
    def _data(self) -> str:
        return self._fingerprint()

    def _describe(self, config: LoaderConfig, cursor: Cursor) -> dict[str, Any]:
        """All that decides a rank's share."""
        shuffle, budget = config.plan.shuffle, config.budget
        seed = cursor.drawn_seed if cursor.seed_fn else cursor.seed
        return {
            "data": self._data,
            "batch_size": config.batch_size,
            "shuffle": shuffle,
            "drop_last": config.plan.drop_last,
            "the length of runs": config.plan.run_rows,
            "max_tokens": budget and [budget.tokens, budget.checksum],
            # Ranks with a budget divide the same windows among them.
            "buffer_size": budget and shuffle and config.plan.window_rows,
            "epoch": cursor.epoch if shuffle else None,
            "seed": seed if shuffle else None,
        }

    def _exchange(self, config: LoaderConfig, note: Any) -> dict[int, Any]:
        size, rank = config.world_size, config.rank
        neighbours = {(rank - 1) % size, (rank + 1) % size}
        try:
            folder = f"{_folder_of_run(size, rank)}/{self._name}"
            (store := _store()).set(f"{folder}/{rank}", json.dumps(note))
            written = [each for each in neighbours if store.check([f"{folder}/{each}"])]
            return {each: json.loads(store.get(f"{folder}/{each}")) for each in written}
        except RuntimeError:  # The rank that held the store has ended.
            return {}


def _store() -> Any:
    return torch_distributed().distributed_c10d._get_default_store()


@cache
def _folder_of_run(size: int, rank: int) -> str:
    """torchrun's store outlives the ranks that it restarts, with their notes."""
    folder = f"merlin-loader/{size}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    return f"{folder}/{_store().add(f'{folder}/runs/{rank}', 1)}"


def _digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]
