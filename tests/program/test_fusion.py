"""The fused kernel against the operators one by one, which other tests hold to NumPy and pandas."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, ColumnSelector, Dataset, LoaderBase, Operator, Workflow, ops
from merlin.loader.kernels.logarithm import log1p
from merlin.loader.pipeline.lookahead import Lookahead
from merlin.loader.program import fusion, runner

TYPES = ["i1", "u2", "i4", "u4", "i8", "f4", "f8"]
NAMES = ["a", "b", "c"]


def random_column(rng, rows, kind, is_list):
    count = 2 * rows if is_list else rows
    scale = rng.choice([3, 100, 1e6, 2.0**62])
    values = rng.uniform(-scale * (rng.random() < 0.3), scale, count)
    if kind[0] == "f":
        rare = rng.choice([np.nan, np.inf, -0.0, 1e-30, 0.7, 3.0], 2)
        values[rng.integers(count, size=2)] = rare
    else:
        values = values.clip(np.iinfo(kind).min, np.iinfo(kind).max)
    array = pa.array(values.astype(kind), mask=rng.random(count) < rng.choice([0, 0.3]))
    return pa.ListArray.from_arrays(np.arange(rows + 1) * 2, array) if is_list else array


def random_operator(rng):
    size = rng.choice([1, 5, 33, 100])
    makers = [
        lambda: ops.Cast(rng.choice(TYPES)),
        lambda: ops.Clip(0, rng.choice([2, 50, 10**12])),
        lambda: ops.FillMissing(int(rng.integers(5))),
        ops.LogOp,
        lambda: ops.Normalize(rng.normal(), rng.random(), out_dtype=rng.choice([None, "f4", "f8"])),
        lambda: ops.Bucketize(np.sort(rng.choice([0.7, 3, *rng.uniform(0, 100, 50)], size))),
        lambda: ops.HashBucket(int(rng.choice([1, 3, 4, 1_000_003, 2**47 + 1, 2**62 + 1]))),
        lambda: ops.Categorify(rng.permutation(100)[:size], int(rng.integers(2)), 7, dtype="i4"),
    ]
    return makers[rng.integers(len(makers))]()


def outcome(data, graph, **options):
    try:
        batches = [features for features, _ in LoaderBase(data, 700, transforms=graph, **options)]
    except (TypeError, ValueError) as error:
        return str(error)
    # As text, which tells -0.0 from 0.0 and has NaN equal NaN.
    return repr(
        [
            (name, column.dtype, column.shape, column.to_list(), np.asarray(column.valid).tolist())
            for batch in batches
            for name, column in batch.items()
        ]
    )


def test_fused_chains_give_the_same_bits_and_errors(monkeypatch):
    rng, ran, real = np.random.default_rng(0), [], fusion.run_chains
    monkeypatch.setattr(fusion, "run_chains", lambda *all: ran.append(real(*all)) or ran[-1])
    for _ in range(150):
        rows, is_list = rng.choice([3, 40, 40, 520]), rng.random() < 0.2
        kinds = rng.choice(TYPES, 3) if rng.random() < 0.3 else [rng.choice(TYPES)] * 3
        columns = [random_column(rng, rows, kind, is_list) for kind in kinds]
        data, graph = Dataset(pa.table(columns, NAMES)), NAMES >> random_operator(rng)
        for _ in range(rng.integers(3)):
            graph >>= random_operator(rng)
        if rng.random() < 0.5:
            graph = (
                (graph >> ops.Stack("all") >> ops.Clip(0)) + graph["a"]
                if rng.random() < 0.3
                else graph >> ops.Stack("all")
            )
        options = {"pad_last": rng.random() < 0.1}
        fused = outcome(data, graph, **options)
        with monkeypatch.context() as patch:
            patch.setattr(runner, "fuse", lambda program: program)
            assert fused == outcome(data, graph, **options), graph
    assert ran.count(set()) > 50


@pytest.mark.parametrize("buckets", [4, 7, 1_000_003, 2**31, 2**48 - 1])
def test_buckets_are_the_remainders_of_the_hashes(buckets):
    ids = np.random.default_rng(1).integers(-(2**63), 2**63, 200_000)
    graph = ["id"] >> ops.HashBucket(buckets)
    ((features, _),) = LoaderBase({"id": ids}, len(ids), transforms=graph)
    assert (features["id"].values == graph.transform({"id": ids})["id"].values).all()


def test_the_logarithm_is_the_nearest_float32():
    bits = np.random.default_rng(2).integers(2**32, size=10**6, dtype=np.uint32)
    values = np.concatenate([bits.view("f4"), np.array([0, -0.0, np.inf, -1 + 2**-24], "f4")])
    with np.errstate(invalid="ignore"):
        values = values[~(values <= -1)]
        exact = np.log1p(values.astype("f8")).astype("f4")
    np.testing.assert_array_max_ulp(log1p(values)[values == values], exact[values == values], 1)
    assert np.isclose(log1p(values), exact, 0, 0, equal_nan=True).mean() > 0.9999


def test_fitted_operators_are_fused_and_a_pickled_loader_keeps_them():
    data = Dataset({"x": [1.0, None, 4.0, 9.0], "id": [5, 6, 5, 7]})
    dense = ["x"] >> ops.FillMedian(out_dtype="f4") >> ops.NormalizeMinMax()
    loader = LoaderBase(
        data, 4, transforms=Workflow(dense + (["id"] >> ops.Categorify())).fit(data)
    )
    (step,) = fusion.fuse(loader._runtime.config.program).steps
    assert isinstance(step.instruction, fusion.Fused)
    list(loader)
    ((features, _),) = pickle.loads(pickle.dumps(loader))
    assert features["x"].to_list() == [0, 0.375, 0.375, 1]
    assert features["id"].to_list() == [1, 2, 1, 3]


@pytest.mark.parametrize("options", [{}, {"side": "left", "keep": "last", "padding_value": 9}])
@pytest.mark.parametrize("with_null", [False, True])
def test_lists_that_are_padded_as_they_are_gathered(options, with_null):
    lists = [list(range(row % 7)) for row in range(203)] + [[None]] * with_null
    graph = ["x"] >> ops.Padding(4, mask=True, **options)
    loader = LoaderBase({"x": lists, "id": range(len(lists))}, 10, True, transforms=graph + "id")
    assert list(loader._runtime.config.runner.pads) == ["x"]
    for features, _ in loader:
        expected = graph.transform({"x": [lists[row] for row in features["id"].to_list()]})
        for name in "x", "x__mask":
            assert features[name].to_list() == expected[name].to_list()


class Draw(Operator):
    def transform(self, col_selector, batch):
        noise = batch.rng.random(batch.num_rows)
        centred = batch["x"].values - batch["x"].values.mean()
        return Batch({"x": centred + noise}, extras={"first": noise[0]})


def widths_vary(batch):
    return {"wide": np.ones((batch.num_rows, 1 + int(batch["x"].values[0]) % 3))}


@pytest.mark.parametrize("operator", [Draw(), widths_vary])
def test_an_operator_gets_single_batches_while_the_others_get_many(operator, monkeypatch):
    data = Dataset({"x": np.arange(1003.0), "y": np.arange(1003.0), "id": range(1003)})
    negatives = ["id"] >> ops.NegativeSampler(range(50), 2, "negatives")
    graph = (ColumnSelector("x") >> operator >> ops.Clip(0.5)) + (["y"] >> ops.LogOp()) + negatives

    def epoch():
        loader = LoaderBase(data, 10, True, transforms=graph)
        steps = [{k: np.asarray(v).tolist() for k, v in one.to_dict().items()} for one, _ in loader]
        return steps, Lookahead(loader._runtime.config)._most_steps

    monkeypatch.setattr("merlin.loader.pipeline.bundles._APART_SECONDS", 1e9)
    together, count = epoch()
    monkeypatch.setattr("merlin.loader.pipeline.lookahead._APART_STEPS", 1)
    assert (together, 1) == epoch()
    assert count > 1
