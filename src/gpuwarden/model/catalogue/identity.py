"""What a GPU is, and how it is set up."""

from typing import Any

from gpuwarden.model import units
from gpuwarden.model.field import Field, Getter, Kind, Scope, constant


def _text(number: int, name: str, source: Getter, help_text: str, **rest: Any) -> Field:
    return Field(number, name, units.TEXT, source, help_text, Kind.LABEL, **rest)


# fmt: off
FIELDS = (
    _text(1, "DCGM_FI_DRIVER_VERSION", constant("nvmlSystemGetDriverVersion"),
          "Version of the NVIDIA driver.", renamed="DCGM_FI_SYSTEM_DRIVER_VERSION"),
    _text(2, "DCGM_FI_NVML_VERSION", constant("nvmlSystemGetNVMLVersion"),
          "Version of the NVML library.", renamed="DCGM_FI_SYSTEM_NVML_VERSION"),
    Field(4, "DCGM_FI_DEV_COUNT", units.COUNT, constant("nvmlDeviceGetCount"),
          "Number of GPUs that NVML sees on this node.", renamed="DCGM_FI_SYSTEM_GPU_QUANTITY"),
    Field(5, "DCGM_FI_CUDA_DRIVER_VERSION", units.NUMBER,
          constant("nvmlSystemGetCudaDriverVersion_v2"),
          "Newest CUDA version that the driver supports, as 1000 * major + 10 * minor."),
    _text(50, "DCGM_FI_DEV_NAME", constant("nvmlDeviceGetName"),
          "The GPU's product name, or a slice's profile.", scope=Scope.EVERY_DEVICE,
          renamed="DCGM_FI_DEV_GPU_NAME"),
    _text(51, "DCGM_FI_DEV_BRAND", constant("nvmlDeviceGetBrand"),
          "The GPU's product line.", renamed="DCGM_FI_DEV_GPU_BRAND"),
    Field(52, "DCGM_FI_DEV_NVML_INDEX", units.NUMBER, constant("nvmlDeviceGetIndex"),
          "The GPU's index in NVML."),
    _text(53, "DCGM_FI_DEV_SERIAL", constant("nvmlDeviceGetSerial"),
          "Serial number of the GPU's board.", renamed="DCGM_FI_DEV_BOARD_SERIAL"),
    _text(54, "DCGM_FI_DEV_UUID", constant("nvmlDeviceGetUUID"),
          "The GPU's UUID, or that of a slice's first compute instance.",
          scope=Scope.EVERY_DEVICE, renamed="DCGM_FI_DEV_GPU_UUID"),
    Field(55, "DCGM_FI_DEV_MINOR_NUMBER", units.NUMBER, constant("nvmlDeviceGetMinorNumber"),
          "The N of /dev/nvidiaN, which can differ from the GPU's index.",
          renamed="DCGM_FI_DEV_GPU_MINOR_NUMBER"),
    _text(56, "DCGM_FI_DEV_OEM_INFOROM_VER", constant("nvmlDeviceGetInforomVersion", 0),
          "Version of the InfoROM's OEM object.", renamed="DCGM_FI_DEV_INFOROM_OEM_VERSION"),
    _text(57, "DCGM_FI_DEV_PCI_BUSID", constant("nvmlDeviceGetPciInfo", part="busId"),
          "The GPU's address on the PCI bus.", renamed="DCGM_FI_DEV_PCI_BUS_ID"),
    Field(58, "DCGM_FI_DEV_PCI_COMBINED_ID", units.NUMBER,
          constant("nvmlDeviceGetPciInfo", part="pciDeviceId"),
          "PCI device id in the upper 16 bits, vendor id in the lower."),
    Field(63, "DCGM_FI_DEV_CUDA_COMPUTE_CAPABILITY", units.NUMBER,
          constant("nvmlDeviceGetCudaComputeCapability"),
          "Compute capability, as 65536 * major + minor.",
          renamed="DCGM_FI_CUDA_GPU_COMPUTE_CAPABILITY"),
    Field(65, "DCGM_FI_DEV_COMPUTE_MODE", units.NUMBER, Getter("nvmlDeviceGetComputeMode"),
          "Compute mode: 0 default, 1 prohibited, 2 exclusive to one process.",
          renamed="DCGM_FI_DEV_GPU_COMPUTE_MODE"),
    Field(66, "DCGM_FI_DEV_PERSISTENCE_MODE", units.FLAG, Getter("nvmlDeviceGetPersistenceMode"),
          "1 if persistence mode is on, so that the GPU stays initialised while unused.",
          renamed="DCGM_FI_DEV_GPU_PERSISTENCE_MODE"),
    Field(67, "DCGM_FI_DEV_MIG_MODE", units.FLAG, Getter("nvmlDeviceGetMigMode"),
          "1 while MIG is on."),
    Field(69, "DCGM_FI_DEV_MIG_MAX_SLICES", units.COUNT, constant("nvmlDeviceGetMaxMigDeviceCount"),
          "Number of compute slices that MIG can allocate. 0 while MIG is off."),
    _text(80, "DCGM_FI_DEV_ECC_INFOROM_VER", constant("nvmlDeviceGetInforomVersion", 1),
          "Version of the InfoROM's ECC object.", renamed="DCGM_FI_DEV_INFOROM_ECC_VERSION"),
    _text(81, "DCGM_FI_DEV_POWER_INFOROM_VER", constant("nvmlDeviceGetInforomVersion", 2),
          "Version of the InfoROM's power object.", renamed="DCGM_FI_DEV_INFOROM_POWER_VERSION"),
    _text(82, "DCGM_FI_DEV_INFOROM_IMAGE_VER", constant("nvmlDeviceGetInforomImageVersion"),
          "Version of the InfoROM as a whole.", renamed="DCGM_FI_DEV_INFOROM_IMAGE_VERSION"),
    Field(84, "DCGM_FI_DEV_INFOROM_CONFIG_VALID", units.FLAG,
          Getter("nvmlDeviceValidateInforom", hold=30),
          "1 if the InfoROM's checksum is correct. It is read from flash, at most every 30 s.",
          renamed="DCGM_FI_DEV_INFOROM_VALID"),
    _text(85, "DCGM_FI_DEV_VBIOS_VERSION", constant("nvmlDeviceGetVbiosVersion"),
          "Version of the video BIOS."),
    Field(500, "DCGM_FI_DEV_VIRTUAL_MODE", units.NUMBER,
          constant("nvmlDeviceGetVirtualizationMode"),
          "Virtualisation: 0 none, 1 pass-through, 2 vGPU guest, 3 vGPU host, 4 vSGA host.",
          renamed="DCGM_FI_DEV_GPU_VIRTUAL_MODE"),
    Field(526, "DCGM_FI_DEV_VGPU_LICENSE_STATUS", units.FLAG,
          Getter("nvmlDeviceGetGridLicensableFeatures"),
          "1 if the GPU has a vGPU licence. 0 if it has none or needs none."),
)
# fmt: on
