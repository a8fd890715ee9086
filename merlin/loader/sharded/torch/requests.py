"""What a rank asks of a table's shards, and the arithmetic with which their owners answer."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from merlin.loader.kernels.update import update_rows
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.routing.partitions import Routes

Runs = tuple[Tensor, Tensor, Tensor]
"""Rows, weights and lengths, as in a `ShardRuns`."""


@dataclass(frozen=True, eq=False)
class ShardRuns:
    """One table's ids as *runs*: the ids of one bag that one shard holds.

    A vector travels for each run, so a shard sends nothing for the bags that it has no part in.
    The first three fields have a piece for each shard. The bags [0, 3, 5] [] [1] on two "mod"
    shards, with `sum`:

           rows  0 | 1 2 0
        weights  1 | 1 1 1
        lengths  1 | 2   1
           bags  0   0   2
    """

    rows: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    lengths: tuple[Tensor, ...]
    bags: Tensor

    @classmethod
    def of(cls, routes: Routes, device: torch.device) -> "ShardRuns":
        [counts], entries = routes.counts, [routes.rows, routes.weights, routes.bags]
        if routes.rows.ndim > 1:  # Unused capacity need not travel.
            used = np.arange(routes.rows.shape[-1]) < counts[:, None]
            entries = [buffer[0][used] for buffer in entries]
        rows, weights, bags = entries
        bounds = np.append(0, counts.cumsum())
        is_edge = np.empty(len(bags) + 1, bool)
        is_edge[1:-1] = bags[1:] != bags[:-1]
        is_edge[bounds] = True
        edges = np.flatnonzero(is_edge)
        runs = np.diff(np.searchsorted(edges, bounds))
        columns = (rows, counts), (weights, counts), (np.diff(edges).astype(np.int32), runs)
        rows, weights, lengths = (
            torch.split(torch.as_tensor(values, device=device), sizes.tolist())
            for values, sizes in columns
        )
        return cls(rows, weights, lengths, torch.as_tensor(bags[edges[:-1]], device=device))

    @classmethod
    def empty(cls, layout: Layout, device: torch.device) -> "ShardRuns":
        buffers = (np.empty(0, dtype) for dtype in (layout.row_dtype, np.int32, np.float32))
        rows, bags, weights = buffers
        return cls.of(Routes(rows, bags, weights, np.zeros((1, layout.shards), int), ()), device)


def add_up(vectors: Tensor, rows: Tensor, weights: Tensor, lengths: Tensor) -> Tensor:
    """The sum of `weights[i] * vectors[rows[i]]` over each run."""
    if not len(lengths):
        return vectors[:0]
    starts = lengths.cumsum(0) - lengths
    return torch.nn.functional.embedding_bag(
        rows.long(), vectors, starts, mode="sum", per_sample_weights=weights
    )


def update(
    arrays: list[Tensor], optimizer: Optimizer, step: int, runs: Runs, gradients: Tensor
) -> None:
    """Sum the runs' gradients by row, and update those rows of a shard's weights and slots."""
    if len(gradients):
        (_update_fused if gradients.is_cpu else _update)(arrays, optimizer, step, runs, gradients)


def _update_fused(
    arrays: list[Tensor], optimizer: Optimizer, step: int, runs: Runs, gradients: Tensor
) -> None:
    """The NumPy engine's kernel, which passes over each row once."""
    rows, weights, lengths = (tensor.contiguous().numpy() for tensor in runs)
    entries = rows, np.arange(len(lengths), dtype=np.int32).repeat(lengths), weights
    partition = entries, np.zeros(1, np.int64), np.array([len(rows)], np.int32)
    rule, constants = optimizer.formula(step)
    change = gradients.contiguous().numpy()[None], rule, tuple(map(float, constants))
    update_rows([array.numpy() for array in arrays], *partition, *change)


def sum_by_row(runs: Runs, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of the runs, and the gradient of each."""
    rows, weights, lengths = runs
    # Sorted, not scattered: atomic additions come in any order, and replicas would drift apart.
    rows, order = rows.sort(stable=True)
    touched, repeats = rows.long().unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    run_of_id = torch.repeat_interleave(lengths, output_size=len(rows))
    return touched, add_up(gradients, run_of_id[order], weights[order], repeats)


def _update(
    arrays: list[Tensor], optimizer: Optimizer, step: int, runs: Runs, gradients: Tensor
) -> None:
    touched, totals = sum_by_row(runs, gradients)
    old = [array.index_select(0, touched) for array in arrays]
    updated = optimizer.update(old, totals, step, xp=torch)
    for array, values in zip(arrays, updated, strict=True):
        array.index_copy_(0, touched, values)
