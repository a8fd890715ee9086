"""What makes a rank's shard a `torch.nn.Module`: its parameter, its device and its saved state."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from merlin.loader.errors import UsageWarning
from merlin.loader.sharded.torch.group import ShardGroup
from merlin.loader.sharded.torch.shard import UnsavableKey
from merlin.loader.sharded.torch.training import Training

_ANCHOR = "anchor"


class ShardModule(torch.nn.Module):
    """Its one parameter is the anchor, which tables without an optimizer do not have."""

    def __init__(self, group: ShardGroup, file_per_rank: bool) -> None:
        super().__init__()
        self._adopt(group, file_per_rank)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that this rank has accumulated since the last step.

        Args:
            set_to_none: has no effect, since no gradient is kept.
        """
        self._training.drop()

    def get_extra_state(self) -> dict[str, Any]:
        state = {"steps": self._training.steps, self._key("arrays"): self._group.shard.state()}
        return state | ({"ids": ids} if (ids := self._placement.id_digests) else {})

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        self._placement.check_ids(state.get("ids", {}), "The state_dict", "save and load")
        self._group.shard.restore(state.get("arrays", {}))
        self.zero_grad()
        self._training.steps = self._group.restored_to = state["steps"]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {self._key("_group"): self._group} | state  # First, so that little is written.

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {str(key): value for key, value in state.items()}
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_training" not in state:
            self._migrate(vars(self))
        self._group.restored_to = self._training.steps

    def _adopt(self, group: ShardGroup, file_per_rank: bool) -> None:
        self._group, self._placement, self._training = group, group.placement, Training(group)
        self._file_per_rank = file_per_rank
        if any(table.optimizer for table in group.placement.tables.values()):
            self.register_parameter(_ANCHOR, self._training.anchor)

    def _migrate(self, old: dict[str, Any]) -> None:
        """From a pickle of version 0.1, which had no anchor."""
        self._adopt(ShardGroup(old["_placement"], old.pop("_ranks"), old.pop("_shard")), False)
        training = self._training
        training.steps, training.skipped_steps = old.pop("steps"), old.pop("skipped_steps", 0)
        training.anchor.requires_grad_(old.pop("_requires_grad"))
        training.adopt(old.pop("_pending"))

    def _key(self, name: str) -> str:
        return UnsavableKey(name) if self._group.lacks_rows and not self._file_per_rank else name

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # torch.distributed.checkpoint wants a key for every parameter, but looks for nothing in a
        # file if that holds an empty dict. So it also reads what was saved without an anchor.
        if prefix + _ANCHOR in destination:
            destination[prefix + _ANCHOR] = {}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        state_dict.pop(prefix + _ANCHOR, None)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if prefix + _ANCHOR in (missing_keys := rest[2]):
            missing_keys.remove(prefix + _ANCHOR)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `to` and `cuda` to their device. The tables stay float32."""
        moved = fn(torch.empty(0, dtype=torch.float32, device=self._group.shard.device))
        if moved.dtype != torch.float32:
            warnings.warn(
                f"Sharded tables and their activations stay float32, and do not become "
                f"{moved.dtype}. Cast the activations, or use torch.autocast.",
                UsageWarning,
                stacklevel=3,
            )
        if moved.device != self._group.shard.device:
            self.zero_grad()
            self._group.shard.move(moved.device)
            super()._apply(lambda anchor: anchor.to(moved.device))  # type: ignore[no-untyped-call]
            self._training.anchor = getattr(self, _ANCHOR, self._training.anchor)
        return self
