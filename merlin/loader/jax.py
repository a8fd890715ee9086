"""The JAX loader. Importing it makes columns and `Batch` pytrees."""

try:
    import jax
except ModuleNotFoundError as error:
    error.add_note("Install JAX with: pip install 'merlin-loader[jax]'")
    raise

from merlin.loader.frameworks import jax_pytrees
from merlin.loader.frameworks.jax_arrays import JaxArrays, check_sharding
from merlin.loader.loader_base import LoaderBase
from merlin.loader.pipeline.delivery import OneByOne
from merlin.loader.pipeline.layout import Layout
from merlin.loader.schema import Schema
from merlin.loader.schema.schema import target_names

__all__ = ["Loader"]

jax_pytrees.register()


class Loader(LoaderBase):
    """A `LoaderBase` whose features are a dict of `jax.Array`s. Strings stay NumPy arrays.

    `device` is a `jax.Device`, a name such as `"cuda:1"` or a `Sharding`; by default, JAX's default
    device. JAX has no ragged type, so `lists="native"` gives `ListColumn`s.
    """

    def _layout(self, schema: Schema) -> Layout:
        if isinstance(self.device, jax.sharding.Sharding):
            ranks = 1 if self.device.is_fully_addressable else self.global_size
            whole_batches = self.pad_last or self.drop_last
            check_sharding(self.device, schema, ranks * self.batch_size, whole_batches)
        return Layout(tuple(target_names(schema)), JaxArrays.on(self._target), self._lists)

    def _courier(self, layout: Layout) -> OneByOne | None:
        on_gpu = JaxArrays.on(self._target).is_one_gpu
        return OneByOne(layout.tensors) if on_gpu or self._follows_data else None
