"""Lets `python -m weightship` run the `weightship` command."""

from weightship.cli import main

main()
