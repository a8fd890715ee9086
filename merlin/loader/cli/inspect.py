"""`merlin-loader inspect`."""

import argparse
import json
import textwrap
import unicodedata
from collections.abc import Iterator
from typing import Any

from merlin.loader.cli.flags import open_dataset
from merlin.loader.cli.messages import printable
from merlin.loader.dataset.inspection.advice import advice, counted, size_text
from merlin.loader.dataset.inspection.survey import survey

SUMMARY = "Show columns, layout and first rows, with advice."
_VALUES_WIDTH = 56
_JSON_KEYS = (
    "The JSON object has the counts rows, files, row_groups and largest_row_group; row_bytes, the "
    "estimated size of a decoded row; first_rows; advice; and columns. Each column has its name, "
    "its Arrow type, its dtype and shape in a batch, tags, nulls and list_lengths. The last two "
    "are of sampled_rows rows. Later releases may add keys."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = _JSON_KEYS


def run(arguments: argparse.Namespace) -> None:
    dataset = open_dataset(arguments)
    facts = survey(dataset)
    facts["advice"] = list(advice(dataset, facts["row_bytes"]))
    print(json.dumps(facts, indent=2) if arguments.json else "\n".join(_lines(facts)))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{counted(facts['rows'], 'row')} and {counted(len(facts['columns']), 'column')}, about "
        f"{size_text(facts['rows'] * facts['row_bytes'])} once decoded"
    )
    yield (
        f"{counted(facts['files'], 'file')}, {counted(facts['row_groups'], 'row group')} of up to "
        f"{counted(facts['largest_row_group'], 'row')}"
    )
    if facts["columns"]:
        yield ""
        yield from _table([_cells(column, facts["first_rows"]) for column in facts["columns"]])
    if facts["sampled_rows"] < facts["rows"]:
        yield f"\nNulls and lengths are of a sample of {counted(facts['sampled_rows'], 'row')}."
    for text in facts["advice"]:
        yield "\n" + textwrap.fill(printable(f"Advice: {text}"), 100, break_on_hyphens=False)


def _cells(column: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, str]:
    name, lengths = column["name"], column["list_lengths"]
    axes = "".join(f"[{'' if size is None else size}]" for size in column["shape"][1:])
    values = json.dumps([row[name] for row in rows if name in row], ensure_ascii=False)[1:-1]
    return {
        "column": name,
        "type": column["type"] + axes,
        "nulls": "?" if column["nulls"] is None else f"{column['nulls']:,}",
        "lengths": "{min:,} to {max:,}, mean {mean:,.1f}".format(**lengths) if lengths else "",
        "tags": ", ".join(column["tags"]),
        "first rows": values
        if len(values) <= _VALUES_WIDTH
        else values[: _VALUES_WIDTH - 3] + "...",
    }


def _table(rows: list[dict[str, str]]) -> Iterator[str]:
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    lines = [titles, *([printable(row[title]) for title in titles] for row in rows)]
    widths = [max(map(_width, cells)) for cells in zip(*lines, strict=True)]
    for cells in lines:
        padded = (
            cell + " " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()


def _width(text: str) -> int:
    """Cells on a terminal: two for most of East Asia's characters, none for an accent."""
    wide = sum(unicodedata.east_asian_width(one) in "WF" for one in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
