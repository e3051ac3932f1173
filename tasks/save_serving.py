"""save-serving: streams the plan into the staging folder, and checks it meanwhile if it can."""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.training.curve import training_curve
from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Cluster, Serving, Verify
from weightship.release.staged import Staged
from weightship.tasks._cluster import open_cluster
from weightship.tasks._retrying import discard_earlier_attempt
from weightship.tasks._step import step
from weightship.tasks.extend_vocab import extend_vocab


@step("save-serving")
@torch_lock()
def save_serving(
    plan: Plan,
    staged: Staged,
    *,
    max_shard_size: int | str = "5GB",
    cluster: Cluster | Mapping[str, Any] | None = None,
    verify: Verify | Mapping[str, Any] | None = None,
) -> Staged:
    """Writes the Hugging Face model. A skipped merge_lora or extend_vocab runs first.

    Given the `verify` that verify_behaviour will get, it also runs the behaviour check while it
    writes, where that is possible. verify_behaviour then has only the result to record.
    """
    from weightship.writer.saving import save

    given = {"max_shard_size": max_shard_size}
    serving = from_arguments(Serving, given, "The call of save_serving")
    if staged.manifest.files:
        raise InputError("save_serving writes once, and before any export.")
    discard_earlier_attempt(staged)
    if extend_vocab.name not in plan.edits:
        plan = extend_vocab(plan, {})
    inputs = plan.inputs
    assert inputs.checkpoint is not None
    # Now, while a trainer is unlikely to have rotated the checkpoint away.
    staged = staged.made_from(inputs).recording(curve=training_curve(inputs))
    if verify is not None:
        verify = from_arguments(Verify, verify, "save_serving's verify")
    with open_cluster(cluster) as cluster_map:
        # The check reads from this machine's page cache, which a cluster's workers do not fill.
        if verify is not None and verify.behaviour and cluster_map is None:
            from weightship.checks.while_writing import can_check_while_writing, save_and_check

            if can_check_while_writing(plan):
                return save_and_check(plan, staged, serving.max_shard_size, verify)
        return save(plan, staged, serving.max_shard_size, cluster_map)
