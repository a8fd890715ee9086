"""A workflow that was saved in format version 1 opens whole. Never save it again.

It was fitted on a CSV file with `list_sep={"genres": "|"}`, `null_values=["-"]`,
`fill_null={"price": 0}` and times in milliseconds.
"""

import pytest

from merlin.loader import Operator, Workflow
from tests.release.sources import STORED

REQUEST = [
    {"user": "a", "item": 3, "genres": "Drama|Noir", "price": "-", "at": "2024-03-02 23:30:00"},
    {"user": "", "item": 9, "genres": "", "price": "8", "at": None},
]


class Scale(Operator):
    def __init__(self, factor):
        self.factor = factor

    def transform(self, col_selector, batch):
        return {"scaled": self.factor * batch["price"].values}


@pytest.fixture
def workflow():
    return Workflow.load(STORED / "workflow-1", operators=[Scale])


def test_it_serves_the_same_values(workflow):
    assert {name: column.to_list() for name, column in workflow.transform(REQUEST).items()} == {
        "item": [2, 0],
        "vector": [[3, 4], [0, 0]],
        "user": [2, 0],
        "genres": [[3, 1], [0, 0]],
        "price": pytest.approx([-0.07060095484732759, 1.5857280963616869]),
        "price_share": [0, 1],
        "half": [0, 1],
        "scaled": [0, 16],
        "CE_user": [2, 0],
        "TE_user_label": pytest.approx([11 / 12, 0]),
        "at_hour": [23, 0],
        "title": ["three", ""],
    }
    assert workflow.transform(REQUEST, training=True)["negatives"].shape == (2, 1)


def test_it_goes_on_counting_the_ids_that_had_no_code(workflow):
    row = {"user": "a", "item": 9, "genres": ["Noir"], "price": 1.0, "at": 0, "label": 1}
    workflow.partial_fit({name: [value] for name, value in row.items()})
    assert workflow.vocabulary("item").ids.tolist() == [7, 3, 9]
    assert workflow.vocabulary("item").counts.tolist() == [3, 2, 2]
