"""`weightship init` writes a first recipe for a checkpoint."""

import json
import shlex
from pathlib import Path

import click

from weightship.cli.options import json_option
from weightship.errors import InputError


@click.command()
@click.argument("checkpoint")
@click.option(
    "--out", default="release.yaml", show_default=True, metavar="FILE", help="The recipe to write."
)
@json_option
def command(checkpoint: str, out: str, as_json: bool) -> None:
    """Write a first recipe for a checkpoint, or for a Trainer's output folder.

    It is filled in from what is found there, and marks what only you can say.
    """
    from weightship.inspection.first_recipe import draft_recipe
    from weightship.references import absolute

    path = Path(absolute(out, Path.cwd()))
    text, questions = draft_recipe(checkpoint, path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists. Name another file with --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    if as_json:
        click.echo(json.dumps({"recipe": str(path), "to_fill_in": questions}, indent=2))
    else:
        todo = f"Fill in {' and '.join(questions)}, then" if questions else "Next"
        click.echo(f"Wrote {path}\n{todo}: weightship run {shlex.quote(out)}")
