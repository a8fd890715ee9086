import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import run

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("data", ["generated", "movielens-small"])
def test_the_loss_falls_and_the_model_beats_the_mean(data, request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pytest.importorskip("torch")
    if data == "generated":  # In a new interpreter, as `make demo` runs it.
        done = subprocess.run([sys.executable, DEMO, "--epochs=2"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed, progress = done.stdout, done.stderr
    else:
        printed, progress = run(DEMO, "--epochs=2", request.getfixturevalue("shared_data") / data)
    first, second, held_out, baseline = map(float, re.findall(r"\d+\.\d+", printed))
    assert second < first
    assert held_out < 0.9 * baseline
    assert re.search(r"movies for user 1: \[(\d+, ){4}\d+\]", printed)
    assert "rows/s" in progress
