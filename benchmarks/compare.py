"""Runs every contender on every workload, each in its own process, and prints the ratios."""

import argparse
import importlib.util
import json
import math
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from benchmarks.chart import draw
from benchmarks.workloads import WORKLOADS, dataset

NAMES = {
    "ours": "merlin-loader",
    "release": "last release",
    "read_ahead_loop": "read-ahead loop",
    "careful_loop": "careful loop",
    "gpu_loop": "GPU loop",
    "pyarrow_loop": "pyarrow loop",
    "polars_loop": "Polars loop",
    "vortex_loop": "Vortex loop",
    "torch_dataloader": "DataLoader",
    "huggingface": "HF streaming",
    "merlin_dataloader": "Merlin 23.8",
    "tf_data": "tf.data",
    "floor": "decode only",
}
OURS = {"ours", "release"}


def runnable_workloads() -> list[str]:
    """Those for a GPU only where PyTorch sees one, and those for CuPy or cuDF if installed."""
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    has_gpu = shutil.which("nvidia-smi") and not subprocess.run(probe).returncode
    return [
        name
        for name, workload in WORKLOADS.items()
        if (has_gpu or not workload.device)
        and (not workload.engine or importlib.util.find_spec(workload.engine))
        and (not workload.cupy_table or importlib.util.find_spec("cupy"))
    ]


def contenders_for(workload) -> list[str]:
    if workload.framework != "torch":
        return ["ours", "release", *["tf_data"] * (workload.framework == "tensorflow")]
    if workload.cached or workload.device:
        on_gpu = bool(workload.device) and (workload.cupy_table or not workload.lookup)
        loops = ["read_ahead_loop", *["gpu_loop"] * on_gpu, "pyarrow_loop", "polars_loop"]
        return ["ours", "release", *loops]
    if workload.fitted or workload.data == "words":
        return ["ours", "release", "careful_loop"]
    left_out = {"tf_data", "gpu_loop", "careful_loop"}
    if not importlib.util.find_spec("vortex"):
        left_out.add("vortex_loop")
    if workload.stacked or workload.width or workload.data == "spark":
        left_out.add("merlin_dataloader")  # It would need NVTabular for these.
    return [name for name in NAMES if name not in left_out]


def measure(python: str, contender: str, workload: str, warm_up: str) -> dict:
    command = [python, "-m", "benchmarks.measure", contender, workload, warm_up]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{contender} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def is_comparable(workload, name: str) -> bool:
    """The peers have hashes of their own, and standardised values add up to rounding errors."""
    return not name.startswith("dense" if workload.fitted else "sparse")


def check_same_rows(workload: str, runs: dict[str, list[dict]]) -> None:
    expected = runs["ours"][0]["sums"]
    for contender, results in runs.items():
        for sums in filter(None, (result.get("sums") for result in results)):
            for name in ["rows"] if contender == "floor" else expected:
                if contender not in OURS and not is_comparable(WORKLOADS[workload], name):
                    continue
                if not math.isclose(sums.get(name, math.nan), expected[name], rel_tol=1e-7):
                    raise SystemExit(f"{contender} differs from ours on {workload}, in {name}.")


def run(arguments) -> tuple[dict[str, dict[str, list[dict]]], dict[tuple[str, str], str]]:
    """The results, and the errors of the peers that failed, which cost only their own cells."""
    jobs = [
        (workload, contender)
        for workload in arguments.workloads
        for contender in contenders_for(WORKLOADS[workload])
        if contender in [*arguments.contenders, "ours"]
        and (contender != "merlin_dataloader" or arguments.merlin_python)
    ]
    results, failures = defaultdict(dict), {}
    for workload, contender in tqdm(jobs * arguments.rounds, unit="run", disable=None):
        dataset(WORKLOADS[workload].data)
        runs = results[workload]
        is_repeat = contender in runs
        if (workload, contender) in failures or (
            is_repeat and not is_worth_repeating(contender, runs)
        ):
            continue
        python = arguments.merlin_python if contender == "merlin_dataloader" else sys.executable
        try:
            result = measure(python, contender, workload, "plain" if is_repeat else "check")
        except RuntimeError as error:
            if contender == "ours":
                raise
            failures[workload, contender] = str(error)
            continue
        runs.setdefault(contender, []).append(result)
        tqdm.write(f"{workload}, {contender}: {_rate([result])}M rows/s", sys.stderr)
        check_same_rows(workload, runs)
    return results, failures


def median(runs: list[dict], field: str) -> float:
    return statistics.median(value for run in runs for value in run[field])


def best_peer(runs: dict[str, list[dict]]) -> float | None:
    peers = runs.keys() - OURS - {"floor"}
    return max((median(runs[name], "rate") for name in peers), default=None)


def is_worth_repeating(contender: str, runs: dict[str, list[dict]]) -> bool:
    """A peer at under half the best one's speed will not become the best."""
    if runs[contender][0]["slow"]:
        return False
    return contender in OURS or 2 * median(runs[contender], "rate") > (best_peer(runs) or 0)


def print_table(title: str, results: dict, cell, ratio: bool = False) -> None:
    shown = [name for name in NAMES if any(name in runs for runs in results.values())]
    header = [
        "workload",
        *(NAMES[name] for name in shown),
        *(["over best peer", "over release"] * ratio),
    ]
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for workload, runs in results.items():
        cells = [cell(runs[name]) if name in runs else "" for name in shown]
        if ratio:
            ours, best = median(runs["ours"], "rate"), best_peer(runs)
            cells.append(f"**{ours / best:.1f}x**" if best else "")
            cells.append(
                f"{ours / median(runs['release'], 'rate'):.2f}x" if "release" in runs else ""
            )
        print(f"| {workload} | {' | '.join(cells)} |")


def _rate(runs: list[dict]) -> str:
    return f"{median(runs, 'rate') / 1e6:.3g}{'†' if runs[0].get('slow') else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=runnable_workloads())
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--merlin-python", help="a Python that has merlin-dataloader 23.8")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    arguments = parser.parse_args()
    results, failures = run(arguments)
    print_table("Million rows a second († one epoch, with no warm-up)", results, _rate, ratio=True)
    print_table("Seconds to the first batch", results, lambda runs: f"{median(runs, 'first'):.2f}")
    print_table("Peak MB above set-up", results, lambda runs: f"{median(runs, 'memory') / 1e6:.0f}")
    if arguments.chart:
        rates = {
            workload: (median(runs["ours"], "rate"), best)
            for workload, runs in results.items()
            if (best := best_peer(runs))
        }
        arguments.chart.write_text(draw(rates))
    if failures:
        raise SystemExit("\n".join(failures.values()))


if __name__ == "__main__":
    main()
