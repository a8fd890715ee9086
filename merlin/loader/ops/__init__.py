"""The built-in operators."""

from merlin.loader.ops.bucketize import Bucketize
from merlin.loader.ops.cast import Cast
from merlin.loader.ops.categorify import Categorify
from merlin.loader.ops.clip import Clip
from merlin.loader.ops.embeddings import EmbeddingOperator
from merlin.loader.ops.fill_missing import FillMissing
from merlin.loader.ops.hash_bucket import HashBucket
from merlin.loader.ops.log import LogOp
from merlin.loader.ops.negative_sampler import NegativeSampler
from merlin.loader.ops.normalize import Normalize
from merlin.loader.ops.padding import Padding
from merlin.loader.ops.preprocess import Preprocess
from merlin.loader.ops.rename import Rename
from merlin.loader.ops.stack import Stack

__all__ = [
    "Bucketize",
    "Cast",
    "Categorify",
    "Clip",
    "EmbeddingOperator",
    "FillMissing",
    "HashBucket",
    "LogOp",
    "NegativeSampler",
    "Normalize",
    "Padding",
    "Preprocess",
    "Rename",
    "Stack",
]
