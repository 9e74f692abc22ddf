"""The node at one moment: everything that a page is rendered from."""

from msgspec import Struct

from gpuwarden.model.devices import Gpu, Slice
from gpuwarden.model.sample import Readings
from gpuwarden.model.units import Drop


class Device(Struct, frozen=True):
    """A watched GPU or slice. `board` holds its GPU's readings, for the label fields."""

    gpu: Gpu
    slice: Slice | None
    up: bool
    share: float | None
    readings: Readings
    board: Readings
    busy_seconds: float | None

    @property
    def title(self) -> str:
        part = f" slice {self.slice.instance_id} ({self.slice.profile})" if self.slice else ""
        return f"GPU {self.gpu.index}{part}"


class SourceStatus(Struct, frozen=True):
    name: str
    up: bool
    problem: str
    last_success: float | None
    dropped: dict[Drop, int]
    restarts: int
    abandoned_workers: int


class Snapshot(Struct, frozen=True):
    devices: tuple[Device, ...] = ()
    sources: tuple[SourceStatus, ...] = ()
