import pickle

import pytest

from merlin.loader import ColumnSchema, Tags


@pytest.mark.parametrize("given", [Tags.TARGET, "target", "TARGET", ["target"], {Tags.TARGET}])
def test_a_well_known_tag_may_be_given_by_name(given):
    assert ColumnSchema("a", tags=given).tags == {Tags.TARGET}


def test_other_strings_are_kept_as_they_are():
    assert ColumnSchema("a", tags="My Tag").tags == {"My Tag"}


def test_a_compound_tag_brings_its_parts():
    assert ColumnSchema("a", tags=Tags.USER_ID).tags == {Tags.USER_ID, Tags.USER, Tags.ID}


@pytest.mark.parametrize("given", [3, [3], [None], [["target"]]])
def test_only_strings_and_members_are_tags(given):
    with pytest.raises(TypeError, match="A tag is"):
        ColumnSchema("a", tags=given)


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        (Tags.TARGET, {Tags.TARGET, Tags.CATEGORICAL, Tags.ITEM_ID, Tags.ITEM, Tags.ID}),
        (Tags.CATEGORICAL, {Tags.CATEGORICAL, Tags.ITEM_ID, Tags.ITEM, Tags.ID}),
        (Tags.CONTINUOUS, {Tags.CONTINUOUS, Tags.ITEM}),
        (Tags.EMBEDDING, {Tags.EMBEDDING, Tags.ITEM}),
    ],
)
def test_a_new_tag_replaces_those_that_contradict_it(added, expected):
    assert ColumnSchema("a", [Tags.CATEGORICAL, Tags.ITEM_ID]).with_tags(added).tags == expected


def test_members_differ_from_each_other_and_survive_pickling():
    assert Tags.USER != Tags.ITEM
    assert pickle.loads(pickle.dumps(Tags.USER)) is Tags.USER
