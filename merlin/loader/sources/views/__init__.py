"""Sources that are made of other sources: chains, partitions, filters and splits."""
