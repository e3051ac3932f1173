"""The names under which deployments, runs and events are known on the server."""

RELEASE_FLOW = "release"
PROMOTE_FLOW = "promote"
PROMOTE_PREFIX = "promote-"  # Of a deployment, before the name of its recipe.
TAG = "weightship"

# Types of state.
UNSUCCESSFUL = ("FAILED", "CRASHED", "CANCELLED")
FINISHED = ("COMPLETED", *UNSUCCESSFUL)

# Kinds of Completed.
UP_TO_DATE = "UpToDate"
SUPERSEDED = "Superseded"
HELD = "Held"
WAITING = "Waiting"
TRIAL = "Trial"
DRY_RUN = "DryRun"
UNCHANGED = "Unchanged"
CANDIDATES = "Candidates"

# Of a run whose sender saw its checkpoint on the disk.
SEEN_LABEL = "weightship.checkpoint-seen"

# Labels of a finished run.
EXIT_STATUS_LABEL = "weightship.exit-status"
RELEASE_LABEL = "weightship.release"

CHECKPOINT_SAVED = "weightship.checkpoint.saved"
PUBLISHED = "weightship.release.published"
PROMOTED = "weightship.release.promoted"
RELEASE_HELD = "weightship.release.held"
FAILED = "weightship.release.failed"


def recipe_resource(name: str) -> dict[str, str]:
    """What the events of one recipe are about."""
    return {"prefect.resource.id": f"weightship.recipe.{name}", "prefect.resource.name": name}


def run_name(recipe_name: str, checkpoint: str | None) -> str:
    """Such as `tts: run-7/checkpoint-500`."""
    if not checkpoint:
        return recipe_name
    return f"{recipe_name}: " + "/".join(checkpoint.split("?")[0].rstrip("/").split("/")[-2:])
