"""`gpuwarden dcgm-exporter`."""

import os
import textwrap

import click

from gpuwarden import __version__
from gpuwarden.agent.logs import start_logging
from gpuwarden.dcgm_exporter.flags import (
    FLAGS,
    SWITCH,
    Given,
    notice_of_unread,
    parse_flags,
    split_arguments,
)


class _GoCommand(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Go's spellings are beyond click."""
        context.args = args
        return args


@click.command("dcgm-exporter", cls=_GoCommand)
@click.pass_context
def dcgm_exporter(context: click.Context) -> None:
    """Be the agent under dcgm-exporter's flags, variables and series."""
    flags, words = split_arguments(context.args)
    given = parse_flags(flags, os.environ)
    if words and words[0] in ("help", "h"):
        words = ["config", "--help"] if "config" in words else []
        given["help"] = Given(str(not words), "help")
    if "help" in given and given["help"].is_on:
        _show_help(context)
    elif "version" in given and given["version"].is_on:
        click.echo(f"gpuwarden {__version__}")
    elif words and words[0] == "config":
        from gpuwarden.cli.config_exporter import run_config

        run_config(flags, words[1:])
    else:
        # Imported late, so that the other commands do without asyncio.
        from gpuwarden.agent.serve import serve
        from gpuwarden.dcgm_exporter.source import ExporterSource

        source = ExporterSource(given, os.environ, [notice_of_unread(words)] if words else [])
        start_logging(source.first.log_format, source.first.log_level)
        serve(source.first, source)


def _show_help(context: click.Context) -> None:
    text = click.HelpFormatter()
    text.write_usage(context.command_path, "[FLAGS] [config validate ...]")
    with text.section("Commands"):
        text.write_dl([("config validate", "Check the flags and files without starting.")])
    with text.section("Flags"):
        text.write_dl(
            [
                (
                    f"-{flag.short}, " * bool(flag.short)
                    + f"--{flag.name}"
                    + f" {flag.form.upper()}" * (flag.form != SWITCH),
                    flag.effect + f" [{flag.variable}]" * bool(flag.variable),
                )
                for flag in FLAGS.values()
                if flag.effect
            ]
        )
    idle = ", ".join(f"--{flag.name}" for flag in FLAGS.values() if not flag.effect)
    closing = textwrap.fill(f"Accepted without effect: {idle}.", 78, break_on_hyphens=False)
    click.echo(f"{text.getvalue()}\n{closing}")
