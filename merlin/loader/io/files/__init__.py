"""Finding files, and getting at their bytes."""
