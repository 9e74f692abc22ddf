"""Renders the node page, as HTML in which every plain string is escaped."""

from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from gpuwarden.base.text import one_line, utc_time
from gpuwarden.model import status_words as words
from gpuwarden.model.status import (
    DeviceStatus,
    GpuStatus,
    MissingGpuStatus,
    NodeStatus,
    SliceStatus,
)

_REFRESH_SECONDS = 5
# Read at the start, since a request must not wait for a disk.
_STYLE = Path(__file__).with_name("node_page.css").read_text(encoding="utf-8")


class Html(str):
    """Markup that is used as it is."""


# None stands for nothing.
Content = str | Iterable["Content"] | None


def tag(element: str, /, *content: Content, **attributes: object) -> Html:
    """Makes an element, which may end in classes, as in div.card.wide. In attributes, _ is -."""
    name, *classes = element.split(".")
    attributes["class"] = " ".join(classes) or None
    spelled = "".join(
        f' {key.replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    rest = "" if name in ("link", "meta") else f"{_joined(content)}</{name}>"
    return Html(f"<{name}{spelled}>{rest}")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else _text(content)
    return "".join(map(_joined, content or ()))


def _text(text: str) -> str:
    return escape(one_line(text))


def render(status: NodeStatus) -> bytes:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="refresh", content=_REFRESH_SECONDS),
        tag("title", f"{status.node_name} · gpuwarden"),
        tag("link", rel="icon", href="data:,"),  # or browsers ask for one each time
        tag("style", Html(_STYLE)),
    )
    body = tag(
        "body",
        _header(status),
        status.problem and tag("p.banner.bad", f"No values: {status.problem}", role="alert"),
        (tag(f"p.banner.{level}", note) for note, level in words.automation_notes(status)),
        tag("main", _node(status), map(_missing_gpu, status.missing_gpus), map(_gpu, status.gpus)),
        _sources(status),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n".encode()


def _header(status: NodeStatus) -> Html:
    facts = (
        status.driver_version and f"driver {status.driver_version}",
        f"gpuwarden {status.agent_version}",
        utc_time(status.time),
        words.age(status),
    )
    return tag(
        "header",
        tag("h1", status.node_name),
        tag("span.badge.warning", "simulated") if status.simulated else None,
        # A relative link works behind a proxy's prefix too.
        tag("p.dim", " · ".join(filter(None, facts)), " · ", tag("a", "metrics", href="metrics")),
    )


def _node(status: NodeStatus) -> Html | None:
    if (state := words.node_state(status)) is None:
        return None
    issues = _issues(words.health_issues(status.node_issues))
    return _card("The node itself", state, issues, anchor="node")


def _missing_gpu(gpu: MissingGpuStatus) -> Html:
    return _card(
        f"GPU {gpu.pci_bus_id}",
        words.missing_state(gpu),
        gpu.model and tag("p.facts", gpu.model),
        gpu.uuid and tag("p.dim.id", gpu.uuid),
        _issues(words.health_issues(gpu.issues)),
        anchor=f"gpu-{gpu.pci_bus_id}",
    )


def _card(title: str, state: words.Phrase, *content: Content, anchor: str) -> Html:
    heading = tag("h2", title, tag(f"span.badge.{state.severity}", state.text))
    return tag(f"section.card.{state.severity}", heading, content, id=anchor)


def _gpu(gpu: GpuStatus) -> Html:
    state = words.gpu_state(gpu)
    facts = (
        gpu.up and gpu.power_watts is not None and words.power(gpu),
        gpu.temperature_celsius is not None and f"{gpu.temperature_celsius:.0f} °C",
    )
    return _card(
        f"GPU {gpu.index}",
        state,
        tag("p.facts", tag("span", gpu.model), tag("span", " · ".join(e for e in facts if e))),
        tag("p.dim.id", gpu.uuid),
        gpu.problem and tag(f"p.issue.{state.severity}", f"No values: {gpu.problem}"),
        _issues(words.issues(gpu)),
        _layout(gpu) if gpu.mig else None,
        _usage(gpu, None) if gpu.mig is False or gpu.owners else None,
        (_usage(each, f"{each.profile} #{each.instance_id}") for each in gpu.slices),
        anchor=f"gpu-{gpu.index}",
    )


def _issues(issues: list[words.Phrase]) -> Iterator[Html]:
    return (tag(f"p.issue.{severity}", text) for text, severity in issues)


def _layout(gpu: GpuStatus) -> Content:
    if not gpu.slices:
        return tag("p.dim", "MIG is on, but there is no slice to show.")
    slots = gpu.slots
    if slots and all(each.size for each in gpu.slices):
        places = [((each.start or 0) / slots, (each.size or 0) / slots) for each in gpu.slices]
        caption = tag("div.slots.dim", (tag("span", str(slot)) for slot in range(slots)))
    else:
        shares = [each.share_ratio or 0 for each in gpu.slices]
        places = [(sum(shares[:number]), share) for number, share in enumerate(shares)]
        caption = tag(
            "p.dim.small",
            "Slices are drawn by their share of compute; the positions are not known.",
        )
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


def _usage(device: DeviceStatus, name: str | None) -> Html:
    holders = (tag("li", each) for each in words.holders(device))
    kind = "Utilization" if device.activity_source == "utilization" else "Activity"
    return tag(
        "div.use",
        name and tag("h3", name),
        tag("ul.owners" if device.owners else "ul.owners.dim", holders),
        _meter(kind, device.activity_ratio, words.activity(device)),
        _meter("Memory", words.memory_ratio(device), words.memory(device)),
        _issues(words.issues(device)) if name else None,
    )


def _meter(label: str, ratio: float | None, text: str) -> Html:
    # An empty bar would read as idle.
    bar = tag("div.bar.unknown")
    if ratio is not None:
        bar = tag("div.bar", tag("i", style=f"width:{ratio:.1%}"))
    return tag(f"div.meter.{label.lower()}", tag("span.dim", label), tag("span", text), bar)


def _sources(status: NodeStatus) -> Html:
    rows = []
    for source in status.sources:
        text, severity = words.source_state(source)
        problem = source.problem and tag("span.dim", source.problem)
        rows.append(tag("li", tag("b", source.name), tag(f"span.badge.{severity}", text), problem))
    return tag(
        "footer",
        tag("h2", "Sources"),
        tag("ul.sources", rows),
        tag("p.issue.warning", words.unresolved_note(status)) if status.unresolved_claims else None,
        tag("p.dim", tag("code", "gpuwarden doctor"), " explains whatever is missing."),
    )
