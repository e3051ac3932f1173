"""Everything that a run reads, opened before any work starts."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.picking import PickReason, Ranking
from weightship.checkpoints.training.run import TrainingRun
from weightship.opaque import Opaque
from weightship.recipe.model import Loading
from weightship.storage.files import File


class Lineage(Protocol):
    """What earlier releases tell of a base that is itself a release."""

    def base_at_training(
        self, reference: str, adapter: Checkpoint, training: TrainingRun | None, is_witnessed: bool
    ) -> str:
        """Returns the folder that a link to a release led to during training.

        Any other reference is returned as it is. Raises InputError if nothing tells the folder.

        Args:
            training: The adapter's, if that has been read already.
            is_witnessed: Whether a witness will be checked, so that a wrong guess would show.
        """

    def has_merged(self, model: Checkpoint, adapter: Checkpoint) -> bool:
        """Whether `model` is a release into which the adapter went."""


class Inputs(Opaque):
    """The inputs of a run.

    Attributes:
        settings: Those with which they were opened. Its `checkpoint` names those that were picked.
        checkpoint: None for a recipe with only `coreml.source`.
        base: Has no tensors where only its config and tokenizer are needed.
        adapters: Those of `lora.adapters`.
        adapter_config: The settings of the checkpoint's own adapter, where a file has them.
        witness: What was recorded of the model in the trainer's memory.
        is_witnessed: Whether the run will check the witness beside the checkpoint, which shows
            whether the base is the one that training saw.
        others: Further files that decide the release's bytes.
        averaged: Those of each earlier checkpoint that goes into an average.
        training: What the checkpoint's folder shows of its training.
        pick_reason: What put the checkpoint ahead of others.
        ranking: Where the checkpoint was picked by a score, or the Trainer ended on its best.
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
        for checkpoint in self.by_role().values():
            for found in (checkpoint, *checkpoint.loose.values()):
                yield from found.weights.files
                yield from (*found.files.values(), *found.arguments)
        yield from filter(None, (self.adapter_config, self.chat_template, self.witness))
        yield from filter(None, (other.adapter_config for other in self.averaged))
        yield from self.others

    def check_unchanged(self) -> None:
        for file in self.files():
            file.check_unchanged()
