"""What `run`, `convert` and `derive-ctc` share: their options, and the summary of a run."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from weightship.errors import Held

if TYPE_CHECKING:
    from weightship.checks.server.findings import Finding
    from weightship.recipe.model import Recipe
    from weightship.release.manifest import Check, Manifest, Release

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
recipe_option = click.option(
    "--recipe",
    metavar="FILE",
    help="The recipe, or the folder, whose release is named. Default: the recipes here.",
)


def release_options(command: Callable[..., Any]) -> Callable[..., Any]:
    dry_run = click.option(
        "--dry-run", is_flag=True, help="Check the inputs and print the plan; write nothing."
    )
    direct = click.option("--direct", is_flag=True, help="Run the same steps without Prefect.")
    return dry_run(direct(json_option(command)))


def execute(recipe: "Recipe", *, dry_run: bool, direct: bool, as_json: bool) -> None:
    if direct:
        from weightship.flows.pipeline import make_release

        release = make_release(recipe, dry_run=dry_run)
    else:
        from weightship.flows.local import run_tracked

        release = run_tracked(recipe, dry_run=dry_run)
    click.echo(_as_json(release) if as_json else _summary(release))
    if release.state == "held":
        raise click.exceptions.Exit(Held.exit_status)


def check_lines(checks: Iterable["Check | Finding"]) -> list[str]:
    return [f"  {check.status:<8} {check.name}: {check.detail}" for check in checks]


def proof_lines(manifest: "Manifest") -> list[str]:
    from weightship.release.proof import proven_link

    return [link] if (link := proven_link(manifest)) else []


def _as_json(release: "Release") -> str:
    import json

    outcome = release.model_dump(mode="json")
    return json.dumps(outcome.pop("manifest") | outcome, indent=2)


def _summary(release: "Release") -> str:
    from weightship.release.unproven import hold_sentence

    manifest = release.manifest
    lines = [f"{manifest.name}, from {release.checkpoint}"]
    if release.status == "planned" and manifest.base:
        lines[0] += f" and its base {manifest.base.location}"
    if release.status != "up to date":
        lines += [f"  {change}" for change in manifest.changes]
        lines += check_lines(manifest.checks)
        if dataset := manifest.dataset:
            lines.append(
                f"  Dataset: {dataset['sequences']:,} sequences, {dataset['tokens']:,} tokens."
            )
    lines += [f"  {note}" for note in release.notes]
    lines += proof_lines(manifest)
    if release.evaluation:
        lines += [f"  {sentence}" for sentence in release.evaluation.sentences()]
    if release.state == "held":
        lines += filter(None, [hold_sentence(manifest)])
    verdict = "Would write" if release.status == "planned" else release.status.capitalize()
    verdict += ", but held" if release.state == "held" else ""
    return "\n".join([*lines, f"{verdict}: {release.path} (id {release.id})"])
