"""The saved model as the reference for a target: what it answers in float32, streamed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from weightship.inference.decoding import decoder_logits
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class SavedReference:
    """Runs the files in `folder`. The plan gives only the model's class, and an adapter's base."""

    plan: Plan
    folder: Path
    label: ClassVar[str] = "the saved model"

    @property
    def model(self) -> Model:
        return self.saved().model

    def logits(self, sequences: Sequence[Sequence[int]], places: Sequence[int]) -> "np.ndarray":
        return decoder_logits(self.saved(), sequences, places)

    def saved(self) -> Adapted:
        from weightship.checks.reference_files import read_back

        return read_back(self.plan, self.folder)
