"""SASRec, a transformer that predicts each user's next movie, from a raw log to a served request.

python examples/sasrec.py FOLDER     a MovieLens folder; without one, a log is made up
"""

import torch
from movielens import arguments
from torch import nn

from merlin.loader import Dataset, Workflow, ops
from merlin.loader.torch import Loader

LENGTH, DIM = 200, 64
BATCHES = {"batch_size": 64, "max_tokens": {"movieId": 512}, "lists": "columns"}


def prepare(folder):
    """One sequence a user. Those to train on lack the last movie."""
    log = Dataset(folder / "ratings.csv", columns=["userId", "movieId", "timestamp"])
    events = log.k_core(["userId", "movieId"], 5)
    earlier, _ = events.split_last(1, by="userId", order_by="timestamp")
    train, test = (rows.sequences("userId", "timestamp") for rows in (earlier, events))
    unseen = ops.NegativeSampler(k=100, name="unseen", power=0, replace=False, fixed_by="userId")
    codes = ["movieId"] >> ops.Categorify()
    examples = codes >> ops.RandomCrop(LENGTH + 1) >> ops.NextItem("next") >> ops.ListSlice(-LENGTH)
    return train, test, Workflow(examples + (codes >> unseen)["unseen"]).fit(train)


class SasRec(nn.Module):
    def __init__(self, codes):
        super().__init__()
        self.movies, self.places = nn.Embedding(codes, DIM, 0), nn.Embedding(LENGTH, DIM)
        for table in self.movies, self.places:
            nn.init.normal_(table.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, 0.2, norm_first=True)
        layer.self_attn.dropout = 0  # It is slow on a CPU.
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(DIM), enable_nested_tensor=False)

    def forward(self, lists):
        """After each movie of the lists, which lie end to end, a score for every movie."""
        codes, offsets = torch.as_tensor(lists.values), torch.as_tensor(lists.offsets)
        at, user = torch.arange(len(codes)), torch.repeat_interleave(offsets.diff())
        vectors = self.movies(codes) * DIM**0.5 + self.places(at - offsets[user])
        hidden = (at[:, None] < at) | (user[:, None] != user)
        return self.layers(vectors, hidden) @ self.movies.weight.T


def main(folder, epochs, out):
    train, test, workflow = prepare(folder)
    model = SasRec(workflow.output_schema["movieId"].int_domain.max + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
    loader = Loader(train, shuffle=True, transforms=workflow, **BATCHES)
    for features, following in loader.epochs(epochs):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features["movieId"]), following.values).backward()
        optimizer.step()
    workflow.save(out / "features")
    torch.save(model.eval().requires_grad_(False).state_dict(), out / "model.pt")

    # In evaluation and serving, the same graph keeps the latest movies and makes no target.
    served, hits = Workflow.load(out / "features"), 0
    for features, _ in Loader(test, training=False, transforms=served, **BATCHES):
        movies, last = features["movieId"], features["movieId"].offsets[1:] - 1
        scores = model(movies)[last - 1]
        beaten = scores.gather(1, features["unseen"]) < scores.gather(1, movies.values[last, None])
        hits += int((beaten.sum(1) > 90).sum())
    print(f"HR@10, among 100 unseen movies: {hits / test.num_rows:.4f}")
    history = served.vocabulary("movieId").ids[:3].tolist()
    best = model(served.transform({"movieId": [history]})["movieId"])[-1].topk(5).indices
    print(f"after {history}: {served.decode('movieId', best.tolist())}")


if __name__ == "__main__":
    with arguments(__doc__, epochs=20) as given:
        main(*given)
