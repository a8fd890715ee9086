"""A program as an ONNX graph, which a stock runtime serves with no code of ours."""

from merlin.loader.extras import install_command

try:
    import onnx  # noqa: F401
except ImportError as error:
    error.add_note(f"To export, run: {install_command('onnx')}")
    raise
