"""`weightship push` copies a release to the Hub or to MLflow."""

import click


@click.command("push")
@click.argument("release")
@click.argument("destination")
@click.option("--latest", metavar="PATH", help="The link. Default: that of the release's recipe.")
def command(release: str, destination: str, latest: str | None) -> None:
    """Verify a release and copy it to hf://ORG/NAME or models:/NAME.

    RELEASE is a folder or URL, an id or its start, or a checkpoint's name. The Hub's main branch,
    or MLflow's alias `live`, gets it if it is live or, where its recipe has no `latest`, if it is
    neither held nor a trial. Pushing twice changes nothing.
    """
    from weightship.tasks.publishing import push

    click.echo("\n".join(push(release, destination, latest=latest)))
