"""`weightship setup` installs the programs that an export needs."""

import click


@click.command("setup")
@click.argument("output", type=click.Choice(["gguf"]))
@click.option(
    "--portable",
    is_flag=True,
    help="Build llama.cpp for any processor of this kind (on x86, with AVX2), as for an image.",
)
def command(output: str, portable: bool) -> None:
    """Install the programs that an output needs.

    gguf: llama.cpp with its converter, built for this processor from a source archive on PyPI, and
    Ollama from conda-forge, at the versions that are tested. They go to $XDG_DATA_HOME/weightship.
    """
    from weightship.targets.gguf.setting_up import set_up

    for part, location in set_up(portable=portable).items():
        click.echo(f"{part}: {location or 'not installed'}")
