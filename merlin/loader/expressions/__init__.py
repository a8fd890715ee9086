"""Expressions over columns: how they are written, stored, typed and lowered to steps."""

from merlin.loader.expressions.evaluator import Evaluator
from merlin.loader.expressions.expr import Expr, col, count, lit, term_of, when
from merlin.loader.expressions.terms import Term

__all__ = ["Evaluator", "Expr", "Term", "col", "count", "lit", "term_of", "when"]
