"""One rank's time to plan an epoch of 10 billion rows in 100,000 groups, among 1,024 ranks."""

import statistics
import time

import numpy as np

from merlin.loader.plan import Plan, Stage

ROWS, GROUPS, RANKS, BATCH_SIZE = 10**10, 100_000, 1024, 4096
WINDOW_ROWS = 1_500_000  # The default buffer, for rows of 40 four-byte columns.
GOAL_SECONDS = 2
RESIZES = [Stage(1000, 4096, 500), Stage(512, 8192, 500), Stage(2048, 1024, 1000)]
REPEATS = 5


def seconds_to_plan(plan: Plan, earlier: list[Stage], key: int) -> float:
    started = time.perf_counter()
    share = plan.share(key, earlier, RANKS, BATCH_SIZE, RANKS - 1)
    list(plan.windows(share.pieces))
    return time.perf_counter() - started


def main() -> None:
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.2, 1.8, GROUPS)
    group_rows = rng.multinomial(ROWS, weights / weights.sum()).tolist()
    plan = Plan(group_rows, shuffle=True, drop_last=False, window_rows=WINDOW_ROWS)
    print(f"| resizes earlier in the epoch | seconds | under {GOAL_SECONDS} s |\n|--:|--:|---|")
    for count in (0, 1, len(RESIZES)):
        times = [seconds_to_plan(plan, RESIZES[:count], key) for key in range(REPEATS)]
        seconds = statistics.median(times)
        print(f"| {count} | {seconds:.2f} | {'yes' if seconds < GOAL_SECONDS else 'NO'} |")


if __name__ == "__main__":
    main()
