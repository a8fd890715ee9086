import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, Workflow, ops
from merlin.loader.ops import encodings
from tests.graph.running import load, with_nulls

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "user": RNG.integers(40, size=400),
        "item": RNG.zipf(1.5, 400) % 50,
        "city": RNG.choice(["Oslo", "Lima", "Pune"], 400),
        "click": RNG.integers(2, size=400),
        "stars": np.where(RNG.random(400) < 0.2, np.nan, RNG.random(400)),
    }
)
ENCODER = ops.TargetEncoding(["click", "stars"], fold_by="user", kfold=3, p_smooth=4)


def splitmix(values):
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def encoded(frame, workflow):
    return pd.DataFrame({name: each.values for name, each in workflow.transform(frame).items()})


def test_counts_are_those_of_pandas_and_take_their_columns_place():
    graph = (["item", "city"] >> ops.CountEncoding()) + (["city"] >> ops.Categorify())
    result = load(FRAME, Workflow(graph).fit(Dataset(FRAME)))
    assert list(result) == ["CE_item", "CE_city", "city"]
    for name in "item", "city":
        assert (
            result[f"CE_{name}"].to_list() == FRAME.groupby(name)[name].transform("size").tolist()
        )


def test_in_a_list_the_column_stays_and_nulls_and_padding_are_not_counted():
    data = {"seen": [[0, 7], [7, None], []]}
    workflow = Workflow([ops.Padding(2), ops.CountEncoding(columns="seen")]).fit(Dataset(data))
    result = load(data, workflow)
    assert list(result) == ["seen", "CE_seen"]
    assert with_nulls(result["CE_seen"]) == [[1, 2], [2, None], [None, None]]


def test_a_row_gets_the_smoothed_mean_of_the_other_folds(tmp_path, monkeypatch):
    monkeypatch.setattr(encodings, "_WAITING", 50)
    pq.write_table(pa.table(FRAME), tmp_path / "a.parquet", row_group_size=30)
    workflow = Workflow(["item", "city"] >> ENCODER).fit(Dataset(tmp_path / "a.parquet"))
    result = load(FRAME[["user", "item", "city"]], workflow)
    folds = splitmix(splitmix(FRAME["user"].values)) % np.uint64(3)
    for name, target in ("item", "click"), ("item", "stars"), ("city", "stars"):
        for fold in range(3):
            others = FRAME[folds != fold]
            prior, groups = others[target].mean(), others.groupby(name)[target]
            means = (groups.sum() + 4 * prior) / (groups.count() + 4)
            expected = FRAME[name][folds == fold].map(means).fillna(prior)
            found = result[f"TE_{name}_{target}"].values[folds == fold]
            np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("p_smooth", [0, 20])
def test_a_request_without_fold_by_gets_what_scikit_learn_gives(p_smooth):
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    theirs = preprocessing.TargetEncoder(smooth=p_smooth).fit(FRAME[["item"]], FRAME["click"])
    graph = ["item"] >> ops.TargetEncoding("click", fold_by=["user", "item"], p_smooth=p_smooth)
    request = pd.DataFrame({"item": range(60)})
    result = encoded(request, Workflow(graph).fit(Dataset(FRAME, targets="click")))
    np.testing.assert_allclose(result, theirs.transform(request), rtol=1e-6)


def test_a_rows_own_label_never_reaches_it():
    changed = FRAME.assign(stars=[1e30, *FRAME["stars"][1:]])
    before, after = (
        encoded(FRAME, Workflow(["item"] >> ENCODER).fit(Dataset(frame)))["TE_item_stars"]
        for frame in (FRAME, changed)
    )
    assert before[0] == after[0]
    assert (before != after).any()


def test_each_item_of_a_list_is_encoded_by_its_rows_label():
    data = {"row": range(4), "tags": [["a", "b"], ["a"], [None], []], "y": [1, 0, 1, 1]}
    graph = ["tags"] >> ops.TargetEncoding("y", fold_by="row", p_smooth=0)
    result = Workflow(graph).fit(Dataset(data)).transform({"tags": [["a", "b", "c", None]]})
    assert with_nulls(result["TE_tags_y"]) == [[0.5, 1, 0.75, None]]


@pytest.mark.parametrize("operator", [ops.CountEncoding(), ENCODER], ids=repr)
def test_partial_fit_after_loading_is_as_one_fit_on_all_rows(operator, tmp_path):
    graph = ["item", "city"] >> operator
    first = Workflow(graph).fit(Dataset(FRAME[:150]))
    first.save(tmp_path / "saved")
    loaded = Workflow.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(encoded(FRAME, loaded), encoded(FRAME, first))
    loaded.partial_fit(Dataset(FRAME[150:]))
    expected = encoded(FRAME, Workflow(graph).fit(Dataset(FRAME)))
    for workflow in loaded, pickle.loads(pickle.dumps(loaded)):
        pd.testing.assert_frame_equal(encoded(FRAME, workflow), expected)


@pytest.mark.parametrize(
    ("change", "target"), [({"user": 1}, "click"), ({"stars": np.nan}, "stars")]
)
def test_folds_that_leave_nothing_to_learn_from_are_refused(change, target):
    with pytest.raises(ValueError, match=f"'{target}' fill fewer than two folds"):
        Workflow(["item"] >> ENCODER).fit(Dataset(FRAME.assign(**change)))


@pytest.mark.parametrize(
    ("name", "target", "fold_by", "message"),
    [
        ("item", "click", "item", "fold_by cannot be just 'item'"),
        ("item", "click", ["user", "click"], "cannot name a target"),
        ("click", "click", "user", "encoded by itself"),
        ("item", "city", "user", "'city' holds strings"),
        ("stars", "click", "user", "Ids are integers or strings"),
        ("item", "click", [], "at least one column"),
    ],
)
def test_columns_that_do_not_suit_are_refused(name, target, fold_by, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Workflow([name] >> ops.TargetEncoding(target, fold_by=fold_by)).fit(Dataset(FRAME))
