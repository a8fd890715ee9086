"""One file per kind of data, each behind `merlin.loader.io.source.Source`."""
