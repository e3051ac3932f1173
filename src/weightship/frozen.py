"""The base class of the recipe's settings and of stored records."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """An immutable pydantic model whose copies can only change fields that exist."""

    model_config = ConfigDict(frozen=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Returns a copy with the fields in `update` changed. An unknown field is a TypeError."""
        # pydantic would add a misspelt field silently, and leave the real one unchanged.
        if unknown := (update or {}).keys() - type(self).model_fields.keys():
            raise TypeError(f"A {type(self).__name__} has no field {', '.join(sorted(unknown))}.")
        return super().model_copy(update=update, deep=deep)
