"""`weightship list` lists releases, with their states and scores."""

import click

from weightship.cli.options import json_option


@click.command("list")
@click.argument("recipe_or_folder")
@json_option
def command(recipe_or_folder: str, as_json: bool) -> None:
    """List releases, with their states and scores.

    RECIPE_OR_FOLDER is a recipe's file, or a folder or s3:// prefix that holds releases.
    """
    from weightship.release.promotion.catalogue import entries_of
    from weightship.reports.release import list_report

    report = list_report(recipe_or_folder, entries_of(recipe_or_folder))
    click.echo(report.as_output(as_json=as_json))
