"""The commands that install optional dependencies, for error messages.

They name the dependencies and not our extra: this package is not on PyPI, so a command with its
name would fail, or fetch whatever a stranger has put there.
"""

REQUIREMENTS = {
    "torch": ["torch>=2.5"],
    "tensorflow": ["tensorflow>=2.16", "keras>=3.16"],
    "jax": ["jax>=0.7"],
    "s3": ["s3fs>=2023.5"],
    "pbtxt": ["tensorflow-metadata>=1.13"],
    "delta": ["deltalake>=1.7"],
    "iceberg": ["pyiceberg>=0.12"],
    "safetensors": ["safetensors>=0.4"],
    "events": ["duckdb>=2"],
    "onnx": ["onnx>=1.19.1"],
}
"""By extra, as in pyproject.toml. A test keeps the two alike."""


def install_command(extra: str) -> str:
    """In double quotes, since those are the ones that every shell takes."""
    return "pip install " + " ".join(f'"{each}"' for each in REQUIREMENTS[extra])
