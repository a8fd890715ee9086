"""What the layer needs from a backend of Keras: variables for its tables, and their arithmetic."""

from collections.abc import Mapping, Sequence
from traceback import walk_stack
from typing import Any, Protocol

from merlin.loader.arrays import Array, Tensor
from merlin.loader.sharded.checkpoint import Checkpoint, Folder
from merlin.loader.sharded.live_table import StackedTable
from merlin.loader.sharded.matching import LoadCounts
from merlin.loader.sharded.placement import PlacedTable, Placement, RowValues
from merlin.loader.sharded.routing.router import Weights

_EXPORTERS = ("keras.src.export.", "tensorflow.python.saved_model.save")


class Tables(Protocol):
    """Made from the layer, to which it adds its variables, and from the layer's arguments."""

    placement: Placement
    step: int
    last_load: dict[str, LoadCounts] | None

    @property
    def skipped_steps(self) -> int: ...

    def check_unconverted(self, inputs: Mapping[str, Any]) -> None:
        """Refuse ids that Keras would change as it makes tensors of them."""

    def look_up(
        self, inputs: Mapping[str, Any], weights: Weights, names: Sequence[str], trains: bool
    ) -> dict[str, Tensor]:
        """The activations of the features `names`. With `trains`, their gradient is an update."""

    def shards(self, table: PlacedTable, array_name: str) -> Mapping[int, Array]:
        """By shard, an array that starts with its rows."""

    def fill(
        self, table: PlacedTable, array_name: str, source: RowValues, *, partly: bool = False
    ) -> None:
        """Replace an array by the rows of `source`. With `partly`, it need not give them all."""

    def live(self, table: PlacedTable) -> StackedTable: ...

    def save(self, folder: Folder, keep: int | None) -> None: ...

    def open_checkpoint(self, folder: Folder, options: Mapping[str, Any]) -> Checkpoint: ...


def is_exporting() -> bool:
    """Whether a SavedModel is being traced. Neither Keras nor TensorFlow tells a layer so."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(None))
    return any(name.startswith(_EXPORTERS) for name in modules)
