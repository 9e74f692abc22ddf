"""`gpuwarden cluster`."""

import click


@click.command()
def cluster() -> None:
    """Not built yet."""
    raise click.UsageError("This command is not built yet.")
