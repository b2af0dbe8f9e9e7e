"""What holds the memory at the peak of a step."""

from msgspec import Struct

from ampdoctor.record.profile import Place


class Held(Struct):
    row: str
    dtype: str
    place: Place
    mb: float


class MemoryUse(Struct, omit_defaults=True):
    peak_mb: float
    rows: dict[str, float]  # they sum to the peak
    held: list[Held]  # the largest holders among activations, copies and temporaries
    curve: list[float]  # the tensors' memory, from the step's first operator to its last
    failed_at: Place | None = None  # the operator for which no memory was left

    def mb(self, *rows: str) -> float:
        return sum(self.rows.get(row, 0.0) for row in rows)

    def share(self, *rows: str) -> float:
        return self.mb(*rows) / self.peak_mb if self.peak_mb else 0.0

    def holders(self, *rows: str) -> list[Held]:
        return [each for each in self.held if each.row in rows]
