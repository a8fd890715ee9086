import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve_onnx.py"
ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["merlin", "torch", "onnx", "pyarrow", "numba"]))
runpy.run_path(sys.argv[1])["score"](sys.argv[2])
"""


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # PyTorch's exporter warns of its own code.
def test_the_runtime_alone_scores_as_the_trained_model_does(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch, *_ = map(pytest.importorskip, ["torch", "onnxscript", "onnxruntime"])
    workflow, model = runpy.run_path(EXAMPLE)["train"](path := tmp_path / "ranker.onnx")
    command = [sys.executable, "-c", ALONE, EXAMPLE, path]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    after_books, after_tools = np.array(re.findall(r"\d\.\d+", printed), float).reshape(2, 3)
    assert after_books[0] > 0.5 > after_books[1]
    assert after_tools[1] > 0.5 > after_tools[0]
    request = {"item": ["book-3", "tool-3", "never seen"], "item_history": ["book-1", "book-7"] * 6}
    features = {k: torch.as_tensor(v) for k, v in workflow.transform(request).to_dict().items()}
    np.testing.assert_allclose(after_books, model(**features).detach(), atol=1e-4)
