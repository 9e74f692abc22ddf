"""Reads the status of ResourceClaims: admin access, and the UUID that a driver may write there."""

import asyncio
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from gpuwarden.base.timeouts import wait_event
from gpuwarden.integrations.kubernetes import api
from gpuwarden.integrations.kubernetes.state import NVIDIA_DRA_DRIVER, DraDevice
from gpuwarden.model.devices import DEVICE_UUID

log = logging.getLogger(__name__)

_UUID = re.compile(DEVICE_UUID)
# A claim is fetched again after as long as it has been known, within these bounds.
_MIN_PAUSE, _MAX_PAUSE = 0.5, 60.0
RETRY = 5.0
_RIGHT = "get on resourceclaims"


def reported_uuid(claim: api.Body, device: DraDevice) -> str | None:
    """Return the UUID that the driver wrote into the claim's status for this device.

    That data has no schema, so it counts only if it names one slice, or else one GPU.
    """
    found = {
        uuid
        for entry in (claim.get("status") or {}).get("devices") or ()
        if _is_about(entry, device)
        for uuid in _uuids_in(entry.get("data"))
    }
    candidates = {uuid for uuid in found if uuid.startswith("MIG-")} or found
    return candidates.pop() if len(candidates) == 1 else None


def has_admin_access(claim: api.Body, device: DraDevice) -> bool | None:
    """Whether the device is allocated with admin access. None if it is no longer allocated."""
    allocation = (claim.get("status") or {}).get("allocation") or {}
    results = (allocation.get("devices") or {}).get("results") or ()
    flags = [each.get("adminAccess") is True for each in results if _is_about(each, device)]
    return all(flags) if flags else None


def _is_about(entry: api.Body, device: DraDevice) -> bool:
    named = (entry.get("driver"), entry.get("pool"), entry.get("device"))
    return named == (NVIDIA_DRA_DRIVER, device.pool, device.name)


def _uuids_in(data: object) -> Iterator[str]:
    unread = [data]  # without recursion, since the data may be nested to any depth
    while unread:
        match unread.pop():
            case str(text) if _UUID.fullmatch(text):
                yield text
            case list(items):
                unread += items
            case dict(fields):
                unread += (value for key, value in fields.items() if "parent" not in key.lower())


class ClaimStatuses:
    """Fetches each claim at once and then ever more rarely, as claims cannot be watched by node."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.uuids: dict[DraDevice, str] = {}
        self.admin_access: dict[DraDevice, bool] = {}
        self._changed = changed
        # When each device was first wanted, and when it is next due.
        self._schedule: dict[DraDevice, tuple[float, float]] = {}
        self._has_new_devices = asyncio.Event()
        self._none_pending = asyncio.Event()
        # None until the first call has ended. Later failures of the API server do not change it.
        self._may_read: bool | None = None
        self._forbidden: set[DraDevice] = set()
        self._failure = ""
        self._logged = ""

    @property
    def problem(self) -> str:
        return self._failure or (api.forbidden(_RIGHT) if self._forbidden else "")

    def want(self, devices: set[DraDevice]) -> None:
        """Set the devices whose claims are followed, and forget all others."""
        now = time.monotonic()
        if devices - self._schedule.keys():
            self._has_new_devices.set()
        self._schedule = {each: self._schedule.get(each, (now, now)) for each in devices}
        self.uuids = {each: uuid for each, uuid in self.uuids.items() if each in devices}
        self.admin_access = {each: on for each, on in self.admin_access.items() if each in devices}
        self._forbidden &= devices

    def pending(self) -> frozenset[DraDevice]:
        """Return the devices whose claims are still to be read, unless no claim can be read."""
        if self._may_read is False:
            return frozenset()
        return frozenset(self._schedule.keys() - self.admin_access.keys() - self._forbidden)

    async def confirm(self, timeout: float) -> None:
        """Wait until the pending claims have been read, unless the API server fails."""
        if self.pending() and not self._failure:
            self._none_pending.clear()
            await wait_event(timeout, self._none_pending)

    async def run(self, kubeconfig: Path | None) -> NoReturn:
        while True:
            try:
                async with api.connect(kubeconfig) as client:
                    while True:
                        await self._fetch_due(client)
                        due = min((due for _, due in self._schedule.values()), default=math.inf)
                        await wait_event(due - time.monotonic(), self._has_new_devices)
            except Exception as error:  # the client, the credentials or an odd object
                before = self._state()
                self._failure, self._may_read = api.explain(error, _RIGHT), bool(self._may_read)
                self._report(before)
                await asyncio.sleep(RETRY)

    async def _fetch_due(self, client: api.Client) -> None:
        self._has_new_devices.clear()
        now = time.monotonic()
        claims: dict[tuple[str, str], list[DraDevice]] = defaultdict(list)
        for device, (_, due) in sorted(self._schedule.items(), key=lambda item: item[1][1]):
            if due <= now:
                claims[device.claim_namespace, device.claim_name].append(device)
        for name, devices in claims.items():
            # Beforehand, so that a claim which always fails goes behind the others.
            self._postpone(devices, _MIN_PAUSE)
            try:
                async with asyncio.timeout(api.CALL_TIMEOUT):
                    claim = await _get_claim(client, *name)
            except api.ApiError as error:
                if error.code != api.FORBIDDEN:
                    raise
                self._postpone(devices, _MAX_PAUSE)
                claim = None
            self._store(devices, claim)

    def _postpone(self, devices: list[DraDevice], at_least: float) -> None:
        now = time.monotonic()
        for device in self._schedule.keys() & devices:
            first = self._schedule[device][0]
            self._schedule[device] = (first, now + min(max(now - first, at_least), _MAX_PAUSE))

    def _store(self, devices: list[DraDevice], claim: api.Body | None) -> None:
        """Keep what a claim says about these devices. None is a claim that may not be read."""
        before = self._state()
        for device in self._schedule.keys() & devices:  # some may have ended meanwhile
            if claim is None:
                self._forbidden.add(device)
                continue
            uuid, is_admin = reported_uuid(claim, device), has_admin_access(claim, device)
            others = {each: known for each, known in self.uuids.items() if each != device}
            self.uuids = others | ({device: uuid} if uuid else {})
            # The kubelet may list a claim for a while after its allocation has ended.
            if is_admin is not None or device not in self.admin_access:
                self.admin_access = self.admin_access | {device: bool(is_admin)}
            self._forbidden.discard(device)
        self._failure = ""
        # A role may cover some namespaces only.
        self._may_read = claim is not None or bool(self.admin_access)
        self._report(before)

    def _state(self) -> object:
        return self.uuids, self.admin_access, self.pending()

    def _report(self, before: object) -> None:
        if self.problem and self.problem != self._logged:
            log.info("the agent cannot read the status of ResourceClaims: %s", self.problem)
        self._logged = self.problem
        if self._failure or not self.pending():
            self._none_pending.set()
        if self._state() != before:
            self._changed()


async def _get_claim(client: api.Client, namespace: str, name: str) -> api.Body:
    """Fetch a claim. It is empty when no version of the API has it."""
    paths = [f"{each}/namespaces/{namespace}/resourceclaims/{name}" for each in api.DRA_APIS]
    with api.ignoring(api.NOT_FOUND):
        return await api.first_found(paths, client.get)
    return {}
