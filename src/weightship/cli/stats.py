"""`weightship stats` measures a dataset in a model's tokens."""

import os
import sys
from typing import Any

import click

from weightship.cli.options import json_option


@click.command("stats")
@click.argument("dataset", required=False)
@click.option("--in", "--in-file", "in_file", metavar="DATASET", help="DATASET, as an option.")
@click.option(
    "--tokenizer",
    "--model-name-or-path",
    "tokenizer",
    metavar="MODEL",
    required=True,
    help="The folder or Hub id of the model whose tokens are counted.",
)
@click.option(
    "--max-length",
    type=click.IntRange(min=1),
    metavar="TOKENS",
    help="Show the share that this length would cut off.",
)
@click.option(
    "--chat-template/--no-chat-template",
    default=True,
    help="Also measure under the model's chat template (the default, if it has one).",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="USUAL=YOURS",
    help="Read a column of another name, as in text=body. May be repeated.",
)
@click.option("--plot", metavar="FILE", help="Draw the histogram (.png, .svg, .pdf).")
@click.option("--out", metavar="FILE", help="Write a row for each record: .parquet, .csv or .tsv.")
@json_option
@click.pass_context
def command(
    context: click.Context,
    dataset: str | None,
    in_file: str | None,
    tokenizer: str,
    columns: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Measure a dataset in a model's tokens.

    DATASET holds chats, preference pairs, plain or labelled texts, queries with documents, tagged
    words or transcripts: a JSON array, JSON Lines (either may be gzipped), CSV, Parquet, or a
    folder that `datasets` saved. Bad records are listed by number, and do not stop the run.
    """
    if dataset and in_file and dataset != in_file:
        raise click.UsageError("Name the dataset once: as DATASET, or with --in.")
    if not (dataset := dataset or in_file):
        raise click.UsageError("Name a dataset: as DATASET, or with --in.")
    renames = dict(each.partition("=")[::2] for each in columns)
    if not all(renames.values()):
        raise click.UsageError("Write --column as USUAL=YOURS, such as --column text=body.")
    if context.find_root().info_name == "weightship":  # Not inside another program.
        _hide_torch()
    from weightship.inspection.jobs import stats

    click.echo(stats(dataset, tokenizer, columns=renames, **options).as_output(as_json=as_json))


def _hide_torch() -> None:
    """Makes torch look uninstalled to this process, which saves the time of importing it.

    transformers imports torch wherever it finds it, and no tokenizer needs it. A torch that is
    already imported stays. transformers' advisory warnings, such as of a missing torch, are
    switched off.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
