"""States that must be refused, and states that must load in every later release."""

import json
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
from tests.pipeline.support import batches, flat, ids, numbered, on_ranks, stored, write_files

LAYOUT = [[9, 4], [7], [3, 11, 6]]
PINNED = json.loads(Path(__file__).with_name("states_version_1.json").read_text())
"""Written by the first release. If a test of them fails, mend the code; never these."""


def in_memory(rows):
    ids = np.arange(rows)
    return pa.table({"id": ids, "word": pa.array(ids % 7).cast(pa.string()), "share": ids / 4})


DATA = {
    "small table": lambda _: Dataset(in_memory(23)),
    "large table": lambda _: Dataset(in_memory(200_000), columns=["id"]),
    "parquet": lambda folder: Dataset(write_files(folder, LAYOUT)),
    "filtered parquet": lambda folder: Dataset(
        write_files(folder, LAYOUT), filters=[("id", ">", 5)]
    ),
    "split parquet": lambda folder: Dataset(write_files(folder, LAYOUT)).split([0.75, 0.25], 3)[0],
}


def outline(batch):
    """A small batch itself. Of a large one, some rows and a sum that depends on the order."""
    weighted = int(np.arange(1, len(batch) + 1) @ batch) if len(batch) > 20 else None
    return batch if weighted is None else {"first": batch[:4], "weighted_sum": weighted}


def continuation(dataset, case, ranks, batch_size):
    """Each rank's batches for the rest of the epoch, and the first of the next epoch."""
    options = case["options"] | ({"seed_fn": lambda: 1} if case["state"]["seed"] is None else {})
    result = []
    for loader in on_ranks(dataset, ranks, batch_size, **options):
        loader.load_state_dict(case["state"])
        assert loader.state_dict() == case["state"]
        result.append([outline(batch) for batch in batches(loader) + batches(loader, 1)])
    return result


@pytest.mark.parametrize("name", PINNED)
def test_states_of_version_1_continue_with_the_same_rows(tmp_path, name):
    case = PINNED[name]
    dataset = DATA[case["data"]](tmp_path)
    for expected in case["continuations"]:
        found = continuation(dataset, case, expected["ranks"], expected["batch_size"])
        assert found == expected["batches"]


def test_states_of_version_1_continue_with_the_same_random_bits():
    def draw(batch):
        return {"bits": batch.rng.bit_generator.random_raw(batch.num_rows)}

    case = PINNED["in memory"]
    loader = on_ranks(DATA[case["data"]](None), 2, 3, transforms=[draw], **case["options"])[1]
    loader.load_state_dict(case["state"])
    assert next(loader)[0]["bits"].to_list() == case["random_bits"]


@pytest.fixture
def loader():
    loader = LoaderBase(numbered(23), 4, shuffle=True)
    next(loader)
    with loader:
        yield loader


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "saved with seed=0, but the loader has seed=1"),
        ({"seed_fn": lambda: 0}, "saved with seed=0, but the loader has seed_fn"),
        ({"shuffle": False}, "saved with shuffle=True, but the loader has shuffle=False"),
        ({"drop_last": True}, "saved with drop_last=False, but the loader has drop_last=True"),
    ],
)
def test_a_state_from_other_arguments_says_which(loader, options, message):
    with pytest.raises(ValueError, match=message):
        LoaderBase(numbered(23), 4, **{"shuffle": True} | options).load_state_dict(stored(loader))


def test_no_data_set_takes_the_state_of_another(tmp_path):
    files = write_files(tmp_path / "files", [[8, 8], [8]])
    datasets = [
        Dataset(files),
        Dataset(write_files(tmp_path / "regrouped", [[8], [9, 7]])),
        Dataset(write_files(tmp_path / "longer", [[8, 8], [8], [1]])),
        Dataset(write_files(tmp_path / "rewritten", [[8, 8], [8]], numbered(30).slice(6))),
        Dataset(sorted(files.iterdir(), reverse=True)),
        Dataset(files, filters=[("id", "!=", 1)]),
        Dataset(files, filters=[("id", "!=", 2)]),
        *Dataset(files).split([0.5, 0.5]),
        *Dataset(files).split([0.5, 0.5], seed=1),
        Dataset(numbered(24)),
        Dataset(numbered(30).slice(6)),
    ]
    loaders = [LoaderBase(dataset, 4) for dataset in datasets]
    for index, saved in enumerate(loaders):
        for other in loaders[:index]:
            with pytest.raises(ValueError, match="saved from other data"):
                other.load_state_dict(saved.state_dict())


def test_a_newer_state_asks_for_an_upgrade(loader):
    with pytest.raises(ValueError, match=r"format version 4.*upgrade merlin-loader"):
        loader.load_state_dict({"version": 4, "anything": "else"})


def test_a_damaged_state_is_refused_and_changes_nothing(loader):
    state = stored(loader)
    damaged = [None, [], "text", {}, {"loader": state}, {(1, 2): 3}, state | {1: 2}]
    damaged += [state | {"stages": [[1, 4, 2]]}, state | {"epoch": 1}, state | {"version": 0}]
    damaged += [state | {name: object()} for name in state]
    damaged += [{name: state[name] for name in state if name != missing} for missing in state]
    for each in damaged:
        with pytest.raises(ValueError, match="damaged"):
            loader.load_state_dict(each)
    assert stored(loader) == state
    assert ids(next(loader)) == batches(LoaderBase(numbered(23), 4, shuffle=True))[1]


def test_a_state_may_come_back_in_other_containers(loader):
    state = stored(loader)
    changed = {name: np.array(value) for name, value in reversed(state.items())}
    other = LoaderBase(numbered(23), 4, shuffle=True)
    other.load_state_dict(MappingProxyType(changed))
    assert stored(other) == state


def test_other_columns_do_not_disturb_an_epoch_that_has_begun():
    loader = LoaderBase(in_memory(150_000), 40_000, shuffle=True, buffer_size="3MB")
    first = ids(next(loader))
    loader.input_schema = loader.input_schema.select_by_name(["id"])
    loader.load_state_dict(stored(loader))
    assert sorted(first + flat(batches(loader))) == list(range(150_000))


def test_a_new_state_has_no_key_that_an_old_one_lacks(loader):
    """`torch.distributed.checkpoint` refuses a checkpoint that lacks a key of the new loader's."""
    assert stored(loader).keys() == PINNED["in memory"]["state"].keys()
