"""`weightship setup` installs the programs that an export needs."""

import click


@click.command("setup")
@click.argument("output", type=click.Choice(["gguf"]))
def command(output: str) -> None:
    """Install the programs that an output needs.

    gguf: llama.cpp's converter from PyPI, and llama.cpp and Ollama from conda-forge, at the
    versions that are tested. They take 1 GB, in $XDG_DATA_HOME/weightship.
    """
    from weightship.targets.gguf.installation import set_up

    for part, location in set_up().items():
        click.echo(f"{part}: {location or 'not installed'}")
