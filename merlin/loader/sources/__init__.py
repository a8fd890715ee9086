"""Where rows come from. `source.py` says what a `Source` is, and the rest are its kinds."""
