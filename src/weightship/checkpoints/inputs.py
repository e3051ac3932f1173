"""`Inputs`: every file that a run reads, opened before any work starts.

The files are held open, so a trainer may delete the checkpoint while the run is going.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.picking import PickReason, Ranking
from weightship.checkpoints.training.run import TrainingRun
from weightship.opaque import Opaque
from weightship.recipe.settings import Loading
from weightship.storage.files import File


class Lineage(Protocol):
    """Answers questions about a base that is itself an earlier release.

    `release.lineage` implements this protocol, since this package may not import releases.
    """

    def base_at_training(
        self, reference: str, adapter: Checkpoint, training: TrainingRun | None, is_witnessed: bool
    ) -> str:
        """Resolves a link such as `latest` to the release it named while `adapter` was trained.

        `reference` is the base that the adapter names. If it is no link to a release, it is
        returned as it is. Raises InputError if the release cannot be determined.

        Args:
            training: The adapter's training, if that has been read already.
            is_witnessed: Whether a witness will be checked, so that a wrong guess would show.
        """

    def has_merged(self, model: Checkpoint, adapter: Checkpoint) -> bool:
        """Tells whether `model` is a release into which the adapter was merged."""


class Inputs(Opaque):
    """The opened checkpoint, base, adapters and other files of a run.

    Attributes:
        origin: Where the checkpoint comes from, as the release will record it.
        settings: The settings with which the inputs were opened. In them, `checkpoint` names the
            checkpoints that were picked, and no longer a pattern.
        lineage: Answers questions about a base that is an earlier release.
        checkpoint: The trained weights. None for a recipe with only `coreml.source`.
        base: The base model, if one is needed. It may have no tensors where only its config and
            tokenizer are used.
        adapters: The further adapters that `lora.adapters` lists.
        adapter_config: The settings of the checkpoint's own adapter, where a file has them.
        chat_template: The template file that the recipe names, if any.
        witness: The record of the model as it was in the trainer's memory, if there is one.
        is_witnessed: Whether the run will check the witness beside the checkpoint, which shows
            whether the base is the one that training saw.
        others: Further files that decide the release's bytes, such as those that a target reads.
        averaged: The inputs of each earlier checkpoint that goes into an average.
        training: What the checkpoint's folder shows of its training.
        pick_reason: What put the checkpoint ahead of the other matches.
        ranking: The training's scores, if the checkpoint was picked by a score or the Trainer ended
            by loading its best checkpoint.
    """

    origin: Origin
    settings: Loading
    lineage: Lineage
    checkpoint: Checkpoint | None = None
    base: Checkpoint | None = None
    adapters: tuple[Checkpoint, ...] = ()
    adapter_config: File | None = None
    chat_template: File | None = None
    witness: File | None = None
    is_witnessed: bool = False
    others: tuple[File, ...] = ()
    averaged: tuple["Inputs", ...] = ()
    training: TrainingRun | None = None
    pick_reason: PickReason = PickReason()
    ranking: Ranking | None = None

    def by_role(self) -> Mapping[str, Checkpoint]:
        """Returns every opened checkpoint under the role by which reports name it.

        The roles are "checkpoint", "base", "adapter 1" and so on. The earlier checkpoints of an
        average add "checkpoint 2", "checkpoint 2, base" and so on, except for inputs that they
        share with the newest one.
        """
        further = {f"adapter {number}": found for number, found in enumerate(self.adapters, 1)}
        roles = {"checkpoint": self.checkpoint, "base": self.base, **further}
        own = {role: found for role, found in roles.items() if found}
        labels = {found.label for found in own.values()}
        return own | {
            f"checkpoint {number}" + ("" if role == "checkpoint" else f", {role}"): found
            for number, other in enumerate(self.averaged, 2)
            for role, found in other.by_role().items()
            if found.label not in labels
        }

    def files(self) -> Iterator[File]:
        """Yields the input files that affect the release, such as weights, configs and witness."""
        for checkpoint in self.by_role().values():
            for found in (checkpoint, *checkpoint.extra_weights.values()):
                yield from found.weights.files
                yield from (*found.files.values(), *found.arguments)
        yield from filter(None, (self.adapter_config, self.chat_template, self.witness))
        yield from filter(None, (other.adapter_config for other in self.averaged))
        yield from self.others

    def check_unchanged(self) -> None:
        """Raises an error if any input file was rewritten since it was opened."""
        for file in self.files():
            file.check_unchanged()
