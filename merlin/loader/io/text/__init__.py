"""CSV, TSV and JSON Lines, converted once to Parquet in a cache."""

from merlin.loader.io.text.cells import CellRules
from merlin.loader.io.text.convert import cell_rules, convert_text, text_checksums
from merlin.loader.io.text.options import TextOptions

__all__ = ["CellRules", "TextOptions", "cell_rules", "convert_text", "text_checksums"]
