"""The last refusals before any weight is written. A dry run ends with them."""

from collections.abc import Sequence

from weightship.changes import Change
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.release.destinations.store import store_for
from weightship.targets.target import Target
from weightship.tasks._step import step


@step("check-store")
def check_store(template: str) -> None:
    """Refuses a store that cannot take a release safely."""
    store_for(template).probe(template)


@step("check-plan")
@torch_lock()
def check_plan(
    plan: Plan | None, targets: Sequence[Target], max_shard_size: int
) -> tuple[Change, ...]:
    """Says what each output will hold, and refuses one that cannot be made."""
    changes: tuple[Change, ...] = ()
    if plan:
        from weightship.writer.saving import describe_serving

        changes = describe_serving(plan, max_shard_size)
    return (*changes, *(change for target in targets for change in target.describe(plan)))
