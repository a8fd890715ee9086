"""Where a data set may be written: not over its source or anything but Parquet, nor in a table."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from merlin.loader.storage.atomic import finish_swap
from merlin.loader.storage.formats import PARQUET
from merlin.loader.storage.manifest import seal_data
from merlin.loader.storage.table_logs import table_around
from merlin.loader.storage.urls import without_secrets

# Fewer than a reader passes over, which include the user's own README or `_labels.csv`.
_BOOKKEEPING = re.compile(
    r"_SUCCESS|_(common_)?metadata(\.json)?|_(started|committed)_\w+|_file_list\.txt|\.DS_Store"
    r"|schema\.(json|pbtxt)|.*\.crc|.*_\$folder\$"
)


@dataclass(frozen=True)
class OutputPath:
    path: Path
    is_file: bool
    overwrite: bool
    sources: Sequence[str]

    @classmethod
    def of(cls, location: str | os.PathLike[str], overwrite: bool, sources: Iterable[str]) -> Self:
        """`sources` are files, folders, globs or URLs."""
        text = os.fspath(location)
        if not text or "://" in text:
            raise ValueError(
                f"The destination must be a local path, got {without_secrets(text)!r}. Upload the "
                "result afterwards."
            )
        path = _real(text)
        is_file = text.lower().endswith(PARQUET.suffixes) and not path.is_dir()
        return cls(path, is_file, overwrite, local_places(sources))

    def check(self) -> None:
        for source in self.sources:
            self._check_apart(source)
        finish_swap(path := self.path)
        if table := table_around((path.parent if self.is_file else path).as_posix()):
            raise ValueError(
                f"{path} would be part of the table {table}, whose log decides which files hold "
                "its rows. Choose a path outside it."
            )
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        if not self.overwrite:
            raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
        for file in path.rglob("*") if path.is_dir() else []:
            is_side = _BOOKKEEPING.fullmatch(file.name) or file.parent.name == ".merlin"
            if not (is_side or file.is_dir() or file.suffix in PARQUET.suffixes):
                raise FileExistsError(
                    f"overwrite=True replaces only Parquet data, and {path} also holds {file}. "
                    "Choose another path, or remove that one yourself."
                )
        if not (path.is_dir() or (self.is_file and path.is_file())):
            raise FileExistsError(f"{path} is neither a folder nor a Parquet file. Choose another.")

    def seal(self, draft: Path) -> None:
        """One file needs no manifest: its footer says that it is whole."""
        if not self.is_file:
            seal_data(draft)

    def _check_apart(self, source: str) -> None:
        real = Path(source)
        if real.is_relative_to(self.path):
            raise ValueError(
                f"Writing {self.path} would replace the source {source}. Choose another path."
            )
        places = [self.path, *self.path.parents]
        if real in places or (not real.exists() and any(one.match(source) for one in places)):
            raise ValueError(
                f"{self.path} lies within the source {source}, which would then hold every row "
                "twice. Choose a path outside it."
            )


def local_places(sources: Iterable[object]) -> list[str]:
    """Those of `sources` that are local paths or globs, as they would be from any folder."""
    paths = (os.fspath(one) for one in sources if isinstance(one, str | os.PathLike))
    local = (path.removeprefix("file://") for path in paths)
    return [str(_real(path)) for path in local if "://" not in path]


def _real(text: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(text)))
