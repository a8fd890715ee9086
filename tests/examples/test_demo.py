import re
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("data", ["generated", "movielens-small"])
def test_the_loss_falls_and_the_model_beats_the_mean(data, request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pytest.importorskip("torch")
    folder = [] if data == "generated" else [request.getfixturevalue("shared_data") / data]
    command = [sys.executable, DEMO, "--epochs=2", *folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second, held_out, baseline = map(float, re.findall(r"\d+\.\d+", done.stdout))
    assert second < first
    assert held_out < 0.9 * baseline
    assert re.search(r"movies for user 1: \[(\d+, ){4}\d+\]", done.stdout)
    assert "rows/s" in done.stderr
