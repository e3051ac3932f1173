"""`weightship inspect` lists a checkpoint's tensors."""

import os
import sys

import click

from weightship.cli.options import json_option


@click.command("inspect")
@click.argument("model", required=False)
@click.option("-m", "--model-path", metavar="MODEL", help="MODEL, as an option.")
@click.option("--values", is_flag=True, help="Add min, max, mean, deviation and NaN counts.")
@click.option("--all", "unfolded", is_flag=True, help="Do not fold repeated layers on a terminal.")
@click.option("--state-key", metavar="KEY", help="Which set of weights, if a file has several.")
@click.option("--base", metavar="MODEL", help="The model whose names an HCT folder's files take.")
@click.option("--out", metavar="FILE", help="Write a row for each tensor: .parquet, .csv or .tsv.")
@json_option
def command(
    model: str | None,
    model_path: str | None,
    values: bool,
    unfolded: bool,
    state_key: str | None,
    base: str | None,
    out: str | None,
    as_json: bool,
) -> None:
    """List a checkpoint's tensors, and say what it is.

    MODEL is a file, folder, Hub id or URL; the default is $MODEL_PATH. The exit status is 1
    where an index and its shards disagree.
    """
    if model and model_path and model != model_path:
        raise click.UsageError("Name the model once: as MODEL, or with --model-path.")
    if not (model := model or model_path or os.environ.get("MODEL_PATH")):
        raise click.UsageError("Name a model: as MODEL, with --model-path, or in MODEL_PATH.")
    from weightship.inspection.jobs import inspect

    fold = sys.stdout.isatty() and not unfolded
    found = inspect(model, base=base, state_key=state_key, values=values, out=out, fold=fold)
    click.echo(found.as_output(as_json=as_json))
    if found.failure:
        raise click.exceptions.Exit(1)
