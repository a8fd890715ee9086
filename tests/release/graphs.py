"""The graphs whose pickles are pinned. The pickles name the classes and functions of this module.

Only make.py builds them, in a folder where it has written the files that they read.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from merlin.loader import (
    Batch,
    ColumnSchema,
    ColumnSelector,
    Dataset,
    LoaderBase,
    Operator,
    Schema,
    Tags,
    ops,
    sharded,
)
from merlin.loader.ops import EmbeddingOperator

ROWS = {
    "price": [3.0, None, 20.5, 0.25],
    "age": [31, 45, 22, 67],
    "city": ["Oslo", "Lima", "Pune", None],
    "item": [4, 0, 2, 5],
    "code": [40, 10, 99, 60],
    "seen": [[1, 2, 3], [], [5], [0, 0]],
    "seconds": [[1.0, 2.0, 0.5], [], [4.0], [1.0, 3.0]],
    "words": [["red", "mauve"], ["green"], [], ["red", "red"]],
    "label": [1, 0, 1, 0],
}
VECTORS = np.arange(12, dtype=np.float32).reshape(6, 2) / 4
CODES = [10, 20, 30, 40, 50, 60]
WORDS = ["red", "green", "blue", "grey", "pink", "teal"]


class TimesAge(Operator):
    dependencies = ("age",)

    def __init__(self, factor):
        self.factor = factor

    def transform(self, col_selector, batch):
        ages = self.factor * batch["age"].values
        return {name: batch[name].values * ages for name in col_selector.names}


class Percent(ops.Clip):
    """A subclass with arguments and attributes of its own."""

    def __init__(self, most, note):
        super().__init__(0, most, columns="age")
        self.note = note

    def __repr__(self):
        return f"Percent({self.note})"


class PooledSeen(EmbeddingOperator):
    def __init__(self, scale):
        super().__init__(VECTORS * scale, "seen", "taste", combiner="sum")


class Keeper(Operator):
    """Holds one of each kind of object that the package hands out."""

    def __init__(self):
        self.batch = Batch({name: ROWS[name] for name in ("age", "city", "seen", "words")})
        self.schema = Schema([ColumnSchema("price", Tags.CONTINUOUS, {"unit": "yen"}, "float64")])
        self.routed = numpy_engine().preprocess(ROWS)

    def transform(self, col_selector, batch):
        rows = np.arange(batch.num_rows) % 4
        kept = {f"kept_{name}": column.take(rows) for name, column in self.batch.items()}
        price = self.schema.select_by_tag(Tags.CONTINUOUS).first
        facts = [price.name, price.properties["unit"], str(price.dtype), str(price.shape)]
        return Batch(
            kept | {"facts": [facts[row] for row in rows]}, extras={"for_numpy": self.routed}
        )


def add_count(batch):
    return {**batch, "count": batch["seen"].lengths}


def shout(name):
    return name.upper()


def halved(step):
    return 0.5 / (1 + step)


def features(**options):
    video = sharded.TableConfig("video", 6, 2, initializer=VECTORS, sharding="mod", **options)
    people = sharded.TableConfig("people", 100, 3, combiner="sum", sharding="div", **options)
    return [
        sharded.FeatureConfig("seen", video),
        sharded.FeatureConfig("item", video, max_sequence_length=2),
        sharded.FeatureConfig("age", people),
    ]


def numpy_engine():
    return sharded.ShardedEmbedding(features(), sharded.Adagrad(0.5), shards=3)


def torch_engine():
    from merlin.loader.sharded.torch import ShardedEmbedding

    return ShardedEmbedding(features(), sharded.Adagrad(0.5))


def keras_engine():
    from merlin.loader.sharded.keras import DistributedEmbedding

    return DistributedEmbedding(features(), sharded.Adagrad(0.5), shards=2, name="embedding")


def jax_engine():
    import jax

    from merlin.loader.sharded.jax import ShardedEmbedding

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("shards",))
    return ShardedEmbedding(features(max_ids_per_partition=8), sharded.SGD(0.5), mesh=mesh)


def _jax_lookup(routed):
    engine = jax_engine()
    return engine.lookup(engine.init(), routed)


# What `Preprocess` gave must suit an engine that is made afresh.
LOOKUPS = {
    "for_numpy": lambda routed: numpy_engine().lookup(routed),
    "for_torch": lambda routed: {k: v.detach() for k, v in torch_engine()(routed).items()},
    "for_keras": lambda routed: keras_engine()(routed),
    "for_jax": _jax_lookup,
}


def _both(table):
    """A table's plain lookup and its pooled one."""
    return [
        EmbeddingOperator(table, "code", "vector", CODES, unknown_value=-1),
        EmbeddingOperator(table, "seen", "taste", combiner="mean", weights="seconds"),
    ]


def plain_graphs():
    numbers = ["price", "age"] >> ops.FillMissing(0)
    return {
        "cast": ["age", "item"] >> ops.Cast("float32"),
        "cast-by-column": [ops.Cast({"age": str, "price": np.float16, "seen": np.dtype("i2")})],
        "fill-missing": ["price"] >> ops.FillMissing(),
        "fill-missing-by-column": [ops.FillMissing({"price": np.float32(1.5), "city": "?"})],
        "clip": [ops.Clip(1, 10, columns="price"), ops.Clip(max_value=2, columns=["seen"])],
        "clip-by-column": [ops.Clip({"age": 30}, {"age": 50, "price": 4.5})],
        "clip-some-of-a-dict": [ops.Clip({"age": 30, "price": 4}, 40, columns="age")],
        "log": ["price", "seconds"] >> ops.LogOp(),
        "log-by-tag": [ops.LogOp(columns=Tags.CONTINUOUS)],
        "normalize": ["age"] >> ops.Normalize(40, 10),
        "normalize-by-column": [ops.Normalize({"price": 10, "age": 30}, {"price": 5, "age": 15})],
        "normalize-by-place": numbers >> ops.Stack("x") >> ops.Normalize([1, 2], np.array([2, 4])),
        "bucketize": ["price", "age"] >> ops.Bucketize([0.25, 21, 45]),
        "bucketize-by-column": [ops.Bucketize({"age": np.array([30, 50]), "seconds": [1.5]})],
        "hash-bucket": ["city", "seen", "words"] >> ops.HashBucket(1000),
        "hash-bucket-by-column": [ops.HashBucket({"city": 7, "code": 2**40})],
        "categorify": ["city"] >> ops.Categorify(["Lima", "Oslo"]),
        "categorify-from-zero": ["code"] >> ops.Categorify(np.uint64(CODES), start=0, unknown=-1),
        "categorify-by-column": [
            ops.Categorify({"code": CODES, "words": WORDS}, {"code": 2, "words": 5}, 1)
        ],
        "categorify-files": [
            ops.Categorify({"code": "codes.npy", "words": Path("words.txt")}),
            ops.Categorify("cities.parquet", columns="city"),
        ],
        "rename": [ops.Rename({"age": "years"})],
        "rename-by-function": ["age", "city"] >> ops.Rename(shout),
        "rename-some": [ops.Rename(shout, columns=["age"])],
        "stack": [ops.Stack("ids", columns=["item", "code"])],
        "padding": [ops.Padding(2)],
        "padding-with-options": [
            ops.Padding(2, -1, side="left", keep="last", mask=True, columns="seen"),
            ops.Padding(3, "-", columns="words"),
        ],
        "negatives": [ops.NegativeSampler(CODES, 3, "negatives")],
        "negatives-weighted": [
            ops.NegativeSampler(np.arange(6), 8, "negatives", [1, 5, 2, 0, 9, 3], columns="seen")
        ],
        "negatives-from-file": [ops.NegativeSampler("words.txt", 4, "others", columns="words")],
        "embedding": ["item"] >> EmbeddingOperator(VECTORS),
        "embedding-with-options": [
            EmbeddingOperator(VECTORS, "words", "a", WORDS, unknown_value=[7, 8], combiner="sqrtn"),
            EmbeddingOperator(VECTORS, "seen", "b", max_sequence_length=2),
            EmbeddingOperator(VECTORS, "item", "c", np.arange(6.0)[::-1], on_unknown="raise"),
            EmbeddingOperator(VECTORS, "code", "d", "codes.npy"),
            EmbeddingOperator(VECTORS, "seen", "e"),
        ],
        "table-float16": _both(VECTORS.astype(np.float16)),
        "table-integers": _both((VECTORS * 4).astype(int).tolist()),
        "table-npy": _both("vectors.npy"),
        "table-mapped": [EmbeddingOperator("vectors.npy", "item", mmap=True)],
        "table-shards": _both([VECTORS[:4], VECTORS[4:]]),
        "table-sharded": _both(numpy_engine().table("video")),
        "table-word2vec": ["words"] >> EmbeddingOperator.from_file("words.vec", combiner="sum"),
        "table-parquet": ["code"] >> EmbeddingOperator.from_file("vectors.parquet"),
        "table-npz": ["code"] >> EmbeddingOperator.from_file("vectors.npz"),
        "preprocess": [ops.Preprocess(numpy_engine(), "for_numpy", weights={"seen": "seconds"})],
        "every-node": (
            (numbers >> ops.LogOp >> ops.Stack("dense"))
            + numbers["age"]
            + ((ColumnSelector(["city"], tags=[Tags.ITEM]) >> ops.HashBucket(9)) - ["city"])
            + "seen"
        ),
        "own-operator": ["item"] >> TimesAge(2) >> ops.Clip(0, 300),
        "own-objects": ["item"] >> Keeper(),
        "own-function": ColumnSelector("seen") >> add_count >> ops.Padding(2),
        "own-subclasses": [Percent(40, "of age"), PooledSeen(3)],
    }


def torch_graphs():
    import torch

    weight = torch.tensor(VECTORS)
    return {
        "tensor": _both(weight),
        "embedding": _both(torch.nn.Embedding.from_pretrained(weight, padding_idx=1)),
        "shards": _both([weight[:2].clone(), VECTORS[2:]]),
        "preprocess": [ops.Preprocess(torch_engine(), "for_torch")],
    }


def tensorflow_graphs():
    import keras
    import tensorflow as tf

    return {
        "tensor": _both(tf.constant(VECTORS)),
        "variable": _both(tf.Variable(VECTORS)),
        "shards": _both([tf.Variable(VECTORS[:4]), tf.Variable(VECTORS[4:])]),
        "keras-layer": _both(keras.layers.Embedding(6, 2, weights=[VECTORS])),
        "keras-variable": _both(keras.Variable(VECTORS)),
        "sharded": _both(keras_engine().table("video")),
        "preprocess": [ops.Preprocess(keras_engine(), "for_keras")],
    }


def jax_graphs():
    import jax

    engine = jax_engine()
    by_column = jax.NamedSharding(engine.mesh, jax.P(None, "shards"))
    return {
        "array": _both(jax.numpy.asarray(VECTORS)),
        "columns": _both(jax.device_put(VECTORS, by_column)),
        "preprocess": [ops.Preprocess(engine, "for_jax")],
    }


def device_graphs():
    import array_api_strict as xp

    return {"table": _both(xp.asarray(VECTORS, device=xp.Device("device1")))}


GRAPHS = {
    "numpy": plain_graphs,
    "torch": torch_graphs,
    "tensorflow": tensorflow_graphs,
    "jax": jax_graphs,
    "array_api_strict": device_graphs,
}


def outputs(graph):
    """What a loader makes of `ROWS` with this graph: each column that it changes, as JSON."""
    dataset = Dataset(pa.table(ROWS), targets="label", fill_null={"price": 0, "city": ""})
    tagged = {"seconds": Tags.CONTINUOUS, "item": Tags.ITEM}
    dataset.schema += Schema(dataset.schema[name].with_tags(tag) for name, tag in tagged.items())
    given, made = (_first_batch(LoaderBase(dataset, 4, transforms=each)) for each in (None, graph))
    return {"names": list(made), **{k: v for k, v in made.items() if v != given.get(k)}}


def _first_batch(loader):
    with loader:
        batch, _ = loader.peek()
    described = {
        column.name: {
            "schema": f"{column.dtype} {column.shape} {sorted(tag.value for tag in column.tags)}",
            "domain": column.properties.get("domain"),
            "values": rounded(batch[column.name].to_list()),
            "valid": rounded(batch[column.name].cpu().valid),
        }
        for column in loader.output_schema
        if column.name != "label"
    }
    return described | {name: rounded(LOOKUPS[name](each)) for name, each in batch.extras.items()}


def rounded(value):
    """As JSON, without the last bits of floats, which depend on the processor."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if hasattr(value, "shape"):
        return rounded(np.asarray(value).tolist())
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return round(value, 4) if isinstance(value, float) else value
