"""The command `gpuwarden dcgm-exporter`."""

import os
import textwrap

import click

from gpuwarden import __version__
from gpuwarden.agent.logs import start_logging
from gpuwarden.dcgm_exporter.flags import (
    FLAGS,
    SWITCH,
    Flag,
    FlagValue,
    parse_flags,
    split_arguments,
    warning_about_ignored,
)


class _GoCommand(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Leave the arguments unparsed, since click cannot read Go's spellings of flags."""
        context.args = args
        return args


@click.command("dcgm-exporter", cls=_GoCommand)
@click.pass_context
def dcgm_exporter(context: click.Context) -> None:
    """Run the agent in place of dcgm-exporter, with its flags, variables and series."""
    flags, words = split_arguments(context.args)
    given = parse_flags(flags, os.environ)
    if words and words[0] in ("help", "h"):
        words = ["config", "--help"] if "config" in words else []
        given["help"] = FlagValue(str(not words), "help")
    if "help" in given and given["help"].is_on:
        _show_help(context)
    elif "version" in given and given["version"].is_on:
        click.echo(f"gpuwarden {__version__}")
    elif words and words[0] == "config":
        # These imports are late so that --help is quick.
        from gpuwarden.cli.config_exporter import run_config

        run_config(flags, words[1:])
    else:
        from gpuwarden.agent.serve import serve
        from gpuwarden.dcgm_exporter.source import ExporterSource
        from gpuwarden.doctor import examine

        source = ExporterSource(given, os.environ, [warning_about_ignored(words)] if words else [])
        start_logging(source.first.log_format, source.first.log_level)
        serve(source.first, source, examine)


def _show_help(context: click.Context) -> None:
    text = click.HelpFormatter()
    text.write_usage(context.command_path, "[FLAGS] [config validate ...]")
    with text.section("Commands"):
        text.write_dl([("config validate", "Check the flags and files without starting.")])
    with text.section("Flags"):
        text.write_dl([_help_row(flag) for flag in FLAGS.values() if flag.help])
    ignored = ", ".join(f"--{flag.name}" for flag in FLAGS.values() if not flag.help)
    closing = textwrap.fill(
        f"These flags are accepted but ignored: {ignored}.", 78, break_on_hyphens=False
    )
    click.echo(f"{text.getvalue()}\n{closing}")


def _help_row(flag: Flag) -> tuple[str, str]:
    names = f"-{flag.short}, --{flag.name}" if flag.short else f"--{flag.name}"
    usage = names if flag.form == SWITCH else f"{names} {flag.form.upper()}"
    return usage, f"{flag.help} [{flag.variable}]" if flag.variable else flag.help
