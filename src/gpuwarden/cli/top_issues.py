"""What is wrong with the node and what to do about it, as `gpuwarden top` shows it."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from gpuwarden.base.text import first_few
from gpuwarden.cli.terminal import STYLES, hanging, text
from gpuwarden.cli.top_devices import DeviceRow, device_rows, name_of, state_of
from gpuwarden.model import status_words as words
from gpuwarden.model.diagnosis import SEE_DOCTOR
from gpuwarden.model.status import Explanation, GpuStatus, NodeStatus
from gpuwarden.model.status_words import Advice, Phrase, Severity

_GRAVEST_FIRST = (Severity.BAD, Severity.WARNING, Severity.PLAIN, Severity.GOOD)
_SERIOUS = (Severity.BAD, Severity.WARNING)


def summary(status: NodeStatus) -> Phrase:
    """Say in a few words what is wrong, the gravest first."""
    states = [(name_of(each), state_of(each)) for each in words.in_order(status)]
    if state := words.node_state(status):
        states.append(("node", state))
    states += [(each.name, words.source_state(each)) for each in status.sources if not each.up]
    wrong = [(name, state) for name, state in states if state.severity in _SERIOUS]
    wrong.sort(key=lambda each: _GRAVEST_FIRST.index(each[1].severity))
    if status.problem:
        return Phrase("no values", Severity.BAD)
    if wrong:
        return Phrase(", ".join(f"{name} {e.text}" for name, e in wrong), wrong[0][1].severity)
    if all(each.healthy for each in status.gpus):
        return Phrase(f"{len(status.gpus)} of {len(status.gpus)} healthy", Severity.GOOD)
    counts = Counter(words.gpu_state(each).text for each in status.gpus)
    return Phrase(", ".join(f"{count} {name}" for name, count in counts.items()), Severity.PLAIN)


def all_advice(status: NodeStatus, *, only_serious: bool) -> list[Advice]:
    """List the issues, the gravest first. What several devices have in common stands once."""
    subjects: dict[Advice, list[str]] = {}
    for subject, advice in _advice(status):
        if advice.severity in _SERIOUS or not only_serious:
            subjects.setdefault(advice, []).append(subject)
    found = [
        advice._replace(text=f"{first_few(names)}: {advice.text}") if any(names) else advice
        for advice, names in subjects.items()
    ]
    return sorted(found, key=lambda each: _GRAVEST_FIRST.index(each.severity))


def advice_lines(console: Console, advice: Advice) -> list[Text]:
    lines = hanging(console, "! ", text(f"{advice.text}.", STYLES[advice.severity]))
    if advice.remedy:
        lines += hanging(console, "  To do: ", text(f"{advice.remedy}."))
    return lines


def _advice(status: NodeStatus) -> Iterator[tuple[str, Advice]]:
    yield from (("", each) for each in words.advice_on_agent(status))
    yield from (("The node", each) for each in words.advice_on_issues(status.node_issues))
    for device in device_rows(status, with_slices=True):
        for advice in _of_device(device):
            names_it = f"{name_of(device.gpu)} " in advice.text and not device.part
            yield "" if names_it else device.title, advice
    for source in status.sources:
        if not source.up and source.problem != status.problem:
            why = Explanation.of(source.problem or "it gives no reason", SEE_DOCTOR)
            state, severity = words.source_state(source)
            yield (
                "",
                Advice(f"The source {source.name} is {state}: {why.cause}", why.remedy, severity),
            )
    if status.unresolved_claims:
        yield "", Advice(words.unresolved_note(status), SEE_DOCTOR, Severity.WARNING)


def _of_device(device: DeviceRow) -> Iterator[Advice]:
    gpu = device.gpu
    if isinstance(gpu, GpuStatus):
        yield from words.advice_on_device(device.part or gpu)
        yield from words.advice_on_unknown(device.part or gpu)
    else:
        yield from words.advice_on_missing(gpu)
    yield from (Advice(words.xid(each), "", Severity.PLAIN) for each in (device.part or gpu).xids)
