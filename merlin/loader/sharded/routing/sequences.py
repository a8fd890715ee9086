"""Which part of a list stays in a feature that has a `max_sequence_length`."""

from typing import NamedTuple

import numpy as np

from merlin.loader.columns.reshape import valid_spans
from merlin.loader.kernels.memory import HostArray


class Cut(NamedTuple):
    """A `FeatureConfig`'s `keep` and `count_padding`."""

    keep: str | None
    counts_padding: bool


def too_long(length: int) -> str:
    return (
        f"a list has more than max_sequence_length={length} items. Say which stay, with "
        "FeatureConfig(keep='last') for the newest of a history, or keep='first'."
    )


def first_kept(
    levels: list[HostArray], is_id: HostArray, length: int, keep: str | None, skips_padding: bool
) -> HostArray:
    """For each sample, where the `length` items that stay begin in its list.

    A list moves only as far as it must, so padding on the left stays there while there is room.
    """
    starts, (firsts, stops) = levels[0][:-1], valid_spans(levels, is_id)
    excess: HostArray = np.maximum(stops - starts - length, 0)
    padding = firsts - starts if skips_padding else 0
    if keep is None and (excess > padding).any():
        raise ValueError(too_long(length))
    return excess if keep == "last" else np.minimum(excess, padding)
