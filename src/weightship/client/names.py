"""The names under which deployments, runs and events are known on the server."""

RELEASE_FLOW = "release"
PROMOTE_FLOW = "promote"
PROMOTE_PREFIX = "promote-"  # A promote deployment is named by this and its recipe's name.
TAG = "weightship"

# Prefect's types of state.
UNSUCCESSFUL = ("FAILED", "CRASHED", "CANCELLED")
FINISHED = ("COMPLETED", *UNSUCCESSFUL)

# The names that our flows give to states of the type COMPLETED.
UP_TO_DATE = "UpToDate"
SUPERSEDED = "Superseded"
HELD = "Held"
WAITING = "Waiting"
TRIAL = "Trial"
DRY_RUN = "DryRun"
UNCHANGED = "Unchanged"
CANDIDATES = "Candidates"

# The label of a run whose sender saw the checkpoint on the disk.
SEEN_LABEL = "weightship.checkpoint-seen"

# Labels of a finished run.
EXIT_STATUS_LABEL = "weightship.exit-status"
RELEASE_LABEL = "weightship.release"

# Events.
CHECKPOINT_SAVED = "weightship.checkpoint.saved"
PUBLISHED = "weightship.release.published"
PROMOTED = "weightship.release.promoted"
RELEASE_HELD = "weightship.release.held"
FAILED = "weightship.release.failed"


def recipe_resource(name: str) -> dict[str, str]:
    """Returns the Prefect resource labels that mark an event as being about the recipe `name`.

    Automations match on them. The resource's id is `weightship.recipe.NAME`.
    """
    return {"prefect.resource.id": f"weightship.recipe.{name}", "prefect.resource.name": name}


def run_name(recipe_name: str, checkpoint: str | None) -> str:
    """Returns a run's name: the recipe's, and the last two parts of the checkpoint's location.

    For example: `tts: run-7/checkpoint-500`. A URL's query is left out.
    """
    if not checkpoint:
        return recipe_name
    return f"{recipe_name}: " + "/".join(checkpoint.split("?")[0].rstrip("/").split("/")[-2:])
