"""`weightship show` prints a release's report, or writes it as a web page."""

import click

from weightship.cli.options import json_option, recipe_option


@click.command("show")
@click.argument("release", required=False)
@click.option(
    "--html",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Write the report as one page that can be sent. Default: NAME-ID.html.",
)
@recipe_option
@json_option
def command(release: str | None, html: str | None, recipe: str | None, as_json: bool) -> None:
    """Print a release's report: its verdict, its chain of proof and its inputs.

    RELEASE is a folder, link or URL; an id or its start; a checkpoint's name; or a recipe's file,
    for its live release.
    """
    from weightship.release.promotion.catalogue import entry_to_show
    from weightship.reports.release import show_report

    if release is None and html and not html.lower().endswith((".html", ".htm")):
        release, html = html, ""  # As in `show --html RELEASE`.
    if release is None:
        raise click.UsageError("Name a release.")
    entry = entry_to_show(release, recipe)
    if html is not None:
        from weightship.reports.page import write_page

        click.echo(f"Wrote {write_page(entry, html)}", err=as_json)
    if html is None or as_json:
        click.echo(show_report(entry).as_output(as_json=as_json))
