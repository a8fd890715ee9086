"""What the ranks must agree on, and their exchange, which succeeds on all or raises on all."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from merlin.loader.arguments import check_integer
from merlin.loader.sharded.placement import Placement

_FAILED = -1

Result = TypeVar("Result")
Outgoing = Mapping[int, Tensor]
"""One kind of tensor, with a piece for some ranks. Only their first axes differ, on any rank."""


@dataclass(frozen=True, eq=False)
class Received:
    """A field's pieces, joined in the order of the ranks that sent them, and their lengths."""

    values: Tensor
    counts: list[int]


@dataclass(frozen=True, eq=False)
class Exchange:
    """The fields that this rank sends, and afterwards what it has received of each."""

    fields: list[Outgoing]
    received: list[Received]


class Ranks:
    """The processes of `group`: by default all of the job's, or this one alone if there is none."""

    def __init__(self, group: distributed.ProcessGroup | None) -> None:
        if not isinstance(group, distributed.ProcessGroup | None):
            raise TypeError(f"group must be a ProcessGroup that this rank is in, got {group!r}.")
        self._group = group  # None stays None, since a group cannot be pickled.
        found = group or distributed.group.WORLD
        self.rank, self.size = (found.rank(), found.size()) if found else (0, 1)
        self.needs_cuda = found is not None and found.name() == "nccl"
        # A group of gloo and NCCL has that name too, and PyTorch has no public way to tell.
        devices = found._device_types if found and self.needs_cuda and self.size > 1 else None
        self.sends_from_cpu = devices is None or torch.device("cpu") in devices

    def gather(self, operation: str, action: Callable[[], Result]) -> list[Result]:
        """What `action` returns on each rank."""
        try:
            result = action()
        except Exception as error:
            self._settle(operation, None, error)
            raise
        return self._settle(operation, result, None)

    @contextmanager
    def exchange(self, operation: str, width: int, device: torch.device) -> Iterator[Exchange]:
        """At the end of the block, send what it put in `fields`, all in one all-to-all.

        If the block fails, the other ranks raise at the end of theirs. `width` is the most fields
        of any operation, so that ranks which have come to different ones can still tell.
        """
        exchange = Exchange([], [])
        if self.size == 1:
            self._check_alone()
            yield exchange
            exchange.received.extend(Received(one[0], [len(one[0])]) for one in exchange.fields)
            return
        try:
            yield exchange
        except Exception as error:
            self._swap_headers(_FAILED, [[]] * self.size, width, device)
            self._settle(operation, None, error)
            raise
        exchange.received.extend(self._send(operation, exchange.fields, width, device))

    def _send(
        self, operation: str, fields: list[Outgoing], width: int, device: torch.device
    ) -> list[Received]:
        code = zlib.crc32(operation.encode())
        pieces = [[_as_bytes(f.get(rank)) for f in fields] for rank in range(self.size)]
        sizes = [[0 if piece is None else len(piece) for piece in row] for row in pieces]
        headers = self._swap_headers(code, sizes, width, device)
        if (headers[:, 0] != code).any():
            self._settle(operation, None, None)
        if not fields:
            return []

        incoming = headers[:, 1 : 1 + len(fields)]
        nothing = torch.empty(0, dtype=torch.uint8, device=device)
        sent = torch.cat([nothing, *(each for row in pieces for each in row if each is not None)])
        received = self._all_to_all(sent, list(map(sum, sizes)), incoming.sum(1).tolist())
        parts = torch.split(received, incoming.flatten().tolist())
        return [_join(parts[i :: len(fields)], field) for i, field in enumerate(fields)]

    def _swap_headers(
        self, code: int, sizes: list[list[int]], width: int, device: torch.device
    ) -> Tensor:
        """A row from each rank: its operation, then the bytes that it will send of each field."""
        headers = torch.tensor([[code, *row, *[0] * (width - len(row))] for row in sizes])
        return self._all_to_all(headers.to(device), [1] * self.size, [1] * self.size).cpu()

    def _all_to_all(self, values: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        received = values.new_empty((sum(incoming), *values.shape[1:]))
        distributed.all_to_all_single(received, values, incoming, outgoing, self._group)
        return received

    def _settle(self, operation: str, result: Any, error: Exception | None) -> list[Any]:
        """Every rank's result. Ranks with no `error` raise if another has one, or is elsewhere."""
        own = operation, result, None if error is None else f"{type(error).__name__}: {error}"
        reports = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(reports, own, self._group)
        for rank, (theirs, _, failure) in enumerate(reports if error is None else ()):
            if failure is not None:
                raise RuntimeError(f"Rank {rank} failed in {theirs}. {failure}")
            if theirs != operation:
                raise RuntimeError(
                    f"Rank {self.rank} is in {operation} while rank {rank} is in {theirs}. All "
                    "ranks must restore a ShardedEmbedding alike, and make the same calls to it in "
                    "the same order."
                )
        return [result for _, result, _ in reports]

    def _check_alone(self) -> None:
        if self._group is None and (size := Ranks(None).size) > 1:
            raise RuntimeError(
                f"These tables were made for one process, but the job now has {size}, whose "
                "copies would drift apart. Make the ShardedEmbedding after init_process_group."
            )


def count_shards(model_parallel_size: int | None, ranks: int) -> int:
    if model_parallel_size is None:
        return ranks
    shards = check_integer("model_parallel_size", model_parallel_size, 1)
    if ranks % shards:
        raise ValueError(
            f"model_parallel_size must divide the number of ranks, {ranks}; got {shards}."
        )
    return shards


def settings_of(placement: Placement) -> list[object]:
    """All that ranks can compare of their tables: a schedule is only known to be one."""
    settings: list[object] = [repr(placement.router)]  # It has a digest in place of the ids.
    for table in placement.tables.values():
        values = vars(table.optimizer).values() if table.optimizer else ()
        numbers = [None if callable(each) else float(each or 0) for each in values]
        settings.append((table.dim, table.seed, type(table.optimizer).__name__, numbers))
    return settings


def check_alike(built: list[tuple[Any, int]], shards: int) -> None:
    """Given each rank's arguments and the checksum of its initial values."""
    for rank, (arguments, _) in enumerate(built):
        if arguments != built[0][0]:
            raise ValueError(
                f"Ranks 0 and {rank} describe different tables. Give all ranks the same features, "
                "in the same order, and the same optimizer, model_parallel_size and seed."
            )
    fault = "their initial values differ. Seed the tables' initializers alike on all ranks."
    check_replicas([checksum for _, checksum in built], shards, fault)


def check_replicas(checksums: list[int], shards: int, fault: str) -> None:
    """Given each rank's checksum. Replicas that differ once never come together again."""
    for rank, checksum in enumerate(checksums):
        if checksum != checksums[rank % shards]:
            raise ValueError(f"Ranks {rank % shards} and {rank} hold the same rows, but {fault}")


def _as_bytes(piece: Tensor | None) -> Tensor | None:
    return None if piece is None or not len(piece) else piece.reshape(-1).view(torch.uint8)


def _join(parts: Sequence[Tensor], field: Outgoing) -> Received:
    model = next(iter(field.values()))
    row_bytes = model.element_size() * math.prod(model.shape[1:])
    counts = [part.numel() // row_bytes for part in parts]
    values = torch.cat(tuple(parts)).view(model.dtype)
    return Received(values.view(sum(counts), *model.shape[1:]), counts)
