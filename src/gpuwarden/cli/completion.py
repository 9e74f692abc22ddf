"""`gpuwarden completion`, and what the shell is offered for an option's value."""

import click
from click.shell_completion import CompletionItem, get_completion_class

VARIABLE = "_GPUWARDEN_COMPLETE"

_EPILOG = """\b
Examples:
  source <(gpuwarden completion bash)
  gpuwarden completion zsh > ~/.zfunc/_gpuwarden
  gpuwarden completion fish > ~/.config/fish/completions/gpuwarden.fish
"""
_KINDS = {"FILE": "file", "PATH": "file", "DIR": "dir"}


class Completed(click.Option):
    """An option that completes files, folders or choices such as a|b, going by its metavar."""

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        placeholder = self.metavar or ""
        if placeholder in _KINDS:
            return [CompletionItem(incomplete, type=_KINDS[placeholder])]
        choices = placeholder.split("|") if "|" in placeholder else []
        return [CompletionItem(each) for each in choices if each.startswith(incomplete)]


@click.command(epilog=_EPILOG)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that lets a shell complete these commands."""
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "gpuwarden", VARIABLE).source())
