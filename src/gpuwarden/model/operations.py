"""The operations that a repair asks of the driver, one at a time."""

from msgspec import Struct

from gpuwarden.model.devices import Gpu
from gpuwarden.model.setups import ComputeInstanceSpec, MigProfile, Setup


class _Operation(Struct, frozen=True, tag=True):
    gpu: Gpu


class ReadSetup(_Operation, frozen=True):
    """Read the setup and the recovery action."""


class ReadProfiles(_Operation, frozen=True):
    """List the MIG profiles. There may be none while MIG is off."""


class ReadProcesses(_Operation, frozen=True):
    """List the processes that use the GPU."""


class SetMigMode(_Operation, frozen=True):
    on: bool


class SetPersistence(_Operation, frozen=True):
    on: bool


class SetComputeMode(_Operation, frozen=True):
    mode: int


class SetPowerLimit(_Operation, frozen=True):
    milliwatts: int


class CreateInstance(_Operation, frozen=True):
    profile_id: int
    start: int
    size: int


class CreatePart(_Operation, frozen=True):
    """Create a compute instance in the GPU instance that begins at `start`."""

    start: int
    part: ComputeInstanceSpec


class SetPartComputeMode(_Operation, frozen=True):
    """Set the mode of the compute instance at `position` in the GPU instance at `start`."""

    start: int
    position: int
    mode: int


class DestroyInstance(_Operation, frozen=True):
    """Destroy the GPU instance that begins at `start`, with its compute instances."""

    start: int


Read = ReadSetup | ReadProfiles | ReadProcesses
Setting = SetMigMode | SetPersistence | SetComputeMode | SetPartComputeMode | SetPowerLimit
Operation = Read | Setting | CreateInstance | CreatePart | DestroyInstance


class GpuProcess(Struct, frozen=True):
    pid: int
    # Where its slice begins.
    start: int | None
    is_mps_client: bool


class Answer(Struct, frozen=True, tag=True):
    """The result of an operation. Only what was asked for is filled in."""

    error: str = ""
    setup: Setup = Setup()
    recovery_action: int | None = None
    profiles: tuple[MigProfile, ...] = ()
    processes: tuple[GpuProcess, ...] = ()
    # Whether a new MIG mode is in force, instead of pending.
    is_active: bool = True
    # Whether a pending one waits for a reboot, since the GPU cannot be reset from here.
    needs_reboot: bool = False
