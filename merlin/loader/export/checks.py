"""Makes a run fail."""

from collections.abc import Sequence

from merlin.loader.export.shaping import concat, integers, reshape
from merlin.loader.export.tensor import BOOL, INT64, Tensor, astype


def check(wrong: Tensor, message: str) -> Tensor:
    """An empty vector. If anything is `wrong`, the run fails in a node that is named `message`."""
    flat = wrong if wrong.ndim == 1 else reshape(wrong, -1)
    faults = Tensor("Compress", [flat, flat], BOOL, (None,))
    # ONNX has no assertion, but it is an error to give some values the shape of none.
    return Tensor("Reshape", [faults, integers(0)], BOOL, (0,), allowzero=1, name=message)


def after(x: Tensor, checks: Sequence[Tensor]) -> Tensor:
    """`x`, once `checks` have passed. A tool may remove a node on which nothing depends."""
    return Tensor("Expand", [x, astype(concat(checks), INT64)], x.dtype, x.shape) if checks else x
