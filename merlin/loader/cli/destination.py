"""Where `convert` may write. It checks before it starts, and again before the result appears."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from merlin.loader.io.files.formats import is_side_file

_PARQUET = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class Destination:
    path: Path
    is_file: bool
    overwrite: bool

    @classmethod
    def of(cls, text: str, overwrite: bool) -> Self:
        if not text or "://" in text:
            raise ValueError(
                f"DST must be a local path, got {text!r}. Upload the result afterwards."
            )
        path = _real(text)
        return cls(path, text.lower().endswith(_PARQUET) and not path.is_dir(), overwrite)

    def check(self, sources: Iterable[str]) -> None:
        """`sources` are files, folders, globs or URLs."""
        for source in sources:
            self._check_apart(source)
        path = self.path
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        if not self.overwrite:
            raise FileExistsError(f"{path} exists. Choose another DST, or pass --overwrite.")
        for file in path.rglob("*") if path.is_dir() else []:
            if not (file.is_dir() or file.suffix in _PARQUET or is_side_file(file.name)):
                raise FileExistsError(
                    f"--overwrite replaces only Parquet data, and {path} also holds {file}. "
                    "Choose another DST, or remove that one yourself."
                )
        if not (path.is_dir() or (self.is_file and path.is_file())):
            raise FileExistsError(f"{path} is neither a folder nor a Parquet file. Choose another.")

    def _check_apart(self, source: str) -> None:
        real = _real(source.removeprefix("file://"))
        if "://" in source.removeprefix("file://"):
            return
        if real.is_relative_to(self.path):
            raise ValueError(
                f"Writing {self.path} would replace the source {source}. Choose another DST."
            )
        places = [self.path, *self.path.parents]
        if real in places or (not real.exists() and any(one.match(str(real)) for one in places)):
            raise ValueError(
                f"{self.path} lies within the source {source}, which would then hold every row "
                "twice. Choose a DST outside it."
            )


def _real(text: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(text)))
