"""`Dataset`: it opens a source, derives others from it, and reads their rows into batches."""

from merlin.loader.dataset.dataset import Dataset

__all__ = ["Dataset"]
