"""What in a data set's layout will hurt shuffling, memory or speed."""

from collections.abc import Iterator
from itertools import pairwise

from tqdm import tqdm

from merlin.loader.arguments import DEFAULT_BUFFER_SIZE, parse_bytes
from merlin.loader.arrow.sizes import spread
from merlin.loader.dataset.dataset import Dataset, contents_of
from merlin.loader.sources.source import Source

_BUFFER_BYTES = parse_bytes("buffer_size", DEFAULT_BUFFER_SIZE)
_FEWEST_MIXED = 4
_MANY_GROUPS = 32
_SMALL_ROWS, _SMALL_BYTES = 4096, 2**20


def advice(dataset: Dataset, row_bytes: int) -> Iterator[str]:
    source = contents_of(dataset).source
    sizes = [rows for rows in source.group_rows if rows]
    largest, mean = max(sizes, default=0), dataset.num_rows // max(1, len(sizes))
    fits = dataset.num_rows * row_bytes <= _BUFFER_BYTES
    if not fits and largest * row_bytes * _FEWEST_MIXED > _BUFFER_BYTES:
        yield (
            f"The largest row group has {counted(largest, 'row')}, about "
            f"{size_text(largest * row_bytes)} once decoded. To mix such groups within its "
            f"buffer_size ({DEFAULT_BUFFER_SIZE} by default), a shuffling loader reads them in "
            "parts, which is slower. "
            "`merlin-loader convert SRC DST` writes smaller ones."
        )
    if len(sizes) >= _MANY_GROUPS and mean < _SMALL_ROWS and mean * row_bytes < _SMALL_BYTES:
        yield (
            f"Row groups average only {counted(mean, 'row')}, so starting each read takes much of "
            "the time. `merlin-loader convert SRC DST` joins them."
        )
    names = dataset.schema.column_names
    if not fits and (ordered := [name for name in names[:200] if _is_ordered(source, name)]):
        yield (
            f"The rows are sorted or grouped by {', '.join(map(repr, ordered[:5]))}, and do not "
            "all fit the default buffer_size, so a shuffled batch draws on only some ranges of "
            "them. `merlin-loader convert --shuffle SRC DST` mixes all the rows once."
        )
    for name in names:
        if absence := source.fields[name].absence:
            yield f"No loader can read column {name!r}: {absence}. Leave it out with --columns."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: float) -> str:
    return str(tqdm.format_sizeof(size, "B")) if size >= 1000 else f"{size:.0f}B"


def _is_ordered(source: Source, name: str) -> bool:
    """Whether the ranges of a sample of groups differ, and most do not overlap their neighbours."""
    filled = [group for group, rows in enumerate(source.group_rows) if rows]
    if source.fields[name].absence or len(source.fields[name].shape) > 1:
        return False
    found = [source.bounds(filled[position], name) for position in spread(len(filled), 8)]
    ranges = sorted((bounds.low, bounds.high) for bounds in found if bounds)
    apart = sum(high <= low for (_, high), (low, _) in pairwise(ranges))
    return len(set(ranges)) > 1 and 2 * apart > len(ranges) - 1
