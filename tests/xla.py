"""Has JAX compile with XLA's older code generator, which takes a third of the time."""

import os
from importlib.metadata import distributions
from unittest.mock import patch

_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
# An XLA that lacks a flag would abort.
_APPLIES = (
    os.environ.get("JAX_PLATFORMS", "cpu") == "cpu"
    and "XLA_FLAGS" not in os.environ
    and any(each.version.startswith("0.10.") for each in distributions(name="jaxlib"))
)


def compile_quickly():
    """JAX reads the flags once, here. TensorFlow has an XLA of its own, which must not see them."""
    if _APPLIES:
        from jaxlib.xla_client import CompileOptions

        with patch.dict(os.environ, XLA_FLAGS=_FLAGS):
            assert CompileOptions().executable_build_options.debug_options


def as_users_compile(lowered):
    """With XLA's own choice of code generator."""
    return lowered.compile({"xla_cpu_use_fusion_emitters": True} if _APPLIES else None)
