"""One ONNX file, from a request's raw ids to its scores.

    python examples/serve_onnx.py train ranker.onnx
    python examples/serve_onnx.py score ranker.onnx

`train` needs the extras `torch`, `events` and `onnx`, and onnxscript for PyTorch's exporter.
`score` needs only ONNX Runtime and NumPy.
"""

import argparse
import os

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

ITEMS = np.array([f"{kind}-{number}" for kind in ("book", "tool") for number in range(20)], object)


def made_up_log(rows=6000):
    """Each user prefers books or tools, which only the history shows."""
    rng = np.random.default_rng(0)
    user, is_liked = rng.integers(300, size=rows), rng.random(rows) < 0.8
    item = 20 * ((user % 2 == 1) == is_liked) + rng.integers(20, size=rows)
    return {"user": user, "time": np.arange(rows), "item": ITEMS[item], "click": is_liked}


def train(path):
    import torch
    from torch import nn

    from merlin.loader import Dataset, Workflow, ops
    from merlin.loader.torch import Loader

    class Ranker(nn.Module):
        def __init__(self, items):
            super().__init__()
            self.items, self.head = nn.Embedding(items, 8, padding_idx=0), nn.Linear(9, 1)

        def forward(self, item, item_history, price):
            match = self.items(item) * self.items(item_history).mean(1)
            return self.head(torch.cat([match, price[:, None]], 1))[:, 0].sigmoid()

    data = Dataset(made_up_log(), targets="click").with_history("item", "user", "time", 8)
    prices = {"item": ITEMS, "price": np.linspace(5, 90, len(ITEMS), dtype=np.float32)}
    joined = ["item"] >> ops.JoinExternal(prices, "item", name="prices")
    price = joined["price"] >> ops.FillMedian() >> ops.LogOp() >> ops.Normalize()
    codes = ["item", "item_history"] >> ops.Categorify() >> ops.Padding(8)
    workflow = Workflow(codes + price).fit(data)

    torch.manual_seed(0)
    model = Ranker(workflow.output_schema["item"].int_domain.max + 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    loader = Loader(data, 256, shuffle=True, seed=0, transforms=workflow)
    for _ in range(8):
        for features, clicks in loader:
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy(model(**features), clicks.float()).backward()
            optimizer.step()

    # The model's inputs have the names of the workflow's outputs, which is how the two are joined.
    example, _ = loader.peek()
    exported = torch.onnx.export(
        model.eval(),
        kwargs=dict(example),
        dynamic_shapes={name: {0: torch.export.Dim.DYNAMIC} for name in example},
        output_names=["score"],
        verbose=False,
    )
    workflow.to_onnx(path, model=exported)
    return workflow, model


def score(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It would mention each optional input.
    session = onnxruntime.InferenceSession(path, options)
    candidates = ["book-3", "tool-3", "never seen"]
    for history in ["book-1", "book-7"] * 6, ["tool-2", "tool-9"] * 6:
        request = {
            "item": np.array(candidates, object),
            "item_history__values": np.array(history, object),
            "item_history__offsets": np.array([0, len(history)]),  # One row goes with them all.
        }
        (scores,) = session.run(["score"], request)
        ranked = ", ".join(f"{item} {p:.4f}" for item, p in zip(candidates, scores, strict=True))
        print(f"After {history[-1]}: {ranked}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["train", "score"])
    parser.add_argument("path", help="the ONNX file")
    arguments = parser.parse_args()
    {"train": train, "score": score}[arguments.command](arguments.path)
