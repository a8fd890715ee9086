"""A two-tower retrieval model with a sampled softmax, from a raw log to a served request.

python examples/two_tower.py FOLDER     a MovieLens folder; without one, a log is made up
"""

import torch
from movielens import arguments, report_hit_rates
from torch import nn

from merlin.loader import Dataset, Workflow, ops
from merlin.loader.torch import Loader

LENGTH, DIM = 10, 64


def prepare(folder):
    """A row for each event, with the movies before it. Each user's last one is held out."""
    log = Dataset(folder / "ratings.csv", columns=["userId", "movieId", "timestamp"])
    events = log.k_core(["userId", "movieId"], 5)

    def split(length):  # Histories are not stored, so a second length costs nothing.
        rows = events.with_history("movieId", "userId", "timestamp", length, strict=False)
        return rows.split_last(1, by="userId", order_by="timestamp")

    (train, _), (_, test) = split(LENGTH), split(10_000)
    movies = Dataset(folder / "movies.csv", columns=["movieId", "genres"], list_sep={"genres": "|"})
    genres = (["movieId"] >> ops.JoinExternal(movies, "movieId"))["genres"] >> ops.Categorify()
    codes = ["movieId", "movieId_history"] >> ops.Categorify()
    examples = codes["movieId"] >> ops.NegativeSampler(k=64, name="negatives", log_q=True)
    history = codes["movieId_history"] >> ops.Padding(LENGTH, side="left")
    return train, test, Workflow(examples + history + genres).fit(train)


class Towers(nn.Module):
    def __init__(self, schema):
        super().__init__()
        movies, genres = (schema[name].int_domain.max + 1 for name in ("movieId", "genres"))
        self.seen, self.movies = nn.Embedding(movies, DIM, 0), nn.Embedding(movies, DIM + 1)
        self.genres = nn.EmbeddingBag(genres, DIM + 1, include_last_offset=True)
        for weights in self.parameters():
            nn.init.normal_(weights, std=0.05)
        self.recency = nn.Parameter(torch.linspace(0.1, 0.5, LENGTH))

    def user(self, history):
        """The last number is 1, so that the movie's last number is its bias."""
        return nn.functional.pad(self.recency @ self.seen(history), (0, 1), value=1)

    def movie(self, features):
        genres = self.genres(features["genres__values"], features["genres__offsets"])
        return self.movies(features["movieId"]) + genres


def tensors(batch):
    return {name: torch.from_numpy(array) for name, array in batch.to_dict().items()}


def catalogue(workflow):
    """The movie tower's features, in the order of the codes. Code 0 is for an unknown movie."""
    ids = [None, *workflow.vocabulary("movieId").ids.tolist()]
    return tensors(workflow.transform({"movieId": ids}, columns=["movieId", "genres"]))


def main(folder, epochs, out):
    train, test, workflow = prepare(folder)
    model, movies = Towers(workflow.output_schema), catalogue(workflow)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005, weight_decay=0.05)
    for features, _ in Loader(train, 1024, shuffle=True, transforms=workflow).epochs(epochs):
        candidates = torch.column_stack([features["movieId"], features["negatives"]])
        log_q = torch.column_stack([features["movieId__log_q"], features["negatives__log_q"]])
        vectors = nn.functional.embedding(candidates, model.movie(movies))
        scores = torch.einsum("rd,rcd->rc", model.user(features["movieId_history"]), vectors)
        loss = -(scores - log_q).log_softmax(1)[:, 0].mean()  # Popular movies are drawn more.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    workflow.save(out / "features")
    torch.save(model.state_dict(), out / "model.pt")

    # The movies' vectors are made once, as for an index. A request runs only the user's tower.
    served = Workflow.load(out / "features")
    index = model.movie(catalogue(served)).detach()

    def score(histories):
        request = served.transform({"movieId_history": histories}, columns="movieId_history")
        return model.user(tensors(request)["movieId_history"]) @ index.T

    report_hit_rates(score, test, served.vocabulary("movieId"))
    history = served.vocabulary("movieId").ids[:3].tolist()
    best = score([history])[0].topk(5).indices
    print(f"after {history}: {served.decode('movieId', best.tolist())}")


if __name__ == "__main__":
    with arguments(__doc__, epochs=5) as given:
        main(*given)
