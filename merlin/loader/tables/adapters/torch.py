"""Tables in PyTorch tensors and `nn.Embedding` modules. Lookups are part of autograd's graph."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader.arrays.libraries import TORCH, is_instance
from merlin.loader.kernels.memory import HostArray
from merlin.loader.tables.adapters.framework import FrameworkTable
from merlin.loader.tables.table import Bags, Table, describe


def adapt(source: Any) -> Table | None:
    if is_instance(source, "torch.nn", "EmbeddingBag"):
        raise TypeError("Pass an EmbeddingBag's .weight as the table, and its mode as combiner=.")
    if not (TORCH.owns(source) or is_instance(source, "torch.nn", "Embedding")):
        return None
    vectors = _TorchVectors(source)
    dtype = str(vectors.weight.dtype).removeprefix("torch.")
    return FrameworkTable(vectors, *describe(vectors.weight.shape, dtype), live=True)


@dataclass(frozen=True, eq=False)
class _TorchVectors:
    source: Any

    @property
    def weight(self) -> Any:
        """Asked for at each use, since a module can be moved or given another weight."""
        return self.source if TORCH.owns(self.source) else self.source.weight

    def read(self, rows: HostArray) -> Any:
        indices = TORCH.like(self.weight, rows)
        if TORCH.owns(self.source):
            return self.source.index_select(0, indices)
        return self.source(indices)

    def add(self, bags: Bags) -> Any:
        torch = sys.modules["torch"]
        table, rows, sparse = self.weight, bags.rows, getattr(self.source, "sparse", False)
        if table.dtype not in (torch.float32, torch.float64) or not self._only_gathers():
            if getattr(self.source, "scale_grad_by_freq", False):  # It has to see the repeats.
                wanted, rows = rows, np.arange(len(rows))
            else:
                wanted, rows = np.unique(rows, return_inverse=True)
            table, sparse = self.read(wanted), False
            wide = table.element_size() >= (8 if table.is_floating_point() else 4)
            table = table.double() if wide else table.float()
        weights = None if bags.weights is None else TORCH.like(table, bags.weights).to(table)
        return torch.nn.functional.embedding_bag(
            TORCH.like(table, rows),
            table,
            TORCH.like(table, bags.offsets),
            mode="sum",
            sparse=sparse,
            per_sample_weights=weights,
            include_last_offset=True,
        )

    def _only_gathers(self) -> bool:
        """Whether reading the weight gives the same values and gradients as a call would."""
        module = self.source
        return TORCH.owns(module) or (
            type(module) is sys.modules["torch.nn"].Embedding
            and module.padding_idx is None
            and module.max_norm is None
            and not (
                module.scale_grad_by_freq or module._forward_hooks or module._forward_pre_hooks
            )
        )
