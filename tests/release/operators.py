"""Every operator, over input on which a default has changed since 3de99fc, and what it gives.

Only make_operators.py builds the graphs. The pickles name the classes of this module.
"""

import datetime
import functools
import warnings

import numpy as np
import pyarrow as pa

from merlin.loader import ColumnSelector, Dataset, LoaderBase, Schema, Tags, Workflow, ops
from tests.release.graphs import VECTORS, rounded

TEN = datetime.datetime(2024, 1, 1, 10)
TABLE = pa.table(
    {
        "user": [1, 1, 1, 1, 1, 2],
        "item": [1, 2, 3, 4, 2, 0],
        "step": range(6),
        "age": [31, None, 22, 67, 0, 45],
        "price": [3.0, None, 20.5, 0.25, 0.0, 8.0],
        "spend": [0.0, 0.0, 0.0, 0.0, 1.0, 9.0],
        "city": ["Oslo", "Lima", "Oslo", None, "Pune", "Oslo"],
        "seen": [[1, 2, 3, 4, 5], [], [5, 0], [2, None, 0], None, [3, 3, 1]],
        "at": pa.array(
            [None, *(1704070800 + 50_000 * n for n in range(5))], pa.timestamp("s", "Asia/Tokyo")
        ),
        "naive": pa.array([1704103200_000_000 + 10**10 * n for n in range(6)], pa.timestamp("us")),
        "label": [1.0, 0.0, 1.0, 0.0, 0.0, 1.0],
        "stars": [5, 1, 4, 2, 3, 5],
        "clicks": [[1, 0, 0, 1, 1], [], [0, 1], [1, 0, 0], [], [0, 0, 1]],
    }
)
REQUEST = {
    "user": [1, 9, 2],
    "item": [2, 9, None],
    "age": [None, 5, 40],
    "price": [None, float("nan"), 4.0],
    "spend": [0.0, 1.0, 10.0],
    "city": ["Oslo", None, "Rome"],
    "seen": [[5, 4, 3, 2, 1, 0], [], [None, 9]],
    "item_history": [[1, 2, 3, 4, 5], [2], []],
    "at": [TEN, None, TEN + datetime.timedelta(hours=9)],
    "naive": [TEN.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2))), None, None],
    "stars": [5, 1, 3],
    "clicks": [[1], [], []],
    "label": [1.0, 0.0, 0.0],
    "weight": [1.0, 2.0, 1.0],
}
FILMS = {"item": [1, 2, 3], "year": [1999, 2004, 1985], "rating": [4.5, 3.0, 1.0]}


def plain(*columns, targets="label"):
    dataset = Dataset(TABLE.select(columns) if columns else TABLE, targets=targets)
    tagged = (dataset.schema.get(name) for name in ("spend", "label"))
    dataset.schema += Schema(each.with_tags(Tags.CONTINUOUS) for each in tagged if each)
    return dataset


DATA = {
    "plain": plain,
    "seen filled": lambda: Dataset(TABLE, targets="label", fill_null={"seen": 0}),
    "numbers": lambda: plain("spend", "stars", "label"),
    "ids": lambda: plain("user", "item", "stars", targets="stars"),
    "lists": lambda: plain("seen", "clicks", targets="clicks"),
    "untagged": lambda: Dataset(TABLE.select(["spend", "stars"])),
    "filled": lambda: Dataset(TABLE.select(["age", "price"]), fill_null=-1),
    "history": lambda: plain("user", "item", "step", "label").with_history(
        "item", "user", "step", 3
    ),
    "sequences": lambda: Dataset(TABLE.select(["user", "step", "item"])).sequences(
        "user", "step", max_length=3
    ),
    "sample": lambda: plain("spend", "label").sample({0.0: 0.5}, by="label", weight="weight"),
}


class LastTwo(ops.Padding):
    """Its `config()` has none of the arguments that a migration sets."""

    def __init__(self, size):
        super().__init__(size)
        self.size = size

    def config(self):
        return {"size": self.size}


class Buckets(ops.HashBucket):
    """Has our constructor."""


class OwnState(ops.HashBucket):
    """Pickles all its attributes, ours too."""

    def __getstate__(self):
        return dict(vars(self))


SUBCLASSES = [LastTwo, Buckets, OwnState]


def graphs():
    """Each with the name of its data."""
    everything, sampler = ColumnSelector("*"), ops.NegativeSampler
    lookup = functools.partial(ops.EmbeddingOperator, id_lookup_table=np.arange(6))
    ids, numbers, history = ["item", "city", "seen"], ["age", "price"], ["item_history"]
    liked = ["stars"] >> ops.Bucketize([4]) >> ops.Rename(name="liked") >> ops.AddTags(Tags.TARGET)
    side = Dataset(FILMS, targets="rating")
    by_data = {
        "plain": {
            "bucketize": numbers >> ops.Bucketize([5, 40]),
            "quantiles": ["spend", "price"] >> ops.Bucketize(quantiles=4),
            "cast": ["age", "seen"] >> ops.Cast("float32"),
            "cast-out-of-range": ["naive"] >> ops.Cast("int8"),
            "categorify": ids >> ops.Categorify(),
            "categorify-given": ["item", "seen"] >> ops.Categorify([2, 0, 5]) >> ops.Padding(3),
            "categorify-from-zero": ["item", "seen"] >> ops.Categorify(start=0) >> ops.Padding(3),
            "categorify-given-from-zero": ["city"] >> ops.Categorify(["Lima", "Oslo"], start=0),
            "categorify-shared": ["item", "seen"] >> ops.Categorify(min_count=2, shared="item"),
            "clip": numbers >> ops.Clip(5, 20),
            "count-encoding": ids >> ops.CountEncoding(),
            "target-encoding": ["city"] >> ops.TargetEncoding("label", fold_by="step", kfold=2),
            "embedding": ["item"] >> lookup(VECTORS),
            "embedding-pooled": ["seen"] >> ops.Padding(4) >> lookup(VECTORS, combiner="mean"),
            "embedding-refuses": ["stars"] >> ops.EmbeddingOperator(VECTORS[:3]),
            "fill": (numbers >> ops.FillMissing(7)) + (["spend"] >> ops.FillMedian()),
            "fill-median": numbers >> ops.FillMedian(),
            "hash": ids >> ops.HashBucket(10),
            "hash-padded": ["seen"] >> ops.HashBucket(10) >> ops.Padding(3),
            "cross": ["age", "city"] >> ops.HashedCross(10),
            "join": ["item"] >> ops.JoinExternal(FILMS, "item"),
            "join-lists": ["seen"] >> ops.JoinExternal(FILMS, "seen", on_ext="item"),
            "join-target": ["item"] >> ops.JoinExternal(side, "item"),
            "lambda": ["price"] >> ops.LambdaOp(np.negative),
            "log": numbers >> ops.LogOp(),
            "normalize": numbers >> ops.Normalize(),
            "min-max": numbers >> ops.NormalizeMinMax(),
            "stack": numbers >> ops.Stack("dense"),
            "padding": ["seen"] >> ops.Padding(3, -1, side="left", mask=True),
            "slice": ["seen"] >> ops.ListSlice(-3) >> ops.Padding(2),
            "crop": ["seen"] >> ops.RandomCrop(3) >> ops.Padding(2),
            "next-item": ["seen"] >> ops.ListSlice(-3) >> ops.NextItem("next") >> ops.Padding(3),
            "mask-items": ["seen"] >> ops.MaskItems(0.5, 99, "hidden") >> ops.Padding(3),
            "negatives": ["item"] >> sampler([1, 2], 4, "others"),
            "negatives-of": [sampler([1, 2, 3], 4, "others", [1, 5, 2], columns="item")],
            "negatives-learned": ["item"] >> sampler(k=4, name="others", log_q=True, power=0.5),
            "negatives-per-batch": ["item"] >> sampler([1, 2, 3], 4, "others", per_batch=True),
            "time-parts": ["at", "naive"] >> ops.TimeParts(["hour", "weekday"]),
            "metadata": (["user"] >> ops.TagAsUserID() >> ops.TagAsUserFeatures())
            + (["item"] >> ops.TagAsItemID() >> ops.TagAsItemFeatures())
            + (["age"] >> ops.AddMetadata(["mine"], {"unit": "years"}) >> ops.Rename(postfix="!")),
            "subclass-own-state": ["age"] >> OwnState(10),
            "subclass": ["age"] >> Buckets(10),
        },
        "numbers": {
            "star-stack": "*" >> ops.Stack("dense"),
            "star-normalize": "*" >> ops.Normalize(),
            "star-columns": [ops.LogOp(columns="*")],
            "star-less": everything - ["stars"] >> ops.Stack("dense"),
            "tag-stack": Tags.CONTINUOUS >> ops.Stack("dense"),
            "tag-columns": [ops.LogOp(columns=Tags.CONTINUOUS)],
            "displaced-target": everything + liked,
        },
        "ids": {
            "star-categorify": "*" >> ops.Categorify(),
            "star-cross": "*" >> ops.HashedCross(10, "all"),
            "star-count": "*" >> ops.CountEncoding(),
        },
        "lists": {"list-target": [ops.Padding(3)]},
        "untagged": {"absent-tag": ["stars"] + (Tags.CONTINUOUS >> ops.LogOp())},
        "filled": {"fill-null": numbers >> ops.Clip(-5, 50)},
        "history": {
            "history-padded": history >> ops.Padding(3),
            "history-cut": history >> ops.Padding(2),
            "history-lookup": history >> lookup(VECTORS, max_sequence_length=2),
            "history-pooled": history >> lookup(VECTORS, combiner="mean"),
            "history-codes": ["item", *history] >> ops.Categorify(),
            "history-shared": ["item", *history] >> ops.Categorify(min_count=3, shared="item"),
            "subclass-own-config": history >> LastTwo(2),
        },
        "sequences": {"sequence-cut": [ops.Padding(2)]},
        "sample": {"star-weight": everything - ["label"] >> ops.Stack("dense")},
    }
    return {name: (data, each) for data, named in by_data.items() for name, each in named.items()}


def loaded(transforms, data):
    """A loader's first batch."""

    def run():
        with LoaderBase(DATA[data](), 6, transforms=transforms, seed=0) as loader:
            features, targets = loader.peek()
        domains = {each.name: each.properties.get("domain") for each in loader.output_schema}
        return _described(features) | {
            "targets": rounded(targets),
            "domains": {name: each for name, each in domains.items() if each},
        }

    return _outcome(run)


def fitted(graph, data):
    """The same, for a graph that may have to learn first."""
    workflow = _outcome(lambda: Workflow(graph).fit(DATA[data]()))
    return workflow if isinstance(workflow, str) else loaded(workflow, data)


def served(workflow, data):
    request = REQUEST | ({"item": REQUEST["item_history"]} if data == "sequences" else {})
    return _outcome(lambda: _described(workflow.transform(request | {"step": None})))


def _described(batch):
    columns = {
        name: [str(each.dtype), _plain(rounded(each.to_list())), rounded(each.cpu().valid)]
        for name, each in batch.items()
    }
    return columns | {name: rounded(each) for name, each in batch.extras.items()}


def _plain(value):
    """NaN equals nothing, not even after JSON."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return "nan" if value != value else value


def _outcome(run):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return run()
        except (ValueError, LookupError) as error:
            return f"refused: {'ValueError' if isinstance(error, ValueError) else 'LookupError'}"
