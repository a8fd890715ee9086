"""Trains a small recommender from Parquet, with a list column and a pretrained table.

python examples/demo.py            on generated ratings
python examples/demo.py FOLDER     on MovieLens: a folder with ratings.csv and movies.csv
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from torch import nn

from merlin.loader import Dataset
from merlin.loader.ops import Cast, Categorify, EmbeddingOperator
from merlin.loader.torch import Loader

DIM = 16


def generated_ratings(users=2000, movies=1000, rows=200_000):
    """Ratings that follow hidden tastes and genres."""
    rng = np.random.default_rng(0)
    tastes, traits = rng.normal(size=(users, 4)), rng.normal(size=(movies, 4))
    user, movie = rng.integers(users, size=rows), rng.integers(movies, size=rows)
    names = np.array(["Action", "Comedy", "Drama", "Horror"])
    genres = pa.array([names[row > 0].tolist() for row in traits])
    score = (tastes[user] * traits[movie]).sum(1) * 0.4 + (traits[movie] > 0) @ [0.3, 0, 0.4, -0.7]
    rating = np.clip(3 + score + rng.normal(0, 0.3, rows), 0.5, 5)
    return pa.table(
        {"userId": user, "movieId": movie * 7919, "genres": genres.take(movie), "rating": rating}
    )


def movielens_ratings(folder):
    ratings, movies = (pa.csv.read_csv(folder / name) for name in ("ratings.csv", "movies.csv"))
    movie_rows = pc.index_in(ratings["movieId"], movies["movieId"])
    genres = pc.split_pattern(movies["genres"], "|").take(movie_rows)
    return ratings.select(["userId", "movieId", "rating"]).append_column("genres", genres)


def pretrain_movies(train):
    """A stand-in for vectors from another model: a low-rank sketch of who liked what.

    It sees only the training rows. Returns the user ids, the movie ids and a vector per movie.
    """
    features, rating = Loader(train, train.num_rows).peek()
    users, user_rows = features["userId"].unique(return_inverse=True)
    movies, movie_rows = features["movieId"].unique(return_inverse=True)
    places, liking = torch.stack([movie_rows, user_rows]), (rating - rating.mean()).float()
    matrix = torch.sparse_coo_tensor(places, liking, check_invariants=True)
    vectors = torch.svd_lowrank(matrix, DIM, niter=8)[0]
    return users.numpy(), movies.numpy(), (vectors / vectors.std()).clamp(-2, 2).numpy()


class Recommender(nn.Module):
    """A user's bias, plus their taste for the movie's pretrained vector and genres."""

    def __init__(self, users, genres, mean):
        super().__init__()
        self.mean = mean
        self.users = nn.Embedding(users, DIM + 1)
        self.genres = nn.EmbeddingBag(genres, DIM + 1, include_last_offset=True)
        self.movies = nn.Linear(DIM, DIM + 1)
        for table in (self.users, self.genres):
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, features):
        user = self.users(features["userId"])
        genres = self.genres(features["genres__values"], features["genres__offsets"])
        movie = self.movies(features["movie_vector"]) * 0.2 + genres
        return self.mean + user[:, 0] + movie[:, 0] + (user[:, 1:] * movie[:, 1:]).sum(1)


def error(predict, loader):
    """The root of the mean squared error."""
    with torch.no_grad():
        squares = torch.cat([(predict(features) - rating) ** 2 for features, rating in loader])
    return squares.mean().sqrt().item()


def train_and_test(path, genres, epochs):
    train, test = Dataset(path, targets="rating").split([0.9, 0.1])
    users, movies, vectors = pretrain_movies(train)
    transforms = [
        Categorify({"userId": users, "genres": genres}),
        Cast("float32", columns=["rating"]),
        # A movie that only the held-out rows have is unknown, and gets zeros.
        EmbeddingOperator(vectors, "movieId", "movie_vector", id_lookup_table=movies),
    ]
    loader = Loader(train, 1024, shuffle=True, transforms=transforms, progress=True)
    mean = sum(rating.sum().item() for _, rating in Loader(train, 65536)) / train.num_rows
    model = Recommender(len(users) + 1, len(genres) + 1, mean)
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

    held_out = Loader(test, 4096, transforms=transforms)
    print(f"held-out RMSE: {error(model, held_out):.4f}")
    print(f"predicting the mean: {error(lambda _: mean, held_out):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("movielens", nargs="?", type=Path, help="a MovieLens folder")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()
    folder = arguments.movielens and arguments.movielens.expanduser()
    if folder and not all((folder / name).is_file() for name in ("ratings.csv", "movies.csv")):
        parser.error(f"{folder} needs ratings.csv and movies.csv, as in MovieLens' ml-latest-small")
    torch.manual_seed(0)
    ratings = movielens_ratings(folder) if folder else generated_ratings()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "ratings.parquet"
        pq.write_table(ratings, path, row_group_size=16384)
        train_and_test(path, pc.unique(pc.list_flatten(ratings["genres"])), arguments.epochs)


if __name__ == "__main__":
    main()
