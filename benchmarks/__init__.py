"""Benchmarks. Run each as `python -m benchmarks.NAME`; docs/performance.md has the results."""

import os

# What is timed must be the kernels, and not what stands in for them while they are compiled.
os.environ.setdefault("MERLIN_LOADER_COMPILE", "wait")
