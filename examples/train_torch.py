"""Trains a click model in PyTorch. Ragged histories go straight into an `EmbeddingBag`.

Run it with `python examples/train_torch.py`.
"""

import tempfile

import torch
from clicks import ITEMS, write_clicks
from torch import nn

from merlin.loader import Dataset
from merlin.loader.torch import Loader


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(ITEMS, 8)
        self.history = nn.EmbeddingBag(ITEMS, 8, mode="sum", include_last_offset=True)
        self.head = nn.Linear(8 + 8 + 1, 1)

    def forward(self, features):
        history = self.history(features["history__values"], features["history__offsets"])
        inputs = [self.item(features["item"]), history, features["price"][:, None]]
        return self.head(torch.cat(inputs, dim=1))[:, 0]


def main(folder):
    train, test = Dataset(folder, targets="click").split([0.9, 0.1])
    loader = Loader(train, batch_size=512, shuffle=True)
    torch.manual_seed(0)
    model = ClickModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    for epoch in range(3):
        for features, click in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(features), click)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    with torch.no_grad():
        right = sum(((model(x) > 0) == click).sum().item() for x, click in Loader(test, 512))
    print(f"accuracy {right / test.num_rows:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(folder)
        main(folder)
