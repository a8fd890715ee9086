"""Labels and a sample's weight stay out of the features unless they are named."""

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSelector, Dataset, LoaderBase, Tags, Workflow, ops
from tests.graph.running import make_loader

ALL = ColumnSelector("*")


def step(data, graph):
    features, targets = LoaderBase(data, 100, transforms=graph).peek()
    listed = {name: column.to_list() for name, column in features.items()}
    return listed, {k: rows(v) for k, v in targets.items()} if isinstance(targets, dict) else rows(
        targets
    )


def rows(target):
    if target is None:
        return None
    return target.tolist() if isinstance(target, np.ndarray) else target.to_list()


@pytest.fixture
def data():
    data = Dataset({"a": [1, 2], "b": [3, 4], "y": [0, 1]}, targets="y")
    for column in data.schema:
        data.schema[column.name] = column.with_tags(Tags.CONTINUOUS)
    return data


@pytest.mark.parametrize(
    "graph",
    [
        "*" >> ops.Stack("x"),
        Tags.CONTINUOUS >> ops.Stack("x"),
        (ALL - []) >> ops.Stack("x"),
        ALL["*"] >> ops.Stack("x"),
        [ops.Stack("x", columns="*")],
        [ops.Stack("x", columns=Tags.CONTINUOUS)],
    ],
)
def test_a_star_or_a_tag_does_not_select_the_target(data, graph):
    assert step(data, graph) == ({"x": [[1, 3], [2, 4]]}, [0, 1])


@pytest.mark.parametrize(
    "operator",
    [
        ops.Normalize(),
        ops.LogOp(),
        ops.Clip(5, 9),
        ops.Categorify(),
        ops.HashBucket(1000),
        ops.HashedCross(1000),
        ops.CountEncoding(),
        ops.Rename(postfix="_"),
    ],
    ids=repr,
)
def test_a_star_gives_what_naming_the_features_gives(data, operator):
    found, named = (Workflow(each >> operator).fit(data) for each in (ALL, ["a", "b"]))
    assert step(data, found) == (step(data, named)[0], [0, 1])


@pytest.mark.parametrize("selector", ["y", Tags.TARGET, ["*", "y"]], ids=str)
def test_its_name_or_the_target_tag_selects_it(data, selector):
    assert step(data, selector >> ops.Clip(1, 9))[1] == [1, 1]


def test_a_literal_selector_takes_it_like_any_column(data):
    graph = ColumnSelector("*", literal=True) >> ops.Stack("x")
    assert step(data, graph) == ({"x": [[1, 3, 0], [2, 4, 1]]}, [0, 1])


def test_a_target_that_the_graph_makes_is_not_combined_with_features():
    data, examples = Dataset({"s": [[1, 2, 3]], "t": [[4, 5, 6]]}), ops.NextItem("next")
    assert step(data, ["s"] >> examples >> ops.Stack("x")) == ({"x": [[[1], [2]]]}, [[2, 3]])
    crossed, _ = step(data, ["s", "t"] >> examples >> ops.HashedCross(1000))
    assert crossed == step({"s": [[1, 2]], "t": [[4, 5]]}, ["s", "t"] >> ops.HashedCross(1000))[0]
    masked = ["s"] >> ops.MaskItems(1, 9, "hidden") >> ops.Stack("x")
    assert step(data, masked) == ({"x": [[[9], [9], [9]]]}, [[1, 2, 3]])
    tagged = [ops.AddTags(Tags.TARGET, columns="t"), ops.Stack("x", columns="*")]
    assert step(data, tagged) == ({"x": [[[1], [2], [3]]]}, [[4, 5, 6]])


def test_codes_and_padding_still_reach_a_target_that_the_graph_makes():
    graph = ["s"] >> ops.NextItem("next") >> ops.Categorify([3, 2, 1]) >> ops.Padding(3)
    assert step({"s": [[1, 2, 3]]}, graph) == ({"s": [[3, 2, 0]]}, [[2, 1, 0]])


@pytest.mark.parametrize("operator", [ops.HashedCross(9, "both"), ops.Stack("both")], ids=repr)
def test_a_column_made_of_targets_alone_is_a_target(operator):
    data = Dataset({"a": [1], "y": [0], "z": [1]}, targets=["y", "z"])
    loader = LoaderBase(data, 1, transforms=["a"] + (Tags.TARGET >> operator))
    assert loader.output_schema.select_by_tag(Tags.TARGET).column_names == ["both"]
    assert list(loader.peek()[0]) == ["a"]


def test_the_column_that_a_target_is_made_from_is_left_out_unless_it_is_named():
    data = Dataset({"a": [1, 2], "rating": [5, 3]})
    liked = ["rating"] >> ops.Bucketize([4]) >> ops.Rename(name="liked") >> ops.AddTags(Tags.TARGET)
    assert step(data, ALL + liked) == ({"a": [1, 2]}, [1, 0])
    scaled = Workflow((ALL >> ops.NormalizeMinMax() >> ops.Stack("x")) + liked).fit(data)
    assert step(data, scaled) == ({"x": [[0], [1]]}, [1, 0])
    assert step(data, ALL + "rating" + liked)[0] == {"a": [1, 2], "rating": [5, 3]}


def test_a_side_tables_target_is_added_only_by_name():
    side = Dataset({"id": [1], "year": [1999], "y": [1]}, targets="y")
    assert list(step({"id": [1]}, [ops.JoinExternal(side, "id")])[0]) == ["id", "year"]
    assert step({"id": [1]}, [ops.JoinExternal(side, "id", columns_ext="y")])[0]["y"] == [1]


@pytest.mark.parametrize("operator", [ops.Stack("x"), ops.Normalize()], ids=repr)
def test_a_workflow_refuses_a_target_that_it_was_fitted_to_treat_as_a_feature(operator):
    columns = {"a": [1.0, 2.0], "y": [0.0, 1.0]}
    workflow = Workflow("*" >> operator).fit(columns)
    with pytest.raises(ValueError, match=r"'y'.*targets="):
        step(Dataset(columns, targets="y"), workflow)
    named = Workflow(["a"] + (["y"] >> ops.Clip(1, 2))).fit(columns)
    assert step(Dataset(columns, targets="y"), named) == ({"a": [1, 2]}, [1, 1])


@pytest.fixture
def sampled():
    data = Dataset({"a": np.arange(40.0), "y": np.arange(40) % 2}, targets="y")
    return data, data.sample({0: 0.5}, by="y", weight="w")


def test_a_samples_weight_stays_beside_any_graph_and_is_no_feature(sampled):
    whole, sample = sampled
    plain, labels = step(sample, None)
    assert plain["w"] == [2 - label for label in labels]
    stacked = "*" >> ops.Stack("x")
    for graph in stacked, Workflow(stacked).fit(whole), Workflow(stacked).fit(sample):
        assert step(sample, graph)[0] == {"x": [[a] for a in plain["a"]], "w": plain["w"]}
    assert step(sample, ["a"] + (["w"] >> ops.Clip(0, 1)))[0]["w"] == [1] * len(labels)


def test_a_function_is_not_handed_a_weight_that_was_not_selected(sampled):
    def join(batch):
        return {"x": np.stack([batch[name].values for name in batch if name != "y"], axis=1)}

    whole, sample = sampled
    plain, graph = step(sample, None)[0], ColumnSelector("a") >> join
    for each in graph, Workflow(graph).fit(whole), Workflow(graph).fit(sample):
        assert step(sample, each)[0] == {"x": [[a] for a in plain["a"]], "w": plain["w"]}
    named = step(sample, ColumnSelector(["a", "w"]) >> join)[0]
    assert named["x"] == [list(pair) for pair in zip(plain["a"], plain["w"], strict=True)]


def test_a_request_needs_no_weight(sampled):
    workflow = Workflow([ops.LogOp(columns="a")]).fit(sampled[1])
    assert list(workflow.transform({"a": 0.0})) == ["a"]


@pytest.fixture
def sequences():
    log = {"user": [1] * 4, "time": range(4), "item": [5, 6, 7, 8], "y": [0, 0, 1, 0]}
    return Dataset(log | {"price": [1, 2, 3, 4]}, targets="y").sequences("user", "time")


NEWEST = ops.ListSlice(-2)


@pytest.mark.parametrize(
    "graph",
    [
        ["item"] >> NEWEST,
        [NEWEST],
        [ops.ListSlice(-2, columns="item")],
        (["item"] >> NEWEST) + ["y"],
        (["item"] >> NEWEST) + (["price"] >> NEWEST),
        (["item"] >> NEWEST) + (["y"] >> NEWEST >> ops.Padding(2)),
        (["item", "y"] >> NEWEST) + (["price"] >> ops.ListSlice(3)),
        ["item", "y"] >> ops.Padding(2),
    ],
)
def test_the_labels_of_a_sequence_are_cut_with_its_items(sequences, graph):
    features, labels = step(sequences, graph)
    assert (features["item"], labels) == ([[7, 8]], [[1, 0]])


def test_a_random_crop_cuts_the_labels_at_the_same_places(sequences):
    loader, seen = LoaderBase(sequences, 1, transforms=["item"] >> ops.RandomCrop(2)), set()
    for epoch in range(20):
        loader.set_epoch(epoch)
        ((features, labels),) = loader
        (items,) = features["item"].to_list()
        assert labels.to_list() == [[int(item == 7) for item in items]]
        seen.add(items[0])
    assert seen == {5, 6, 7}


def test_labels_follow_the_lists_that_remain(sequences):
    lookup = ops.EmbeddingOperator(np.eye(5, dtype="f"), combiner="sum")
    pooled = (["price"] >> ops.ListSlice(1) >> lookup)["embeddings"]
    assert step(sequences, pooled + ["item"])[1] == [[0, 0, 1, 0]]  # noqa: RUF005
    with pytest.raises(ValueError, match=r"target 'y' at different places"):
        step(sequences, (["item"] >> NEWEST) + ["price"])


def test_labels_that_two_branches_change_are_refused_with_a_remedy(sequences):
    items = ["item"] >> NEWEST >> ops.Padding(3)
    with pytest.raises(ValueError, match=r"'y'.*select it beside them"):
        step(sequences, items + (["y"] >> ops.Padding(3)))
    assert step(sequences, ["item", "y"] >> NEWEST >> ops.Padding(3))[1] == [[1, 0, -100]]


def test_a_list_target_of_unknown_events_needs_a_choice():
    data = Dataset({"s": [[1, 2, 3]], "y": [[0, 0, 1]]}, targets="y")
    with pytest.raises(ValueError, match=r"columns=\['s', 'y'\].*columns=\['s'\]"):
        step(data, [NEWEST])
    assert step(data, [ops.ListSlice(-2, columns=["s", "y"])]) == ({"s": [[2, 3]]}, [[0, 1]])
    assert step(data, [ops.ListSlice(-2, columns="s")]) == ({"s": [[2, 3]]}, [[0, 0, 1]])
    assert step(data, [ops.MaskItems(1, 9, "hidden")])[1]["y"] == [[0, 0, 1]]


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint8(), pa.bool_(), pa.float32()], ids=str)
def test_a_targets_padding_is_no_label(kind):
    labels = pa.array([[1, 0]]).cast(pa.list_(kind))
    data = Dataset({"s": [[2, 0]], "y": labels}, targets="y")
    assert step(data, [ops.Padding(3)]) == ({"s": [[2, 0, 0]]}, [[1, 0, -100]])
    assert step(data, [ops.Padding(3, 0)])[1] == [[1, 0, 0]]


def test_next_items_are_padded_with_0_only_where_no_item_has_it():
    examples = lambda node: node >> ops.NextItem("next") >> ops.Padding(3)  # noqa: E731
    data = {"s": [[2, 0]]}
    assert step(data, examples(ColumnSelector("s")))[1] == [[0, -100, -100]]
    assert step(data, examples(["s"] >> ops.HashBucket(1)))[1] == [[0, -100, -100]]
    assert step(data, examples(["s"] >> ops.Categorify([0, 2])))[1] == [[1, 0, 0]]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("branch", "label"),
    [
        (["x"] >> ops.TagAsItemFeatures(), [3, 0]),
        (ColumnSelector(["x", "f"]) >> ops.AddTags("a") >> (lambda batch: batch), [3, 0]),
        (ColumnSelector("x", literal=True) >> ops.Clip(0, 1), [1, 0]),
    ],
    ids=["tagged", "passed", "changed in a stored graph"],
)
def test_what_one_branch_makes_a_target_is_no_feature_of_another(branch, label, order):
    graph = sum([["x"] >> ops.AddTags(Tags.TARGET), branch][::order])
    ((features, targets),) = make_loader({"x": [3, 0], "f": [0.5, 0.7]}, graph)
    assert ("x" in features, targets.tolist()) == (False, label)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("change", [ops.HashBucket(5), lambda batch: {"x": batch["x"].values + 1}])
def test_a_feature_that_one_branch_computes_never_becomes_anothers_label(change, order):
    branches = [["x"] >> ops.AddTags(Tags.TARGET), ColumnSelector("x") >> change]
    with pytest.raises(ValueError, match="different columns named 'x'"):
        list(make_loader({"x": [3, 0]}, sum(branches[::order])))


@pytest.mark.parametrize("order", [1, -1])
def test_a_target_has_the_type_from_one_branch_and_the_tags_from_another(order):
    halved = ["y"] >> ops.LambdaOp(lambda y: y / 2)
    tagged = ColumnSelector(["f", "y"]) >> ops.AddTags("a") >> (lambda batch: batch)
    loader = make_loader({"y": [3], "f": [0.5]}, sum([halved, tagged][::order]), targets="y")
    described = loader.output_schema["y"]
    assert (described.dtype, described.tags) == (np.float64, {Tags.TARGET, "a"})
    assert loader.peek()[1].tolist() == [1.5]
