"""Renders the cards of the node page.

The page's script matches siblings by `data-key`, id or first class, so whatever can be selected
and has siblings that come and go needs one of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from gpuwarden.base.text import format_size
from gpuwarden.integrations.web.markup import Content, Html, tag
from gpuwarden.model import status_words as words
from gpuwarden.model.diagnosis import MORE_RIGHTS
from gpuwarden.model.status import (
    DeviceStatus,
    GpuStatus,
    MissingGpuStatus,
    NodeStatus,
    SliceStatus,
)

_CHART_HEIGHT = 50


def anchor_of(subject: GpuStatus | MissingGpuStatus | NodeStatus) -> str:
    if isinstance(subject, NodeStatus):
        return "node"
    return f"gpu-{subject.index if isinstance(subject, GpuStatus) else subject.pci_bus_id}"


def of_node(status: NodeStatus) -> Html | None:
    if (state := words.node_state(status)) is None:
        return None
    issues = _advice(words.advice_on_issues(status.node_issues))
    return _card("The node itself", state, issues, anchor=anchor_of(status))


def of_gpus(status: NodeStatus) -> Iterator[Html]:
    for gpu in words.in_order(status):
        yield _gpu(gpu) if isinstance(gpu, GpuStatus) else _missing_gpu(gpu)


def sentence(text: str, remedy: str) -> str:
    return f"{text}; {remedy}." if remedy else f"{text}."


def chart(values: Sequence[float | None], limit: float | None) -> Html:
    """Draw the values as a line, which a None interrupts."""
    top = max(limit or 0, max(filter(None, values), default=0)) or 1
    heights = (None if e is None else round(_CHART_HEIGHT * (1 - e / top)) for e in values)
    path, left, is_joined = [], 0, False
    for height, run in groupby(heights):
        right = left + len(list(run))
        if height is not None:
            # A run reaches from the middle of its first step to that of its last.
            path.append(f"{'L' if is_joined else 'M'}{left} {height}H{right - 1}")
        left, is_joined = right, height is not None
    return tag(
        "svg",
        tag("path", d="".join(path)),
        viewBox=f"0 0 {len(values) - 1} {_CHART_HEIGHT}",
        preserveAspectRatio="none",
        aria_hidden="true",
    )


def _card(title: str, state: words.Phrase, *content: Content, anchor: str) -> Html:
    badge = tag(f"span.badge.{state.severity}", state.text)
    heading = tag("h2", tag("span.name", title), badge)
    return tag(f"section.card.{state.severity}", heading, content, id=anchor)


def _missing_gpu(gpu: MissingGpuStatus) -> Html:
    return _card(
        f"GPU {gpu.pci_bus_id}",
        words.missing_state(gpu),
        gpu.model and tag("p.facts", gpu.model),
        gpu.uuid and tag("p.id.dim", gpu.uuid),
        _advice(words.advice_on_missing(gpu)),
        _xids(gpu),
        anchor=anchor_of(gpu),
    )


def _gpu(gpu: GpuStatus) -> Html:
    degrees = words.UNKNOWN if gpu.temperature_celsius is None else f"{gpu.temperature_celsius:.0f}"
    return _card(
        f"GPU {gpu.index}",
        words.gpu_state(gpu),
        tag("p.facts", tag("span", gpu.model), tag("span", f"{degrees} °C")),
        gpu.uuid and tag("p.id.dim", gpu.uuid),
        gpu.pci_bus_id and tag("p.bus.id.dim", "bus id ", tag("span", gpu.pci_bus_id)),
        _advice(words.advice_on_device(gpu)),
        _xids(gpu),
        _power(gpu),
        _layout(gpu) if gpu.mig else None,
        tag("div.use", _usage(gpu), data_key="whole") if gpu.mig is False or gpu.owners else None,
        map(_slice, gpu.slices),
        _unknown_values(gpu),
        anchor=anchor_of(gpu),
    )


def _advice(found: Iterable[words.Advice]) -> Iterator[Html]:
    for text, remedy, severity in found:
        yield tag(f"p.issue.{severity}", sentence(text, remedy), data_key=text.partition(":")[0])


def _xids(device: DeviceStatus | MissingGpuStatus) -> Html | None:
    rows = [tag("li", words.xid(each), data_key=each.code) for each in device.xids]
    return tag("ul.xids.small", rows) if rows else None


def _unknown_values(gpu: GpuStatus) -> Iterator[Html]:
    """Explain the unknown values once for all slices that lack them for the same cause."""
    parts: dict[words.Advice, list[str]] = {each: [] for each in words.advice_on_unknown(gpu)}
    for part in gpu.slices:
        for advice in words.advice_on_unknown(part):
            parts.setdefault(advice, []).append(f"#{part.instance_id}")
    for (text, remedy, _), names in parts.items():
        which = f"{', '.join(names)}: " if names else None
        yield tag("p.why.dim.small", which, sentence(text, remedy), data_key=text)


def _power(gpu: GpuStatus) -> Html:
    watts, limit = gpu.power_watts, gpu.power_limit_watts
    bar = _bar(None) if watts is None else _bar(watts / limit) if limit else None
    history = _history(gpu.history.power_watts, limit, "{:.0f} W".format) if gpu.history else None
    return _meter("Power", words.power(gpu), bar, history)


def _layout(gpu: GpuStatus) -> Content:
    if not gpu.slices:
        return tag("p.caption.dim", "MIG is on, but there is no slice to show.")
    slots = gpu.slots
    if slots and all(each.size for each in gpu.slices):
        places = [((each.start or 0) / slots, (each.size or 0) / slots) for each in gpu.slices]
        caption = tag("div.slots.dim", (tag("span", str(slot)) for slot in range(slots)))
    else:
        shares = [each.share_ratio or 0 for each in gpu.slices]
        places = [(sum(shares[:number]), share) for number, share in enumerate(shares)]
        text = "Slices are drawn by their share of compute; the positions are not known."
        caption = tag("p.caption.dim.small", f"{text} To see them, {MORE_RIGHTS}.")
    return tag("div.layout", map(_block, gpu.slices, places), aria_hidden="true"), caption


def _block(part: SliceStatus, place: tuple[float, float]) -> Html:
    state = "bad" if part.healthy is False else "held" if part.allocated else "open"
    return tag(
        f"div.slice.{state}" + (".unmeasured" if part.activity_ratio is None else ""),
        tag("i", style=f"height:{part.activity_ratio or 0:.1%}"),
        tag("b", part.profile.partition(".")[0]),
        tag("span", f"#{part.instance_id}"),
        style=f"left:{place[0]:.3%};width:{place[1]:.3%}",
        title=", ".join((part.profile, words.activity(part), *words.holders(part))),
    )


def _slice(part: SliceStatus) -> Html:
    return tag(
        "div.use",
        tag("h3", f"{part.profile} #{part.instance_id}"),
        (tag("p.id.dim", each) for each in part.uuids),
        _usage(part),
        _advice(words.advice_on_device(part)),
        _xids(part),
        data_key=part.instance_id,
    )


def _usage(device: DeviceStatus) -> Content:
    kind = "Utilization" if device.activity_source == "utilization" else "Activity"
    activity: Content = None
    memory: Content = None
    if history := device.history:
        activity = chart(history.activity_ratio, 1)
        memory = _history(words.memory_history(history), words.memory_sizes(device)[1], format_size)
    return (
        _owners(device),
        _meter(kind, words.activity(device), _bar(device.activity_ratio), activity),
        _meter("Memory", words.memory(device), _bar(words.memory_ratio(device)), memory),
    )


def _owners(device: DeviceStatus) -> Html:
    if not device.owners:
        states = words.holders(device) or [f"owner {words.UNKNOWN}"]
        return tag("ul.owners.dim", (tag("li", each) for each in states))
    rows = dict.fromkeys(
        (each.title, words.owner_figures(each)) for each in words.shown_owners(device)
    )
    return tag(
        "ul.owners",
        (
            tag("li", tag("bdi", title), figures and tag("span", figures), data_key=title)
            for title, figures in rows
        ),
    )


def _meter(label: str, text: str, *drawings: Content) -> Html:
    return tag(f"div.meter.{label.lower()}", tag("span.dim", label), tag("span", text), drawings)


def _bar(ratio: float | None) -> Html:
    if ratio is None:  # an empty bar would read as idle
        return tag("div.bar.unknown")
    return tag("div.bar", tag("i", style=f"width:{ratio:.1%}"))


def _history(
    values: Sequence[float | None], limit: float | None, spell: Callable[[int], str]
) -> Content:
    """Draw a chart. Without a limit its top is the peak, so that is stated beside it."""
    peak = None if limit else max(filter(None, values), default=None)
    caption = tag("span.peak.dim", f"peak {spell(round(peak))}") if peak else None
    return chart(values, limit), caption
