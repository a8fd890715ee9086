"""What the schema records of histories, sequences and weights."""

from merlin.loader import Dataset

LOG = {"user": [1, 1, 1, 2, 2, 3], "item": [7, 8, 9, 7, 8, 9], "time": range(6), "y": [0, 1] * 3}


def log(tmp_path):
    return Dataset(LOG, targets="y", cache_dir=tmp_path / "cache")


def facts(dataset):
    return {column.name: column.facts for column in dataset.schema}


def test_the_lists_of_one_call_share_their_events(tmp_path):
    rows = log(tmp_path).with_history(["item", "y"], "user", "time", 3)
    rows = rows.with_history("item", "user", "time", 2, events=log(tmp_path), suffix="_seen")
    item, label, seen = (
        rows.schema[name].facts.history for name in ("item_history", "y_history", "item_seen")
    )
    assert (item.length, item.column, item.by, item.of_own_rows) == (3, "item", ("user",), True)
    assert (seen.length, seen.column, seen.of_own_rows) == (2, "item", False)
    assert label.column == "y"
    assert item.events == label.events != seen.events


def test_sequences_record_their_greatest_length(tmp_path):
    whole, cut = (facts(log(tmp_path).sequences("user", "time", max_length=n)) for n in (None, 2))
    assert (whole["item"].history.length, cut["item"].history.length) == (None, 2)
    assert cut["item"].history == cut["y"].history
    assert cut["user"].history is None


def test_a_history_of_weights_is_no_weight(tmp_path):
    found = facts(log(tmp_path).sample(1, weight="w").with_history("w", "user", "time", 2))
    assert [name for name in found if found[name].is_weight] == ["w"]


def test_facts_go_wherever_the_rows_go(tmp_path):
    rows = log(tmp_path).with_history("item", "user", "time", 3).sample(1, weight="w")
    rows.to_parquet(tmp_path / "out")
    for derived in (
        rows.filter([("time", "<", 4)]),
        rows.head(2),
        Dataset([rows, rows]),
        *rows.split([0.5, 0.5], by="user"),
        *rows.split_last(1, "user", "time"),
        Dataset(tmp_path / "out"),
    ):
        assert facts(derived) == facts(rows)


def test_joined_parts_keep_what_any_says(tmp_path):
    short, long = (log(tmp_path).with_history("item", "user", "time", n) for n in (2, 5))
    assert facts(Dataset([short, long])) == facts(long)
    joined = Dataset([Dataset({"a": [1], "w": [1.0]}), Dataset({"a": [2]}).sample(1, weight="w")])
    assert joined.schema["w"].facts.is_weight
