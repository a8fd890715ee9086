import re
from pathlib import Path

import pytest

from merlin.loader import Workflow
from tests.processes import run

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(("name", "epochs"), [("sasrec", 1), ("two_tower", 1)])
def test_the_served_model_beats_a_baseline(name, epochs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    printed, _ = run(EXAMPLES / f"{name}.py", f"--epochs={epochs}", "--out", tmp_path)
    model, *popular = map(float, re.findall(r"\d+\.\d+", printed))
    assert model > 5 * (popular[0] if popular else 10 / 101) > 0  # Or chance, among 101 movies.
    assert re.search(r"after \[.*\]: \[(\d+, ){4}\d+\]", printed)
    assert Workflow.load(tmp_path / "features").output_schema["movieId"].int_domain.max == 400


def test_window_features_rank_later_days_better_and_are_served_alike():
    printed, _ = run(EXAMPLES / "ranking.py")
    without, with_windows = map(float, re.findall(r"features: (0\.\d+)", printed))
    assert 0.6 < without < with_windows - 0.02
    assert "the same features as in training" in printed
