"""What the examples on MovieLens share: their arguments, a made-up log, and the hit rate."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from merlin.loader.ops import Categorify
from merlin.loader.torch import Loader


@contextlib.contextmanager
def arguments(description, epochs):
    """Gives a folder with ratings.csv and movies.csv, the epochs, and a place for results."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("movielens", nargs="?", type=Path, help="by default, a log is made up")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--out", type=Path, help="keep the workflow and the model here")
    given = parser.parse_args()
    folder = given.movielens and given.movielens.expanduser()
    if folder and not all((folder / name).is_file() for name in ("ratings.csv", "movies.csv")):
        parser.error(f"{folder} needs ratings.csv and movies.csv, as in MovieLens' ml-latest-small")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        yield folder or write_log(Path(scratch)), given.epochs, given.out or Path(scratch)


def write_log(folder, users=1000, movies=400, each=60):
    """Ratings in MovieLens' format. Each user drifts through the catalogue, with hidden tastes."""
    rng = np.random.default_rng(0)
    tastes, traits = rng.normal(size=(users, 4)), rng.normal(size=(movies, 4))
    steps = rng.integers(1, 6, (users, each))
    movie = (rng.integers(movies, size=(users, 1)) + steps.cumsum(1)).ravel() % movies
    user = np.repeat(np.arange(users), each)
    score = (tastes[user] * traits[movie]).sum(1) * 0.2 + (traits[movie] > 0) @ [0.5, 0, 0.6, -0.9]
    rating = np.clip(3 + score + tastes[user, 0] * 0.4 + rng.normal(0, 0.3, len(user)), 0.5, 5)
    time = 10**9 + rng.integers(1, 10**5, (users, each)).cumsum(1).ravel()
    log = {"userId": user, "movieId": movie * 7919, "rating": rating.round(1), "timestamp": time}
    pa.csv.write_csv(pa.table(log).sort_by("timestamp"), folder / "ratings.csv")
    names = np.array(["Action", "Comedy", "Drama", "Horror"])
    genres = ["|".join(names[row > 0]) for row in traits]
    catalogue = pa.table({"movieId": np.arange(movies) * 7919, "genres": genres})
    pa.csv.write_csv(catalogue, folder / "movies.csv")
    return folder


def report_hit_rates(score, test, vocabulary):
    """How often a user's last movie is among the ten best that they had not seen.

    `score` takes users' raw histories, and gives each of them a score for every movie's code.
    """

    def popularity(histories):  # A vocabulary is ordered by count.
        return -torch.arange(len(vocabulary) + 1.0).repeat(len(histories), 1)

    graph = ["movieId", "movieId_history"] >> Categorify(vocabulary)
    for name, method in ("model", score), ("most popular", popularity):
        hits = 0
        for features, _ in Loader(test, 1024, lists="columns"):
            codes = graph.transform(features).to_dict()
            with torch.no_grad():
                scores = method(features["movieId_history"].cpu())
            users = np.repeat(np.arange(len(scores)), np.diff(codes["movieId_history__offsets"]))
            scores[users, codes["movieId_history__values"]] = scores[:, 0] = -torch.inf
            hits += (scores.topk(10).indices.numpy() == codes["movieId"][:, None]).sum()
        print(f"HR@10, {name}: {hits / test.num_rows:.4f}")
