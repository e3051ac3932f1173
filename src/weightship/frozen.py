"""The base of settings and stored records: immutable, and copied only with fields that exist."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Refuses a misspelt field, which pydantic would add, leaving the real one unchanged."""
        if unknown := (update or {}).keys() - type(self).model_fields.keys():
            raise TypeError(f"A {type(self).__name__} has no field {', '.join(sorted(unknown))}.")
        return super().model_copy(update=update, deep=deep)
