"""A program as an ONNX graph, which a stock runtime serves with no code of ours."""

try:
    import onnx  # noqa: F401
except ImportError as error:
    error.add_note("To export, run: pip install 'merlin-loader[onnx]'")
    raise
