"""`python -m merlin.loader` is the `merlin-loader` command."""

from merlin.loader.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
