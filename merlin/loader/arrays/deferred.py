"""Values that are computed only when their batch is handed over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np


class LiveColumnError(TypeError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` still answers for a `Deferred`."""


@dataclass(frozen=True, eq=False)
class Deferred:
    """Stands in a column for vectors from a table that is being trained.

    Operators run ahead of the training loop, so vectors gathered then would be stale.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    resolve: Callable[[], Any]

    def __len__(self) -> int:
        return self.shape[0]

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise LiveColumnError(
            f"Column {self.name!r} comes from a table that is being trained, so its vectors do "
            "not exist until the batch is handed over. It can be passed on, selected and renamed. "
            "Do other work on the ids before the lookup, or on the vectors in loader.map()."
        )

    def __getattr__(self, name: str) -> Any:
        if "name" not in vars(self):  # Half built, by `copy` or `pickle`.
            raise AttributeError(name)
        self.refuse()

    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __iter__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __lt__ = __le__ = __gt__ = __ge__ = refuse


def resolved(array: Any) -> Any:
    return array.resolve() if isinstance(array, Deferred) else array
