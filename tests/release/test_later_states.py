"""A loader state of commit 3de99fc goes on with the rows that it would have given."""

import json
from pathlib import Path

import pytest

from tests.release import large_sources
from tests.release import later_sources as sources
from tests.release import sources as first_sources

PINNED = json.loads((sources.STORED / "states.json").read_text())


@pytest.mark.parametrize("name", PINNED)
def test_a_restored_loader_gives_the_same_rows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(sources.STORED)  # The Iceberg table's paths are relative.
    pinned, dataset = PINNED[name], sources.SOURCES[name](tmp_path)
    with sources.loader(dataset) as restored:
        restored.load_state_dict(pinned["state"])
        saved_again = restored.state_dict()
        assert sources.rows(restored) == pinned["rest"]
        assert sources.rows(restored) == pinned["next epoch"]
    assert sources.second_rank(dataset, pinned["state"]) == pinned["resized"]
    assert sources.second_rank(dataset, saved_again) == pinned["resized"]


def test_a_new_loader_keeps_the_order_of_data_in_small_groups(tmp_path):
    pinned = PINNED["small groups"]
    with sources.loader(sources.SOURCES["small groups"](tmp_path)) as fresh:
        fresh.set_epoch(1)
        assert sources.rows(fresh) == pinned["seen"] + pinned["rest"]


@pytest.mark.filterwarnings("ignore::merlin.loader.errors.PerformanceWarning")  # The small buffer.
@pytest.mark.parametrize("name", large_sources.SOURCES)
def test_large_data_is_cut_into_the_same_groups(name, tmp_path):
    pinned = json.loads(large_sources.PINNED.read_text())[name]
    with large_sources.loader(large_sources.SOURCES[name](tmp_path)) as restored:
        restored.load_state_dict(pinned["state"])
        assert large_sources.next_rows(restored) == pinned["next"]


SECOND = json.loads((Path(__file__).parent / "stored" / "states-version-2.json").read_text())
"""Written by the first code with that version. If their test fails, mend the code; never these."""


@pytest.mark.parametrize("name", SECOND)
def test_a_state_of_version_2_gives_the_same_rows(name, tmp_path):
    pinned, dataset = SECOND[name], (first_sources.SOURCES | sources.SOURCES)[name](tmp_path)
    with sources.loader(dataset) as restored:
        restored.load_state_dict(pinned["state"])
        assert sources.rows(restored) == pinned["rest"]
    assert sources.second_rank(dataset, pinned["state"]) == pinned["resized"]
