"""A loader state of the release goes on with the rows that the release would have given."""

import json

import pytest

from tests.release import sources

PINNED = json.loads((sources.STORED / "states.json").read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")  # Of nulls, and of the small buffer.
@pytest.mark.parametrize("name", PINNED)
def test_a_restored_loader_gives_the_same_rows(name, tmp_path):
    pinned, dataset = PINNED[name], sources.SOURCES[name](tmp_path)
    with sources.loader(dataset) as restored:
        restored.load_state_dict(pinned["state"])
        assert sources.rows(restored) == pinned["rest"]
        assert sources.rows(restored) == pinned["next epoch"]
        restored.set_epoch(1)
        assert sources.rows([next(restored), next(restored)]) == pinned["seen"]
        assert restored.state_dict() == pinned["state"]
    assert sources.loader(dataset).state_dict()["window_rows"] == pinned["state"]["window_rows"]
