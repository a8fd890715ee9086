"""CSV, TSV and JSON Lines, converted once to Parquet in a cache."""

from merlin.loader.sources.text.cells import CellRules
from merlin.loader.sources.text.convert import cell_rules, convert_text, text_checksums
from merlin.loader.sources.text.options import TextOptions

__all__ = ["CellRules", "TextOptions", "cell_rules", "convert_text", "text_checksums"]
