"""The gradients that a rank sends in a step, and whether they have overflowed.

They travel in `step` and not in `backward`, so that a rank whose loss leaves a table out keeps
nobody waiting, and nothing interleaves with the dense part's all-reduce.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from merlin.loader.sharded.placement import PlacedTable
from merlin.loader.sharded.torch.requests import ShardRuns

Pending = list[tuple[ShardRuns, Tensor]]
"""A table's lookups since the last step, each with the gradient of its runs."""


def by_shard(table: PlacedTable, pending: Pending, device: torch.device) -> list[Sequence[Tensor]]:
    """The runs' rows, weights, lengths and gradients, each with a piece for each shard."""
    if not pending:
        nothing = torch.empty(0, table.dim, dtype=torch.float32, device=device)
        pending = [(ShardRuns.empty(table.layout, device), nothing)]
    lookups = [
        (runs.rows, runs.weights, runs.lengths, torch.split(gradient, [*map(len, runs.lengths)]))
        for runs, gradient in pending
    ]
    if len(lookups) == 1:
        return list(lookups[0])
    return [[*map(torch.cat, zip(*field, strict=True))] for field in zip(*lookups, strict=True)]


def is_finite(values: Tensor) -> Tensor:
    """Whether all are, without waiting for the device. A NaN reaches both extremes."""
    return torch.stack(values.aminmax() if values.numel() else [values.sum()]).isfinite().all()


class OverflowReport:
    """Stands for the tables as an optimizer with one gradient, which is all that a scaler reads.

    A scaler knows an optimizer by its identity, so the tables keep one of these.
    """

    param_groups: list[dict[str, list[Tensor]]]

    def send(self, scaler: torch.amp.GradScaler, overflowed: bool, device: torch.device) -> None:
        """Have the scaler's next `update` lower the scale if the gradients have `overflowed`."""
        parameter = torch.zeros(1, dtype=torch.float32, device=device)
        # Scaling also starts the scaler, on a rank that has had no loss yet.
        parameter.grad = scaler.scale(parameter + (math.inf if overflowed else 0))
        self.param_groups = [{"params": [parameter]}]
        scaler.unscale_(self)  # type: ignore[arg-type]
