"""What a fitted workflow makes of data that is unlike the first: more rows, and pandas' forms."""

import numpy as np
import pandas as pd
import pytest

from merlin.loader import Dataset, LoaderBase, Workflow, ops


def events(day=0):
    rows = {"user": [*range(20)] * 2, "item": [1, 2] * 20, "y": [0, 1] * 20, "day": [day] * 40}
    return Dataset(rows, targets="y")


@pytest.mark.parametrize(
    "limits",
    [{"min_count": 2}, {"freq_threshold": {"user": 2}}, {"shared": "id", "count_columns": "user"}],
)
def test_partial_fit_cannot_move_rows_to_other_folds(limits):
    codes = ["user", "item"] >> ops.Categorify(**limits)
    workflow = Workflow(codes >> ops.TargetEncoding("y", fold_by="user", columns="item"))
    with pytest.raises(ValueError, match="fold_by='user' from Categorify"):
        workflow.fit(events()).partial_fit(events())


def test_text_that_is_now_stored_as_numbers_is_not_sent_to_a_remedy_that_it_has():
    workflow = Workflow(["size"] >> ops.Categorify()).fit({"size": ["1.50"]})
    with pytest.raises(ValueError, match=r"other values\. Store it as text"):
        workflow.transform(Dataset({"size": [1.5]}, dtypes={"size": str}))


def test_folds_of_raw_ids_or_of_lasting_codes_allow_partial_fit():
    raw = ["item"] >> ops.Categorify(min_count=2) >> ops.TargetEncoding("y", fold_by="user")
    coded = [
        ops.Categorify(columns="user"),
        ops.TargetEncoding("y", fold_by="user", columns="item"),
    ]
    for graph in raw, coded:
        workflow = Workflow(graph).fit(events()).partial_fit(events(day=1))
        served = workflow.transform({"item": 2}, columns="TE_item_y")
        assert served["TE_item_y"].to_list() == [pytest.approx((40 + 20 * 0.5) / 60)]


def test_only_a_plain_request_may_lack_the_folds():
    workflow = Workflow((["item"] >> ops.TargetEncoding("y", fold_by="user")) + ["item"])
    workflow.fit(events())
    rows = {"item": [1]}
    assert workflow.transform(rows)["TE_item_y"].to_list() == [0.25]
    assert workflow.transform(Dataset(rows), columns="item").compute()["item"].tolist() == [1]
    for use in (
        lambda: LoaderBase(Dataset(rows), 1, transforms=workflow),
        lambda: workflow.transform(Dataset(rows)),
        lambda: workflow.transform(pd.DataFrame(rows), training=True),
    ):
        with pytest.raises(ValueError, match=r"lacks the fold_by columns \['user'\]"):
            use()


def test_partial_fit_beside_a_function_needs_only_what_it_learns_from():
    graph = ["item"] >> ops.Categorify() >> (lambda batch: {"item": batch["item"]})
    workflow = Workflow(graph + (["user"] >> ops.LambdaOp(np.negative) >> ops.Normalize()))
    workflow.fit(events()).partial_fit(Dataset({"item": [5, 6]}))
    assert workflow.output_schema["item"].int_domain.max == 4
    assert workflow.transform({"item": 6, "user": 0})["item"].to_list() == [4]


def test_partial_fit_runs_a_function_that_comes_before_the_vocabulary():
    workflow = Workflow(["item"] >> ops.LambdaOp(np.negative) >> ops.Categorify()).fit(events())
    workflow.partial_fit(Dataset({"item": [5]}))
    assert workflow.vocabulary("item").ids.tolist() == [-2, -1, -5]


def test_nulls_in_a_row_of_a_frame_and_in_its_arrays():
    frame = pd.DataFrame({"price": [np.nan, 1.0], "city": [np.nan, "Oslo"]})
    graph = (["price"] >> ops.LogOp()) + (["city"] >> ops.Categorify())
    workflow = Workflow(graph).fit(Dataset(frame, fill_null={"price": 0}))
    assert workflow.transform(frame.iloc[0])["price"].to_list() == [0]
    served = workflow.transform({"city": frame["city"].to_numpy()}, columns="city")
    assert served["city"].to_list() == [0, 1]


def test_ids_that_pandas_has_rounded_are_refused():
    workflow = Workflow(["item"] >> ops.Categorify()).fit({"item": [2**60 + 1, 3]})
    assert workflow.transform(pd.DataFrame({"item": [3, None]}))["item"].to_list() == [1, 0]
    with pytest.raises(ValueError, match=r"'item'.*rounded"):
        workflow.transform(pd.DataFrame({"item": [2**60 + 1, None]}))


@pytest.mark.filterwarnings("error")
def test_null_times_that_are_split_into_parts_need_no_warning():
    graph = ["time"] >> ops.TimeParts("hour", unit="s")
    ((features, _),) = LoaderBase({"time": [7200, None]}, 2, transforms=graph)
    assert features["time_hour"].valid.tolist() == [True, False]
