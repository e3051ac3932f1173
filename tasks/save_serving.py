"""save-serving: streams the plan into the staging folder."""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.training.curve import training_curve
from weightship.errors import InputError
from weightship.model.libraries import taking_turns
from weightship.model.plan import Plan
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Cluster, Serving, Verify
from weightship.release.staged import Staged
from weightship.tasks._cluster import open_cluster
from weightship.tasks._retrying import discard_earlier_attempt
from weightship.tasks._step import step
from weightship.tasks.extend_vocab import extend_vocab


@step("save-serving")
@taking_turns()
def save_serving(
    plan: Plan,
    staged: Staged,
    *,
    max_shard_size: int | str = "5GB",
    cluster: Cluster | Mapping[str, Any] | None = None,
    verify: Verify | Mapping[str, Any] | None = None,
) -> Staged:
    """Writes the Hugging Face model. A skipped merge_lora or extend_vocab runs first.

    Given the `verify` that verify_behaviour will get, it does that task's work as it writes.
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
    settings = verify is not None and from_arguments(Verify, verify, "save_serving's verify")
    with open_cluster(cluster) as cluster_map:
        if cluster_map or not (settings and settings.behaviour):
            return save(plan, staged, serving.max_shard_size, cluster_map)
    from weightship.checks.behaviour import Follower

    follower = Follower(plan, settings)
    staged = save(plan, staged, serving.max_shard_size, None, follower.following)
    return staged.replace(behaviour=follower.found, behaviour_of=staged.manifest.files)
