"""Where a loader stands in its data, and the stored form of that (see docs/formats.md)."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from merlin.loader.arguments import check_integer
from merlin.loader.dataset.contents import Fingerprint
from merlin.loader.pipeline.config import LoaderConfig
from merlin.loader.plan import Plan, Stage, derive_key

VERSION, _FIXED_VERSION = 3, 2
"""Version 2 cuts large groups into runs, and knows the data by its values too. A loader that was
given a state of version 1 keeps to that. Only a loader with `max_tokens` saves version 3, which
also knows the data by its lists' lengths.

All have the same keys, since `torch.distributed.checkpoint` wants all those of a new loader's.
"""


@dataclass
class Cursor:
    """Counts the batches that were handed over, never those that were prepared."""

    seed: int
    seed_fn: Callable[[], int] | None
    epoch: int = 0
    drawn_seed: int | None = None  # What `seed_fn` gave for this epoch.
    earlier: tuple[Stage, ...] = ()  # This epoch's steps on other topologies.
    step: int = 0  # Steps since then.
    placed: bool = True  # No batch has been handed over since the position was set.

    def move_to(self, epoch: int) -> None:
        """Go to the start of `epoch`."""
        if epoch != self.epoch:
            self.epoch, self.drawn_seed = epoch, None
        self.earlier, self.step, self.placed = (), 0, True

    @property
    def within_epoch(self) -> bool:
        return bool(self.step or self.earlier)

    def key(self) -> int:
        """What this epoch's order is derived from."""
        if self.seed_fn is None:
            return derive_key(self.seed, self.epoch)
        if self.drawn_seed is None:
            self.drawn_seed = check_integer("The result of seed_fn", self.seed_fn(), -(2**63))
        return derive_key(self.drawn_seed, self.epoch)


def save_state(config: LoaderConfig, cursor: Cursor, fingerprint: Fingerprint) -> dict[str, Any]:
    version = VERSION if config.budget else _FIXED_VERSION if config.plan.cuts_groups else 1
    stages = list(cursor.earlier)
    if cursor.step:
        stages.append(config.plan.stage(config.world_size, config.batch_size, cursor.step))
    state = {
        "version": version,
        "fingerprint": _name_of_data(fingerprint, version) + _name_of_lengths(config),
        **_must_match(config.plan, cursor),
        "window_rows": config.plan.window_rows,
        "parts_per_chunk": config.plan.parts_per_chunk,
        "epoch": cursor.epoch,
        "drawn_seed": cursor.drawn_seed,
        "stages": [list(stage if stage.tokens else stage[:3]) for stage in stages],
    }
    return state | {"checksum": _checksum(state)}


def restore_state(
    state: Any, config: LoaderConfig, cursor: Cursor, fingerprint: Fingerprint
) -> Plan:
    """Move `cursor` to `state` and return the plan to go on with. A bad state changes nothing."""
    state = _checked(state)
    _check_data(state, fingerprint)
    for name, ours in _must_match(config.plan, cursor).items():
        if state[name] != ours:
            raise ValueError(_mismatch(name, state[name], ours))
    stages = [Stage(*stage) for stage in state["stages"]]
    if stages:
        _check_budget(state, stages, config)
    cursor.move_to(state["epoch"])
    now = config.plan.stage(config.world_size, config.batch_size, 0)
    if stages and stages[-1]._replace(steps=0) == now:
        cursor.step = stages.pop().steps
    cursor.earlier, cursor.drawn_seed = tuple(stages), state["drawn_seed"]
    return replace(
        config.plan,
        window_rows=state["window_rows"],
        parts_per_chunk=state["parts_per_chunk"],
        cuts_groups=state["version"] > 1 or bool(config.budget),
    )


def _name_of_data(fingerprint: Fingerprint, version: int) -> str:
    return fingerprint() if version == 1 else f"{fingerprint()}-{fingerprint.of_values}"


def _name_of_lengths(config: LoaderConfig) -> str:
    return f"+{config.budget.checksum:08x}" if config.budget else ""


def _check_budget(state: dict[str, Any], stages: list[Stage], config: LoaderConfig) -> None:
    """Within an epoch, the lengths say which rows have been seen. The budget itself may change."""
    if "".join(state["fingerprint"].partition("+")[1:]) == _name_of_lengths(config):
        return
    problem = "with max_tokens for lists of other lengths: another column, or one cut otherwise"
    if not (config.budget and stages[0].tokens):
        problem = "without max_tokens" if config.budget else "with max_tokens"
    raise ValueError(
        f"This state was saved within an epoch, {problem}. Build the loader the same way, or "
        "start an epoch afresh with set_epoch()."
    )


def _check_data(state: dict[str, Any], fingerprint: Fingerprint) -> None:
    saved, version = state["fingerprint"].partition("+")[0], state["version"]
    if saved == _name_of_data(fingerprint, version) or (
        version == 1 and saved == fingerprint.former()
    ):
        return
    raise ValueError(
        "This state was saved from other data: the files, their row groups, their values, the "
        "filters or the split differ. Use the same data, or start an epoch afresh with set_epoch()."
    )


def _must_match(plan: Plan, cursor: Cursor) -> dict[str, Any]:
    return {
        "seed": None if cursor.seed_fn else cursor.seed,
        "shuffle": plan.shuffle,
        "drop_last": plan.drop_last,
    }


def _mismatch(name: str, saved: Any, ours: Any) -> str:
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
            f"This state has format version {state['version']}, and this release reads up to "
            f"version {VERSION}. It comes from a newer release: upgrade merlin-loader."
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
