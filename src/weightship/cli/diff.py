"""`weightship diff` compares two checkpoints."""

import sys
from typing import Any

import click

from weightship.cli.options import json_option


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--values", is_flag=True, help="Measure how far each tensor moved, worst first.")
@click.option(
    "--tolerance",
    type=float,
    help="The largest error that is no difference; nor, then, is another dtype. Implies --values.",
)
@click.option(
    "--plot",
    metavar="FILE",
    help="Draw relative change by layer and module (.png, .svg, .pdf). Implies --values.",
)
@click.option("--all", "unfolded", is_flag=True, help="Do not shorten the lists on a terminal.")
@click.option("--state-key-a", metavar="KEY", help="Which set of weights, if A has several.")
@click.option("--state-key-b", metavar="KEY", help="Which set of weights, if B has several.")
@click.option("--out", metavar="FILE", help="Write a row for each tensor: .parquet, .csv or .tsv.")
@json_option
def command(a: str, b: str, unfolded: bool, as_json: bool, **options: Any) -> None:
    """Compare two checkpoints: tensors, config, vocabulary and other files.

    A and B are files, folders, Hub ids or URLs, in any format. The exit status is 1 where they
    differ. It is 0 only after every value has been compared.
    """
    from weightship.inspection.jobs import diff

    found = diff(a, b, fold=sys.stdout.isatty() and not unfolded, **options)
    click.echo(found.as_output(as_json=as_json))
    if found.failure:
        raise click.exceptions.Exit(1)
