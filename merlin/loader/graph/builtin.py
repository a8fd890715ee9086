"""Our own operators: the graph trusts them and knows their traits, and each is its arguments."""

import inspect
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeGuard

import pyarrow as pa

from merlin.loader.columns import Batch
from merlin.loader.graph.migrations import VERSION, explicit_arguments
from merlin.loader.graph.node import BoundSelector, ColumnSelector
from merlin.loader.graph.operator import Operator
from merlin.loader.graph.standalone import Standalone
from merlin.loader.program import Emit, Instruction, Traits, Value
from merlin.loader.schema import Schema
from merlin.loader.storage.urls import without_secrets

_PICKLED, _VERSION = "__arguments__", "__version__"
"""The keys that a pickle has besides the attributes."""
_BY_NAME: dict[str, type["BuiltinOperator"]] = {}


@dataclass(frozen=True)
class OperatorTraits(Traits):
    """What the graph must know of an operator before it is bound, besides those of its work."""

    needs_columns: bool = False
    """It would change every column, so it cannot stand in a list, which selects them all."""
    makes_targets: ColumnSelector | None = None
    """Those of its columns that it tags as targets."""
    by_column: bool = False
    """It runs a user's code, but on each column by itself, and passes the others through."""
    in_evaluation: bool = False
    """It is `training_only`, and yet runs in a loader with `training=False`."""


class BuiltinOperator(Operator, Instruction):
    """The base of our operators. Each is marked: `class Clip(BuiltinOperator, builtin=True)`.

    It gives `lower`, which writes its steps. One whose work is all of a piece is its own
    instruction: it emits itself, and gives `evaluate` too. The results of a marked class are
    neither checked nor copied, and it must accept a batch of no rows. A subclass does not inherit
    the mark, and is run as a user's operator, through `transform`.

    Its constructor passes every argument here, by name. A pickle holds those and calls the
    constructor again, so what an operator makes of its arguments is free to change.
    """

    unshown: ClassVar[tuple[str, ...]] = ()
    """Arguments that `repr` leaves out while they have their defaults."""

    _builtin_class: ClassVar[type["BuiltinOperator"]]  # The nearest marked one.
    _standalone: Standalone | None = None
    _stored_version = VERSION  # A migrated subclass keeps its own: see `version_to_save`.

    def __init_subclass__(cls, builtin: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if builtin:
            cls._builtin_class = _BY_NAME[cls.__name__] = cls
        elif (restore := cls.__setstate__) is not BuiltinOperator.__setstate__:
            # A user's own __setstate__ seldom calls ours.
            def restore_and_rebuild(self: BuiltinOperator, state: dict[str, Any]) -> None:
                restore(self, state)
                self._rebuild()

            cls.__setstate__ = restore_and_rebuild  # type: ignore[method-assign]

    def __init__(self, **arguments: Any) -> None:
        self._builtin_arguments, self._built_by_version = arguments, VERSION
        self._standalone = None

    @property
    def traits(self) -> OperatorTraits:
        return OperatorTraits()

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        """Check the `columns` that it is given, `emit` its steps, and give all that go on."""
        raise NotImplementedError

    def for_list(self) -> Self:
        """What stands for it in a list of operators, which selects every column."""
        return self

    def changed(self, selector: BoundSelector, columns: Mapping[str, Value]) -> list[str]:
        """The columns that it would make or change."""
        made = self.lower(selector, columns, Emit())
        return [name for name, value in made.items() if value != columns.get(name)]

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        return Schema(self._alone().program(input_schema, col_selector).output_schema)

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        return self._alone().run(col_selector, batch)

    def _alone(self) -> Standalone:
        if (alone := self._standalone) is None or alone.operator is not self:  # It may be a copy.
            alone = self._standalone = Standalone(self, self._builtin_class)
        return alone

    def config(self) -> dict[str, Any]:
        """The operator's arguments by name, defaults included, which make an equal operator.

        Examples:
            >>> from merlin.loader import ops
            >>> ops.Clip(max_value=5).config()
            {'min_value': None, 'max_value': 5, 'columns': None}
        """
        return dict(self._builtin_arguments)

    def portable_config(self) -> dict[str, Any]:
        """The arguments for another machine: what was read from a file stands for its path."""
        return dict(self._builtin_arguments)

    def with_arguments(self, **changes: Any) -> Self:
        """A copy with other arguments. That of a subclass keeps its class and its attributes."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        self._builtin_class.__init__(other, **self._builtin_arguments | changes)
        return other

    def __getstate__(self) -> dict[str, Any]:
        arguments = self.portable_config()
        # Only a plain instance can tell our private attributes from those of a subclass.
        ours = vars(self if is_builtin(self) else self._builtin_class(**arguments))
        kept = {k: v for k, v in vars(self).items() if not (k in ours and k.startswith("_"))}
        return kept | {_PICKLED: arguments, _VERSION: VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._rebuild()

    def _rebuild(self) -> None:
        state, builtin = vars(self), self._builtin_class
        version = state.pop(_VERSION, state.get("_built_by_version", 1))
        if version > VERSION:
            raise ValueError(f"This {builtin.__name__} was pickled by a newer merlin-loader.")
        # A subclass that pickles all its attributes has ours too.
        arguments = state.pop(_PICKLED, state.get("_builtin_arguments"))
        if arguments is None:
            raise ValueError(
                f"This {builtin.__name__} was pickled by the first release, commit e5a5c48. Load "
                "the pickle and dump it again with commit 3de99fc, or build the graph anew."
            )
        if state.get("_built_by_version") == VERSION:
            return
        changes = explicit_arguments(builtin.__name__, arguments) if version == 1 else {}
        kept = {k: v for k, v in state.items() if not (k.startswith("_") or k in changes)}
        builtin.__init__(self, **arguments | changes)
        state.update(kept)
        if changes and _has_own_arguments(type(self)):
            self._stored_version = version

    def __repr__(self) -> str:
        parameters = inspect.signature(self._builtin_class).parameters
        shown = ", ".join(
            f"{name}={_brief(value)}"
            for name, value in self._builtin_arguments.items()
            if name not in self.unshown or _brief(value) != _brief(parameters[name].default)
        )
        return f"{type(self).__name__}({shown})"


def builtin_class(name: str) -> type[BuiltinOperator] | None:
    return _BY_NAME.get(name)


def is_builtin(operator: Operator) -> TypeGuard[BuiltinOperator]:
    return isinstance(operator, BuiltinOperator) and operator._builtin_class is type(operator)


def rebuilt(kind: type[Operator], arguments: dict[str, Any], version: int) -> Operator:
    """The operator whose `config()` was saved, doing what it did in that version."""
    if version == VERSION or not issubclass(kind, BuiltinOperator):
        return kind(**arguments)
    name = kind._builtin_class.__name__
    if not _has_own_arguments(kind):
        return kind(**arguments | explicit_arguments(name, arguments))
    operator = kind(**arguments)
    if changes := explicit_arguments(name, operator._builtin_arguments):
        operator = operator.with_arguments(**changes)
        operator._stored_version = version
    return operator


def version_to_save(operator: Operator) -> int:
    """The `config()` of a subclass cannot hold what a migration set, so it is migrated again."""
    return operator._stored_version if isinstance(operator, BuiltinOperator) else VERSION


def _has_own_arguments(kind: type[BuiltinOperator]) -> bool:
    ours = kind._builtin_class
    return kind.__init__ is not ours.__init__ or kind.config is not ours.config


def traits_of(operator: object) -> OperatorTraits:
    """A user's code may look across rows, even in a subclass of an operator that does not."""
    if not isinstance(operator, BuiltinOperator):
        return OperatorTraits(rowwise=False)
    return operator.traits if is_builtin(operator) else replace(operator.traits, rowwise=False)


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        entries = [f"{key!r}: {_brief(value[key])}" for key in list(value)[:4]]
        return "{" + ", ".join(entries + ["..."] * (len(value) > 4)) + "}"
    if isinstance(value, str):
        return repr(without_secrets(value))
    if isinstance(value, list | tuple):  # Before it is cut, which could hide that it is a URL.
        first = [without_secrets(each) if isinstance(each, str) else each for each in value[:8]]
        return reprlib.repr(first if isinstance(value, list) else tuple(first))
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return f"<{len(value):,} values>"
    if not isinstance(value, type) and len(getattr(value, "shape", ())):
        return f"<{value.shape[0]:,} values>"
    return str(getattr(value, "__name__", None) or repr(value).partition("\n")[0])
