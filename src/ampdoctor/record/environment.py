"""The machine, build and settings that a record was made with."""

from msgspec import Struct

from ampdoctor.record.profile import Device


class GpuState(Struct, omit_defaults=True):
    """What NVML saw while the GPU was being measured."""

    name: str
    driver: str
    samples: int = 0
    clock_mhz: tuple[int, int] | None = None  # lowest and highest, under load
    max_clock_mhz: int | None = None
    throttled: dict[str, float] = {}  # the share of samples, by reason
    other_processes: int = 0


class Environment(Struct, omit_defaults=True):
    device: Device | None = None
    cpu: Device | None = None
    gpu_available: bool = False
    system: str = ""
    versions: dict[str, str] = {}
    settings: dict[str, bool] = {}
    variables: dict[str, str] = {}
    gpu: GpuState | None = None
