"""A table that is mapped from the cache, and whose pickle outlasts its entry there."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from merlin.loader.storage.cache import entry_at, record_of
from merlin.loader.storage.manifest import Record
from merlin.loader.storage.room import Cache
from merlin.loader.storage.urls import without_secrets
from merlin.loader.tables.adapters.numpy import NpyFileTable
from merlin.loader.tables.files.load import load_table
from merlin.loader.tables.files.request import TableRequest


class ConvertedTable(NpyFileTable):
    """`path` is the file in the cache that `load_table(request)` gave."""

    def __init__(self, path: Path, request: TableRequest) -> None:
        super().__init__(path, mapped=True)
        self._contents, source = record_of(path), request.path
        is_local = "://" not in source
        source = (
            os.path.abspath(os.path.expanduser(source)) if is_local else without_secrets(source)
        )
        # Pickles are passed around, so they get no credentials.
        self._is_reachable = is_local or (source == request.path and not request.storage_options)
        cache = Cache.of(request.cache_dir)
        self._request = replace(request, path=source, storage_options=None, cache_dir=cache)

    def __reduce__(self) -> tuple[Any, ...]:
        return _found_again, (os.fspath(self), self._contents, self._request, self._is_reachable)


def _found_again(
    path: str, contents: Record, request: TableRequest, is_reachable: bool
) -> ConvertedTable:
    place, source = Path(path), request.path
    gone = f"The table that was converted from {source} is no longer in {place.parent}"
    if entry := entry_at(place.parent):
        found: object = entry / place.name
    elif not is_reachable:
        raise FileNotFoundError(
            f"{gone}, and a pickle holds no credentials. Call from_file as before, with "
            "mmap=True, and then load the pickle again."
        )
    else:
        try:
            found = load_table(request, wants_unknown=False)[0]
        except Exception as error:
            error.add_note(f"{gone}, so it is converted again.")
            raise
    if not isinstance(found, Path) or record_of(found) != contents:
        raise ValueError(
            f"{gone}, and that source now has other vectors. Put the earlier one back, or make the "
            "operator again with from_file. Workflow.save keeps a copy of the table."
        )
    table = ConvertedTable(found, request)
    table._is_reachable = is_reachable
    return table
