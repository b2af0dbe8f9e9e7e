"""The results of `check` and `compare`."""

from msgspec import Struct

from ampdoctor.record.results import Comparison


class Rate(Struct, omit_defaults=True):
    """One operation in one dtype."""

    operation: str
    dtype: str
    ms: float | None = None
    rate: float | None = None
    unit: str = "TFLOP/s"
    error: str | None = None


class SettingChange(Struct):
    name: str
    first: str | None
    second: str | None
    explains: str | None = None  # how it bears on the difference in time


class VariantChange(Struct):
    name: str
    first_ms: float
    second_ms: float
    comparison: Comparison  # of the second over the first


class Difference(Struct):
    labels: tuple[str, str]
    environment: list[SettingChange]
    variants: list[VariantChange]
    ledger: dict[str, tuple[float, float]]
