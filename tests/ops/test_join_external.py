import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import Dataset, Tags, Workflow, ops
from tests.graph.running import assert_same, load, make_loader, with_nulls

FILMS = pa.table(
    {
        "film": [7, 3, 9],
        "year": pa.array([1999, None, 2010], pa.int16()),
        "score": [0.5, 1.5, None],
        "title": ["Up", "Heat", None],
        "genres": [["war", "noir"], [], ["drama"]],
        "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    }
)
ROWS = {row.pop("film"): row for row in FILMS.to_pylist()}
UNKNOWN = dict.fromkeys(["year", "score", "title"]) | {"genres": [], "vector": [None, None]}


def joined(ids, name):
    return (
        [joined(each, name) for each in ids]
        if isinstance(ids, list)
        else ROWS.get(ids, UNKNOWN)[name]
    )


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([9, 7, 5, None, 3, 7]),
        pa.array([[9, 7], [], [5, None, 3]]),
        pa.array([[[9], []], [[5, 7]]]),
        pa.array([[9, 7], [5, 3], [7, None]], pa.list_(pa.int32(), 2)),
    ],
    ids=["scalars", "lists", "nested", "dense"],
)
def test_every_id_gets_its_row_and_an_unknown_one_gets_nulls(ids):
    result = load({"id": ids}, [ops.JoinExternal(FILMS, "id", on_ext="film", prefix="f_")])
    assert list(result) == ["id", *(f"f_{name}" for name in UNKNOWN)]
    for name in UNKNOWN:
        assert with_nulls(result[f"f_{name}"]) == joined(ids.to_pylist(), name), name


def test_it_is_a_left_merge_over_a_table_of_many_groups():
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"user": rng.permutation(70_000).astype(str), "age": rng.random(70_000)})
    events = pd.DataFrame({"user": rng.integers(80_000, size=500).astype(str)})
    result = load(Dataset(events), ["user"] >> ops.JoinExternal(users, on=["user"]))
    np.testing.assert_array_equal(result["age"].values, events.merge(users, how="left")["age"])


def test_several_columns_make_one_key():
    rng, on = np.random.default_rng(0), ["user", "genre", "is_new"]

    def keys(size):
        ids = rng.integers(9, size=size), rng.choice(["a", "bb", ""], size), rng.random(size) < 0.5
        return pd.DataFrame(dict(zip(on, ids, strict=True)))

    table, rows = keys(20).drop_duplicates().query("user > 0"), keys(200).astype({"user": "Int64"})
    table["x"], rows.loc[::7, "user"] = rng.random(len(table)), None
    join = ops.JoinExternal(table.rename(columns={"user": "id"}), on, on_ext=["id", *on[1:]])
    result = load(Dataset(rows), [pickle.loads(pickle.dumps(join))])
    expected = rows.merge(table.astype({"user": "Int64"}), how="left")
    np.testing.assert_array_equal(result["x"].values, expected["x"])
    assert result["x"].valid.sum() > 20
    with pytest.raises(TypeError, match="'user' has lists"):
        load({"user": [[1]], "genre": ["a"], "is_new": [True]}, [join])


def test_negatives_get_their_features_and_a_request_needs_none():
    graph = ["film"] >> ops.NegativeSampler([7], 2, "other")
    graph >>= ops.JoinExternal(FILMS, "film", columns_ext=["film", "year"])
    graph >>= ops.JoinExternal(FILMS, "other", on_ext="film", columns_ext="year", prefix="other_")
    workflow = Workflow(graph).fit(Dataset({"film": [9]}))
    assert load({"film": [9]}, workflow)["other_year"].to_list() == [[1999, 1999]]
    assert list(workflow.transform({"film": 9})) == ["film", "year"]


def test_the_table_is_stored_with_its_schema_and_needs_no_file(tmp_path):
    (path := tmp_path / "films.csv").write_text("film,year,genres\n7,1999,war|noir\n3,,\n")
    films = Dataset(path, list_sep={"genres": "|"}, fill_null={"year": -1}, cache_dir=tmp_path)
    films.schema["year"] = films.schema["year"].with_tags([Tags.ITEM, Tags.TARGET])
    data = Dataset({"film": [3, 7, 1]})
    graph = ["film"] >> ops.JoinExternal(films, "film", columns_ext=["year", "genres"])
    path.unlink()
    Workflow(graph).fit(data).save(tmp_path / "saved")
    expected = load(data, graph)
    assert expected["year"].to_list() == [-1, 1999, -1]
    for restored in pickle.loads(pickle.dumps(graph)), Workflow.load(tmp_path / "saved"):
        assert make_loader(data, restored).output_schema["year"].tags == {Tags.ITEM}
        for name, column in load(data, restored).items():
            assert_same(column, expected[name])


def test_the_features_of_padding_are_padding():
    chain = [ops.Padding(2), ops.JoinExternal({"seen": [0, 7], "year": [5, 6]}, "seen")]
    assert with_nulls(load({"seen": [[7]]}, chain)["year"]) == [[6, None]]
    with pytest.raises(ValueError, match="is padded"):
        load({"seen": [[7]]}, [*chain, ops.FillMissing(columns="year")])


def test_an_empty_table_knows_no_id():
    result = load({"film": [7]}, [ops.JoinExternal(FILMS[:0], "film")])
    assert {name: with_nulls(result[name])[0] for name in UNKNOWN} == UNKNOWN


@pytest.mark.parametrize(
    ("table", "on", "message"),
    [
        ({"id": [1, 2, 1], "x": [0, 0, 0]}, "id", "has the id 1 twice"),
        ({"id": [1, None], "x": [0, 0]}, "id", "no nulls"),
        (
            {"id": ["1"], "x": [0]},
            "id",
            "holds integers, but the table's column 'id' holds strings",
        ),
        ({"id": [1], "taken": [0]}, "id", "Give prefix="),
        ({"key": [1], "x": [0]}, "id", "on_ext="),
        ({"id": [1]}, "id", "no column to add"),
        ({"id": [1], "x": [0]}, [], "needs on="),
        (
            {"id": [1, 2, 1], "taken": [5, 5, 5], "x": [0, 0, 0]},
            ["id", "taken"],
            "{'id': 1, 'taken': 5} twice, at rows 0 and 2",
        ),
    ],
)
def test_a_table_that_does_not_suit_is_refused(table, on, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load({"id": [1], "taken": [1]}, [ops.JoinExternal(table, on)])
