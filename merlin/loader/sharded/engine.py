"""What works on the tables of any engine: finding their router, and sizing its buffers."""

import math
import warnings
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple, Protocol

from merlin.loader.arguments import check_integer
from merlin.loader.errors import SkippedStepWarning
from merlin.loader.sharded.placement import Placement
from merlin.loader.sharded.routing.router import Router

_MULTIPLE = 8
_LONG_RUN = 100


class Engine(Protocol):
    """Any engine's sharded tables."""

    _placement: Placement


def router_of(sharded: Engine) -> Router:
    if not hasattr(sharded, "_placement"):
        raise TypeError(f"Expected a ShardedEmbedding, got {type(sharded).__name__}.")
    return sharded._placement.router


class SkippedRun(NamedTuple):
    """How many updates in a row have been skipped. They all had the same `step`."""

    step: int = -1
    length: int = 0
    unexpected: int = 0  # Of all runs so far. A scaler's overflows are expected.
    is_first: bool = False

    def after(self, step: int, expected: bool = False) -> "SkippedRun":
        """With one more skipped update."""
        length = self.length + 1 if step == self.step else 1
        is_first = not expected and not self.unexpected
        return SkippedRun(step, length, self.unexpected + (not expected), is_first)

    def report(self) -> None:
        """Warn of the first skipped update, and raise if the run is long."""
        if self.length % _LONG_RUN == 0:
            raise FloatingPointError(
                f"The gradients of the sharded tables were NaN or infinite {self.length} times in "
                f"a row, so the tables have learned nothing since step {self.step}. Look for NaNs "
                "in the inputs and in the dense weights, or lower the learning rates."
            )
        if self.is_first:
            warnings.warn(
                "A gradient of the sharded tables is NaN or infinite, so this step leaves them as "
                f"they are. skipped_steps counts such steps. {_LONG_RUN} in a row are an error.",
                SkippedStepWarning,
                stacklevel=3,
            )


def recommend_max_ids(
    sharded: Engine, batches: Iterable[Any], *, limit: int = 100, headroom: float = 1.25
) -> dict[str, int]:
    """Find a `max_ids_per_partition` for each table, from a sample of batches.

    The answer holds for the batch size, shard count and layouts that it was measured with.

    Args:
        sharded: the tables, on any engine.
        batches: inputs for the tables, or a loader.
        limit: the most batches to read.
        headroom: multiplies the largest partition found, which is then rounded up.

    Examples:
        >>> from merlin.loader import sharded
        >>> watched = sharded.FeatureConfig("watched", sharded.TableConfig("video", 100, 4))
        >>> batches = [{"watched": [[3, 7], [1]]}, {"watched": [list(range(30)), []]}]
        >>> sharded.recommend_max_ids(sharded.ShardedEmbedding([watched]), batches)
        {'video': 40}
    """
    if not headroom >= 1:
        raise ValueError(f"headroom must be at least 1, got {headroom!r}.")
    needs = [
        router_of(sharded).largest_partitions(one[0] if isinstance(one, tuple) else one)
        for one in islice(batches, check_integer("limit", limit, 1))
    ]
    if not needs:
        raise ValueError("recommend_max_ids needs at least one batch.")
    largest = {name: max(1, *(need[name] for need in needs)) for name in needs[0]}
    return {name: math.ceil(n * headroom / _MULTIPLE) * _MULTIPLE for name, n in largest.items()}
