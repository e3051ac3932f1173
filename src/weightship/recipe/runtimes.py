"""The `compressed` and `mlx` sections of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from weightship.recipe.fields import Limit, OneOrMany, Settings, or_switch

Scheme = Annotated[Literal["fp8", "int8"], BeforeValidator(lambda value: str(value).lower())]


class Compressed(Settings):
    schemes: Annotated[tuple[Scheme, ...], Field(min_length=1), OneOrMany] = ("fp8",)
    """A folder is written for each. Both quantise activations at run time, and need no data."""
    max_kl: dict[Scheme, Limit] = Field(default_factory=dict)
    """By scheme, the largest mean KL from the saved model. Each scheme has a default."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.schemes)) < len(self.schemes):
            raise ValueError("schemes names one scheme twice")
        if unwritten := sorted(self.max_kl.keys() - {*self.schemes}):
            raise ValueError(f"max_kl names {', '.join(unwritten)}, which schemes does not")
        return self


def _bits(value: object) -> object:
    word = str(value).lower()
    return int(word) if word in ("4", "6", "8") else word


class Mlx(Settings):
    bits: Annotated[Literal[4, 6, 8, "none"], BeforeValidator(_bits)] = 8
    """Of each weight. none: the serving dtype."""
    max_kl: Limit | None = None
    """The largest mean KL from the saved model. The default depends on bits."""


CompressedSection = Annotated[Compressed | None, or_switch(Compressed)]
MlxSection = Annotated[Mlx | None, or_switch(Mlx)]
