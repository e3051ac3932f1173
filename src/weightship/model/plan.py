"""The plan: what a release will hold. Steps make a new one from the last; none moves weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from weightship.changes import Change
from weightship.checkpoints.inputs import Inputs
from weightship.model.lora.adapter import Adapter
from weightship.model.model import Model
from weightship.opaque import Opaque
from weightship.recipe.model import Combine

# Causes that the checks look for. tensors.parquet stores each as it is spelt here.
CONVERTED, NEW_ROWS = "dtype", "new rows"


@dataclass(frozen=True)
class Adapted:
    """A model, and the adapters that run on top of it unmerged: added up, or as `combine` says."""

    model: Model
    adapters: tuple[Adapter, ...] = ()
    combine: Combine | None = None


class Plan(Opaque):
    """A release that has not been written.

    Attributes:
        source: What was trained. It never changes, and the release must answer like it.
        release: What will be written: the model, or its adapter if one is left after the merge.
        architecture: The model's class in transformers.
        dtype: `serving.dtype`. It is known from the start, so that a merge rounds only once.
        averaged: The first plans of the earlier checkpoints that go into an average.
        edits: The names of the tasks that have edited the plan.
        causes: What changed each tensor, by its name at run time or on disk.
        changes: What the steps will do, in plain sentences.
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
        """The next plan. `causes` pairs a tensor's name with what changed it."""
        known = dict(self.causes)
        for name, cause in causes:
            if cause not in known.get(name, ()):
                known[name] = (*known.get(name, ()), cause)
        return self.replace(release=release, causes=known, changes=(*self.changes, *changes))
