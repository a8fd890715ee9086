"""Turns a batch's ids into what each shard is asked for, on the host and for every engine."""
