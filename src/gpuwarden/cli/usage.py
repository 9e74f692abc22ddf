"""`gpuwarden usage`."""

import click


@click.command()
def usage() -> None:
    """Not built yet."""
    raise click.UsageError("This command is not built yet.")
