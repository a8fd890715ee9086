"""What programs that were written for NVTabular pass to its operators."""

import pickle

import pandas as pd
import pytest

from merlin.loader import Dataset, Workflow, col, ops

FILMS = pd.DataFrame({"film": [7, 3], "score": [0.5, 1.5]})
SEEN = pd.DataFrame({"film": [3, 7, 3]})


def test_a_join_takes_df_ext_and_how_and_is_stored_without_them(tmp_path):
    join = ops.JoinExternal(df_ext=FILMS, on=["film"], how="left")
    Workflow(["film"] >> pickle.loads(pickle.dumps(join))).fit(Dataset(SEEN)).save(tmp_path / "w")
    scores = Workflow.load(tmp_path / "w").transform(SEEN)["score"]
    assert scores.to_list() == SEEN.merge(FILMS, how="left")["score"].tolist()
    assert {"df_ext", "how"}.isdisjoint(join.config())


def test_an_inner_join_is_refused_with_a_remedy_that_works():
    with pytest.raises(ValueError, match=r"dataset.filter\(col\(on\).is_in\(ids\)\)"):
        ops.JoinExternal(FILMS, "film", how="inner")
    assert Dataset({"film": [3, 9]}).filter(col("film").is_in(FILMS["film"])).num_rows == 1


@pytest.mark.parametrize("tables", [{}, {"table": FILMS, "df_ext": FILMS}])
def test_a_join_takes_one_table(tables):
    with pytest.raises(TypeError, match="one side table"):
        ops.JoinExternal(on="film", **tables)


def test_a_join_needs_its_ids_on_both_sides():
    with pytest.raises(ValueError, match="as many columns of ids"):
        ops.JoinExternal(FILMS, "film", on_ext=["film", "score"])
    with pytest.raises(ValueError, match="needs on="):
        ops.JoinExternal(FILMS)


@pytest.mark.parametrize("columns", [[["a", "b"]], ["a", ("b", "c")]])
def test_a_group_of_columns_is_answered_with_what_to_use(columns):
    with pytest.raises(TypeError, match=r"shared=.*HashedCross"):
        columns >> ops.Categorify()
