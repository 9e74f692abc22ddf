"""Records each GPU's issues and repairs across boots, without I/O."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

from gpuwarden.base.durations import DAY, WEEK
from gpuwarden.base.text import brief
from gpuwarden.model.devices import Gpu
from gpuwarden.model.health import Action, Issue
from gpuwarden.model.history import Crashes, Event, EventKind, GpuHistory
from gpuwarden.model.owners import Owner
from gpuwarden.model.repairs import Result

MAX_GPUS, MAX_EVENTS, MAX_CRASHES = 64, 200, 200
# A graphics exception and a bad memory access. A faulty program or a faulty GPU can cause either.
CRASH_XIDS = (13, 31)
# One crash raises an XID on each SM that it hits.
_BURST = 10.0
_MAX_TEXT = 400


class HistoryRecorder:
    """The history of every GPU that this node has had. `wall` is a time on the wall clock."""

    def __init__(self) -> None:
        # By UUID. None until the stored history has been read.
        self.gpus: dict[str, GpuHistory] | None = None
        # Rises with each change.
        self.revision = 0
        # Called after a change that should reach the disk soon.
        self.changed: Callable[[], None] = lambda: None

    def restore(self, stored: Iterable[GpuHistory], wall: float, *, has_rebooted: bool) -> None:
        self.gpus = {each.uuid: each for each in stored}
        for each in self.gpus.values() if has_rebooted else ():
            if fatal := [reason for reason, action in each.open_issues.items() if action.is_fatal]:
                text = f"The node was rebooted while the GPU had {', '.join(fatal)}"
                self._add(each, Event(EventKind.REBOOT, wall, wall, text))
            each.open_issues = {r: a for r, a in each.open_issues.items() if a is Action.REPLACE}
        self._note_change()

    def take_gpu(self, gpu: Gpu, serial: str, issues: Sequence[Issue], wall: float) -> None:
        """Note where a GPU is, and which of its issues have begun or ended."""
        if (entry := self._entry(gpu, wall)) is None:
            return
        if gpu.uuid:
            self._identify(entry, gpu, serial)
        now_open = {each.reason: each.action for each in issues if each.action.needs_operator}
        if now_open == entry.open_issues:
            return
        for issue in issues:
            reason, action = issue.reason, issue.action
            if reason in now_open and entry.open_issues.get(reason) is not action:
                at = wall if reason in entry.open_issues else issue.since
                self._add(entry, Event(EventKind.ISSUE, at, at, issue.meaning, 1, reason, action))
                entry.open_issues[reason] = action
        entry.open_issues = now_open
        self._note_change()

    def take_reset(self, gpu: Gpu, result: Result, message: str, wall: float) -> None:
        if entry := self._entry(gpu, wall):
            text = message[:1].upper() + message[1:]
            self._add(entry, Event(EventKind.RESET, wall, wall, text, result=result))

    def take_clearing(self, gpu: Gpu, reasons: Sequence[str], wall: float) -> None:
        if entry := self._entry(gpu, wall):
            text = f"An operator cleared {', '.join(reasons)}"
            entry.open_issues = {r: a for r, a in entry.open_issues.items() if r not in reasons}
            self._add(entry, Event(EventKind.CLEARED, wall, wall, text))

    def take_crash(self, gpu_uuid: str, owners: Sequence[Owner], wall: float) -> None:
        """Count one of CRASH_XIDS. It is a user's only if nobody else had the device."""
        if (entry := (self.gpus or {}).get(gpu_uuid)) is None:
            return
        users = {_user_of(owner) for owner in owners}
        name = users.pop() if len(users) == 1 else ""
        user = name and hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]
        today = next((e for e in entry.crashes if e.user == user and wall - e.time < DAY), None)
        if today is None:
            recent = [each for each in entry.crashes if wall - each.last < WEEK]
            entry.crashes = [*recent, Crashes(user, wall, wall)][-MAX_CRASHES:]
        elif wall - today.last >= _BURST:
            today.count, today.last = today.count + 1, wall
        else:
            return
        self._note_change()

    def accept(self, gpu_uuid: str, wall: float) -> None:
        """Let nothing that has happened so far make the GPU a repeat offender."""
        if entry := (self.gpus or {}).get(gpu_uuid):
            entry.accepted_at = wall
            self._note_change()

    def _entry(self, gpu: Gpu, wall: float) -> GpuHistory | None:
        """Find or begin a GPU's history. One without a UUID is the last that was on its bus."""
        if (gpus := self.gpus) is None:
            return None
        if not gpu.uuid:
            return next((e for e in gpus.values() if e.pci_bus_id == gpu.pci_bus_id), None)
        if gpu.uuid not in gpus:
            if len(gpus) >= MAX_GPUS:
                del gpus[min(gpus.values(), key=_worth_keeping).uuid]
            gpus[gpu.uuid] = GpuHistory(gpu.uuid, round(wall, 3))
            self._note_change()
        return gpus[gpu.uuid]

    def _identify(self, entry: GpuHistory, gpu: Gpu, serial: str) -> None:
        index, bus_id = gpu.index if gpu.index >= 0 else None, gpu.pci_bus_id or entry.pci_bus_id
        facts = index, bus_id, serial or entry.serial, gpu.model or entry.model
        if facts == (entry.index, entry.pci_bus_id, entry.serial, entry.model):
            return
        for other in (self.gpus or {}).values():
            other.index = None if other.index == index else other.index
            other.pci_bus_id = None if other.pci_bus_id == bus_id else other.pci_bus_id
        entry.index, entry.pci_bus_id, entry.serial, entry.model = facts
        self._note_change()

    def _add(self, entry: GpuHistory, event: Event) -> None:
        """Append an event, or count it with its like, so that one that repeats displaces none."""
        event.text, events = brief(event.text, _MAX_TEXT), entry.events
        event.time = event.last = round(event.time, 3)
        if like := _like(events, event):
            like.count, like.last = like.count + 1, max(like.last, event.last)
        else:
            events.append(event)
        if len(events) > MAX_EVENTS:
            events.pop(min(range(MAX_EVENTS // 2), key=lambda i: _weight(events[i])))
            entry.dropped_events += 1
        self._note_change()

    def _note_change(self) -> None:
        self.revision += 1
        self.changed()


def _user_of(owner: Owner) -> str:
    """Name Slurm's user, or a pod's namespace. Empty if the owner has neither."""
    labels = dict(owner.labels)
    return next((f"{key} {labels[key]}" for key in ("user", "namespace") if labels.get(key)), "")


def _like(events: Sequence[Event], new: Event) -> Event | None:
    """Find the same event since the last repair."""
    if new.is_repair:
        return None
    same = new.kind, new.reason, new.action, new.result, new.text
    for each in reversed(events):
        if each.is_repair:
            return None
        if (each.kind, each.reason, each.action, each.result, each.text) == same:
            return each
    return None


def _weight(event: Event) -> int:
    """Rank an event as evidence for a return."""
    return 2 if event.action is Action.REPLACE else int(event.is_fatal or event.is_repair)


def _worth_keeping(entry: GpuHistory) -> tuple[bool, bool, float]:
    is_here = entry.pci_bus_id is not None
    return is_here, bool(entry.events), entry.events[-1].last if entry.events else entry.since
