"""One file for each way to load. `prepare(workload)` does the set-up, and returns a function
that gives one shuffled epoch as `(features, label)`."""
