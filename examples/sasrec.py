"""SASRec, a transformer that predicts each user's next movie, from a raw log to a served request.

python examples/sasrec.py FOLDER     a MovieLens folder; without one, a log is made up
"""

import torch
from movielens import arguments, report_hit_rates
from torch import nn

from merlin.loader import Dataset, Workflow, ops
from merlin.loader.torch import Loader

LENGTH, DIM = 30, 64


def prepare(folder):
    """One sequence a user to train on. Each user's last movie is held out, with all before it."""
    log = Dataset(folder / "ratings.csv", columns=["userId", "movieId", "timestamp"])
    events = log.k_core(["userId", "movieId"], 5)
    train, _ = events.split_last(1, by="userId", order_by="timestamp")
    rows = events.with_history("movieId", "userId", "timestamp", 10_000, strict=False)
    _, test = rows.split_last(1, by="userId", order_by="timestamp")

    sequences = train.sequences("userId", "timestamp", min_length=2)
    examples = ["movieId"] >> ops.Categorify() >> ops.RandomCrop(LENGTH + 1) >> ops.NextItem("next")
    workflow = Workflow(examples >> ops.Padding(LENGTH, side="left"))
    return sequences, test, workflow.fit(sequences)


class SasRec(nn.Module):
    def __init__(self, codes):
        super().__init__()
        self.movies, self.places = nn.Embedding(codes, DIM, 0), nn.Embedding(LENGTH, DIM)
        for table in self.movies, self.places:
            nn.init.normal_(table.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, 0.2, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(DIM), enable_nested_tensor=False)
        self.drop = nn.Dropout(0.2)

    def forward(self, codes):
        """After each place, a vector to compare with every movie's."""
        vectors = self.drop(self.movies(codes) * DIM**0.5 + self.places.weight)
        earlier = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.layers(vectors, earlier, is_causal=True)

    def scores(self, vectors):
        return vectors @ self.movies.weight.T


def main(folder, epochs, out):
    train, test, workflow = prepare(folder)
    model = SasRec(workflow.output_schema["movieId"].int_domain.max + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    loader = Loader(train, 64, shuffle=True, transforms=workflow)
    for features, following in loader.epochs(epochs):
        real = following > 0
        scores = model.scores(model(features["movieId"])[real])
        loss = nn.functional.cross_entropy(scores, following[real])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    workflow.save(out / "features")
    torch.save(model.eval().state_dict(), out / "model.pt")

    # In serving, the same graph keeps each history's latest movies and makes no target.
    served = Workflow.load(out / "features")

    def score(histories):
        codes = torch.from_numpy(served.transform({"movieId": histories})["movieId"].values)
        return model.scores(model(codes)[:, -1])

    report_hit_rates(score, test, served.vocabulary("movieId"))
    history = served.vocabulary("movieId").ids[:3].tolist()
    best = score([history])[0].topk(5).indices
    print(f"after {history}: {served.decode('movieId', best.tolist())}")


if __name__ == "__main__":
    with arguments(__doc__, epochs=100) as given:
        main(*given)
