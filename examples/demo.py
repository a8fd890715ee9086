"""From a log of ratings to a served prediction, with a small PyTorch model.

python examples/demo.py            on a made-up log
python examples/demo.py FOLDER     on MovieLens: a folder with ratings.csv and movies.csv
"""

import torch
from movielens import arguments
from torch import nn

from merlin.loader import Dataset, Workflow, ops
from merlin.loader.torch import Loader

DIM = 16


def prepare(folder):
    """Each rating with the user's 20 before it. Their last five are held out."""
    log = Dataset(folder / "ratings.csv", targets="rating", dtypes={"rating": "float32"})
    rows = log.with_history("rating", "userId", "timestamp", 20, strict=False)
    train, test = rows.split_last(5, by="userId", order_by="timestamp")

    movies = Dataset(folder / "movies.csv", columns=["movieId", "genres"], list_sep={"genres": "|"})
    ids = ["userId", "movieId"] >> ops.JoinExternal(movies, "movieId") >> ops.Categorify()
    recent = ["rating_history"] >> ops.Normalize() >> ops.Padding(20, side="left")
    return train, test, Workflow(ids + recent).fit(train)


class Recommender(nn.Module):
    """Biases, the user's taste for the movie and its genres, and how they have rated lately."""

    def __init__(self, schema, mean):
        super().__init__()
        users, movies, genres = (
            schema[name].int_domain.max + 1 for name in ("userId", "movieId", "genres")
        )
        self.mean = mean
        self.users, self.movies = nn.Embedding(users, DIM + 1), nn.Embedding(movies, DIM + 1)
        self.genres = nn.EmbeddingBag(genres, DIM + 1, include_last_offset=True)
        self.recent = nn.Linear(20, 1)
        for weights in self.parameters():
            nn.init.normal_(weights, std=0.01)

    def forward(self, features):
        user = self.users(features["userId"])
        genres = self.genres(features["genres__values"], features["genres__offsets"])
        movie = self.movies(features["movieId"]) + genres
        mood = self.recent(features["rating_history"])[:, 0]
        return self.mean + mood + user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)


def error(predict, loader):
    """The root of the mean squared error."""
    with torch.no_grad():
        squares = torch.cat([(predict(features) - rating) ** 2 for features, rating in loader])
    return squares.mean().sqrt().item()


def main(folder, epochs, out):
    train, test, workflow = prepare(folder)
    loader = Loader(train, 1024, shuffle=True, transforms=workflow, progress=True)
    mean = sum(rating.sum().item() for _, rating in Loader(train, 65536)) / train.num_rows
    model = Recommender(workflow.output_schema, mean)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005, weight_decay=0.1)

    for epoch in range(epochs):
        total = 0.0
        for features, rating in loader:
            loss = nn.functional.mse_loss(model(features), rating)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}", flush=True)

    held_out = Loader(test, 4096, transforms=workflow)
    print(f"held-out RMSE: {error(model, held_out):.4f}")
    print(f"predicting the mean: {error(lambda _: mean, held_out):.4f}")

    # A server needs only the saved workflow and the model. One user goes with many candidates.
    workflow.save(out / "features")
    served = Workflow.load(out / "features")
    candidates = served.vocabulary("movieId").ids[:500]
    request = {"userId": 1, "rating_history": [4.0, 5.0, 3.5], "movieId": candidates}
    arrays = served.transform(request).to_dict()
    scores = model({name: torch.from_numpy(array) for name, array in arrays.items()})
    print(f"movies for user 1: {candidates[scores.topk(5).indices.numpy()].tolist()}")


if __name__ == "__main__":
    with arguments(__doc__, epochs=3) as given:
        main(*given)
