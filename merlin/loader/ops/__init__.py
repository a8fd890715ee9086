"""The built-in operators."""

from merlin.loader.ops.bucketize import Bucketize
from merlin.loader.ops.cast import Cast
from merlin.loader.ops.categorify import Categorify
from merlin.loader.ops.clip import Clip
from merlin.loader.ops.compute import Compute
from merlin.loader.ops.embeddings import EmbeddingOperator
from merlin.loader.ops.encodings import CountEncoding, TargetEncoding
from merlin.loader.ops.fill_median import FillMedian
from merlin.loader.ops.fill_missing import FillMissing
from merlin.loader.ops.hash_bucket import HashBucket
from merlin.loader.ops.hashed_cross import HashedCross
from merlin.loader.ops.join_external import JoinExternal
from merlin.loader.ops.lambda_op import LambdaOp
from merlin.loader.ops.lists import ListSlice, NextItem, RandomCrop
from merlin.loader.ops.log import LogOp
from merlin.loader.ops.mask_items import MaskItems
from merlin.loader.ops.metadata import (
    AddMetadata,
    AddTags,
    TagAsItemFeatures,
    TagAsItemID,
    TagAsUserFeatures,
    TagAsUserID,
)
from merlin.loader.ops.negative_sampler import NegativeSampler
from merlin.loader.ops.normalize import Normalize, NormalizeMinMax
from merlin.loader.ops.padding import Padding
from merlin.loader.ops.preprocess import Preprocess
from merlin.loader.ops.rename import Rename
from merlin.loader.ops.stack import Stack
from merlin.loader.ops.time_parts import TimeParts

__all__ = [
    "AddMetadata",
    "AddTags",
    "Bucketize",
    "Cast",
    "Categorify",
    "Clip",
    "Compute",
    "CountEncoding",
    "EmbeddingOperator",
    "FillMedian",
    "FillMissing",
    "HashBucket",
    "HashedCross",
    "JoinExternal",
    "LambdaOp",
    "ListSlice",
    "LogOp",
    "MaskItems",
    "NegativeSampler",
    "NextItem",
    "Normalize",
    "NormalizeMinMax",
    "Padding",
    "Preprocess",
    "RandomCrop",
    "Rename",
    "Stack",
    "TagAsItemFeatures",
    "TagAsItemID",
    "TagAsUserFeatures",
    "TagAsUserID",
    "TargetEncoding",
    "TimeParts",
]
