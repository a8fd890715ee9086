"""The exchange between ranks. It succeeds on all of them or raises on all of them."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Result = TypeVar("Result")
Field = Mapping[int, Tensor]
"""One kind of tensor, with a piece for some ranks. Only their first axes differ, on any rank."""


@dataclass(frozen=True, eq=False)
class Received:
    """A field's pieces, joined in the order of the ranks that sent them, and their lengths."""

    values: Tensor
    counts: list[int]


class Ranks:
    """The processes of `group`: by default all of the job's, or this one alone if there is none."""

    def __init__(self, group: distributed.ProcessGroup | None) -> None:
        if not isinstance(group, distributed.ProcessGroup | None):
            raise TypeError(f"group must be a ProcessGroup that this rank is in, got {group!r}.")
        self._group = group  # None stays None, since a group cannot be pickled.
        found = group or distributed.group.WORLD
        self.rank, self.size = (found.rank(), found.size()) if found else (0, 1)
        self.needs_cuda = found is not None and found.name() == "nccl"

    def gather(self, operation: str, action: Callable[[], Result]) -> list[Result]:
        """What `action` returns on each rank."""
        result, error = _attempt(action)
        return self._settle(operation, result, error)

    def exchange(
        self, operation: str, prepare: Callable[[], list[Field]], width: int, device: torch.device
    ) -> list[Received]:
        """Send the fields that `prepare` returns, all in one all-to-all.

        A header goes first, with the operation, whether `prepare` failed, and the size of each
        piece. It always has room for `width` fields, so that ranks which have come to different
        operations can still tell each other.
        """
        if self.size == 1:
            self._check_alone()
            return [Received(field[0], [len(field[0])]) for field in prepare()]
        fields, error = _attempt(prepare)
        code = zlib.crc32(operation.encode()) if error is None else -1
        pieces = [[_as_bytes(f.get(rank)) for f in fields or ()] for rank in range(self.size)]
        sizes = [[0 if piece is None else len(piece) for piece in row] for row in pieces]
        header = torch.tensor([[code, *row, *[0] * (width - len(row))] for row in sizes])
        header = self._all_to_all(header.to(device), [1] * self.size, [1] * self.size).cpu()
        if error is not None or (header[:, 0] != code).any():
            self._settle(operation, None, error)
        if not fields:
            return []

        incoming = header[:, 1 : 1 + len(fields)]
        nothing = torch.empty(0, dtype=torch.uint8, device=device)
        sent = torch.cat([nothing, *(each for row in pieces for each in row if each is not None)])
        received = self._all_to_all(sent, list(map(sum, sizes)), incoming.sum(1).tolist())
        parts = torch.split(received, incoming.flatten().tolist())
        return [_join(parts[i :: len(fields)], field) for i, field in enumerate(fields)]

    def _all_to_all(self, values: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        received = values.new_empty((sum(incoming), *values.shape[1:]))
        distributed.all_to_all_single(received, values, incoming, outgoing, self._group)
        return received

    def _settle(self, operation: str, result: Any, error: Exception | None) -> list[Any]:
        """Every rank's result, unless one of them failed or is at another operation."""
        own = operation, result, None if error is None else f"{type(error).__name__}: {error}"
        reports = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(reports, own, self._group)
        if error is not None:
            raise error
        for rank, (theirs, _, failure) in enumerate(reports):
            if failure is not None:
                raise RuntimeError(f"Rank {rank} failed in {theirs}. {failure}")
            if theirs != operation:
                raise RuntimeError(
                    f"Rank {self.rank} is in {operation} while rank {rank} is in {theirs}. All "
                    "ranks must make the same calls to a ShardedEmbedding, in the same order."
                )
        return [result for _, result, _ in reports]

    def _check_alone(self) -> None:
        if self._group is None and (size := Ranks(None).size) > 1:
            raise RuntimeError(
                f"These tables were made for one process, but the job now has {size}, whose "
                "copies would drift apart. Make the ShardedEmbedding after init_process_group."
            )


def _attempt(action: Callable[[], Result]) -> tuple[Result | None, Exception | None]:
    try:
        return action(), None
    except Exception as error:
        return None, error


def _as_bytes(piece: Tensor | None) -> Tensor | None:
    return None if piece is None or not len(piece) else piece.reshape(-1).view(torch.uint8)


def _join(parts: Sequence[Tensor], field: Field) -> Received:
    model = next(iter(field.values()))
    row_bytes = model.element_size() * math.prod(model.shape[1:])
    counts = [part.numel() // row_bytes for part in parts]
    values = torch.cat(tuple(parts)).view(model.dtype)
    return Received(values.view(sum(counts), *model.shape[1:]), counts)
