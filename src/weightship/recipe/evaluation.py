"""The recipe's `evaluate` section."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from weightship.recipe.fields import OneOrMany, PathText, Settings

MODEL_PLACEHOLDER = "{model}"
OUTPUT_PLACEHOLDER = "{output}"
ONLY_A_FILE_NAMES_A_COMMAND = (
    "Only a recipe's own file can set evaluate.command: no --set, mapping or parameter of a run.\n"
    "Write it in the file, and run or deploy that."
)
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _fraction(value: object) -> object:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*([smh]?)\s*", value)
    if found is None:
        raise ValueError("should be a number of seconds, or a time such as 90m or 12h")
    return float(found[1]) * _SECONDS_PER_UNIT[found[2] or "s"]


Command = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...],
    BeforeValidator(_words, json_schema_input_type=str | list[str | float]),
]
Fraction = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(_fraction, json_schema_input_type=float | str),
]
Seconds = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(_seconds, json_schema_input_type=float | str),
]


class Evaluate(Settings):
    dataset: PathText | None = None
    """Held-out records, scored by loss, accuracy or word error rate as the model's kind has it."""
    max_regression: Fraction = 0.0
    """How much worse a score may be than the best that has been live: 0.01, or 1%."""
    max_length: int = Field(default=4096, ge=2)
    """The most tokens in one forward pass. A longer record is scored in overlapping windows."""
    prompts: Annotated[tuple[Annotated[str, Field(min_length=1)], ...] | None, OneOrMany] = None
    """Texts that both models answer, for the report. Default: three built-in ones."""
    command: Command = ()
    """A program that scores the folder {model}, and prints JSON or writes it into {output}."""
    metrics: dict[str, Literal["higher", "lower"]] = Field(default_factory=dict)
    """Which of the command's scores count, and for each, which way is better."""
    timeout: Seconds = 6 * 3600.0
    """How long the command may take on one model: seconds, or a time such as 90m or 12h."""

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if not (self.dataset or self.command):
            raise ValueError("needs a dataset or a command")
        if bool(self.command) != bool(self.metrics):
            raise ValueError("takes command and metrics together, as in metrics: {acc: higher}")
        if self.command and not any(MODEL_PLACEHOLDER in word for word in self.command):
            raise ValueError(f"needs {MODEL_PLACEHOLDER} in its command, for the folder to score")
        return self
