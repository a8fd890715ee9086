"""CSV, TSV and JSON Lines, converted once to Parquet in a cache."""

from merlin.loader.io.text.convert import convert_text
from merlin.loader.io.text.formats import text_format
from merlin.loader.io.text.options import TextOptions

__all__ = ["TextOptions", "convert_text", "text_format"]
