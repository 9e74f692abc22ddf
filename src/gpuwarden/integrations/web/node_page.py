"""Renders the node page. Its script updates the elements with the ids in its list PARTS."""

import hashlib
from base64 import b64encode
from collections import Counter
from pathlib import Path

from gpuwarden.base.text import utc_time
from gpuwarden.integrations.web import node_cards
from gpuwarden.integrations.web.markup import Content, Html, tag
from gpuwarden.model import status_words as words
from gpuwarden.model.status import NodeStatus

# Read at the start, since a request must not wait for a disk.
_STYLE = Html(Path(__file__).with_name("node_page.css").read_text(encoding="utf-8"))
_SCRIPT = Html(Path(__file__).with_name("node_page.js").read_text(encoding="utf-8"))
# For the content security policy.
SCRIPT_SOURCE = f"'sha256-{b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'"
_BUILD = hashlib.sha256((_STYLE + _SCRIPT).encode()).hexdigest()[:12]
# For a browser that runs no script. At /#gpu-7, a refresh without a URL would only scroll.
REFRESH = "5; url=./"

_MAX_IN_TITLE = 3
_NOT_RELOADED = (
    "No values: this page could not reload itself. Reload it, and if that fails, check that the "
    "agent runs and can be reached."
)
_LEGEND = (
    (tag("span.sample.slice.held"), "an allocated slice, filled as far as it is active"),
    (tag("span.sample.slice.open"), "a slice that is not known to be allocated"),
    (tag("span.sample.slice.unmeasured"), "a slice whose activity is not measured"),
    (tag("span.sample.slice.bad"), "an unhealthy slice"),
    (tag("span.sample.bar.unknown"), f"{words.UNKNOWN}: the value is unknown, which is not 0"),
    (
        tag("span.sample.meter", node_cards.chart((0.2, 0.7, 0.5, None, None, 0.6, 0.9, 0.8), 1)),
        "the last 5 minutes, from 0 to the bar's end or the stated peak; a gap was not measured",
    ),
    (tag("b", "Activity"), "the share of time in which the GPU's compute engine was busy"),
    (tag("b", "Utilization"), "NVML's coarser figure, for a GPU without profiling"),
)


def render(status: NodeStatus) -> bytes:
    troubles = words.troubles(status)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", _title(troubles), f"{status.node_name} · gpuwarden"),
        tag("link", rel="icon", href="data:,"),  # or browsers ask for one each time
        tag("style", _STYLE),
        tag("noscript", tag("meta", http_equiv="refresh", content=REFRESH)),
    )
    body = tag(
        "body",
        tag("p.banner.bad", _NOT_RELOADED, id="stale", role="alert"),
        _header(status),
        tag("div.values", _summary(status, troubles), node_cards.of_node(status), id="summary"),
        tag("main.values", node_cards.of_gpus(status), id="cards"),
        tag("footer", tag("div.values", _sources(status), id="sources"), _legend()),
        tag("script", _SCRIPT),
    )
    page = tag("html", head, body, lang="en", data_build=_BUILD, data_node=status.node_name)
    return f"<!doctype html>\n{page}\n".encode()


def _title(troubles: list[words.Trouble]) -> str:
    named = [each.title for each in troubles[:_MAX_IN_TITLE]]
    if more := len(troubles) - len(named):
        named.append(f"{more} more")
    return f"{', '.join(named)} · " if named else ""


def _header(status: NodeStatus) -> Html:
    facts = (
        status.driver_version and f"driver {status.driver_version}",
        f"gpuwarden {status.agent_version}",
        utc_time(status.time),
        words.age(status),
    )
    return tag(
        "header",
        tag(
            "div.values",
            tag("h1", status.node_name),
            tag("span.badge.warning", "simulated") if status.simulated else None,
            tag("p.dim", " · ".join(filter(None, facts))),
            id="facts",
        ),
        # A relative link works behind a proxy's prefix too. The script removes the target: only
        # without it would the page stand still after Back.
        tag("a.dim", "metrics", href="metrics", target="_blank", id="metrics"),
    )


def _summary(status: NodeStatus, troubles: list[words.Trouble]) -> Html:
    if troubles:
        return tag(f"ul.banner.{troubles[0].severity}", map(_trouble, troubles))
    states = Counter(words.gpu_state(gpu) for gpu in status.gpus)
    is_good = bool(states) and all(each.severity is words.Severity.GOOD for each in states)
    text = ", ".join(f"{count} {state.text}" for state, count in states.items()) or "none yet"
    return tag("ul.banner.good" if is_good else "ul.banner.plain", tag("li", f"GPUs: {text}"))


def _trouble(trouble: words.Trouble) -> Html:
    content: Content
    if trouble.subject is None:
        key, content = trouble.title, node_cards.sentence(trouble.text, trouble.remedy)
    else:
        key = node_cards.anchor_of(trouble.subject)
        link = tag("a", trouble.title, href=f"#{key}")
        content = (link, trouble.text and tag("span", f": {trouble.text}"))
    return tag(f"li.{trouble.severity}", content, data_key=key)


def _sources(status: NodeStatus) -> Content:
    rows = []
    for source in status.sources:
        text, severity = words.source_state(source)
        problem = source.problem and tag("span.dim", source.problem)
        badge = tag(f"span.badge.{severity}", text)
        rows.append(tag("li", tag("b", source.name), badge, problem, data_key=source.name))
    return (
        tag("h2", "Sources"),
        tag("ul.sources", rows),
        tag("p.dim", tag("code", "gpuwarden doctor"), " explains whatever else is missing."),
    )


def _legend() -> Html:
    rows = ((tag("dt", sample), tag("dd.dim", meaning)) for sample, meaning in _LEGEND)
    return tag("div", tag("h2", "Legend"), tag("dl.legend", rows))
