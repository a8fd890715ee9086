"""Turns a request into the rows that a data set would have given for the same values."""

from merlin.loader.request.forms import Request, Rows
from merlin.loader.request.inputs import Input

__all__ = ["Input", "Request", "Rows"]
