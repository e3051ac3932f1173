"""Records a witness at each save of a transformers Trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback


class WitnessCallback(TrainerCallback):
    """A Trainer callback that writes `witness.safetensors` into each checkpoint.

    It never stops training. The trials of `hyperparameter_search` get no witness.

    Args:
        tokenizer: The tokenizer or processor. Default: the Trainer's `processing_class`.
        prompts: Texts to probe with, in place of the built-in ones. They are kept in the file.
    """

    def __init__(self, tokenizer: Any = None, *, prompts: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.prompts = prompts

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Records a witness in the checkpoint that the Trainer has just saved."""
        from .recording import record_witness

        if state.is_hyper_param_search:  # A trial saves in a folder that callbacks are not told.
            return
        record_witness(
            given.get("model"),  # type: ignore[arg-type]
            self.tokenizer or given.get("processing_class"),
            checkpoint_folder(args, state),
            prompts=self.prompts,
            step=state.global_step,
        )


def checkpoint_folder(args: Any, state: Any) -> Path:
    """Returns the absolute folder in which the Trainer saves the current step's checkpoint."""
    return Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
