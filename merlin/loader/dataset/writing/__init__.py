"""Writes a data set as Parquet, in order or fully shuffled, for `Dataset.to_parquet`."""
