"""Keep the Parquet form of text files in a cache, so that they are converted once."""

import contextlib
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import fsspec
import pyarrow as pa
from tqdm import tqdm

from merlin.loader.io.atomic import build_once, cache_folder
from merlin.loader.io.text.cells import requested_type
from merlin.loader.io.text.options import TextOptions
from merlin.loader.io.text.passes import convert_files
from merlin.loader.io.text.source import Source

# Raise this whenever the same text would be converted differently.
_VERSION = 1
_NOTES = "_notes.json"
_QUIET_BYTES = 2**24


def convert_text(
    filesystem: fsspec.AbstractFileSystem,
    paths: Sequence[str],
    format: str,
    options: TextOptions,
    cache_dir: str | os.PathLike[str] | None,
) -> list[Path]:
    """Return a local Parquet file for each of `paths`, with types settled over all of them.

    What had to be assumed is a warning, on later calls too.
    """
    if format not in ("csv", "jsonl"):
        raise ValueError(f'format must be "csv" or "jsonl", not {format!r}.')
    sources = [Source(filesystem, path, options.encoding) for path in paths]
    identities = [source.identity() for source in sources]
    names = [f"{index:05}-{_safe_name(path)}.parquet" for index, path in enumerate(paths)]

    def build(folder: Path) -> None:
        folder.mkdir()
        size = sum(int(identity["size"]) for identity in identities)
        with _progress(paths, size) as advance, ThreadPoolExecutor(min(pa.cpu_count(), 8)) as pool:
            targets = [folder / name for name in names]
            notes = convert_files(sources, targets, format, options, advance, pool)
        for source, identity in zip(sources, identities, strict=True):
            if source.identity() != identity:
                raise ValueError(f"{source.path} changed while it was read. Try again.")
        (folder / _NOTES).write_text(json.dumps(notes))

    folder = cache_folder(cache_dir).absolute() / "text" / _key(identities, format, options)
    try:
        build_once(folder, build)
    except OSError as error:
        error.add_note(f"Text is converted into {folder.parent}; cache_dir= chooses another place.")
        raise
    for note in json.loads((folder / _NOTES).read_text()):
        warnings.warn(note, stacklevel=2)
    return [folder / name for name in names]


def _key(identities: list[dict[str, str]], format: str, options: TextOptions) -> str:
    dtypes = {name: str(requested_type(dtype)) for name, dtype in options.dtypes.items()}
    settings = vars(options) | {"dtypes": dtypes, "list_sep": dict(options.list_sep)}
    description = json.dumps([_VERSION, identities, format, settings], sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()[:32]


def _safe_name(path: str) -> str:
    return re.sub(r"[^-.\w]", "_", PurePosixPath(path).name, flags=re.ASCII)[:100]


@contextlib.contextmanager
def _progress(paths: Sequence[str], total: int) -> Iterator[Callable[[int], None]]:
    name = PurePosixPath(paths[0]).name if len(paths) == 1 else f"{len(paths)} files"
    quiet = total < _QUIET_BYTES
    with tqdm(
        desc=f"Converting {name}", total=total, unit="B", unit_scale=True, disable=quiet
    ) as bar:

        def advance(count: int) -> None:
            if count and bar.n == bar.total:
                bar.set_description(f"Widening the types of {name}", refresh=False)
                bar.reset()
            bar.update(count)

        yield advance
