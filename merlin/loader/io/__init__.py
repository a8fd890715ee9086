"""`Dataset`, and the sources that it reads."""

from merlin.loader.io.dataset import Dataset

__all__ = ["Dataset"]
