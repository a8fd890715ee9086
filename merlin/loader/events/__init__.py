"""Event logs: sorted by key and time once, and then cut into histories, sequences and splits."""
