"""`weightship derive-ctc` derives a CTC-only Core ML bundle, from flags in place of a recipe."""

import click

from weightship.cli.options import release_options
from weightship.cli.run import release_and_print


@click.command()
@click.option("--source", required=True, metavar="DIR", help="A hybrid bundle, or one .mlpackage.")
@click.option("--out", required=True, metavar="DIR", help="The folder for the CTC-only bundle.")
@click.option(
    "--drop-output",
    "drop_outputs",
    multiple=True,
    default=["encoder_proj"],
    show_default=True,
    metavar="NAME",
    help="An output to remove. May be repeated.",
)
@click.option(
    "--model-name",
    default="parakeet-ctc-110m-coreml",
    show_default=True,
    help="`model` in config.json.",
)
@click.option(
    "--model-version",
    default="1.1.0-ctc-candidate",
    show_default=True,
    help="`version` in config.json.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier release in that folder.")
@release_options
def command(
    source: str,
    out: str,
    drop_outputs: tuple[str, ...],
    model_name: str,
    model_version: str,
    overwrite: bool,
    dry_run: bool,
    direct: bool,
    as_json: bool,
) -> None:
    """Derive a CTC-only Core ML bundle from a hybrid one."""
    from weightship.recipe.loading import load_recipe

    coreml = {
        "source": source,
        "drop_outputs": drop_outputs,
        "model_name": model_name,
        "version": model_version,
    }
    written = {"name": "derive-ctc", "coreml": coreml, "output": out, "overwrite": overwrite}
    release_and_print(load_recipe(written), dry_run=dry_run, direct=direct, as_json=as_json)
