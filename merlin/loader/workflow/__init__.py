"""`Workflow`: a graph that is fitted to data, saved, and served."""

from merlin.loader.workflow.workflow import Workflow

__all__ = ["Workflow"]
