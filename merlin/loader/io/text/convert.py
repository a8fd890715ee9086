"""Convert text files to Parquet, once."""

import os
from collections.abc import Sequence
from pathlib import Path

import fsspec

from merlin.loader.io.text.options import TextOptions


def convert_text(
    filesystem: fsspec.AbstractFileSystem,
    paths: Sequence[str],
    format: str,
    options: TextOptions,
    cache_dir: str | os.PathLike[str] | None,
) -> list[Path]:
    """Return a local Parquet file for each of `paths`, with types settled over all of them."""
    raise NotImplementedError
