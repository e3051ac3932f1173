"""The `gguf` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from weightship.recipe.fields import Limit, OneOrMany, Settings, or_switch

FileType = Annotated[
    Literal[
        "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S",
        "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K",
    ],
    BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value),
]  # fmt: skip


class Gguf(Settings):
    types: Annotated[tuple[FileType, ...], Field(min_length=1), OneOrMany] = ("Q8_0",)
    """A file is written for each. The Modelfile names the first."""
    max_kl: dict[FileType, Limit] = Field(default_factory=dict)
    """By type, the largest mean KL from the saved model. Each type has a default."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.types)) < len(self.types):
            raise ValueError("types names one type twice")
        if unwritten := sorted(self.max_kl.keys() - {*self.types, "F16"}):
            raise ValueError(f"max_kl names {', '.join(unwritten)}, which types does not")
        return self


GgufSection = Annotated[Gguf | None, or_switch(Gguf)]
