"""A click ranker, from raw impressions, clicks and prices to a served request.

python examples/ranking.py     the logs are made up
"""

import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import torch
from torch import nn

from merlin.loader import Dataset, Workflow, col, count, ops
from merlin.loader.torch import Loader

START, DAYS, USERS, ITEMS, SHOWN = datetime(2025, 3, 1), 14, 500, 200, 5
DELAY = timedelta(minutes=5)  # How long an event takes to reach the server.
WINDOWS = {"1d": timedelta(days=1), "7d": timedelta(days=7)}


def write_logs(folder, visits=20_000):
    """Each visit shows a few items. Users' moods, items' appeal and prices change over the days."""
    rng = np.random.default_rng(0)
    second = np.sort(rng.integers(0, DAYS * 86400, visits)).repeat(SHOWN)
    user, day = rng.integers(USERS, size=visits).repeat(SHOWN), second // 86400
    item = (rng.integers(ITEMS, size=(visits, 1)) + 37 * np.arange(SHOWN)).ravel() % ITEMS
    mood, appeal = (rng.normal(0, 0.4, (DAYS, size)).cumsum(0) for size in (USERS, ITEMS))
    price = rng.uniform(5, 50, ITEMS) * rng.choice([1, 0.7], (DAYS, ITEMS), p=[0.8, 0.2])
    odds = mood[day, user] + appeal[day, item] - 3 * np.log(price / price.max(0))[day, item] - 2
    clicked = odds > rng.logistic(size=len(odds))

    start = np.datetime64(START, "s")
    shown = {"user": user, "item": item, "time": start + second}
    clicks = {name: values[clicked] for name, values in shown.items()}
    clicks["time"] = clicks["time"] + rng.integers(1, 300, clicked.sum())
    days, items = np.indices(price.shape).reshape(2, -1)
    prices = {"item": items, "time": start + days * 86400 - 1, "price": price.ravel()}
    logs = {"impressions": shown, "clicks": clicks, "prices": prices}
    return {
        name: Dataset(log, cache_dir=folder / "cache").to_parquet(folder / name)
        for name, log in logs.items()
    }


def with_features(rows, key, logs):
    """What was known of a user or an item at each row's time. Training and serving both call it."""
    for log in "impressions", "clicks":
        counts = {f"{key}_{log}": count()}
        rows = rows.with_aggregates(
            counts, key, "time", window=WINDOWS, lag=DELAY, events=logs[log]
        )
    if key == "user":
        return rows
    usual = {"usual_price": col("price").max()}
    rows = rows.with_aggregates(usual, key, "time", window=WINDOWS["7d"], events=logs["prices"])
    return rows.join_asof(logs["prices"], key, "time")


def graphs():
    """The model's inputs without the window features, and with them."""
    ids = ["user", "item"] >> ops.Categorify()
    price = ["price"] >> ops.LogOp()
    rates = {
        f"{key}_rate_{name}": (col(f"{key}_clicks_{name}") + 1)
        / (col(f"{key}_impressions_{name}") + 5)
        for key in ("user", "item")
        for name in WINDOWS
    }
    windows = ["*"] >> ops.Compute(discount=col("price") / col("usual_price"), **rates)
    return [
        ids + (numbers >> ops.Normalize() >> ops.Stack("numbers"))
        for numbers in (price, price + windows[["discount", *rates]])
    ]


class Ranker(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.users, self.items = (
            nn.Embedding(schema[name].int_domain.max + 1, 4) for name in ("user", "item")
        )
        width = 8 + schema["numbers"].shape[1]
        self.layers = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))
        for table in self.users, self.items:
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, features):
        parts = self.users(features["user"]), self.items(features["item"]), features["numbers"]
        return self.layers(torch.cat(parts, 1).float()).squeeze(1)


def trained(workflow, rows):
    torch.manual_seed(0)
    model = Ranker(workflow.output_schema)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for features, clicked in Loader(rows, 512, shuffle=True, transforms=workflow).epochs(2):
        loss = nn.functional.binary_cross_entropy_with_logits(model(features), clicked.float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.requires_grad_(False)


def auc(model, workflow, rows):
    """The chance that a clicked impression scores above one that was not."""
    features, clicked = Loader(rows, rows.num_rows, transforms=workflow).peek()
    clicked = clicked[model(features).argsort()]
    return float((~clicked).cumsum(0)[clicked].sum() / (clicked.sum() * (~clicked).sum()))


def serve(folder, logs, now, request):
    """The features of a request, from side tables that are made of the events before `now`."""
    known = {name: log.filter(col("time") < now) for name, log in logs.items()}
    graph = ["user", "item"]
    for key, size in ("user", USERS), ("item", ITEMS):
        present = Dataset({key: range(size), "time": [now] * size}, cache_dir=folder / "cache")
        table = with_features(present, key, known)
        wanted = table.schema.excluding_by_name([key, "time"]).column_names
        graph = graph >> ops.JoinExternal(table, key, columns_ext=wanted)
    joined = graph.transform(request)
    return Workflow.load(folder / "workflow").transform(joined).to_dict()


def main(folder):
    logs = write_logs(folder)
    rows = logs["impressions"].with_labels(
        {"clicked": count() > 0}, ["user", "item"], "time", within=DELAY, events=logs["clicks"]
    )
    rows = with_features(with_features(rows, "user", logs), "item", logs)
    cut = START + timedelta(days=DAYS - 3)
    train = rows.filter(col("time") < cut - DELAY)  # Its labels are all known before the cut.
    test = rows.filter(col("time") >= cut)

    for name, graph in zip(["without", "with"], graphs(), strict=True):
        workflow = Workflow(graph).fit(train)
        model = trained(workflow, train)
        print(f"AUC on the last 3 days, {name} window features: {auc(model, workflow, test):.3f}")
    workflow.save(folder / "workflow")

    # Ask the server about one of the test days' visits, as of that moment.
    [(first, _)] = Loader(test.head(1), 1)
    user, now = int(first["user"]), np.datetime64(int(first["time"]), "s")
    visit = test.filter((col("user") == user) & (col("time") == now))
    items = Loader(visit, visit.num_rows).peek()[0]["item"].tolist()
    served = serve(folder, logs, now, {"user": [user] * len(items), "item": items})
    served = {name: torch.from_numpy(array) for name, array in served.items()}
    expected, _ = Loader(visit, visit.num_rows, transforms=workflow).peek()
    assert all(torch.equal(served[name], expected[name]) for name in expected)
    ranked = [items[at] for at in model(served).argsort(descending=True)]
    print(f"for user {user} at {now}: {ranked}, from the same features as in training")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
