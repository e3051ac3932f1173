"""Immutable values that Prefect passes between tasks without looking inside."""

import inspect
from typing import Any, ClassVar, Self, dataclass_transform, get_origin


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Opaque:
    """A base class whose subclasses declare fields as a frozen dataclass does, without being one.

    Prefect walks every dataclass that a task takes or returns, which for a plan takes seconds. It
    knows a plain object by identity alone, and that is enough to draw the run's graph.

    Fields are passed by keyword. An unknown field, or a missing one with no default, is a
    TypeError.
    """

    _fields: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        """Adds the subclass's annotated names, except for ClassVars, to its inherited fields."""
        declared = inspect.get_annotations(cls).items()
        cls._fields |= {name for name, kind in declared if get_origin(kind) is not ClassVar}

    def __init__(self, **fields: Any) -> None:
        """Sets the fields. An unknown one, or a missing one with no default, is a TypeError."""
        kind = type(self)
        if unknown := sorted(fields.keys() - kind._fields):
            raise TypeError(f"A {kind.__name__} has no field {', '.join(unknown)}.")
        if missing := sorted(n for n in kind._fields - fields.keys() if not hasattr(kind, n)):
            raise TypeError(f"A {kind.__name__} needs a value for {', '.join(missing)}.")
        vars(self).update(fields)

    def __setattr__(self, name: str, value: Any) -> None:
        """Raises AttributeError, since the object is immutable."""
        raise AttributeError(f"A {type(self).__name__} cannot be changed.")

    def __delattr__(self, name: str) -> None:
        """Raises AttributeError, since the object is immutable."""
        raise AttributeError(f"A {type(self).__name__} cannot be changed.")

    def replace(self, **fields: Any) -> Self:
        """Returns a copy with `fields` changed, like `dataclasses.replace`.

        Cached properties are not copied.
        """
        return type(self)(**{name: getattr(self, name) for name in self._fields} | fields)
