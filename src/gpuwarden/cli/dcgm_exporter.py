"""The command `gpuwarden dcgm-exporter`, with its `config validate`."""

import os
import textwrap
from collections.abc import Mapping, Sequence

import click

from gpuwarden import __version__
from gpuwarden.agent.logs import start_logging
from gpuwarden.agent.settings import validate_settings
from gpuwarden.base.errors import InputError
from gpuwarden.base.text import quoted
from gpuwarden.cli.config import show_validation
from gpuwarden.dcgm_exporter.flags import (
    FLAGS,
    SWITCH,
    Flag,
    FlagValue,
    parse_flags,
    split_arguments,
    warning_about_ignored,
)
from gpuwarden.dcgm_exporter.source import ExporterSource

_CONFIG_HELP = """\
Usage: gpuwarden dcgm-exporter [FLAGS] config validate [PATH] [-o text|json] [-- FLAGS]

  Check whether the agent would start with these flags, variables and files.
  This opens no port and touches no GPU.

  PATH is the YAML file. Without it, --config-file or DCGM_EXPORTER_CONFIG_FILE
  names the file, if there is one. Add '-- --strict' to treat an unknown key or
  an unusable counter as an error.

  The exit status is 0 if the agent would start, 1 if it would not, and 2 if
  this command was called wrongly.

Example:
  gpuwarden dcgm-exporter config validate config.yaml -- -c 1000"""
_SEE_HELP = "see 'gpuwarden dcgm-exporter config --help'"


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
        _run_config(flags, words[1:])
    else:
        from gpuwarden.agent.serve import serve  # late, so that --help is quick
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


def _run_config(flags: Sequence[str], words: Sequence[str]) -> None:
    """Run the command with the flags before `config` and the words after it. Raises InputError."""
    boundary = words.index("--") if "--" in words else len(words)
    own, tail = words[:boundary], words[boundary + 1 :]
    if not own or {"-h", "-help", "--help"} & set(own):
        click.echo(_CONFIG_HELP)
        return
    if own[0] != "validate":
        raise InputError(f"config supports only validate, not {quoted(own[0])}; {_SEE_HELP}")
    path, output = _operands(own[1:])
    if extra := split_arguments(tail)[1]:
        raise InputError(f"only flags may follow '--', not {quoted(extra[0])}; {_SEE_HELP}")
    if misplaced := parse_flags(tail, {}).keys() & {"config-file", "help", "version"}:
        raise InputError(f"--{min(misplaced)} may not follow '--'; {_SEE_HELP}")
    given = parse_flags([*flags, *tail], os.environ)
    if path is not None:
        named = parse_flags(flags, {}).get("config-file")
        if named and os.path.realpath(named.text) != os.path.realpath(path):
            raise InputError("PATH and --config-file name different files; give one")
        given["config-file"] = FlagValue(path, "PATH")
    _validate(given, as_json=output == "json")


def _operands(words: Sequence[str]) -> tuple[str | None, str]:
    """Give PATH and the format of the output."""
    paths, output, rest = [], "text", iter(words)
    for word in rest:
        name, has_value, text = word.partition("=")
        if name in ("-o", "--o", "-output", "--output"):
            output = text if has_value else next(rest, "")
        elif word.startswith("-") or not word:
            raise InputError(f"{quoted(word)} is not a PATH; put flags after '--'; {_SEE_HELP}")
        else:
            paths.append(word)
    if output not in ("text", "json"):
        raise InputError(f"--output takes text or json, not {quoted(output)}; {_SEE_HELP}")
    if len(paths) > 1:
        raise InputError(f"config validate takes one PATH; {_SEE_HELP}")
    return next(iter(paths), None), output


def _validate(given: Mapping[str, FlagValue], *, as_json: bool) -> None:
    found = validate_settings(lambda: ExporterSource(given, os.environ, offline=True).first)
    if given.get("configmap-data", FlagValue("", "")).text not in ("", "none"):
        found.not_checked.append("configmap")
    path = given["config-file"].text if "config-file" in given else ""
    show_validation(found, path, as_json=as_json)
