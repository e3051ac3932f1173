"""The plan: what was trained, and what the release will hold.

Each step makes a new plan from the last one, and none of them writes weights. This module imports
neither torch nor transformers, since runs that load no model use it too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from weightship.changes import Change
from weightship.checkpoints.inputs import Inputs
from weightship.model.lora.adapter import Adapter
from weightship.model.model import Model
from weightship.opaque import Opaque
from weightship.recipe.settings import Combine

# The values in `Plan.causes` that the checks look for. tensors.parquet stores them as spelt here.
CONVERTED, NEW_ROWS = "dtype", "new rows"


@dataclass(frozen=True)
class Adapted:
    """A model together with the adapters that run on top of it, unmerged.

    Attributes:
        combine: How the adapters' updates are combined (TIES or DARE). None adds them up.
    """

    model: Model
    adapters: tuple[Adapter, ...] = ()
    combine: Combine | None = None


class Plan(Opaque):
    """A release that has not been written yet, and the trained model that it must match.

    Attributes:
        inputs: The opened checkpoint, base and adapters, and the settings that opened them.
        source: What was trained. No step changes it, and the release must give its outputs.
        release: What will be written: the model, or its adapter if that is kept unmerged.
        architecture: The name of the model's class in transformers.
        dtype: The recipe's `serving.dtype`. It is known from the start, so that a merge rounds only
            once.
        averaged: For an average, the plans of the earlier checkpoints, with adapters unmerged.
        edits: The names of the tasks that have edited the plan.
        causes: What changed each tensor, such as "lora" or "dtype", by the tensor's run-time or
            stored name.
        changes: What the steps will do, in sentences for the user.
    """

    inputs: Inputs
    source: Adapted
    release: Adapted
    architecture: str
    dtype: str
    averaged: tuple["Plan", ...] = ()
    edits: tuple[str, ...] = ()
    causes: Mapping[str, tuple[str, ...]] = {}
    changes: tuple[Change, ...] = ()

    def after(
        self, release: Adapted, changes: Iterable[Change], causes: Iterable[tuple[str, str]] = ()
    ) -> "Plan":
        """Returns a copy of the plan with a new `release`, and `changes` and `causes` added.

        Args:
            release: What will be written now.
            changes: What the step did. They are appended to the earlier changes.
            causes: Pairs of a tensor's name and what changed that tensor in this step.
        """
        known = dict(self.causes)
        for name, cause in causes:
            if cause not in known.get(name, ()):
                known[name] = (*known.get(name, ()), cause)
        return self.replace(release=release, causes=known, changes=(*self.changes, *changes))
