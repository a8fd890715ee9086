"""Accepts merlin-core's operators and graphs in place of ours.

Its schemas are taken in `schema/merlin.py`, and its data sets in `sources/merlin.py`.
"""

import sys
from typing import Any


def adopt_transforms(transforms: Any) -> Any:
    """Until the user has imported merlin-core, none of its objects can exist."""
    if transforms is None or "merlin.dag" not in sys.modules:
        return transforms
    from merlin.loader.compat.graphs import adopt_graph

    return adopt_graph(transforms)
