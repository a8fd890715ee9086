"""The stored form of a loader's position. docs/checkpoints.md describes it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from merlin.loader.pipeline.cursor import Cursor
from merlin.loader.pipeline.job import Job
from merlin.loader.plan.epoch import Plan, Stage

VERSION = 1


def save(job: Job, cursor: Cursor, fingerprint: str) -> dict[str, Any]:
    stages = list(cursor.earlier)
    if cursor.step:
        stages.append(Stage(job.world_size, job.batch_size, cursor.step))
    state = {
        "version": VERSION,
        **_must_match(job.plan, cursor, fingerprint),
        "window_rows": job.plan.window_rows,
        "parts_per_chunk": job.plan.parts_per_chunk,
        "epoch": cursor.epoch,
        "drawn_seed": cursor.drawn_seed,
        "stages": [list(stage) for stage in stages],
    }
    return state | {"checksum": _checksum(state)}


def restore(state: Any, job: Job, cursor: Cursor, fingerprint: str) -> Plan:
    """Move `cursor` to `state` and return the plan to go on with. A bad state changes nothing."""
    state = _checked(state)
    for name, ours in _must_match(job.plan, cursor, fingerprint).items():
        if state[name] != ours:
            raise ValueError(_mismatch(name, state[name], ours))
    stages = [Stage(*stage) for stage in state["stages"]]
    cursor.move_to(state["epoch"])
    if stages and stages[-1][:2] == (job.world_size, job.batch_size):
        cursor.step = stages.pop().steps
    cursor.earlier, cursor.drawn_seed = tuple(stages), state["drawn_seed"]
    return replace(
        job.plan, window_rows=state["window_rows"], parts_per_chunk=state["parts_per_chunk"]
    )


def _must_match(plan: Plan, cursor: Cursor, fingerprint: str) -> dict[str, Any]:
    return {
        "fingerprint": fingerprint,
        "seed": None if cursor.seed_fn else cursor.seed,
        "shuffle": plan.shuffle,
        "drop_last": plan.drop_last,
    }


def _mismatch(name: str, saved: Any, ours: Any) -> str:
    if name == "fingerprint":
        return (
            "This state was saved from other data: the files, their row groups, the filters or "
            "the split differ. Use the same data, or start an epoch afresh with set_epoch()."
        )
    saved, ours = ("seed_fn" if value is None else f"{name}={value}" for value in (saved, ours))
    return f"This state was saved with {saved}, but the loader has {ours}. Build it the same way."


def _checked(stored: Any) -> dict[str, Any]:
    """`stored` as plain JSON values, provided that it is a whole state of this version."""
    try:
        state = json.loads(json.dumps(stored, default=_plain))
    except (TypeError, ValueError):
        state = None
    if not isinstance(state, dict) or not isinstance(state.get("version"), int):
        raise ValueError("This is not a loader's state, or it is damaged: it has no version.")
    if state["version"] > VERSION:
        raise ValueError(
            f"This state has format version {state['version']}, and this release reads version "
            f"{VERSION}. It comes from a newer release: upgrade merlin-loader."
        )
    fields = {name: value for name, value in state.items() if name != "checksum"}
    if state.get("checksum") != _checksum(fields):
        raise ValueError(
            "This state is damaged or was edited: its checksum does not match. Use an earlier "
            "checkpoint, or start an epoch afresh with set_epoch()."
        )
    return state


def _plain(value: Any) -> Any:
    """Some checkpoint libraries give numbers back as arrays, and dicts as other mappings."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _checksum(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
