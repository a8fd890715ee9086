"""The training examples run, and their models learn."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.heavy
@pytest.mark.parametrize("framework", ["torch", "keras", "jax"])
def test_the_example_learns_to_predict_clicks(framework, monkeypatch, capsys):
    pytest.importorskip(framework)
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"train_{framework}.py"), run_name="__main__")
    name, value = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "accuracy"
    assert float(value) > 0.75  # Guessing gives about 0.5.
