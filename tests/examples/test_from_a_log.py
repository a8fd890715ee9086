import re
import subprocess
import sys
from pathlib import Path

import pytest

from merlin.loader import Workflow

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(("name", "epochs"), [("sasrec", 4), ("two_tower", 1)])
def test_the_served_model_beats_the_most_popular_movies(name, epochs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command = [sys.executable, EXAMPLES / f"{name}.py", f"--epochs={epochs}", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    model, popular = map(float, re.findall(r"\d+\.\d+", done.stdout))
    assert model > 5 * popular > 0
    assert re.search(r"after \[.*\]: \[(\d+, ){4}\d+\]", done.stdout)
    assert Workflow.load(tmp_path / "features").output_schema["movieId"].int_domain.max == 400
